"""Schedulers: the built-in ones as a torch scheduler, and the stepping of any."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cifar_lab.config.schema.optim import OwnSchedulerConfig, SchedulerConfig
from cifar_lab.config.targets import Signature
from cifar_lab.config.targets.instantiate import build
from cifar_lab.errors import CifarLabError
from cifar_lab.optim.schedule import Schedule


class PlannedLR(LRScheduler):
    """A built-in schedule. Its only state is the step."""

    def __init__(
        self, optimizer: Optimizer, total_steps: int, steps_per_epoch: int, **settings: Any
    ) -> None:
        self._schedule = Schedule(SchedulerConfig(**settings), total_steps, steps_per_epoch)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = min(self.last_epoch, self._schedule.steps - 1)
        momentum = self._schedule.momentum(step)
        for group in self.optimizer.param_groups if momentum is not None else ():
            if "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            elif "momentum" in group and not group.get("orthogonal"):
                group["momentum"] = momentum
        return [peak * self._schedule.factor(step) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "_schedule"}


class TimmLR(LRScheduler):
    """One of timm's schedulers, which are told the epoch and the step, and keep no state."""

    def __init__(self, scheduler: Any, steps_per_epoch: int) -> None:
        if "Plateau" in type(scheduler).__name__:
            raise CifarLabError(
                f"{type(scheduler).__name__} would get no metric. "
                "Use torch.optim.lr_scheduler.ReduceLROnPlateau."
            )
        self._scheduler, self._steps_per_epoch = scheduler, steps_per_epoch
        super().__init__(scheduler.optimizer)

    def get_lr(self) -> list[Any]:
        self._scheduler.step(self.last_epoch // self._steps_per_epoch)
        self._scheduler.step_update(self.last_epoch)
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}


def as_torch_scheduler(scheduler: Any, steps_per_epoch: int) -> Any:
    is_timms = hasattr(scheduler, "step_update") and not isinstance(scheduler, LRScheduler)
    return TimmLR(scheduler, steps_per_epoch) if is_timms else scheduler


def build_scheduler(
    optimizer: Optimizer,
    total_steps: int,
    steps_per_epoch: int,
    config: SchedulerConfig | OwnSchedulerConfig,
) -> LRScheduler:
    if isinstance(config, SchedulerConfig):
        node = {"_target_": f"{__name__}.PlannedLR", **config.model_dump()}
    else:
        node = config.node
    offers = dict.fromkeys(("planned_steps", "total_steps", "T_max"), total_steps)
    offers["steps_per_epoch"] = steps_per_epoch
    if any(value in ("planned_steps", "steps_per_epoch") for value in node.values()):
        offers["t_in_epochs"] = False  # timm's would take those steps for epochs
    built = build(node, "scheduler", offers, subject=("optimizer", optimizer))
    scheduler = as_torch_scheduler(built, steps_per_epoch)
    if not isinstance(scheduler, LRScheduler):
        raise CifarLabError(
            f"scheduler._target_={node['_target_']} must make one of torch's or timm's schedulers. "
            "For any other, name a function such as: def adapted(optimizer): return "
            "LambdaLR(optimizer, lambda step: factor_at(step))"
        )
    return scheduler


class StepScheduler:
    """Keeps any scheduler at the run's step, and lets groups that are added later follow it.

    `step` is that of the next update. A scheduler with a `monitor` moves by `report` alone.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        make: Callable[[Optimizer], LRScheduler],
        total_steps: int,
        monitor: str | None = None,
    ) -> None:
        self.optimizer, self.total_steps, self._make = optimizer, total_steps, make
        self._known_groups = len(optimizer.param_groups)
        for group in optimizer.param_groups:
            group["peak_lr"] = float(group["lr"])
        self.step: int
        self.scheduler: LRScheduler
        self._start()
        follows = isinstance(self.scheduler, ReduceLROnPlateau)
        self.monitor = monitor or ("val/loss" if follows else None)
        if (
            self.monitor
            and next(iter(Signature(self.scheduler.step).parameters), "epoch") == "epoch"
        ):
            raise CifarLabError(
                f"{type(self.scheduler).__name__} follows no metric. Leave out scheduler.monitor."
            )

    def advance_to(self, step: int, added_at_peak: bool = True) -> None:
        """`added_at_peak`: whether a new group's learning rate is its peak, or its rate now."""
        with self._moving(added_at_peak):
            while self.step < step:
                self.step += 1
                if self.monitor is None:
                    self.scheduler.step()

    def report(self, value: float) -> None:
        with self._moving(added_at_peak=True):
            self.scheduler.step(value)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        state = self.scheduler.state_dict()
        return {"step": self.step, "total_steps": self.total_steps, "scheduler": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this after the optimizer's. Without a state that fits, the schedule is replayed."""
        if state["scheduler"] is not None and (
            self.monitor or state["total_steps"] == self.total_steps
        ):
            self.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
            self.step = state["step"]
            return
        with self._moving(added_at_peak=True):
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak_lr"]
                group.pop("initial_lr", None)
            self._start()
        self.advance_to(state["step"])

    def _start(self) -> None:
        self.step, self.scheduler = 0, self._make(self.optimizer)
        # torch warns of a step before the optimizer's, as when a run is resumed or skips an update.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]

    @contextmanager
    def _moving(self, added_at_peak: bool) -> Iterator[None]:
        """Show the scheduler only the groups that it was made for; the others follow the first."""
        groups = self.optimizer.param_groups
        first, added = groups[0], groups[self._known_groups :]
        factor = float(first["lr"]) / first["peak_lr"] if added else 1.0
        for group in added:
            if "peak_lr" not in group and added_at_peak:
                group["peak_lr"] = float(group["lr"])
            elif group["lr"] != group.get("followed_lr"):  # someone has set it since
                group["peak_lr"] = float(group["lr"]) / (factor or 1.0)
        del groups[self._known_groups :]
        try:
            yield
        finally:
            groups += added
        for group in added:
            lr = group["peak_lr"] * float(first["lr"]) / first["peak_lr"]
            group["lr"] = group["followed_lr"] = lr
