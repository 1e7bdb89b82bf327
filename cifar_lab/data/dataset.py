"""A data set in memory, in an order that does not depend on the layout it was read from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.schema import SIDE
from cifar_lab.errors import CifarLabError

IMAGE_BYTES = SIDE * SIDE * 3
MAX_IMAGES = 1_000_000
MAX_CLASSES = 10_000
CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
_WHOLE_CIFAR10 = {
    "train": "72083841cd0fa633f09b24c0833cf6d6a1809caff400317117334e0aa6b0ed46",
    "test": "f1bbb931260cda782c84c1948c82d910e2c193cb1d56756293f445027090946b",
}


@dataclass(frozen=True)
class Split:
    images: NDArray[np.uint8]
    """(count, 32, 32, RGB)"""
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Contents:
    """What a reader found, in the files' own order."""

    train: Split
    test: Split
    classes: tuple[str, ...]
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: tuple[str, ...]
    fingerprint: dict[str, str]
    train_source_index: NDArray[np.int64]
    test_source_index: NDArray[np.int64]
    """Each image's position in the files that it was read from."""
    origin: str | None
    """Where it was read; None for generated images."""
    notices: tuple[str, ...] = field(default=())

    @property
    def description(self) -> str:
        if self.origin is None:
            return "synthetic shapes (not CIFAR-10)"
        if self.fingerprint == _WHOLE_CIFAR10:
            return "CIFAR-10"
        family = family_of(self.classes)
        if family == "cifar100":
            whole = (len(self.train), len(self.test)) == (50_000, 10_000)
            return "CIFAR-100" if whole else "a part of CIFAR-100"
        if family == "cifar10":
            return "images of CIFAR-10's classes (not the whole CIFAR-10)"
        return f"images of {len(self.classes)} classes (not CIFAR-10)"

    @property
    def nbytes(self) -> int:
        return self.train.images.nbytes + self.test.images.nbytes

    def record(self) -> dict[str, Any]:
        """What summaries and checkpoints say about the data."""
        return {
            "description": self.description,
            "origin": self.origin,
            "classes": list(self.classes),
            "fingerprint": self.fingerprint,
        }


def family_of(classes: tuple[str, ...]) -> str | None:
    if sorted(classes) == list(CIFAR10_CLASSES):
        return "cifar10"
    return "cifar100" if len(classes) == 100 and "aquarium_fish" in classes else None


def official_name(name: str) -> str:
    return {"cra": "crab"}.get(name, name)  # a slip in Hugging Face's copy of CIFAR-100


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    return list(map(official_name, first)) == list(map(official_name, second))


def check_size(images: int, where: object) -> None:
    if images > MAX_IMAGES:
        raise CifarLabError(
            f"{where} holds more than the limit of {MAX_IMAGES:,} images, which are all kept in "
            "memory. Use a part of it."
        )


def make_dataset(contents: Contents, origin: str | None) -> Dataset:
    for name, split in (("training", contents.train), ("test", contents.test)):
        if not len(split):
            raise CifarLabError(f"{origin} holds no {name} images. Get a complete copy.")
    if not 2 <= len(contents.classes) <= MAX_CLASSES:
        raise CifarLabError(
            f"{origin} has {len(contents.classes):,} classes; from 2 to {MAX_CLASSES:,} are needed."
        )
    label_bytes = 1 if len(contents.classes) <= 256 else 2
    train, train_order, train_digest = _canonical(contents.train, label_bytes)
    test, test_order, test_digest = _canonical(contents.test, label_bytes)
    fingerprint = {"train": train_digest, "test": test_digest}
    orders = (train_order, test_order)
    return Dataset(train, test, contents.classes, fingerprint, *orders, origin, contents.notices)


def _canonical(split: Split, label_bytes: int) -> tuple[Split, NDArray[np.int64], str]:
    """Sort by content, hash the sorted records, and shuffle so that any prefix is a fair sample."""
    records = np.empty((len(split), label_bytes + IMAGE_BYTES), np.uint8)
    records[:, :label_bytes] = split.labels.astype(f">u{label_bytes}")[:, None].view(np.uint8)
    for channel, plane in enumerate(np.split(records[:, label_bytes:], 3, axis=1)):
        plane[:] = split.images[..., channel].reshape(len(split), -1)
    order = records.view(f"V{records.shape[1]}").ravel().argsort(kind="stable")
    digest = hashlib.sha256()
    for index in order:
        digest.update(records[index])
    del records
    order = order[np.random.RandomState(0).permutation(len(order))]
    images = np.ascontiguousarray(split.images[order])
    return Split(images, split.labels[order]), order, digest.hexdigest()
