"""The files of a run directory, and who may write to them. docs/run-format.md is the contract."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from cifar_lab.config.loading.saved import CONFIG_FILE, SUMMARY_FILE
from cifar_lab.config.loading.stages import CHECKPOINTS, STEP
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically, writing
from cifar_lab.runs.migration import migrated_summary

FORMAT_VERSION = 3
METRICS_FILE = "metrics.csv"
CURVES_FILE = "curves.png"
LOG_FILE = "train.log"
ROUNDS_FILE = "rounds.json"
CODE = "code"
_LOCK_FILE = ".lock"
Weights = Literal["final", "last", "best", "averaged"]


class NewerFormatError(CifarLabError):
    """Not damage, so nothing may fall back from it or replace it."""


def checkpoint_path(directory: Path, name: str) -> Path:
    return directory / CHECKPOINTS / f"{name}.ckpt"


def holds_run(directory: Path) -> bool:
    names = (CONFIG_FILE, SUMMARY_FILE, METRICS_FILE, CHECKPOINTS)
    return any((directory / name).exists() for name in names)


def has_progress(directory: Path) -> bool:
    """Whether it has saved a state to go on from. With kept steps alone, it starts anew."""
    return any(not path.name.startswith(STEP) for path in directory.glob(f"{CHECKPOINTS}/[!.]*"))


def last_change(directory: Path) -> tuple[int, int] | None:
    """A token that differs once another process has started or advanced a run here."""
    try:
        stat = (directory / SUMMARY_FILE).stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns


def create_unique(path: Path) -> Path:
    """Create `path`, or `path`-2, -3 and so on. Only one process can create each."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            candidate = path if number == 1 else path.with_name(f"{path.name}-{number}")
            try:
                candidate.mkdir()
            except FileExistsError:
                continue
            break
    return candidate


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Be the directory's only writer. The system frees the lock when its holder dies."""
    lock = FileLock(directory / _LOCK_FILE)
    with writing(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)  # long enough for a reader that is only looking
        except Timeout:
            _take_over(lock, directory)
    try:
        yield
    finally:
        lock.release()


def _take_over(lock: BaseFileLock, directory: Path) -> None:
    """Without flock, as on some Lustre mounts, the lock is a file that outlives its holder."""
    is_marker = isinstance(lock, SoftFileLock)
    if is_marker and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":  # that was this very job
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.acquire(timeout=1)
        return
    raise CifarLabError(
        f"Another process is running in {directory}. Stop it, or choose another directory."
        + (f" If it has died, delete {lock.lock_file}." if is_marker else "")
    ) from None


def is_alive(directory: Path) -> bool:
    """Whether a process holds the directory. Where that cannot be told, assume so."""
    if not (directory / _LOCK_FILE).exists():
        return False
    try:
        with FileLock(directory / _LOCK_FILE, timeout=0):
            return False
    except OSError:  # Timeout is one
        return True


def check_version(version: object, where: Path) -> None:
    if type(version) is not int:
        raise CifarLabError(f"{where} was not written by cifar_lab. Check the path.")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{where} has format {version}, and this cifar_lab reads up to {FORMAT_VERSION}. "
            "Upgrade cifar_lab."
        )


def read_summary(directory: Path) -> dict[str, Any]:
    path = directory / SUMMARY_FILE
    try:
        summary = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CifarLabError(f"Cannot read {path}: {error}") from error
    check_version(summary.get("format_version") if isinstance(summary, dict) else None, path)
    return migrated_summary(summary, directory)


def write_summary(directory: Path, summary: dict[str, Any]) -> None:
    text = json.dumps(summary, indent=2, allow_nan=False)
    write_atomically(directory / SUMMARY_FILE, f"{text}\n".encode())


def update_summary(directory: Path, **changes: Any) -> None:
    write_summary(directory, read_summary(directory) | changes)
