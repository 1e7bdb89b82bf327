"""What happens between two steps: rows, validation, checkpoints, and stopping."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from cifar_lab.config.settings import saved_settings
from cifar_lab.data.module import TrainBatch
from cifar_lab.errors import Interrupted
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs.checkpoints import OWN_KEY
from cifar_lab.runs.directory import FORMAT_VERSION, checkpoint_path, update_summary
from cifar_lab.runs.metrics import MetricsFile, Row
from cifar_lab.training.checkpoint_io import loop_state
from cifar_lab.training.classifier import Classifier
from cifar_lab.training.display import Display
from cifar_lab.training.ledger import Ledger, Progress, diverged
from cifar_lab.training.memory import peak_memory_bytes

# Hogwild's workers meet only this often, to log and to hear of a signal.
_HOGWILD_TURNS_BETWEEN_MEETINGS = 8


class Conductor(Callback):
    """All ranks take each decision together, from the plan or from flags that they exchange."""

    def __init__(
        self,
        model: Classifier,
        directory: Path,
        progress: Progress,
        display: Display,
        stop: StopRequest,
        started: float,
    ) -> None:
        self._model, self._directory, self._display, self._stop = model, directory, display, stop
        self._plan, self._team, self.progress = model.job.plan, model.team, progress
        self._ledger = Ledger(model.job, model.team, progress)
        self._metrics = MetricsFile(directory, self._plan.config.evaluation.test_curve)
        self._origin = started - progress.total_seconds
        self._training_since = self._saved_at = started
        self._saved_step = self._steps_done = progress.steps
        self._turns = 0
        self._awaiting_validation: list[Row] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop.install()  # in place of Lightning's handlers, which save nothing
        if self._team.leads:
            self._metrics.rewind(self.progress.steps)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training_since = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        done = self._record(batch, outputs)
        validates = done is not None and self._plan.validates_after(done)
        trainer.limit_val_batches = 1.0 if validates else 0  # Lightning asks after every batch
        if done is None:
            return
        self._turns, self._steps_done = self._turns + 1, done
        self._display.advance(done)
        pauses = validates or self._plan.ends_epoch(done)
        if self._plan.hardware.workers > 1:
            if not pauses and self._turns % _HOGWILD_TURNS_BETWEEN_MEETINGS:
                return
            rows = self._ledger.settle()
        else:
            rows = self._ledger.settle() if self._ledger.is_logged(done) else []
        self._count_training_time()
        for row in rows[-1:]:  # for callbacks such as EarlyStopping
            trainer.callback_metrics.update(
                {k: torch.tensor(v) for k, v in row.items() if "/" in k}
            )
        if validates:
            self._awaiting_validation = rows
        else:
            self._close_step(trainer, rows, must_save=pauses)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows, progress = self._awaiting_validation, self.progress
        for split, score in self._model.scores.items():
            prefix = "val" if split == "val" else "test_curve"
            rows[-1] |= {f"{prefix}/loss": score.loss, f"{prefix}/accuracy": score.accuracy}
        is_best = False
        if val := self._model.scores.get("val"):
            progress.val_accuracy, progress.val_loss = val.accuracy, finite_or_none(val.loss)
            is_best = (
                progress.best_val_accuracy is None or val.accuracy > progress.best_val_accuracy
            )
            if is_best:
                progress.best_val_accuracy, progress.best_step = val.accuracy, progress.steps
        self._training_since = time.perf_counter()
        self._close_step(trainer, rows, self._plan.ends_epoch(progress.steps), is_best)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows = self._ledger.settle()
        if self.progress.steps > self._saved_step:  # a callback stopped the run early
            self._close_step(trainer, rows, must_save=True)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop.install()

    def on_test_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        (signal_number,) = self._team.highest(self._stop.signal_number)
        if signal_number:
            raise Interrupted(signal_number)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        job = self._model.job
        checkpoint["global_step"] = self._steps_done  # a Hogwild worker counts only its own
        checkpoint[OWN_KEY] = {
            "format_version": FORMAT_VERSION,
            "config": saved_settings(job.config),
            "data": job.dataset.record(),
            "normalization": asdict(job.normalization),
            "precision": job.plan.hardware.precision,
            "planned_steps": job.plan.steps,
            "progress": asdict(self.progress),
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["loops"] = loop_state(self.progress.steps, self._plan.steps_per_epoch)

    def measure(self) -> dict[str, Any]:
        """Bring the clock and the memory figures up to date, and return them for the summary."""
        progress, gpus = self.progress, self._plan.hardware.gpus
        peaks = self._team.gather(peak_memory_bytes(gpus))
        progress.peak_memory_bytes = max(progress.peak_memory_bytes, (max if gpus else sum)(peaks))
        progress.activation_bytes = self._model.activation_bytes or progress.activation_bytes
        progress.total_seconds = time.perf_counter() - self._origin
        images = progress.steps * self._plan.config.data.batch_size
        figures = {k: v for k, v in asdict(progress).items() if not k.startswith("epoch_")}
        return figures | {"images_per_second": images / max(progress.train_seconds, 1e-9)}

    def _record(self, batch: TrainBatch, outputs: dict[str, torch.Tensor]) -> int | None:
        share = batch.share
        if not share.is_idle:
            ends_step = share.done_after is not None
            # Lightning has divided the loss by the number of micro-batches.
            loss = outputs["loss"] * self._plan.config.trainer.accumulate_grad_batches
            skipped = self._model.overflowed if ends_step else None
            self._ledger.add(share.step, loss, outputs["accuracy"], skipped)
            if ends_step:
                self._model.update_average(share.step)
        return share.done_after

    def _count_training_time(self) -> None:
        now = time.perf_counter()
        self.progress.train_seconds += now - self._training_since
        self._training_since = now

    def _close_step(
        self, trainer: Trainer, rows: list[Row], must_save: bool, is_best: bool = False
    ) -> None:
        interval = self._plan.config.trainer.checkpoint_every_seconds
        overdue = time.perf_counter() - self._saved_at >= interval
        signal_number, save_due = self._team.highest(self._stop.signal_number, int(overdue))
        saves = bool(must_save or save_due or signal_number or is_best)
        if saves:
            rows = rows + self._ledger.settle()
            self._count_training_time()
        if self._team.leads and (rows or saves):
            self._metrics.append(rows, sync=saves)
        for row in rows:
            for logger in trainer.loggers:
                logger.log_metrics(row, int(row["step"]))
            self._display.show_row(row, self.progress.train_seconds)
        if saves:
            self._save(trainer, is_best)
            self._training_since = self._saved_at = time.perf_counter()
        if signal_number:
            raise Interrupted(signal_number)

    def _save(self, trainer: Trainer, is_best: bool) -> None:
        # The loss came before the update, so it says nothing about the weights to be saved.
        tensors = self._model.state_dict().values()
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
        if self._team.highest(int(not finite))[0]:
            raise diverged("The weights", self.progress.steps)
        self.progress.stopped_early = trainer.should_stop
        figures = self.measure()
        # Best first: after a kill between the two, the resumed run finds the same best again.
        for name in ["best"] * is_best + ["last"]:
            trainer.save_checkpoint(checkpoint_path(self._directory, name), weights_only=False)
        self._saved_step = self.progress.steps
        if self._team.leads:
            update_summary(self._directory, **figures)


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
