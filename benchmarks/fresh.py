"""One run in a process of its own, so that its memory and speed owe nothing to earlier ones."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]


def summary_of(*overrides: str, source: Path | None = None) -> dict[str, Any]:
    """`source` is a folder with another copy of cifar_lab, which `python -m` then finds first."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cifar_lab.train", *overrides, f"hydra.run.dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=source)
        return json.loads(Path(folder, "summary.json").read_text())


def speed_of(*overrides: str, source: Path | None = None) -> float:
    return summary_of(*overrides, source=source)["images_per_second"]


@contextmanager
def unpacked(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)
