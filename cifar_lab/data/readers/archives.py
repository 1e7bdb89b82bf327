"""Batch files from a folder or an archive. Archives are read in memory, and never extracted."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from cifar_lab.data.dataset import Contents, check_bytes
from cifar_lab.data.readers.batches import (
    BATCH_FILES,
    File,
    Layout,
    layout_of,
    read_batches,
)
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.names import by_plain_name, entries, is_litter, plain_name
from cifar_lab.data.readers.source import Options, Source
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading

_ENDINGS = (".tar.gz", ".tgz", ".tar", ".zip", "_archive")  # the last is Keras's
_Member = tuple[str, int, Callable[[], bytes]]
_DAMAGE = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
    EOFError, OSError, ValueError, RuntimeError,
)  # fmt: skip


def find_batches(folder: Path, options: Options) -> list[Source]:
    names = [plain_name(path.name) for path in entries(folder) if path.is_file()]
    if (layout := layout_of(names, options.test_only)) is None:
        return []
    read = partial(_read_folder, folder, layout, options.test_only)
    return [Source("binary" if layout.binary else "python", folder, read, layout.family)]


def find_archives(folder: Path, options: Options) -> list[Source]:
    named = ((plain_name(path.name), path) for path in entries(folder))
    return [
        archive_source(path, options, "cifar100" if "100" in name else "cifar10")
        for name, path in named
        if "cifar" in name and name.endswith(_ENDINGS) and path.is_file()
    ]


def archive_source(path: Path, options: Options, family: str | None = None) -> Source:
    decode = partial(_read_archive, path, options.test_only)
    return Source("archive", path, partial(cached, path, [path], decode, options.test_only), family)


def _read_folder(folder: Path, layout: Layout, test_only: bool) -> Contents:
    paths = by_plain_name([p for p in entries(folder) if plain_name(p.name) in layout.files])
    files = {}
    for name, path in paths.items():
        with reading(path):
            files[name] = File(str(path), path.stat().st_size, partial(_content, path))
    check_bytes(sum(file.size for file in files.values()), folder)
    return read_batches(layout, files, folder, test_only)


def _content(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _read_archive(path: Path, test_only: bool) -> Contents:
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
                files[name] = File(f"{member} in {path}", size, [read()].pop)
    except _DAMAGE as error:
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise CifarLabError(
            f"{path} is not a whole tar or zip archive: {cause}. Delete it and get a fresh copy."
        ) from error
    layout = layout_of(files, test_only)
    if layout is None:
        raise CifarLabError(f"{path} holds no CIFAR batches. If it holds images, extract it first.")
    return read_batches(layout, files, path, test_only)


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
