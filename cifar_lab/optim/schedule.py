"""The learning rate as a pure function of the step."""

import math
from dataclasses import dataclass

from cifar_lab.config.schema.optim import SchedulerConfig

_CYCLED_MOMENTUM = (0.95, 0.85, 0.95)


@dataclass(frozen=True)
class Schedule:
    config: SchedulerConfig
    steps: int
    steps_per_epoch: int

    @property
    def warmup_steps(self) -> int:
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return round(self.config.warmup_epochs * self.steps_per_epoch)

    @property
    def milestones(self) -> list[int]:
        """The first step after each of multistep's cuts. None comes before step 1."""
        return [
            mark * self.steps_per_epoch
            if isinstance(mark, int)
            else max(1, round(mark * self.steps))
            for mark in self.config.milestones
        ]

    def factor(self, step: int) -> float:
        """The share of the peak learning rate that `step` uses, for steps from 0 to `steps` - 1."""
        warmup = min(1.0, (step + 1) / max(self.warmup_steps, 1))
        return warmup * self._shape(step)

    def momentum(self, step: int) -> float | None:
        """The momentum of `step`, or None where the schedule leaves it alone."""
        if self.config.name == "onecycle" and self.config.cycle_momentum:
            return self._cycle(step, *_CYCLED_MOMENTUM)
        return None

    def _shape(self, step: int) -> float:
        config = self.config
        match config.name:
            case "constant":
                return 1.0
            case "multistep":
                return config.gamma ** sum(step >= mark for mark in self.milestones)
            case "onecycle":
                start = 1 / config.div_factor
                return self._cycle(step, start, 1.0, start / config.final_div_factor)
            case "cosine" | "linear":
                peak = max(self.warmup_steps - 1, 0)
                progress = max(step - peak, 0) / max(self.steps - 1 - peak, 1)
                return _blend(1.0, config.final_factor, progress, config.name == "cosine")

    def _cycle(self, step: int, start: float, middle: float, end: float) -> float:
        """The phases of torch's OneCycleLR, also where its first phase has no length."""
        cosine = self.config.anneal_strategy == "cos"
        turn = self.config.pct_start * self.steps - 1
        if step <= turn:
            return _blend(start, middle, step / turn if turn else 1.0, cosine)
        return _blend(middle, end, (step - turn) / (self.steps - 1 - turn), cosine)


def _blend(start: float, end: float, progress: float, cosine: bool) -> float:
    remaining = (1 + math.cos(math.pi * progress)) / 2 if cosine else 1 - progress
    return end + (start - end) * remaining
