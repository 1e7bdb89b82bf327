"""Lightning's Trainer, set up from a plan."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from cifar_lab.config.plan import Plan
from cifar_lab.parallel.cluster import Seat
from cifar_lab.parallel.ddp import SeatEnvironment, StartedDDPStrategy
from cifar_lab.parallel.dp import DataParallelStrategy
from cifar_lab.parallel.hogwild import HogwildStrategy
from cifar_lab.parallel.team import Team
from cifar_lab.training.checkpoint_io import SafeCheckpointIO
from cifar_lab.training.extensions import build_callbacks, build_loggers

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}
# Each of these is either untrue of this Trainer, or about Lightning's own code.
_NEEDLESS_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"It is recommended to use `self\.log\('val/",  # every rank already has the whole score
    r"GPU available but not used",  # the plan names the hardware
    r"The `srun` command is available on your system but is not used",
)


def device_of(plan: Plan, seat: Seat) -> torch.device:
    gpus = plan.hardware.gpus
    return torch.device("cuda", gpus[seat.local_rank]) if gpus else torch.device("cpu")


def build_trainer(
    plan: Plan, directory: Path, seat: Seat, team: Team, callbacks: list[Callback]
) -> Trainer:
    """The plan, and not the Trainer, limits batches and steps and says when to validate."""
    config, hardware = plan.config.trainer, plan.hardware
    plugins: list[Any] = [SafeCheckpointIO(), SeatEnvironment(seat, hardware.devices)]
    precision: Any = hardware.precision
    if precision == "16-mixed" and not hardware.gpus:  # by name, Lightning would make it bf16
        plugins, precision = [*plugins, MixedPrecision("16-mixed", "cpu")], None
    devices: Any = [device_of(plan, seat).index] if hardware.gpus else 1
    if hardware.strategy == "ddp":
        devices = list(hardware.gpus) or hardware.devices
    own_callbacks = build_callbacks(plan.config)
    profiler = config.profiler and _PROFILERS[config.profiler](directory, "profile")
    return Trainer(
        accelerator=hardware.accelerator,
        devices=devices,
        num_nodes=hardware.nodes,
        strategy=_strategy(plan, seat, team),
        precision=precision,
        plugins=plugins,
        callbacks=[*own_callbacks, *callbacks],  # so that a save holds their newest state
        logger=build_loggers(plan.config.logger, directory) or False,
        profiler=cast(Any, profiler),
        max_epochs=plan.epochs,
        accumulate_grad_batches=config.accumulate_grad_batches,
        gradient_clip_val=config.gradient_clip_val or None,
        gradient_clip_algorithm=config.gradient_clip_algorithm,
        sync_batchnorm=config.sync_batchnorm and hardware.strategy == "ddp",
        benchmark=config.benchmark and not config.deterministic,
        deterministic=config.deterministic,
        detect_anomaly=config.detect_anomaly,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        limit_val_batches=1.0 if plan.validation_interval else 0,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        inference_mode=False,
        default_root_dir=directory / "callbacks",  # a ModelCheckpoint must not replace last.ckpt
        enable_checkpointing=any(isinstance(c, Checkpoint) for c in own_callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )


@contextmanager
def without_library_chatter() -> Iterator[None]:
    """Hide Lightning's announcements and the warnings listed above. All others still show."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _strategy(plan: Plan, seat: Seat, team: Team) -> Strategy:
    config, hardware = plan.config.trainer, plan.hardware
    match hardware.strategy:
        case "single":
            return SingleDeviceStrategy(device_of(plan, seat))
        case "dp":
            return DataParallelStrategy(device_of(plan, seat), hardware.gpus, hardware.devices)
        case "cpu-multiprocess":
            return HogwildStrategy(team, config.share_optimizer_state)
        case "ddp":
            return StartedDDPStrategy(find_unused_parameters=config.ddp.find_unused_parameters)
