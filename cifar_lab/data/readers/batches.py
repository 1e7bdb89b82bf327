"""CIFAR's own layouts: batches as pickles or as binary records, for 10 or 100 classes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cifar_lab.config.schema.data import SIDE
from cifar_lab.data.dataset import CIFAR10_CLASSES, Contents, Split
from cifar_lab.data.readers.names import plain_name
from cifar_lab.data.readers.pickles import load_dictionary
from cifar_lab.errors import CifarLabError

IMAGE_BYTES = SIDE * SIDE * 3


class File(NamedTuple):
    place: str
    size: int
    read: Callable[[], bytes]
    """It is called once, so that no more than one batch is in memory twice."""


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


def layout_of(file_names: Collection[str], test_only: bool = False) -> Layout | None:
    """The layout of which these files are at least a part; a complete one if there is one."""
    present = {
        layout: [name in file_names for name in (*layout.train, layout.test)] for layout in LAYOUTS
    }
    begun = [x for x in LAYOUTS if any(present[x] if test_only else present[x][:-1])]
    return max(begun, key=lambda layout: all(present[layout]), default=None)


def read_batches(
    layout: Layout, files: Mapping[str, File], where: object, test_only: bool = False
) -> Contents:
    train = () if test_only else layout.train
    if missing := [name for name in (*train, layout.test) if name not in files]:
        raise CifarLabError(f"{where} lacks {', '.join(missing)}. Get a complete copy.")
    classes = _class_names(layout, files.get(layout.names), where)
    test, _ = _joined(layout, [files[layout.test]], len(classes))
    if test_only:
        return Contents(None, test, classes)
    joined, sizes = _joined(layout, [files[name] for name in train], len(classes))
    notices: tuple[str, ...] = ()
    if max(sizes) - min(sizes) > len(sizes):  # a binary batch may be cut between two records
        short = files[train[sizes.index(min(sizes))]].place
        notices = (f"{short} has {min(sizes):,} images, and another batch has {max(sizes):,}.",)
    return Contents(joined, test, classes, notices)


def _joined(layout: Layout, files: list[File], class_count: int) -> tuple[Split, list[int]]:
    # The files' sizes give an upper bound, and pages that stay untouched cost nothing.
    images = np.empty((sum(file.size for file in files) // IMAGE_BYTES, SIDE, SIDE, 3), np.uint8)
    labels: list[Any] = []
    for file in files:
        batch, filled = _batch(layout, file, class_count), sum(map(len, labels))
        for channel in range(3):  # NumPy is several times quicker this way
            images[filled : filled + len(batch), ..., channel] = batch.images[..., channel]
        labels.append(batch.labels)
        del batch
    whole = np.concatenate(labels)
    return Split(images[: len(whole)], whole), list(map(len, labels))


def _batch(layout: Layout, file: File, class_count: int) -> Split:
    try:
        rows, labels = (_binary_rows if layout.binary else _pickled_rows)(layout, file.read())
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
    content = file.read()
    try:
        if layout.binary:
            lines = content.decode("utf-8-sig").splitlines()
            listed: Any = [line for line in lines if line.strip()]
        else:
            meta = load_dictionary(content)
            listed = meta.get("fine_label_names", meta.get("label_names"))
        if not isinstance(listed, list) or not all(isinstance(n, str | bytes) for n in listed):
            raise ValueError("it lists no class names")
        names = tuple(plain_name(n.decode() if isinstance(n, bytes) else n) for n in listed)
        if not names or len(set(names)) < len(names):
            raise ValueError("its class names are missing or repeated")
    except UnicodeError:
        raise CifarLabError(f"{file.place} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise _damaged(file, error) from error
    return names


def _damaged(file: File, error: Exception) -> CifarLabError:
    return CifarLabError(f"{file.place} is damaged or cut short: {error}. Get a fresh copy.")
