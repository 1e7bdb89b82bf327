"""CIFAR's own layouts: batches as pickles or as binary records, for 10 or 100 classes."""

import codecs
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cifar_lab.data.dataset import (
    CIFAR10_CLASSES,
    IMAGE_BYTES,
    MAX_IMAGES,
    SIDE,
    Contents,
    Split,
    check_size,
)
from cifar_lab.data.readers.names import plain_name
from cifar_lab.data.readers.pickles import load_dictionary
from cifar_lab.errors import CifarLabError

# A pickled batch spends about 60 bytes an image on its label and its file name.
_BYTES_PER_IMAGE = IMAGE_BYTES + 64


class File(NamedTuple):
    place: str
    content: bytes


@dataclass(frozen=True)
class Layout:
    family: str
    binary: bool
    train: tuple[str, ...]
    test: str
    names: str

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test, self.names)


_FIVE = tuple(f"data_batch_{number}" for number in range(1, 6))
LAYOUTS = (
    Layout("cifar10", False, _FIVE, "test_batch", "batches.meta"),
    Layout("cifar10", True, tuple(f"{n}.bin" for n in _FIVE), "test_batch.bin", "batches.meta.txt"),
    Layout("cifar100", False, ("train",), "test", "meta"),
    Layout("cifar100", True, ("train.bin",), "test.bin", "fine_label_names.txt"),
)
BATCH_FILES = {name for layout in LAYOUTS for name in layout.files}


def layout_of(file_names: Collection[str]) -> Layout | None:
    """The layout of which these files are at least a part; a complete one if there is one."""
    present = {
        layout: [name in file_names for name in (*layout.train, layout.test)] for layout in LAYOUTS
    }
    begun = [layout for layout in LAYOUTS if any(present[layout][:-1])]
    return max(begun, key=lambda layout: all(present[layout]), default=None)


def check_bytes(total: int, where: object) -> None:
    if total > MAX_IMAGES * _BYTES_PER_IMAGE:
        check_size(total // IMAGE_BYTES, where)


def read_batches(layout: Layout, files: Mapping[str, File], where: object) -> Contents:
    missing = [name for name in (*layout.train, layout.test) if name not in files]
    if missing:
        raise CifarLabError(f"{where} lacks {', '.join(missing)}. Get a complete copy.")
    classes = _class_names(layout, files.get(layout.names), where)
    *parts, test = (_batch(layout, files[n], len(classes)) for n in (*layout.train, layout.test))
    sizes = [len(part) for part in parts]
    check_size(sum(sizes) + len(test), where)
    notices: tuple[str, ...] = ()
    if max(sizes) - min(sizes) > len(sizes):  # a binary batch may be cut between two records
        short = files[layout.train[sizes.index(min(sizes))]].place
        notices = (f"{short} has {min(sizes):,} images, and another batch has {max(sizes):,}.",)
    train = Split(
        np.concatenate([part.images for part in parts]),
        np.concatenate([part.labels for part in parts]),
    )
    return Contents(train, test, classes, notices)


def _batch(layout: Layout, file: File, class_count: int) -> Split:
    try:
        rows, labels = (_binary_rows if layout.binary else _pickled_rows)(layout, file.content)
        wrong = np.flatnonzero((labels < 0) | (labels >= class_count))
        if len(wrong):
            raise ValueError(
                f"image {wrong[0]} has the label {labels[wrong[0]]}, outside 0 to {class_count - 1}"
            )
    except ValueError as error:
        raise _damaged(file, error) from error
    return Split(rows.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1), labels.astype(np.int64))


def _binary_rows(layout: Layout, content: bytes) -> tuple[Any, Any]:
    label_bytes = 2 if layout.family == "cifar100" else 1  # the coarse label, then the fine one
    size = label_bytes + IMAGE_BYTES
    if not content or len(content) % size:
        raise ValueError(f"its {len(content):,} bytes are not whole records of {size:,} bytes")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _pickled_rows(layout: Layout, content: bytes) -> tuple[Any, Any]:
    batch = load_dictionary(content)
    rows, labels = batch.get("data"), batch.get("fine_labels", batch.get("labels"))
    if not isinstance(rows, np.ndarray) or (rows.dtype, rows.shape[1:]) != ("u1", (IMAGE_BYTES,)):
        raise ValueError(f"its data is not rows of {IMAGE_BYTES:,} bytes")
    if isinstance(labels, np.ndarray):
        labels = labels.tolist()
    if not isinstance(labels, list):
        raise ValueError("it has no labels")
    if len(labels) != len(rows) or any(type(n) is not int or abs(n) >= 2**63 for n in labels):
        raise ValueError(f"its labels are not {len(rows):,} whole numbers, one for each image")
    return rows, np.array(labels, np.int64)


def _class_names(layout: Layout, file: File | None, where: object) -> tuple[str, ...]:
    if file is None:
        if layout.family == "cifar10":
            return CIFAR10_CLASSES
        raise CifarLabError(f"{where} lacks {layout.names}, the class names. Get a complete copy.")
    try:
        if layout.binary:
            wide = file.content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            lines = file.content.decode("utf-16" if wide else "utf-8-sig").splitlines()
            listed: Any = [line for line in lines if line.strip()]
        else:
            meta = load_dictionary(file.content)
            listed = meta.get("fine_label_names", meta.get("label_names"))
        if not isinstance(listed, list) or not all(isinstance(n, str | bytes) for n in listed):
            raise ValueError("it lists no class names")
        names = tuple(plain_name(n.decode() if isinstance(n, bytes) else n) for n in listed)
        if not names or len(set(names)) < len(names):
            raise ValueError("its class names are missing or repeated")
    except ValueError as error:
        raise _damaged(file, error) from error
    return names


def _damaged(file: File, error: Exception) -> CifarLabError:
    return CifarLabError(f"{file.place} is damaged or cut short: {error}. Get a fresh copy.")
