"""Batch files from a folder or an archive. Archives are read in memory, and never extracted."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.batches import (
    BATCH_FILES,
    File,
    Layout,
    check_bytes,
    layout_of,
    read_batches,
)
from cifar_lab.data.readers.names import by_plain_name, entries, is_litter, plain_name, reading
from cifar_lab.errors import CifarLabError

ARCHIVE_ENDINGS = (".tar.gz", ".tgz", ".tar", ".zip")
_Member = tuple[str, int, Callable[[], bytes]]
_DAMAGE = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
    EOFError, OSError, ValueError, RuntimeError,
)  # fmt: skip


def read_batch_folder(folder: Path, layout: Layout) -> Contents:
    paths = by_plain_name([p for p in entries(folder) if plain_name(p.name) in layout.files])
    files, total = {}, 0
    for path in paths.values():
        with reading(path):
            total += path.stat().st_size
    check_bytes(total, folder)
    for name, path in paths.items():
        with reading(path):
            files[name] = File(str(path), path.read_bytes())
    return read_batches(layout, files, folder)


def read_archive(path: Path) -> Contents:
    files: dict[str, File] = {}
    total = 0
    try:
        for member, size, read in _zipped(path) if _is_zip(path) else _tarred(path):
            parts = [part for part in PurePosixPath(member).parts if part != ".."]
            if not parts or any(map(is_litter, parts)):
                continue
            name = plain_name(parts[-1])
            if name in files:
                raise CifarLabError(f"{path} holds {name} twice. Extract the copy that you want.")
            if name in BATCH_FILES:
                total += size
                check_bytes(total, path)
                files[name] = File(f"{member} in {path}", read())
    except _DAMAGE as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise CifarLabError(
            f"{path} is not a whole tar or zip archive: {cause}. Delete it and get a fresh copy."
        ) from error
    layout = layout_of(files)
    if layout is None:
        raise CifarLabError(f"{path} holds no CIFAR batches. If it holds images, extract it first.")
    return read_batches(layout, files, path)


def _is_zip(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(2) == b"PK"


def _zipped(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                yield info.filename, info.file_size, partial(archive.read, info)


def _tarred(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            if info.isfile() and (stream := archive.extractfile(info)):
                yield info.name, info.size, stream.read
        # gzip checks its checksum only at the very end, which tarfile does not read up to.
        while archive.fileobj and archive.fileobj.read(1 << 20):
            pass
