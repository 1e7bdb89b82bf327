"""Whatever modules and callbacks log, noted with its step and reduced over all ranks.

Lightning's own results keep only a step's last micro-batch, know only its own kinds of rank,
and forget half an epoch on resume. So `self.log` and the logger both lead here.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from cifar_lab.data.batch import Batch
from cifar_lab.errors import CifarLabError
from cifar_lab.files import as_cell
from cifar_lab.parallel.ranks import RankGroup
from cifar_lab.runs.scoring import BUILT_IN
from cifar_lab.training.module.classifier import Classifier

Scope = Literal["step", "epoch", "moment", "validation", "test"]
"""A `moment` is outside any batch, such as an epoch's start; its value always gets a row."""
HIDDEN = "\0"
"""Marks a name that callbacks may monitor, but that gets no column."""
REDUCTIONS: dict[str, Callable[..., float]] = {"mean": fmean, "sum": sum, "max": max, "min": min}
_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}


class Key(NamedTuple):
    step: int
    scope: Scope
    name: str
    reduction: str


class Part(NamedTuple):
    rank: int
    value: float
    weight: float


def reduce(key: Key, parts: list[Part]) -> float:
    values = [part.value for part in parts]
    if key.reduction != "mean":
        return REDUCTIONS[key.reduction](values)
    if len(set(values)) == 1:  # exactly, for what every rank has in full
        return values[0]
    return sum(part.value * part.weight for part in parts) / sum(part.weight for part in parts)


class LoggedValues(Callback):
    """Values wait on their device, so that steps between two rows never make a GPU wait."""

    def __init__(self, ranks: RankGroup, steps_done: int) -> None:
        self.steps_done = steps_done
        """By all processes together."""
        self.in_batch: set[str] = set()
        """The names that `self.log` was given in this micro-batch."""
        self._ranks, self._step = ranks, steps_done
        self._scope: Scope = "moment"
        self._batch: Batch | None = None
        self._pending: list[tuple[Key, Tensor | float, float]] = []
        self._metrics: dict[tuple[Scope, str], Metric] = {}
        self._is_ours: dict[str, bool] = {}
        """By built-in figure: whether cifar_lab logs it, or a subclass's own step in its place."""

    def attach(self, trainer: Trainer, module: Classifier) -> None:
        """Call this before the Trainer starts, when it hands `module.log` to the callbacks."""
        self._trainer, scores = trainer, (*BUILT_IN, *module.metrics)
        figures = dict.fromkeys(("val", "test", "test_curve"), scores)
        figures["train"] = ("loss", "accuracy", "epoch_loss", "epoch_accuracy")
        self._figures = {f"{split}/{name}" for split, names in figures.items() for name in names}
        own = [s for s, m in _STEPS.items() if getattr(type(module), m) is getattr(Classifier, m)]
        self._is_ours = {f"{s}/{name}": True for s in (*own, "test_curve") for name in figures[s]}
        # A function, unlike a bound method, is not followed when someone copies the module.
        module.log = lambda *args, **kwargs: self.record(*args, **kwargs)  # type: ignore[method-assign]
        module.log_figure = lambda *args, **kwargs: self.record(*args, **kwargs, is_ours=True)  # type: ignore[method-assign]

    def record(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *_others: Any,
        batch_size: int | None = None,
        is_ours: bool = False,
        **_about_syncing: Any,
    ) -> None:
        """As `LightningModule.log`."""
        self.claim(name, is_ours)
        names: dict[Scope, str] = {self._scope: name}
        if self._scope == "step" and on_epoch:
            both = on_step is not False
            names = {"step": f"{name}_step", "epoch": f"{name}_epoch"} if both else {"epoch": name}
        self.in_batch.add(name)
        for scope, column in names.items():
            column = HIDDEN + column if logger is False else column
            own = value
            if isinstance(value, Metric) and scope != "step":
                self._metrics[scope, column] = value
                continue
            if isinstance(value, Metric):
                own = value._forward_cache
            own = _scalar(name, own)
            if scope != "epoch":  # until the value of all ranks takes its place
                self._trainer.callback_metrics[name] = torch.as_tensor(own)
            self.note(column, own, scope, _reduction(name, reduce_fx), batch_size)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """As a logger's. The values belong to the step under way, however the caller counts."""
        for name, value in metrics.items():
            self.claim(name, is_ours=False)
            self.note(name, _scalar(name, value), self._scope)

    def claim(self, name: str, is_ours: bool) -> None:
        """Refuse a second source of a built-in figure, in any spelling that the summary joins."""
        figure = re.sub("^(val|test)_(?!curve/)", r"\1/", _column(name))
        split = {"validation": "val", "test": "test"}.get(self._scope)
        if split and figure not in self._figures:
            figure = f"{split}/{figure}"
        if figure in self._figures and self._is_ours.setdefault(figure, is_ours) != is_ours:
            raise CifarLabError(
                f"{figure} is a built-in figure, and a module or a callback logs to it too"
                f"{'' if name == figure else f', as {name}'}. Log under another name, such as "
                f"{figure.replace('/', '/my_')}."
            )

    def note(
        self,
        name: str,
        value: Tensor | float,
        scope: Scope,
        reduction: str = "mean",
        weight: int | None = None,
    ) -> None:
        images = 1 if self._batch is None else self._batch.count
        if images and name not in ("step", "epoch"):
            key = Key(self._step, scope, _column(name), reduction)
            self._pending.append((key, value, weight or images))

    def note_after_step(self, name: str, value: float) -> None:
        """For the row of the latest step of any process."""
        self._pending.append((Key(self.steps_done - 1, "moment", name, "mean"), value, 1))

    def drain(self) -> dict[Key, list[Part]]:
        """All ranks' values for the steps that are done. All ranks must call this together."""
        due = [entry for entry in self._pending if self._is_due(entry[0])]
        self._pending = [entry for entry in self._pending if not self._is_due(entry[0])]
        numbers = _read([value for _, value, _ in due])
        own = [(tuple(key), n, weight) for (key, _, weight), n in zip(due, numbers, strict=True)]
        parts: dict[Key, list[Part]] = defaultdict(list)
        for rank, entries in enumerate(self._ranks.gather(own)):
            for key, value, weight in entries:
                parts[Key(*key)].append(Part(rank, value, weight))  # type: ignore[arg-type]
        return parts

    def forget(self) -> None:
        self._pending.clear()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter(self.steps_done, "moment")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._enter(batch.place.step, "step", batch)
        self.in_batch.clear()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.steps_done = batch.place.done_after or self.steps_done

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter(self.steps_done - 1, "moment")
        self.compute_metrics()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter(self.steps_done - 1, "validation")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter(self.steps_done - 1, "test")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._batch = batch

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batch = None

    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def compute_metrics(self) -> None:
        """Close the torchmetrics objects of a period that has ended. They sum over ranks alone."""
        ended = (self._scope, "epoch") if self._scope == "moment" else (self._scope,)
        for scope, name in [key for key in self._metrics if key[0] in ended]:
            metric = self._metrics.pop((scope, name))
            self.note(name, _scalar(name, metric.compute()), self._scope)
            metric.reset()

    def _enter(self, step: int, scope: Scope, batch: Batch | None = None) -> None:
        self._step, self._scope, self._batch = step, scope, batch

    def _is_due(self, key: Key) -> bool:
        return key.step < self.steps_done


def _read(values: list[Tensor | float]) -> list[float]:
    """The tensors of one device and type come to the host together, since each read is a wait."""
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            groups[value.device, value.dtype][place] = value.reshape(())
    read: dict[int, float] = {}
    for group in groups.values():
        read.update(zip(group, torch.stack([*group.values()]).cpu().tolist(), strict=True))
    return [float(read.get(place, value)) for place, value in enumerate(values)]


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().clone()
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise ValueError(f"Only single numbers can be logged, and {name} is {found}.") from None


def _reduction(name: str, reduce_fx: Any) -> str:
    spelled = getattr(reduce_fx, "__name__", str(reduce_fx)).lower().replace("avg", "mean")
    if spelled not in REDUCTIONS:
        raise CifarLabError(f"{name} cannot be logged with {spelled}. Use mean, sum, max or min.")
    return spelled


@cache
def _column(name: str) -> str:
    return as_cell(" ".join(str(name).split()))
