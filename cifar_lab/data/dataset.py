"""A data set in memory, and the digests and fingerprints that its images are known by."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.hardware.host import host_memory
from cifar_lab.data.file_names import plain_name
from cifar_lab.data.seen import NOTHING, Seen
from cifar_lab.errors import CifarLabError
from cifar_lab.text import format_bytes

MAX_BYTES = 32_000_000_000
MAX_CLASSES = 10_000
CIFAR10_CLASSES = (
    "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck",
)  # fmt: skip
WHOLE_CIFAR10 = {
    "train": "72083841cd0fa633f09b24c0833cf6d6a1809caff400317117334e0aa6b0ed46",
    "test": "f1bbb931260cda782c84c1948c82d910e2c193cb1d56756293f445027090946b",
}
WHOLE_CIFAR100 = {
    "train": "37a2b72bd30f9438ff20798c661450f58f138c034f556846cd744a56bbb09967",
    "test": "b9ad4d741ee82873becf8846c246715e789a57766586a9677a8bbe26c8b30279",
}
_PIECE_BYTES = 2**22


@dataclass(frozen=True)
class Split:
    images: NDArray[np.uint8]
    """(count, side, side, RGB)"""
    labels: NDArray[np.int64]
    positions: NDArray[np.int64] | None = None
    """See `index`. None for images that stand as they do in the files."""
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
        """Each image's position in the order of the files. Settings and batches count by it."""
        return np.arange(len(self)) if self.positions is None else self.positions

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Split":
        return self._with_rows(self.images[rows], rows)

    def reordered(self, order: NDArray[np.int64]) -> "Split":
        """It takes over the images' memory, so this split is of no use afterwards."""
        _reorder_in_place(self.images, order)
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

    @property
    def root_name(self) -> str:
        """The plain name of the folder at which `names` start."""
        assert self.paths is not None
        assert self.names is not None
        return plain_name(Path(os.fsdecode(self.paths[0].removesuffix(self.names[0]))).name)

    def _with_rows(self, images: NDArray[np.uint8], rows: slice | NDArray[np.int64]) -> "Split":
        parts: dict[str, Any] = vars(self) | {"images": None, "positions": self.index}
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
    """Its images stand in an order that does not depend on the layout they were read from."""

    train: Split
    """All images outside the test set. A `Selection` says which of them a run uses."""
    test: Split
    classes: tuple[str, ...]
    fingerprint: dict[str, str]
    origin: str | None
    """Where it was read; None for generated images."""
    notices: tuple[str, ...] = ()
    source_count: int = 0
    """The images in the files that the training images are from, with any that were left out."""
    white: int | None = None
    """In image files of more than 8 bits, the value that became 255."""
    file_rows: NDArray[np.int64] | None = None
    """Where the files hold others too: the row in them of each training image, by its index."""
    is_divided: bool = False
    """Whether the test images were held out here, and not given."""
    is_published: bool = False
    """CIFAR-10, CIFAR-100 and the shapes, whose splits stay as they are, with any copies."""
    keeps_copies: bool = False
    """Whether it is ordered and split by position alone: those three, and a stored run's data."""
    seen: Seen = NOTHING
    """What the run's starting weights and teachers were trained on."""

    @property
    def description(self) -> str:
        if self.origin is None:
            return "synthetic shapes (not CIFAR-10)"
        if self.fingerprint == WHOLE_CIFAR10:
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


def family_of(classes: tuple[str, ...]) -> str | None:
    if sorted(classes) == list(CIFAR10_CLASSES):
        return "cifar10"
    return "cifar100" if len(classes) == 100 and "aquarium_fish" in classes else None


def official_name(name: str) -> str:
    return {"cra": "crab"}.get(name, name)  # a slip in Hugging Face's copy of CIFAR-100


def check_bytes(pixels: int, where: object) -> None:
    if pixels > (limit := min(MAX_BYTES, host_memory().total)):
        kind = "limit" if limit == MAX_BYTES else "memory"
        raise CifarLabError(
            f"The images of {where} would take {format_bytes(pixels)}, past the {kind} of "
            f"{format_bytes(limit)}. Use a part of them, or a smaller data.image_size."
        )


def digest_of(pixels: NDArray[np.uint8]) -> int:
    """What an RGB image's content is known by, in 64 bits."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:8])


def content_order(
    images: NDArray[np.uint8], labels: NDArray[np.int64], classes: int
) -> tuple[NDArray[np.int64], str]:
    """Sort the records, hash them, and shuffle them so that any prefix is a fair sample.

    A record is a label and then the red, green and blue planes, as in CIFAR's binary files.
    """
    count, side = images.shape[:2]
    prefixes = labels.astype(">u1" if classes <= 256 else ">u2")
    planes = images.reshape(count, 3, side, side)  # the same memory
    _transpose_in_place(images, planes, (0, 3, 1, 2))
    order = planes.reshape(count, -1).view(f"V{3 * side * side}").ravel().argsort(kind="stable")
    order = order[labels[order].argsort(kind="stable")]
    digest = hashlib.sha256()
    for index in order:
        digest.update(prefixes[index : index + 1].data)
        digest.update(planes[index])
    _transpose_in_place(planes, images, (0, 2, 3, 1))
    return order[np.random.RandomState(0).permutation(count)], digest.hexdigest()


def _reorder_in_place(images: NDArray[np.uint8], order: NDArray[np.int64]) -> None:
    """As `images[:] = images[order]`, along the cycles of the permutation."""
    sources = order.tolist()
    for start in range(len(sources)):
        if sources[start] == start:
            continue
        first, place = images[start].copy(), start
        while (source := sources[place]) != start:
            images[place], sources[place], place = images[source], place, source
        images[place], sources[place] = first, place


def _transpose_in_place(
    source: NDArray[np.uint8], target: NDArray[np.uint8], axes: tuple[int, ...]
) -> None:
    rows = _PIECE_BYTES // source[0].nbytes
    for start in range(0, len(source), rows):
        piece = source[start : start + rows].copy().transpose(axes)
        if axes[-1] == 1:  # channel by channel, NumPy is several times quicker
            for channel in range(3):
                target[start : start + rows, ..., channel] = piece[..., channel]
        else:
            target[start : start + rows] = piece
