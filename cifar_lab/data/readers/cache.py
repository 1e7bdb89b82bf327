"""Decoded copies of slow layouts, each valid for as long as its files are unchanged."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cifar_lab.data.dataset import Contents, Split
from cifar_lab.data.readers.names import reading
from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, write_atomically

_DECODER_VERSION = 1  # raise it when the same files would decode to other contents


def cached(source: Path, files: Sequence[Path], decode: Callable[[], Contents]) -> Contents:
    name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:24]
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
            train, test = (Split(saved[s], saved[f"{s}_labels"]) for s in ("train", "test"))
            return Contents(train, test, tuple(header["classes"]), tuple(header["notices"]))

    contents = decode()
    header = {"signature": signature, "classes": contents.classes, "notices": contents.notices}
    packed = io.BytesIO()
    np.savez(
        packed,
        header=json.dumps(header),
        train=contents.train.images,
        train_labels=contents.train.labels,
        test=contents.test.images,
        test_labels=contents.test.labels,
    )
    try:
        write_atomically(entry, packed.getbuffer())
    except CifarLabError as error:
        notice = f"The decoded images are not cached; $CIFAR_LAB_CACHE moves the cache. {error}"
        return replace(contents, notices=(*contents.notices, notice))
    return contents


def _signature(files: Sequence[Path]) -> str:
    digest = hashlib.sha256(bytes([_DECODER_VERSION]))
    for path in files:
        with reading(path):
            stat = path.stat()
        # The change time also moves when a tool rewrites a file and restores its date.
        digest.update(ascii((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()
