"""The rows of metrics.csv, from the logged values of each step."""

import math
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from cifar_lab import console
from cifar_lab.config.plan import Plan
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.metrics import Row, summary_entries
from cifar_lab.training.callbacks.logged_values import (
    HIDDEN,
    REDUCTIONS,
    Key,
    LoggedValues,
    Part,
    reduce,
)
from cifar_lab.training.module.classifier import Classifier
from cifar_lab.training.summary import Progress

SKIPPED = "skipped update"
_MOST_SKIPS_IN_A_ROW = 40  # each halves the scale, so by then no finite gradient can overflow
_Values = dict[Key, list[Part]]


class StepMetrics(Callback):
    """It settles before every hook in which a callback such as EarlyStopping reads the figures."""

    def __init__(
        self, plan: Plan, model: Classifier, logged: LoggedValues, progress: Progress
    ) -> None:
        self._plan, self._model, self._logged, self._progress = plan, model, logged, progress
        self._rows: dict[int, Row] = {}
        self.test: Row = {}
        self._skips_in_a_row = 0
        self._first_loss: float | None = None
        self._loss_has_grown = False

    def is_logged(self, done: int) -> bool:
        regular = done % self._plan.config.trainer.log_every_n_steps == 0
        return regular or self._plan.ends_epoch(done) or self._plan.validates_after(done)

    def settle(self) -> None:
        """Account for all that is done. Every rank gets the same result, so they raise together."""
        by_step: dict[int, _Values] = defaultdict(dict)
        for key, parts in self._logged.drain().items():
            by_step[key.step][key] = parts
        for step in sorted({*by_step, *range(self._progress.steps, self._logged.steps_done)}):
            if step >= self._progress.steps:
                self._account_for_step(step, by_step[step])
            self._account_for_moments(step, by_step[step])

    def check_updates(self) -> None:
        """At the end. A run that has hardly been updated must not pass for a trained one."""
        skipped, steps = self._progress.skipped_steps, self._progress.steps
        if 2 * skipped > steps and not self._plan.config.trainer.fast_dev_run:
            raise self._skipping(f"{skipped:,} of {steps:,} updates")

    def diverged(self, what: str, step: int) -> CifarLabError:
        """Too high a rate shows in a growing loss first. A fault of arithmetic does not."""
        advice = (
            "Lower optimizer.lr, add scheduler.warmup_epochs, or set trainer.gradient_clip_val."
        )
        if not self._loss_has_grown and (suspects := self._suspects()):
            advice = f"The loss had not been growing, so suspect {suspects}."
        return CifarLabError(
            f"{what} stopped being finite at step {step}; no checkpoint was replaced since. "
            + advice
        )

    def take_rows(self) -> list[Row]:
        rows, self._rows = self._rows, {}
        return [rows[done] for done in sorted(rows)]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """A subclass's own training_step may log nothing, and its loss must still be watched."""
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        for name, scope in (("train/loss", "step"), ("train/epoch_loss", "epoch")):
            if loss is not None and name not in self._logged.in_batch:
                # Lightning has divided it by the number of micro-batches.
                whole = loss.detach() * trainer.accumulate_grad_batches
                self._logged.claim(name, is_ours=True)
                self._logged.note(name, whole, scope)  # type: ignore[arg-type]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.settle()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._model.finish_evaluation()
        self._logged.compute_metrics()
        self.settle()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged.compute_metrics()
        self.settle()

    on_train_epoch_end = on_validation_start
    on_test_epoch_end = on_validation_epoch_end

    def _account_for_step(self, step: int, values: _Values) -> None:
        progress, done = self._progress, step + 1
        if step % self._plan.steps_per_epoch == 0:
            progress.epoch_totals = {}
        for key, parts in values.items():
            if key.scope == "step":
                progress.since_last_row[key.name] = reduce(key, parts)
            elif key.scope == "epoch":
                self._add_to_epoch(key, reduce(key, parts))
            if (key.scope, key.name) == ("step", "train/loss"):
                self._watch_loss(done, parts)
        progress.steps = done
        is_skipped = bool(progress.since_last_row.pop(SKIPPED, 0))
        progress.skipped_steps += is_skipped
        self._skips_in_a_row = (self._skips_in_a_row + 1) * is_skipped
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise self._skipping(f"{self._skips_in_a_row} updates in a row, up to step {done:,}")
        if self._plan.ends_epoch(done):
            totals = progress.epoch_totals.items()
            progress.since_last_row |= {name: total / count for name, (total, count) in totals}
        if self.is_logged(done):
            self._add_to_row(step, {})

    def _account_for_moments(self, step: int, values: _Values) -> None:
        by_scope: dict[str, Row] = defaultdict(dict)
        for key, parts in values.items():
            by_scope[key.scope][key.name] = reduce(key, parts)
        found = by_scope["moment"] | by_scope["validation"]
        if _shown(found):
            self._add_to_row(step, found)
        self._progress.validation |= summary_entries(_shown(by_scope["validation"]), "val")
        self.test |= _shown(by_scope["test"])
        self._publish(found | by_scope["test"])

    def _add_to_epoch(self, key: Key, value: float) -> None:
        total, count = self._progress.epoch_totals.get(key.name, (None, 0))
        if count is None:
            count = key.step % self._plan.steps_per_epoch
        if total is not None:
            value = REDUCTIONS["sum" if key.reduction == "mean" else key.reduction]((total, value))
        self._progress.epoch_totals[key.name] = [value, count + 1 if key.reduction == "mean" else 1]

    def _add_to_row(self, step: int, values: Row) -> None:
        values, self._progress.since_last_row = self._progress.since_last_row | values, {}
        place = {"step": step + 1, "epoch": step // self._plan.steps_per_epoch + 1}
        self._rows.setdefault(step + 1, place).update(_shown(values))  # type: ignore[arg-type]
        self._publish(values)

    def _publish(self, values: Row) -> None:
        monitored = self._model.trainer.callback_metrics
        for name, value in values.items():
            name = name.removeprefix(HIDDEN)
            monitored[name] = torch.tensor(value, dtype=torch.float64)
            if name.endswith("_epoch"):  # Lightning's plain name means the epoch's value
                monitored[name.removesuffix("_epoch")] = monitored[name]

    def _watch_loss(self, done: int, parts: list[Part]) -> None:
        if not all(math.isfinite(part.value) for part in parts):
            raise self.diverged("The loss", done)
        loss = max(part.value for part in parts)
        self._first_loss = loss if self._first_loss is None else self._first_loss
        self._loss_has_grown = loss - self._first_loss > abs(self._first_loss)
        logs = self._plan.config.trainer.ddp.log_rank_losses and self.is_logged(done)
        if logs and self._model.trainer.is_global_zero:
            for rank in sorted({part.rank for part in parts}):
                own = REDUCTIONS["mean"](part.value for part in parts if part.rank == rank)
                console.log(f"step {done} rank {rank} loss {own:.6f}")

    def _skipping(self, which: str) -> CifarLabError:
        is_short = self._progress.steps < _MOST_SKIPS_IN_A_ROW
        return CifarLabError(
            f"The fp16 scaler skipped {which}, as their gradients were not finite. "
            f"Suspect {self._suspects()}."
            + " So short a run may also end before the scaler has found its scale."
            * is_short
        )

    def _suspects(self) -> str:
        hardware = self._plan.hardware
        found = ["the compiler (try trainer.compile=false)"] * hardware.compile
        if hardware.compute_dtype.itemsize == 2:
            found.append(f"{hardware.precision} precision (try trainer.precision=32)")
        return " or ".join(found)


class OptimizerWatch(Callback):
    """Notes the learning rate, and whether the fp16 scaler will skip the update.

    It comes after the user's callbacks, which may change either.
    """

    def __init__(self, plan: Plan, logged: LoggedValues) -> None:
        self._peak_lr, self._logged = plan.peak_lr, logged
        self._may_skip = plan.hardware.precision == "16-mixed"

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        groups = optimizer.param_groups
        main = next((group for group in groups if group.get("peak_lr") == self._peak_lr), groups[0])
        if "lr" in main and "lr" not in self._logged.in_batch:
            self._logged.note("lr", float(main["lr"]), "step")
        if self._may_skip:
            gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            overflowed = ~nn.utils.get_total_norm(gradients, float("inf")).isfinite()
            self._logged.note(SKIPPED, overflowed.float(), "step", "max")


def _shown(values: Row) -> Row:
    return {name: value for name, value in values.items() if not name.startswith(HIDDEN)}
