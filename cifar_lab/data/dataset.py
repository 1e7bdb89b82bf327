"""A data set in memory, in an order that does not depend on the layout it was read from."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.hardware.host_memory import host_memory
from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.ordering import content_order, reorder_in_place, stratified, with_copies
from cifar_lab.data.seen import NOTHING, Seen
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
_WHOLE_CIFAR100 = {
    "train": "37a2b72bd30f9438ff20798c661450f58f138c034f556846cd744a56bbb09967",
    "test": "b9ad4d741ee82873becf8846c246715e789a57766586a9677a8bbe26c8b30279",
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
    names: NDArray[np.bytes_] | None = None
    """The paths below the data's root."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def index(self) -> NDArray[np.int64]:
        """Each image's position in the order of the files that it was read from."""
        return np.arange(len(self)) if self.positions is None else self.positions

    def __getitem__(self, rows: slice) -> "Split":
        return self._with_rows(self.images[rows], rows)

    def reordered(self, order: NDArray[np.int64]) -> "Split":
        """It takes over the images' memory, so this split is of no use afterwards."""
        reorder_in_place(self.images, order)
        return self._with_rows(self.images, order)

    def identified(self, origin: object) -> "Split":
        """With the digests and, for files, the names that its images are known by."""
        digests, names = self.digests, None
        if digests is None:
            digests = np.fromiter(map(digest_of, self.images), np.uint64, len(self))
        if self.paths is not None:
            root = Path(str(origin))
            prefix = os.fsencode(root if root.is_dir() else root.parent) + os.sep.encode()
            names = np.array([path.removeprefix(prefix) for path in self.paths.tolist()])
        images = np.require(self.images, None, ("C", "W"))
        return replace(self, images=images, digests=digests, names=names)

    @property
    def contents(self) -> NDArray[np.uint64]:
        """The digests of a split that is `identified`. Exact copies have the same."""
        assert self.digests is not None
        return self.digests

    def _with_rows(self, images: NDArray[np.uint8], rows: slice | NDArray[np.int64]) -> "Split":
        parts = vars(self) | {"images": None, "positions": self.index}
        taken = {name: values[rows] for name, values in parts.items() if values is not None}
        return Split(images, **taken)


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
    file_rows: NDArray[np.int64] | None = None
    """Where those files hold others too: the row in them of each training image, by its index."""
    is_divided: bool = False
    """Whether the test images were held out here, and not given."""
    is_published: bool = False
    """CIFAR-10, CIFAR-100 and the shapes, whose splits stay as they are, with any copies."""
    keeps_copies: bool = False
    """Whether it is ordered and split by position alone: those three, and a stored run's data."""
    seen: Seen = NOTHING
    """What the run's starting weights were trained on."""

    @property
    def description(self) -> str:
        if self.origin is None:
            return "synthetic shapes (not CIFAR-10)"
        if self.fingerprint == _WHOLE_CIFAR10:
            return "CIFAR-10"
        family = family_of(self.classes)
        if family == "cifar100":
            return "CIFAR-100" if self.is_published else "a part of CIFAR-100"
        if family == "cifar10":
            return "images of CIFAR-10's classes (not the whole CIFAR-10)"
        return f"images of {len(self.classes)} classes (not CIFAR-10)"

    @property
    def nbytes(self) -> int:
        return self.train.images.nbytes + self.test.images.nbytes

    @cached_property
    def test_set(self) -> str:
        """The same for the same test images and labels, at any size that they are brought to."""
        if self.keeps_copies:
            return self.fingerprint["test"]
        both = np.stack([self.test.contents, self.test.labels.astype(np.uint64)])
        return hashlib.sha256(both.astype("<u8").data).hexdigest()

    def in_index_order(self) -> "Dataset":
        """For users: the training images stand at their indices. It takes over the memory."""
        return replace(self, train=self.train.reordered(self.train.index.argsort()))

    def record(self) -> dict[str, Any]:
        """What summaries and checkpoints say about the data."""
        return {
            "description": self.description,
            "origin": self.origin,
            "classes": list(self.classes),
            "fingerprint": self.fingerprint,
            "test_set": self.test_set,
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


def make_dataset(
    contents: Contents, origin: str | None, config: DataConfig | None = None, seen: Seen = NOTHING
) -> Dataset:
    """It takes over the memory of the contents. Without a test set, it holds a part out as one."""
    classes, notices, config = contents.classes, contents.notices, config or DataConfig()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise CifarLabError(
            f"{origin} has {len(classes):,} classes; from 2 to {MAX_CLASSES:,} are needed."
        )
    splits = [split for split in (contents.train, contents.test) if split is not None]
    if not all(splits):
        raise CifarLabError(f"{origin} has a split with no images. Get a complete copy.")
    splits = [split.identified(origin) for split in splits]
    source_count = contents.source_count or len(splits[0])
    if is_divided := len(splits) == 1:
        splits, notice = _divided(splits[0], config, NOTHING if config.allow_seen else seen)
        notices += (notice,)

    orders, digests = zip(
        *(content_order(split.images, split.labels, len(classes)) for split in splits), strict=True
    )
    fingerprint = dict(zip(("train", "test"), digests, strict=True))
    if fingerprint == _WHOLE_CIFAR10 and classes == tuple("0123456789"):
        classes = CIFAR10_CLASSES
    is_published = (
        origin is None
        or fingerprint in (_WHOLE_CIFAR10, _WHOLE_CIFAR100)
        or (family_of(classes), *map(len, splits)) == ("cifar100", 50_000, 10_000)
    )
    if not (keeps_copies := is_published or config.rules == 2):
        # As good as random, and no image's place depends on the size or on the other images.
        orders = tuple(np.lexsort((split.labels, split.contents)) for split in splits)
    train, test = (split.reordered(order) for split, order in zip(splits, orders, strict=True))
    file_rows = None
    if len(train) < source_count and config.rules > 2:
        file_rows, indices = np.unique(train.index, return_inverse=True)
        train = replace(train, positions=indices)
    return Dataset(
        *(train, test, classes, fingerprint, origin, notices, source_count, contents.white),
        *(file_rows, is_divided, is_published, keeps_copies, seen),
    )


def _divided(whole: Split, config: DataConfig, seen: Seen) -> tuple[list[Split], str]:
    """By checksum, which is as good as at random, and the same in every layout. With a notice."""
    checksums = whole.checksums
    if checksums is None:
        checksums = np.array([zlib.crc32(image.tobytes()) for image in whole.images])
    order, is_seen = checksums.argsort(kind="stable"), seen.among(whole)
    wanted = min(max(1, round(config.test_fraction * len(whole))), len(whole) - 1)
    is_test = stratified(whole.labels[order], wanted, ~is_seen[order])
    if config.rules > 2:
        is_test = with_copies(is_test, whole.contents[order])
    if not (count := int(is_test.sum())):
        raise CifarLabError(
            f"No image is left to test on, as the starting weights were trained on "
            f"{seen.in_words(whole)}. Add new images, or set data.allow_seen=true."
        )
    if count == len(whole):
        raise CifarLabError(
            "With their copies, the test images would be all that there are. Add other images, "
            "or lower data.test_fraction."
        )
    how = "the same for every seed, with each class in proportion."
    if is_seen.any():
        how = f"only unseen ones, as the starting weights were trained on {seen.in_words(whole)}."
        how += f" Too few are left for data.test_fraction, which asks for {wanted:,}." * (
            count < wanted
        )
    whole = whole.reordered(order[is_test.argsort(kind="stable")])
    return [whole[:-count], whole[-count:]], (
        f"The data has no test set, so {count:,} of its {len(whole):,} images are held out as "
        f"one: {how}"
    )
