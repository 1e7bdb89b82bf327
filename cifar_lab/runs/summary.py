"""The keys of summary.json that hold results, and how they relate to metrics.csv."""

import math
import re
from collections.abc import Mapping

SCORES = (
    "test_accuracy", "test_accuracy_tta", "test_loss", "test_calibration_error", "test_images",
    "val_accuracy", "val_loss", "best_val_accuracy",
)  # fmt: skip
COSTS = (
    "total_seconds", "epoch_seconds", "images_per_second", "peak_memory_bytes", "activation_bytes",
)  # fmt: skip
"""`epoch_seconds` is worked out when a summary is read."""
FIGURES = (*SCORES, "steps", "planned_steps", "parameters", "flops", *COSTS)
"""What every run can be compared on. Its own metrics add `test_NAME` and `val_NAME`."""
UNKNOWN_AT_THE_START = (
    *SCORES, "best_step", "skipped_steps", "train_seconds",
    *(cost for cost in COSTS if cost != "epoch_seconds"), "stopped_early", "error",
)  # fmt: skip


def is_figure(key: str) -> bool:
    return key in FIGURES or key.startswith(("test_", "val_"))


def summary_entries(values: Mapping[str, float], split: str) -> dict[str, float | None]:
    """Logged values under their keys: `val/top5`, `val_top5` and `top5` all become `val_top5`."""
    return {
        f"{split}_{re.sub(f'^{split}[/_]', '', name)}": value if math.isfinite(value) else None
        for name, value in values.items()
    }


def is_share(name: str) -> bool:
    """Whether a figure is shown as a percentage."""
    return name.endswith(("accuracy", "accuracy_tta", "calibration_error"))


def lower_is_better(name: str) -> bool:
    return name.endswith(("loss", "error", "seconds", "bytes"))
