"""A data set in memory, in an order that does not depend on the layout it was read from."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.host_memory import host_memory
from cifar_lab.data.ordering import content_order, reorder_in_place
from cifar_lab.data.strata import stratified
from cifar_lab.errors import CifarLabError
from cifar_lab.text import format_bytes

MAX_BYTES = 32_000_000_000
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
    """(count, side, side, RGB)"""
    labels: NDArray[np.int64]
    positions: NDArray[np.int64] | None = None
    """None for images that stand as they do in the files."""
    checksums: NDArray[np.int64] | None = None
    """Of the images at their own size, for a split that does not depend on `data.image_size`."""
    paths: NDArray[np.bytes_] | None = None
    """Where each image is a file."""
    digests: NDArray[np.uint64] | None = None
    """`digest_of` each image as it was decoded; None where the stored pixels are those."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def index(self) -> NDArray[np.int64]:
        """Each image's position in the files that it was read from."""
        return np.arange(len(self)) if self.positions is None else self.positions

    def __getitem__(self, rows: slice) -> "Split":
        paths = None if self.paths is None else self.paths[rows]
        return Split(self.images[rows], self.labels[rows], self.index[rows], paths=paths)

    def reordered(self, order: NDArray[np.int64]) -> "Split":
        """It takes over the images' memory, so this split is of no use afterwards."""
        reorder_in_place(self.images, order)
        paths = None if self.paths is None else self.paths[order]
        return Split(self.images, self.labels[order], self.index[order], paths=paths)


@dataclass(frozen=True)
class Contents:
    """What a reader found, in the files' own order. Either split may be missing."""

    train: Split | None
    test: Split | None
    classes: tuple[str, ...]
    notices: tuple[str, ...] = ()
    source_count: int = 0
    """The images of the first split, counting unreadable ones; 0 if it has them all."""
    white: int | None = None
    """In image files of more than 8 bits, the value that became 255."""


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: tuple[str, ...]
    fingerprint: dict[str, str]
    origin: str | None
    """Where it was read; None for generated images."""
    notices: tuple[str, ...] = ()
    source_count: int = 0
    """The images in the files that the training images are from, with any that were left out."""
    white: int | None = None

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
            "white": self.white,
        }


def digest_of(pixels: NDArray[np.uint8]) -> int:
    """What an RGB image's content is known by, in 64 bits."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])


def family_of(classes: tuple[str, ...]) -> str | None:
    if sorted(classes) == list(CIFAR10_CLASSES):
        return "cifar10"
    return "cifar100" if len(classes) == 100 and "aquarium_fish" in classes else None


def official_name(name: str) -> str:
    return {"cra": "crab"}.get(name, name)  # a slip in Hugging Face's copy of CIFAR-100


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    return list(map(official_name, first)) == list(map(official_name, second))


def check_bytes(pixels: int, where: object) -> None:
    if pixels > (limit := min(MAX_BYTES, host_memory().total)):
        kind = "limit" if limit == MAX_BYTES else "memory"
        raise CifarLabError(
            f"The images of {where} would take {format_bytes(pixels)}, past the {kind} of "
            f"{format_bytes(limit)}. Use a part of them, or a smaller data.image_size."
        )


def make_dataset(contents: Contents, origin: str | None, test_fraction: float = 0.2) -> Dataset:
    """It takes over the memory of the contents. Without a test set, it holds a part out as one."""
    classes, notices = contents.classes, contents.notices
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise CifarLabError(
            f"{origin} has {len(classes):,} classes; from 2 to {MAX_CLASSES:,} are needed."
        )
    splits = [split for split in (contents.train, contents.test) if split is not None]
    if not all(splits):
        raise CifarLabError(f"{origin} has a split with no images. Get a complete copy.")
    source_count = contents.source_count or len(splits[0])
    if len(splits) == 1:
        splits = _divided(splits[0], test_fraction)
        notices += (
            f"The data has no test set, so {len(splits[1]):,} of its {source_count:,} images are "
            "held out as one: the same for every seed, with each class in proportion.",
        )
    (train, train_digest), (test, test_digest) = (in_content_order(s, len(classes)) for s in splits)
    fingerprint = {"train": train_digest, "test": test_digest}
    if fingerprint == _WHOLE_CIFAR10 and classes == tuple("0123456789"):
        classes = CIFAR10_CLASSES
    return Dataset(train, test, classes, fingerprint, origin, notices, source_count, contents.white)


def in_content_order(split: Split, classes: int) -> tuple[Split, str]:
    """With the fingerprint. It takes over the split's memory."""
    own = replace(split, images=np.require(split.images, None, ("C", "W")))
    order, digest = content_order(own.images, own.labels, classes)
    return own.reordered(order), digest


def _divided(whole: Split, test_fraction: float) -> list[Split]:
    """By checksum, which is as good as at random, and the same in every layout."""
    checksums = whole.checksums
    if checksums is None:
        checksums = np.array([zlib.crc32(image.tobytes()) for image in whole.images])
    order = checksums.argsort(kind="stable")
    count = min(max(1, round(test_fraction * len(whole))), len(whole) - 1)
    is_test = stratified(whole.labels[order], count)
    whole = whole.reordered(order[is_test.argsort(kind="stable")])
    return [whole[:-count], whole[-count:]]
