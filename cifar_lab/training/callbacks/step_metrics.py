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
_Values = dict[Key, list[Part]]


class StepMetrics(Callback):
    """It settles before every hook in which a callback such as EarlyStopping reads the figures."""

    def __init__(
        self, plan: Plan, model: Classifier, logged: LoggedValues, progress: Progress
    ) -> None:
        self._plan, self._model, self._logged, self._progress = plan, model, logged, progress
        self._rows: dict[int, Row] = {}
        self.test: Row = {}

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
        progress.skipped_steps += bool(progress.since_last_row.pop(SKIPPED, 0))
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
            raise diverged("The loss", done)
        logs = self._plan.config.trainer.ddp.log_rank_losses and self.is_logged(done)
        if logs and self._model.trainer.is_global_zero:
            for rank in sorted({part.rank for part in parts}):
                own = REDUCTIONS["mean"](part.value for part in parts if part.rank == rank)
                console.log(f"step {done} rank {rank} loss {own:.6f}")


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
            self._logged.note(SKIPPED, overflowed, "step", "max")


def diverged(what: str, step: int) -> CifarLabError:
    return CifarLabError(
        f"{what} stopped being finite at step {step}; no checkpoint was replaced since. "
        "Lower optimizer.lr, add scheduler.warmup_epochs, or set trainer.gradient_clip_val."
    )


def _shown(values: Row) -> Row:
    return {name: value for name, value in values.items() if not name.startswith(HIDDEN)}
