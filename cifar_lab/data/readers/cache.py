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

from cifar_lab.data.dataset import Contents, Split
from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, reading, writing_atomically

_DECODER_VERSION = 4  # raise it when the same files would decode to other contents
_SPLITS, _PARTS = ("train", "test"), [part.name for part in fields(Split)]


def cached(
    source: Path, files: Sequence[Path], decode: Callable[[], Contents], how: object
) -> Contents:
    """`how` is whatever else the decoding depends on."""
    name = hashlib.sha256(os.fsencode(source.resolve()) + ascii(how).encode()).hexdigest()[:24]
    entry = cache_folder() / "decoded" / f"{name}.npz"
    signature = _signature(files)
    # A missing, stale or damaged entry is simply made again.
    with (
        suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile),
        entry.open("rb") as stream,
        np.load(stream) as saved,
    ):
        header = json.loads(saved["header"].item())
        if header["signature"] == signature:
            train, test = (_saved_split(saved, split) for split in _SPLITS)
            classes, notices = tuple(header["classes"]), tuple(header["notices"])
            return Contents(train, test, classes, notices, header["source_count"])

    contents = decode()
    header = {"signature": signature, "classes": contents.classes, "notices": contents.notices}
    header["source_count"] = contents.source_count
    arrays: dict[str, Any] = {
        f"{split}_{part}": values
        for split in _SPLITS
        for part in _PARTS
        if (values := getattr(getattr(contents, split), part, None)) is not None
    }
    try:
        with writing_atomically(entry) as file:
            np.savez(file, header=json.dumps(header), **arrays)
    except CifarLabError as error:
        notice = f"The decoded images are not cached; $CIFAR_LAB_CACHE moves the cache. {error}"
        return replace(contents, notices=(*contents.notices, notice))
    return contents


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
