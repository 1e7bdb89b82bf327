"""metrics.csv: at most one row a step, appended while the run goes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from cifar_lab.files import write_atomically, writing
from cifar_lab.runs.directory import METRICS_FILE

COLUMNS = (
    "step", "epoch", "lr", "train/loss", "train/accuracy", "train/epoch_loss",
    "train/epoch_accuracy", "val/loss", "val/accuracy",
)  # fmt: skip
TEST_CURVE_COLUMNS = ("test_curve/loss", "test_curve/accuracy")
Row = dict[str, float]


class MetricsFile:
    def __init__(self, directory: Path, test_curve: bool) -> None:
        self.path = directory / METRICS_FILE
        self.columns = COLUMNS + (TEST_CURVE_COLUMNS if test_curve else ())

    def rewind(self, steps_done: int) -> None:
        """Drop the rows past a checkpoint, which the run is about to write again."""
        with writing(self.path):
            text = self.path.read_text("utf-8-sig", "replace") if self.path.exists() else ""
        whole_lines = text.split("\n")[:-1]
        kept = [
            line
            for line in whole_lines
            if (step := line.partition(",")[0]).isdecimal() and int(step) <= steps_done
        ]
        write_atomically(self.path, "\n".join([",".join(self.columns), *kept, ""]).encode())

    def append(self, rows: Iterable[Mapping[str, float]], sync: bool = False) -> None:
        """`sync` before a checkpoint, so that no power cut keeps it and loses its rows."""
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            for row in rows:
                file.write(",".join(repr(row[c]) if c in row else "" for c in self.columns) + "\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())
