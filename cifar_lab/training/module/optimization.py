"""A Classifier's optimizer, scheduler and weight average, in the Trainer that runs them."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from cifar_lab.config.targets import Signature
from cifar_lab.errors import CifarLabError
from cifar_lab.kernels.modules import trains_on_amx
from cifar_lab.models.masks import follow
from cifar_lab.optim.state import has_modes, load_across_hardware, scoring_weights, to_training
from cifar_lab.optim.stepping import StepScheduler, as_torch_scheduler
from cifar_lab.training.data_module import ENDLESS, ImageDataModule
from cifar_lab.training.module.first_weights import refuse_opacus


def make_optimizer(
    factory: Callable[..., Optimizer], module: nn.Module, precision: str, clips: bool
) -> Optimizer:
    """It covers all that trains, so also the parameters of a loss or of a subclass."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # torch 2.9's fused SGD leaves most 16-bit weights on a CPU as they are; 2.14's is right.
    is_safe = torch.__version__ >= "2.14" or not any(
        p.is_cpu and p.itemsize == 2 for p in trainable
    )
    in_bf16 = precision.startswith("bf16") or (precision == "32-true" and trains_on_amx(module))
    offers = {
        # A fused optimizer unscales gradients too late for clipping; Lightning refuses bf16 too.
        "may_fuse": is_safe and not (clips and precision.endswith("mixed")),
        "compute_dtype": torch.bfloat16 if in_bf16 else torch.float32,
    }
    optimizer = factory(trainable, **Signature(factory).named(offers))
    refuse_opacus(optimizer)
    load_across_hardware(optimizer)
    to_training([optimizer])
    return optimizer


def make_scheduler(
    factory: Callable[..., Any],
    optimizer: Optimizer,
    total_steps: int,
    steps_per_epoch: int,
    monitor: str | None,
) -> StepScheduler:
    signature = Signature(factory)
    offers = {"total_steps": total_steps, "T_max": total_steps, "steps_per_epoch": steps_per_epoch}
    offered = signature.named(offers)
    for name in getattr(factory, "keywords", ()):  # what a partial was given stays
        offered.pop(name, None)
    if total_steps == ENDLESS and offered.keys() - {"steps_per_epoch"}:
        raise CifarLabError("A schedule needs an end. Give the Trainer max_epochs or max_steps.")

    def make(optimizer: Optimizer) -> Any:
        return as_torch_scheduler(factory(optimizer, **offered), steps_per_epoch)

    return StepScheduler(optimizer, make, total_steps, monitor)


def planned_steps(trainer: Trainer) -> tuple[int, int]:
    """The optimizer steps in all, and in an epoch."""
    if isinstance(data := getattr(trainer, "datamodule", None), ImageDataModule):
        plan = data.plan
        return plan.steps, plan.steps_per_epoch
    total = trainer.estimated_stepping_batches
    total = int(total) if 0 <= total < ENDLESS else ENDLESS
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    return max(total, 1), max(math.ceil(min(per_epoch, total)), 1)


def step_schedulers(trainer: Trainer) -> Iterator[StepScheduler]:
    schedulers: Iterator[Any] = (config.scheduler for config in trainer.lr_scheduler_configs)
    return (scheduler for scheduler in schedulers if isinstance(scheduler, StepScheduler))


def report_validation(trainer: Trainer) -> None:
    for scheduler in step_schedulers(trainer):
        if scheduler.monitor is None:
            continue
        if scheduler.monitor not in trainer.callback_metrics:
            raise CifarLabError(
                f"scheduler.monitor={scheduler.monitor} was not logged. "
                f"The choices are: {', '.join(trainer.callback_metrics)}."
            )
        scheduler.report(float(trainer.callback_metrics[scheduler.monitor]))


def check_monitors(trainer: Trainer) -> None:
    for scheduler in step_schedulers(trainer):
        if scheduler.monitor and not sum(trainer.num_val_batches):
            raise CifarLabError(
                f"The scheduler follows {scheduler.monitor}. Give it validation data."
            )


def save_scoring_weights(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Lightning has filled the checkpoint while the optimizers were training."""
    if any(map(has_modes, trainer.optimizers)):
        with scoring_weights(trainer.optimizers):
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
            refresh_states(trainer, checkpoint)
            for key in checkpoint.keys() & {"state_dict", "optimizer_states"}:
                checkpoint[key] = copy.deepcopy(checkpoint[key])


def refresh_states(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    if "lr_schedulers" in checkpoint:
        strategy, configs = trainer.strategy, trainer.lr_scheduler_configs
        checkpoint["optimizer_states"] = list(map(strategy.optimizer_state, trainer.optimizers))
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in configs]


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, step: int) -> None:
    # The cap lets the average forget the random start quickly.
    decay = min(decay, (1 + step) / (10 + step))
    pairs = follow(average, network)  # updating them together saves an operator for each
    if floats := [pair for pair in pairs if pair[0].is_floating_point()]:
        kept, sources = zip(*floats, strict=True)
        torch._foreach_lerp_(kept, sources, 1 - decay)
    if counters := [pair for pair in pairs if not pair[0].is_floating_point()]:
        kept, sources = zip(*counters, strict=True)
        torch._foreach_copy_(kept, sources)
