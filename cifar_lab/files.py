"""Files: writes that happen whole or not at all, and failures as messages."""

import codecs
import csv
import os
import shutil
import sys
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from cifar_lab.errors import CifarLabError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike pathlib's method, this leaves an unknown user's name as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    return Path(os.environ.get("CIFAR_LAB_CACHE") or platformdirs.user_cache_dir("cifar_lab"))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CifarLabError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a forbidden folder into a message."""
    try:
        yield
    except OSError as error:
        raise CifarLabError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Free some space, or choose a folder that you may write to."
        ) from error


def load_torch_file(path: Path, peek: bool = False) -> Any:
    """Tensors and plain types alone, so no code is run. A peek reads and checks no tensor."""
    import torch

    if not peek and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # torch ignores the checksums, and would hand back flipped bits as weights.
            if any(info.CRC for info in archive.infolist()) and archive.testzip():
                raise ValueError("a checksum is wrong")
    return torch.load(path, "cpu", weights_only=True, mmap=peek)


def write_atomically(path: Path, content: bytes | memoryview, backup: Path | None = None) -> None:
    with writing_atomically(path, backup) as file:
        file.write(content)


@contextmanager
def writing_atomically(path: Path, backup: Path | None = None) -> Iterator[BinaryIO]:
    """Replace `path` in one step, optionally keeping what it held as `backup`."""
    with writing(path):
        if path.is_fifo() or path.parent == Path("/dev"):  # such as /dev/stdout, which must stay
            with path.open("wb") as file:
                yield file
            return
    staged = _staging_name(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with staged.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if backup is not None and path.exists():
                _duplicate(path, backup)
            _replace(staged, path)
            _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            staged.unlink()


@contextmanager
def writing_csv(path: Path) -> Iterator[Callable[[Iterable[object]], None]]:
    """Give a function that writes a row. The file appears, whole, at the end of the block."""
    with writing_atomically(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
        yield lambda row: writer.writerow(map(as_cell, row))


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with writing_csv(path) as write_row:
        for row in rows:
            write_row(row)


def as_cell(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe leads."""
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
    return f"'{cell}" if is_formula else cell


def remove_staged_files(folder: Path) -> None:
    """Delete what a killed writer left. The caller must be the folder's only writer."""
    for staged in folder.glob(".*.staged"):
        staged.unlink()


def _staging_name(path: Path) -> Path:
    # Beside the target, because a rename is atomic only within one file system.
    return path.with_name(f".{path.name}.{os.getpid()}.staged")


def _replace(staged: Path, target: Path) -> None:
    """Windows refuses while a reader, such as a report or a virus scanner, has the file open."""
    deadline = time.monotonic() + 10
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            staged.replace(target)
            return
        time.sleep(0.05)
    staged.replace(target)


def _duplicate(source: Path, target: Path) -> None:
    staged = _staging_name(target)
    try:
        try:
            os.link(source, staged)
        except OSError:  # some file systems have no hard links
            shutil.copyfile(source, staged)
        _replace(staged, target)
    finally:
        staged.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every platform can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
