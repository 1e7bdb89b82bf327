"""The moment between two steps, and the one place where all ranks decide what happens in it."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from cifar_lab.config.plan import Plan
from cifar_lab.config.schema.fields import as_timedelta
from cifar_lab.errors import Interrupted, OutOfTime
from cifar_lab.parallel.ranks import ranks_of
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs.metrics import Row
from cifar_lab.training.callbacks.costs import Costs
from cifar_lab.training.callbacks.saving import Saving
from cifar_lab.training.callbacks.step_metrics import StepMetrics
from cifar_lab.training.summary import Progress

RowWriter = Callable[[Sequence[Row], bool], None]
"""Takes the new rows, and whether a checkpoint is about to follow."""
_WORTH_SAVING = 10.0  # seconds of training, before which an epoch's end writes no checkpoint


class StepBoundary(Callback):
    """Whether to write rows, to save and to stop follows from the plan or from exchanged flags.

    It acts just before the next batch or epoch starts, so a checkpoint includes everything that
    the last step's hooks did, and its validation.
    """

    def __init__(
        self,
        plan: Plan,
        progress: Progress,
        stop: StopRequest,
        metrics: StepMetrics,
        costs: Costs,
        saving: Saving,
        writers: Sequence[RowWriter],
    ) -> None:
        self._plan, self._progress, self._stop = plan, progress, stop
        self._metrics, self._costs, self._saving, self._writers = metrics, costs, saving, writers
        self._saved_at, self._saved_step = time.perf_counter(), progress.steps
        self._saved_training = progress.train_seconds
        limit = plan.config.trainer.max_time
        self._deadline = self._saved_at + (
            as_timedelta(limit).total_seconds() if limit else math.inf
        )
        self._open: int | None = None
        """The steps done, while the last of them has not been closed."""
        self._turns, self._met_at = 0, progress.steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop.install()  # in place of Lightning's handlers, which save nothing

    on_test_start = on_train_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._open = batch.place.done_after

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if self._open is not None:
            done, self._open = self._open, None
            self._close(trainer, pl_module, done, is_last=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._open is None and self._progress.steps == 0:
            self._saving.keep_start(trainer)
        self.on_train_batch_start(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._metrics.settle()
        if self._progress.steps > self._saved_step:
            self._close(trainer, pl_module, self._progress.steps, is_last=True)

    def on_test_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        (signal_number,) = ranks_of(trainer).highest(self._stop.signal_number)
        if signal_number:
            raise Interrupted(signal_number)

    def _close(self, trainer: Trainer, model: Any, done: int, is_last: bool) -> None:
        plan, self._turns = self._plan, self._turns + 1
        is_kept = done in plan.config.trainer.save_at_steps
        pauses = is_last or is_kept or plan.ends_epoch(done) or plan.validates_after(done)
        if not pauses and self._turns % getattr(trainer.strategy, "turns_between_meetings", 1):
            return
        steps, self._met_at = range(self._met_at + 1, done + 1), done
        now, interval = time.perf_counter(), plan.config.trainer.checkpoint_every_seconds
        unsaved = self._progress.train_seconds - self._saved_training
        signal_number, overdue, out_of_time = ranks_of(trainer).highest(
            self._stop.signal_number,
            now - self._saved_at >= interval
            or (plan.ends_epoch(done) and unsaved >= _WORTH_SAVING),
            now >= self._deadline and not is_last,
        )
        is_best = plan.validates_after(done) and self._note_best(done)
        saves = bool(is_last or is_best or is_kept or overdue or signal_number or out_of_time)
        if saves or any(map(self._metrics.is_logged, steps)):
            self._metrics.settle()
            self._costs.count_training_time()
            rows = self._metrics.take_rows()
            for write in self._writers if trainer.is_global_zero else ():
                write(rows, saves)
        if is_last:
            self._metrics.check_updates()
        if saves:
            with self._costs.not_training():
                self._save(trainer, model, is_best)
        if signal_number or out_of_time:
            raise Interrupted(signal_number) if signal_number else OutOfTime()

    def _note_best(self, done: int) -> bool:
        progress = self._progress
        accuracy, best = progress.validation.get("val_accuracy"), progress.best_val_accuracy
        if accuracy is None or (best is not None and accuracy <= best):
            return False
        progress.best_val_accuracy, progress.best_step = accuracy, done
        return True

    def _save(self, trainer: Trainer, model: Any, is_best: bool) -> None:
        model.finish_step()
        # The loss came before the update, so it says nothing about the weights to be saved.
        tensors = [value for value in model.state_dict().values() if torch.is_tensor(value)]
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
        if ranks_of(trainer).highest(not finite)[0]:
            raise self._metrics.diverged("The weights", self._progress.steps)
        self._progress.stopped_early = trainer.should_stop
        self._costs.measure()
        self._saving.save(trainer, is_best)
        self._saved_at, self._saved_step = time.perf_counter(), self._progress.steps
        self._saved_training = self._progress.train_seconds


class StepStart(Callback):
    """Lightning calls the module's own hook only after those of all callbacks."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        pl_module.start_step(batch)
