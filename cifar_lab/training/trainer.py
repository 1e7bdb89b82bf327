"""Lightning's Trainer, set up from a plan."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy, Strategy

from cifar_lab.config.plan import Plan
from cifar_lab.parallel.cluster import RankInfo
from cifar_lab.parallel.ranks import RankGroup
from cifar_lab.parallel.strategies.ddp import RankEnvironment, StartedDDPStrategy
from cifar_lab.parallel.strategies.dp import DataParallelStrategy
from cifar_lab.parallel.strategies.hogwild import HogwildStrategy
from cifar_lab.training.callbacks.saving import SafeCheckpointIO

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}
# Each of these is either untrue of this Trainer, or about Lightning's own code.
_NEEDLESS_WARNINGS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"Found \d+ module\(s\) in eval mode",  # a teacher or a frozen part
    r"The provided params to be frozen already exist",  # fine-tuning, on resume
    r"GPU available but not used",  # the plan names the hardware
    r"The `srun` command is available on your system but is not used",
)


class PlannedTrainer(Trainer):
    def __init__(self, plan: Plan, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._planned_steps = plan.steps
        # StepBoundary hears of signals. This would make each GPU wait before every micro-batch.
        self.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    @property
    def estimated_stepping_batches(self) -> int:
        """Lightning would count from the loader, which on resume holds a part of an epoch."""
        return self._planned_steps


def build_trainer(
    plan: Plan,
    directory: Path,
    rank_info: RankInfo,
    ranks: RankGroup,
    callbacks: list[Callback],
    logger: Logger,
) -> Trainer:
    """The plan, and not the Trainer, limits batches and steps and says when to validate."""
    config, hardware = plan.config.trainer, plan.hardware
    plugins: list[Any] = [SafeCheckpointIO(), RankEnvironment(rank_info, hardware.devices)]
    precision: Any = hardware.precision
    if precision == "16-mixed" and not hardware.gpus:  # by name, Lightning would make it bf16
        plugins, precision = [*plugins, MixedPrecision("16-mixed", "cpu")], None
    devices: Any = [hardware.device(rank_info.local_rank).index] if hardware.gpus else 1
    if hardware.strategy == "ddp":
        devices = list(hardware.gpus) or hardware.devices
    # ValidationSchedule is asked after every batch. Without validation, the stock intervals stay,
    # by which ModelCheckpoint and EarlyStopping act at an epoch's end.
    validation: dict[str, Any] = {"limit_val_batches": 0}
    if plan.scored_val_images:
        validation = {"val_check_interval": 1, "check_val_every_n_epoch": None}
    profiler = config.profiler and _PROFILERS[config.profiler](directory, "profile")
    return PlannedTrainer(
        plan,
        accelerator=hardware.accelerator.name,
        devices=devices,
        num_nodes=hardware.nodes,
        strategy=_strategy(plan, rank_info, ranks),
        precision=precision,
        plugins=plugins,
        callbacks=callbacks,
        logger=logger,
        profiler=cast(Any, profiler),
        max_epochs=plan.epochs,
        accumulate_grad_batches=config.accumulate_grad_batches,
        gradient_clip_val=config.gradient_clip_val or None,
        gradient_clip_algorithm=config.gradient_clip_algorithm,
        sync_batchnorm=config.sync_batchnorm and hardware.strategy == "ddp",
        # cuDNN keeps its choices by thread, and dp starts new threads at every step.
        benchmark=config.benchmark and not config.deterministic and not _has_replicas(plan),
        deterministic=config.deterministic,
        detect_anomaly=config.detect_anomaly,
        **validation,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        inference_mode=False,
        default_root_dir=directory / "callbacks",  # a ModelCheckpoint must not replace last.ckpt
        enable_checkpointing=any(isinstance(c, Checkpoint) for c in callbacks),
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


def _has_replicas(plan: Plan) -> bool:
    return plan.hardware.strategy == "dp" and len(plan.hardware.gpus) > 1


def _strategy(plan: Plan, rank_info: RankInfo, ranks: RankGroup) -> Strategy:
    config, hardware = plan.config.trainer, plan.hardware
    match hardware.strategy:
        case "single":
            return SingleDeviceStrategy(hardware.device(rank_info.local_rank))
        case "dp":
            return DataParallelStrategy(
                hardware.device(rank_info.local_rank), hardware.gpus, hardware.devices
            )
        case "cpu-multiprocess":
            return HogwildStrategy(ranks, config.share_optimizer_state)
        case "ddp":
            return StartedDDPStrategy(ranks, config.ddp.find_unused_parameters)
