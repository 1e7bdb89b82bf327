"""How far a run has come."""

from dataclasses import asdict, dataclass, field
from typing import Any

from cifar_lab.errors import CifarLabError

_FOR_RESUMING_ALONE = ("epoch_totals", "since_last_row", "validation")


@dataclass
class Progress:
    """What a resumed run needs besides tensors. Checkpoints hold it as a dictionary."""

    steps: int = 0
    skipped_steps: int = 0
    stopped_early: bool = False
    epoch_totals: dict[str, list[Any]] = field(default_factory=dict)
    """By column: the epoch's sum or extreme so far, and the steps that a mean divides it by."""
    since_last_row: dict[str, float] = field(default_factory=dict)
    """By column: the latest value that no row holds yet."""
    validation: dict[str, float | None] = field(default_factory=dict)
    """The latest validation, under the summary's keys."""
    best_val_accuracy: float | None = None
    best_step: int | None = None
    train_seconds: float = 0.0
    total_seconds: float = 0.0
    peak_memory_bytes: int = 0
    activation_bytes: int = 0

    def for_summary(self, batch_size: int) -> dict[str, Any]:
        figures = {k: v for k, v in asdict(self).items() if k not in _FOR_RESUMING_ALONE}
        speed = self.steps * batch_size / max(self.train_seconds, 1e-9)
        return figures | self.validation | {"images_per_second": speed}


def diverged(what: str, step: int) -> CifarLabError:
    return CifarLabError(
        f"{what} stopped being finite at step {step}; no checkpoint was replaced since. "
        "Lower optimizer.lr, add scheduler.warmup_epochs, or set trainer.gradient_clip_val."
    )
