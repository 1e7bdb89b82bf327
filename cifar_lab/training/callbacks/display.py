"""Progress on the console: one bar for the whole run, or plain lines, and a line an epoch."""

import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn

from cifar_lab import console
from cifar_lab.config.plan import Plan
from cifar_lab.runs.metrics import Row
from cifar_lab.text import format_seconds
from cifar_lab.training.summary import Progress

_SECONDS_BETWEEN_PLAIN_LINES = 30
_NO_CLASSIFIER = (
    "compute_step returns no logits, so the run trains no classifier and has no accuracy."
)
_SHOWN = {"train/epoch_": "train", "val/": "val", "test_curve/": "test curve"}


class Display(Callback):
    def __init__(self, plan: Plan, progress: Progress, is_first_rank: bool) -> None:
        self._plan, self._progress, steps_done = plan, progress, progress.steps
        self._shows_progress = is_first_rank and plan.config.trainer.enable_progress_bar
        self._bar = console.progress_bar(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.fields[details]}"),
            enabled=self._shows_progress,
        )
        self._training = self._bar.add_task("", total=plan.steps, completed=steps_done, details="")
        self._scoring: tuple[TaskID, str, int] | None = None
        self._first_step, self._compiled_before = steps_done, progress.compile_seconds
        self._last_line = (progress.timed_steps, progress.train_seconds)
        self._started = self._printed_at = time.perf_counter()
        self._loss, self._is_first_batch = "", True

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """The images/s and the time left count validation too, since the user waits for that."""
        if self._is_first_batch and not pl_module.classifies:
            console.notice(_NO_CLASSIFIER)
        self._is_first_batch = False
        done = batch.place.done_after
        if not (done and self._shows_progress):
            return
        plan = self._plan
        if self._progress.compile_seconds > self._compiled_before:  # which says nothing of the rest
            self._first_step, self._compiled_before = done, self._progress.compile_seconds
            self._started = time.perf_counter()
            return
        seconds = time.perf_counter() - self._started
        speed = (done - self._first_step) * plan.config.data.batch_size / seconds
        before, so_far, whole = map(plan.work_until, (self._first_step, done, plan.steps))
        left = seconds * (whole - so_far) / (so_far - before)
        title = f"Epoch {(done - 1) // plan.steps_per_epoch + 1}/{plan.epochs}"
        details = f"{self._loss}{speed:,.0f} images/s, {format_seconds(left)} left"
        self._bar.update(self._training, completed=done, description=title, details=details)
        self._now_and_then(f"{title}, step {done:,}/{plan.steps:,}: {details}")

    def show_rows(self, rows: Sequence[Row], _saves: bool) -> None:
        for row in rows:
            self._show_row(row, self._progress.train_seconds)

    def _show_row(self, row: Row, train_seconds: float) -> None:
        self._loss = f"loss {row['train/loss']:.3f}, " if "train/loss" in row else ""
        parts = [
            f"{name} {figures}"
            for prefix, name in _SHOWN.items()
            if (figures := self._figures(row, prefix))
        ]
        if not parts:
            return
        done, (steps_before, seconds_before) = int(row["step"]), self._last_line
        timed = done - self._progress.compile_steps
        images = (timed - steps_before) * self._plan.config.data.batch_size
        if images > 0:
            parts.append(f"{images / max(train_seconds - seconds_before, 1e-9):,.0f} images/s")
        ends_epoch = "train/epoch_loss" in row
        title = f"Epoch {int(row['epoch'])}/{self._plan.epochs}" if ends_epoch else f"Step {done:,}"
        console.say(" | ".join([title, *parts]))
        self._last_line, self._printed_at = (timed, train_seconds), time.perf_counter()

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

    def _figures(self, row: Row, prefix: str) -> str:
        forms = {"accuracy": "{:.1%}", "loss": "loss {:.3f}"}
        forms |= {name: name + " {:.4g}" for name in self._plan.config.metrics}
        shown = (form.format(row[prefix + n]) for n, form in forms.items() if prefix + n in row)
        return ", ".join(shown)

    def _begin_scoring(self, title: str, batches: int) -> None:
        if self._shows_progress:
            self._scoring = (self._bar.add_task(title, total=batches, details=""), title, batches)

    def _now_and_then(self, line: str) -> None:
        now = time.perf_counter()
        if self._bar.disable and now - self._printed_at > _SECONDS_BETWEEN_PLAIN_LINES:
            console.say(line)
            self._printed_at = now
