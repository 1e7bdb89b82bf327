"""A run's numbers: the names of its summary's figures, and metrics.csv with its rows by step."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from cifar_lab.files import write_atomically, writing
from cifar_lab.runs.directory import METRICS_FILE

SCORES = (
    "test_accuracy", "test_accuracy_tta", "test_loss", "test_calibration_error", "test_images",
    "val_accuracy", "val_loss", "best_val_accuracy",
)  # fmt: skip
COSTS = (
    "total_seconds", "epoch_seconds", "images_per_second", "peak_memory_bytes", "activation_bytes",
)  # fmt: skip
"""`epoch_seconds` is worked out when a summary is read."""
FIGURES = (*SCORES, "steps", "planned_steps", "parameters", "flops", "sparsity", *COSTS)
"""What every run can be compared on. Its own metrics add `test_NAME` and `val_NAME`."""
TUNED_BY = ("val_accuracy", "best_val_accuracy", "val_loss", "val_calibration_error")
"""What a report may choose a setting's value by; the first is the default."""
UNKNOWN_AT_THE_START = (
    *SCORES, "best_step", "skipped_steps", "sparsity", "train_seconds",
    *(cost for cost in COSTS if cost != "epoch_seconds"), "stopped_early", "error",
)  # fmt: skip
COLUMNS = (
    "step", "epoch", "lr", "train/loss", "train/accuracy", "train/epoch_loss",
    "train/epoch_accuracy", "val/loss", "val/accuracy",
)  # fmt: skip
TEST_CURVE_COLUMNS = ("test_curve/loss", "test_curve/accuracy")
Row = dict[str, float]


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
    shares = ("accuracy", "accuracy_tta", "calibration_error", "auroc", "fpr95")
    return name == "sparsity" or name.endswith(shares)


def lower_is_better(name: str) -> bool:
    return name.endswith(("loss", "error", "seconds", "bytes", "fpr95"))


class MetricsFile:
    """At most one row a step. Further columns follow the fixed ones, as they first get a value."""

    def __init__(self, directory: Path, test_curve: bool) -> None:
        self.path = directory / METRICS_FILE
        self._fixed = COLUMNS + (TEST_CURVE_COLUMNS if test_curve else ())
        self._columns = list(self._fixed)

    def rewind(self, steps_done: int) -> None:
        """Drop the rows past a checkpoint, which the run is about to write again."""
        kept = [
            row
            for row in self._read()
            if row.get("step", "").isdecimal() and int(row["step"]) <= steps_done
        ]
        self._columns = list(self._fixed)
        self._widen(kept)
        self._rewrite(kept)

    def append(self, rows: Sequence[Row], sync: bool = False) -> None:
        """`sync` before a checkpoint, so that no power cut keeps it and loses its rows."""
        if self._widen(rows):
            self._rewrite(self._read())
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._as_text(rows))
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def _widen(self, rows: Iterable[Mapping[str, object]]) -> bool:
        before = len(self._columns)
        for row in rows:
            self._columns += sorted(row.keys() - self._columns)
        return len(self._columns) > before

    def _read(self) -> list[dict[str, str]]:
        with writing(self.path):
            text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        rows = csv.DictReader(text.split("\n")[:-1])  # the last line is empty, or half written
        return [{name: cell for name, cell in row.items() if name and cell} for row in rows]

    def _rewrite(self, rows: Sequence[Mapping[str, object]]) -> None:
        header = {name: name for name in self._columns}
        write_atomically(self.path, self._as_text([header, *rows]).encode())

    def _as_text(self, rows: Sequence[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
