"""Progress on the console: one bar for the whole run, or plain lines, and a line an epoch."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn

from cifar_lab import console
from cifar_lab.config.plan import Plan
from cifar_lab.runs.metrics import Row

_SECONDS_BETWEEN_PLAIN_LINES = 30
_SHOWN = {"train/epoch_": "train", "val/": "val", "test_curve/": "test curve"}


class Display(Callback):
    def __init__(self, plan: Plan, steps_done: int, train_seconds: float, leads: bool) -> None:
        self._plan, self._leads = plan, leads
        self._shows_progress = leads and plan.config.trainer.enable_progress_bar
        self._bar = console.progress_bar(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.fields[details]}"),
            enabled=self._shows_progress,
        )
        self._training = self._bar.add_task("", total=plan.steps, completed=steps_done, details="")
        self._scoring: tuple[TaskID, str, int] | None = None
        self._first_step, self._last_line = steps_done, (steps_done, train_seconds)
        self._started = self._printed_at = time.perf_counter()
        self._loss = ""

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()

    def advance(self, done: int) -> None:
        """The rate and the time left count validation too, since the user waits for that."""
        if not self._shows_progress:
            return
        plan = self._plan
        per_step = (time.perf_counter() - self._started) / (done - self._first_step)
        title = f"Epoch {(done - 1) // plan.steps_per_epoch + 1}/{plan.epochs}"
        details = (
            f"{self._loss}{plan.config.data.batch_size / per_step:,.0f} images/s, "
            f"{console.format_seconds(per_step * (plan.steps - done))} left"
        )
        self._bar.update(self._training, completed=done, description=title, details=details)
        self._now_and_then(f"{title}, step {done:,}/{plan.steps:,}: {details}")

    def show_row(self, row: Row, train_seconds: float) -> None:
        self._loss = f"loss {row['train/loss']:.3f}, "
        parts = [
            f"{name} {row[f'{prefix}accuracy']:.1%}, loss {row[f'{prefix}loss']:.3f}"
            for prefix, name in _SHOWN.items()
            if f"{prefix}loss" in row
        ]
        if not (parts and self._leads):
            return
        done, (steps_before, seconds_before) = int(row["step"]), self._last_line
        images = (done - steps_before) * self._plan.config.data.batch_size
        parts.append(f"{images / max(train_seconds - seconds_before, 1e-9):,.0f} images/s")
        ends_epoch = "train/epoch_loss" in row
        title = f"Epoch {int(row['epoch'])}/{self._plan.epochs}" if ends_epoch else f"Step {done:,}"
        console.say(" | ".join([title, *parts]))
        self._last_line, self._printed_at = (done, train_seconds), time.perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_scoring("Validating", int(sum(trainer.num_val_batches)))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.update(self._training, visible=False)
        self._begin_scoring("Testing", int(sum(trainer.num_test_batches)))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._scoring:
            task, title, total = self._scoring
            self._bar.advance(task)
            self._now_and_then(f"{title}, batch {batch_idx + 1}/{total}")
            if batch_idx + 1 == total:
                self._bar.remove_task(task)

    on_test_batch_end = on_validation_batch_end

    def _begin_scoring(self, title: str, batches: int) -> None:
        if self._shows_progress:
            self._scoring = (self._bar.add_task(title, total=batches, details=""), title, batches)

    def _now_and_then(self, line: str) -> None:
        now = time.perf_counter()
        if self._bar.disable and now - self._printed_at > _SECONDS_BETWEEN_PLAIN_LINES:
            console.say(line)
            self._printed_at = now
