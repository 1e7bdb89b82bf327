"""The plan that a stock Trainer amounts to."""

import math

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from cifar_lab.config.hardware import Hardware
from cifar_lab.config.plan import Plan, limited, make_plan
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_settings
from cifar_lab.errors import CifarLabError

Sizes = tuple[int, int, int]
"""The training, validation and test images."""
ENDLESS = 2**31 - 1
_LIGHTNINGS_EPOCHS = 1000  # when a Trainer is given no limit of any kind


def plan_without_trainer(config: Config, images: Sizes) -> Plan:
    config = with_settings(config, {"trainer.accumulate_grad_batches": 1})
    return make_plan(config, _hardware(1), *images)


def plans_of_trainer(config: Config, images: Sizes, trainer: Trainer) -> tuple[Plan, Plan]:
    """The plan that the Trainer will follow, and the one before its own limit on batches.

    Its length, ranks and accumulation replace the config's.
    """
    epochs, steps = trainer.max_epochs, trainer.max_steps
    if epochs is None and steps == -1:
        epochs = _LIGHTNINGS_EPOCHS
    settings: dict[str, int] = {
        "trainer.max_epochs": epochs or -1,
        "trainer.max_steps": steps if steps > 0 else ENDLESS,
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
    }
    sizes = (_hardware(trainer.world_size), *images)
    whole = make_plan(with_settings(config, settings), *sizes)

    # Lightning counts micro-batches.
    accumulated = trainer.accumulate_grad_batches
    taken = limited(trainer.limit_train_batches, whole.steps_per_epoch * accumulated)
    settings["trainer.limit_train_batches"] = max(math.ceil(taken / accumulated), 1)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        settings["trainer.overfit_batches"] = settings["trainer.limit_train_batches"]
    return make_plan(with_settings(config, settings), *sizes), whole


def check_callbacks(trainer: Trainer | None) -> None:
    callbacks = getattr(trainer, "callbacks", ())
    if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
        raise CifarLabError(
            "An ImageDataModule splits each batch once and for all, so it cannot follow a "
            "GradientAccumulationScheduler. Use the Trainer's accumulate_grad_batches."
        )


def _hardware(ranks: int) -> Hardware:
    """As far as the data needs it: how many processes share a batch."""
    return Hardware((), ranks, 1, "ddp" if ranks > 1 else "single", "32-true", 1, "")
