"""The figures of each step, gathered from all ranks into rows of metrics.csv."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.team import Team
from cifar_lab.runs.metrics import Row
from cifar_lab.training.job import Job


@dataclass
class Progress:
    """What a resumed run needs besides tensors. Checkpoints hold it as a dictionary."""

    steps: int = 0
    skipped_steps: int = 0
    stopped_early: bool = False
    epoch_loss_sum: float = 0.0
    epoch_accuracy_sum: float = 0.0
    val_accuracy: float | None = None
    val_loss: float | None = None
    best_val_accuracy: float | None = None
    best_step: int | None = None
    train_seconds: float = 0.0
    total_seconds: float = 0.0
    peak_memory_bytes: int = 0
    activation_bytes: int = 0


def diverged(what: str, step: int) -> CifarLabError:
    return CifarLabError(
        f"{what} stopped being finite at step {step}; no checkpoint was replaced since. "
        "Lower optimizer.lr, add scheduler.warmup_epochs, or set trainer.gradient_clip_val."
    )


class Ledger:
    """Figures wait on the device, so that steps between two rows never make a GPU wait."""

    def __init__(self, job: Job, team: Team, progress: Progress) -> None:
        self._job, self._team, self._progress = job, team, progress
        self._steps: list[int] = []
        self._figures: list[Tensor] = []

    def add(self, step: int, loss: Tensor, accuracy: Tensor, skipped: Tensor | None) -> None:
        """Record one micro-batch."""
        skipped = torch.zeros_like(accuracy) if skipped is None else skipped.float()
        self._steps.append(step)
        self._figures.append(torch.stack([loss.float(), accuracy, skipped]))

    def settle(self) -> list[Row]:
        """Account for all steps since the last call, and return the rows that are due.

        Every rank gets the same result, so they also raise together.
        """
        figures = torch.stack(self._figures).tolist() if self._figures else []
        by_step: dict[int, list[tuple[int, float, float, float]]] = defaultdict(list)
        for rank, (steps, values) in enumerate(self._team.gather((self._steps, figures))):
            for step, (loss, accuracy, skipped) in zip(steps, values, strict=True):
                by_step[step].append((rank, loss, accuracy, skipped))
        self._steps, self._figures = [], []
        rows = [self._account(step, by_step[step]) for step in sorted(by_step)]
        return [row for row in rows if self.is_logged(int(row["step"]))]

    def is_logged(self, done: int) -> bool:
        plan = self._job.plan
        regular = done % self._job.config.trainer.log_every_n_steps == 0
        return regular or plan.ends_epoch(done) or plan.validates_after(done)

    def _account(self, step: int, parts: list[tuple[int, float, float, float]]) -> Row:
        plan, progress, done = self._job.plan, self._progress, step + 1
        ranks, losses, accuracies, skips = zip(*parts, strict=True)
        if not all(map(math.isfinite, losses)):
            raise diverged("The loss", done)
        epoch, position = divmod(step, plan.steps_per_epoch)
        if position == 0:
            progress.epoch_loss_sum = progress.epoch_accuracy_sum = 0.0
        row = {
            "step": done,
            "epoch": epoch + 1,
            "lr": plan.peak_lr * self._job.schedule.factor(step),
            "train/loss": fmean(losses),
            "train/accuracy": fmean(accuracies),
        }
        progress.steps = done
        progress.skipped_steps += any(skips)
        progress.epoch_loss_sum += row["train/loss"]
        progress.epoch_accuracy_sum += row["train/accuracy"]
        if plan.ends_epoch(done):
            row["train/epoch_loss"] = progress.epoch_loss_sum / (position + 1)
            row["train/epoch_accuracy"] = progress.epoch_accuracy_sum / (position + 1)
        if self._job.config.trainer.ddp.log_rank_losses and self.is_logged(done):
            for rank in sorted(set(ranks)) if self._team.leads else ():
                own = fmean(part[1] for part in parts if part[0] == rank)
                console.log(f"step {done} rank {rank} loss {own:.6f}")
        return row
