"""Decoded copies of slow layouts, each valid for as long as its files are unchanged."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock

from cifar_lab.data.dataset import Contents, Split
from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, reading, remove_staged_files, writing, writing_atomically

_DECODER_VERSION = 6  # raise it when the same files would decode to other contents
_PATIENCE = 120  # seconds to wait for another writer
_UNUSABLE = (
    OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, CifarLabError,
)  # fmt: skip
_SPLITS, _PARTS = ("train", "test"), [part.name for part in fields(Split)]


def cached(
    source: Path,
    files: Sequence[Path],
    decode: Callable[[], Contents],
    how: object,
    further: Sequence[Path] = (),
) -> Contents:
    """`how` is whatever else the decoding depends on. `decode` may add files to `further`."""
    name = hashlib.sha256(os.fsencode(source.resolve()) + ascii(how).encode()).hexdigest()[:24]
    entry = cache_folder() / "decoded" / f"{name}.npz"
    signature = _signature(files)
    if any(entry.parent.glob(".*.staged")):  # a writer holds the lock, unless it was killed
        with suppress(OSError, NotImplementedError), _lock(timeout=0):
            remove_staged_files(entry.parent)
    # A missing, stale or damaged entry is simply made again.
    with (
        suppress(*_UNUSABLE),
        entry.open("rb") as stream,
        np.load(stream) as saved,
    ):
        header = json.loads(saved["header"].item())
        names, stamp = header["further"]
        if header["signature"] == signature and stamp == _signature([*map(Path, names)]):
            train, test = (_saved_split(saved, split) for split in _SPLITS)
            classes, notices = tuple(header["classes"]), tuple(header["notices"])
            return Contents(train, test, classes, notices, header["source_count"], header["white"])

    contents = decode()
    header = {"signature": signature, "classes": contents.classes, "notices": contents.notices}
    header |= {"source_count": contents.source_count, "white": contents.white}
    header["further"] = [*map(str, further)], _signature(further)
    arrays: dict[str, Any] = {
        f"{split}_{part}": values
        for split in _SPLITS
        for part in _PARTS
        if (values := getattr(getattr(contents, split), part, None)) is not None
    }
    try:
        with writing(entry), _lock(timeout=_PATIENCE), writing_atomically(entry) as file:
            np.savez(file, header=json.dumps(header), **arrays)
    except (CifarLabError, NotImplementedError) as error:
        notice = f"The decoded images are not cached; $CIFAR_LAB_CACHE moves the cache. {error}"
        return replace(contents, notices=(*contents.notices, notice))
    return contents


def _lock(timeout: float) -> BaseFileLock:
    return FileLock(cache_folder() / "decoded.lock", timeout)


def _saved_split(saved: Any, split: str) -> Split | None:
    parts = [saved.get(f"{split}_{part}") for part in _PARTS]
    return None if parts[0] is None else Split(*parts)


def _signature(files: Sequence[Path]) -> str:
    digest = hashlib.sha256(bytes([_DECODER_VERSION]))
    for path in files:
        with reading(path):
            stat = path.stat()
        # The change time also moves when a tool rewrites a file and restores its date.
        digest.update(ascii((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()
