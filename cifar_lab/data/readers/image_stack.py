"""A data set's images, gathered in one array, with a notice of all that was done to them."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cifar_lab.config.schema.data import SIDE
from cifar_lab.console import progress_bar
from cifar_lab.data.dataset import Contents, Split, check_bytes, digest_of
from cifar_lab.data.readers import Options
from cifar_lab.data.readers.class_names import are_numbers
from cifar_lab.data.readers.decoding import Decoded, as_rgb, as_square, decode, is_flat, white_of
from cifar_lab.errors import CifarLabError
from cifar_lab.text import plural

_NAMED = 10
_FEW_LEVELS = 16
Encoded = tuple[Path | BinaryIO, str, int]
"""An image's file, where that is in words, and its label."""


def gather(
    fill: Callable[["ImageStack"], None],
    count: int,
    classes: tuple[str, ...],
    options: Options,
    origin: object,
) -> Contents:
    """`fill` adds the images. It is called again if their scale turns out too small."""
    fill(stack := ImageStack(count, options, origin))
    if stack.has_two_scales:
        fill(stack := ImageStack(count, replace(options, white=stack.white), origin))
    return stack.finish(classes)


def listed(lines: Sequence[str]) -> str:
    more = [f"And {len(lines) - _NAMED:,} more."] * (len(lines) > _NAMED)
    return "".join(f"\n  {line}" for line in [*lines[:_NAMED], *more])


class ImageStack:
    """Takes the images split after split.

    Small images of one size keep it, and are enlarged batch by batch. That saves memory, and keeps
    their fingerprint and order the same at any `data.image_size`.
    """

    def __init__(self, count: int, options: Options, origin: object) -> None:
        check_bytes(count * SIDE * SIDE * 3, origin)
        self._count, self._options, self._origin = count, options, origin
        self._pixels = np.empty((0, 0, 0, 3), np.uint8)
        self._filled = self._resized = 0
        self._rows: list[tuple[int, int, int]] = []
        """Of the current split: each image's label, position and checksum."""
        self._splits: dict[str, tuple[int, list[tuple[int, int, int]]]] = {}
        self._counts: dict[str, int] = {}
        self._digests = np.empty(count, np.uint64)
        self._faults: list[str] = []
        self._blank: list[str] = []
        self._wiped = 0
        """Those of the blank images that are not blank in their files."""
        self._excess: list[float] = []
        """Of each image that is not square, the share that lies outside its central square."""
        self._clipped: list[str] = []
        self._faint: list[str] = []
        """The images of more than 8 bits of which the shared scale leaves only a few levels."""
        self._brightest: tuple[int, str] = (0, "")
        self.white: int | None = None
        self.has_two_scales = False

    def start_split(self, name: str, count: int) -> None:
        self._rows = []
        self._splits[name], self._counts[name] = (self._filled, self._rows), count

    def add(self, decoded: Decoded, label: int, position: int, place: str) -> None:
        if isinstance(decoded, np.ndarray):
            self._follow_range(white_of(decoded), place)
        image = as_rgb(decoded, self.white)
        self._make_room(image.size)
        self._resized += image.size != self._pixels.shape[1:3]
        if image.width != image.height:
            self._excess.append(1 - min(image.size) / max(image.size))
        square = as_square(image, self._pixels.shape[1], self._options.resize)
        self._pixels[self._filled] = square
        if is_flat(square):
            self._blank.append(place)
            self._wiped += not is_flat(np.asarray(decoded))
        own = square if image.size == square.shape[:2] else np.asarray(image)
        if isinstance(decoded, np.ndarray) and (span := np.ptp(own)) < _FEW_LEVELS:
            self._faint += [place] * (len(np.unique(decoded)) > 2 * (int(span) + 1))
        self._note(decoded if isinstance(decoded, np.ndarray) else own, own, label, position)

    def add_array(self, pixels: NDArray[Any], labels: list[int], position: int) -> None:
        """(count, height, width, 1 or 3) of 8 or 16 bits, from this position on."""
        if pixels.dtype != np.uint8:  # in the types that files decode to, for the same digests
            is_grey = pixels.shape[3] == 1
            deep = pixels[..., 0].astype(np.int32) if is_grey else pixels.astype(np.uint16)
            for row, values in enumerate(deep, position):
                self.add(values, labels[row - position], row, f"row {row} of {self._origin}")
            return
        self._make_room((pixels.shape[2], pixels.shape[1]))
        fits = pixels.shape[1:3] == self._pixels.shape[1:3]
        for row, image in enumerate(np.broadcast_to(pixels, (*pixels.shape[:3], 3)), position):
            if fits:
                self._pixels[self._filled] = image
                own = self._pixels[self._filled]
                self._note(own, own, labels[row - position], row)
            else:
                place = f"row {row} of {self._origin}"
                self.add(Image.fromarray(image), labels[row - position], row, place)

    def decode_split(self, sources: Iterable[Encoded], count: int, name: str) -> None:
        self.start_split(name, count)
        with progress_bar() as bar:
            tracked = bar.track(sources, count, description=f"Decoding {name}")
            for position, (source, place, label) in enumerate(tracked):
                try:
                    image = decode(source, place, self._options.rules)
                except CifarLabError as error:
                    self._faults.append(str(error))
                else:
                    self.add(image, label, position, place)

    def finish(self, classes: tuple[str, ...]) -> Contents:
        self._check()
        splits = {}
        for name, (first, rows) in self._splits.items():
            own = slice(first, first + len(rows))
            labels, positions, checksums = np.array(rows, np.int64).reshape(-1, 3).T.copy()
            images, digests = self._pixels[own], self._digests[own]
            splits[name] = Split(images, labels, positions, checksums, digests=digests)
        if classes and are_numbers(classes) and self._options.rules > 2:  # by value, in any layout
            order = sorted(range(len(classes)), key=lambda label: int(classes[label]))
            classes = tuple(classes[label] for label in order)
            for split in splits.values():
                split.labels[:] = np.argsort(order)[split.labels]
        count, notices = self._counts.get(next(iter(splits)), 0), tuple(self._notices())
        train, test = splits.get("train"), splits.get("test")
        return Contents(train, test, classes, notices, count, self.white)

    def _check(self) -> None:
        if self._faults and not self._options.skip_unreadable:
            raise CifarLabError(
                f"{plural(len(self._faults), 'image')} cannot be read. Replace or remove them, or "
                f"set data.skip_unreadable=true.{listed(self._faults)}"
            )
        if self._filled < 2 or self._options.rules == 2:
            return
        if len(self._faint) > self._filled / 2:
            raise CifarLabError(
                f"On the scale where {self.white:,} is white, {len(self._faint):,} of the "
                f"{self._filled:,} images of {self._origin} keep only a few levels of brightness. "
                f"Clip the brightest, such as {self._brightest[1]}, or save them all with 8 bits "
                f"on a scale of your choice.{listed(self._faint)}"
            )
        are_alike = len(self._blank) == self._filled and len({*self._digests[: self._filled]}) == 1
        if are_alike or self._wiped > max(1, self._filled // 10):
            raise CifarLabError(
                f"{len(self._blank):,} of the {self._filled:,} images of {self._origin} are blank "
                "once decoded. Transparency shows white, so save white shapes on a dark ground. "
                "If the crop misses them, set data.resize=pad."
                + (f" Or {self._brightest[1]} may be far brighter." if self.white else "")
                + listed(self._blank)
            )

    def _notices(self) -> Iterable[str]:
        if self._resized:
            side = self._pixels.shape[1]
            resized = f"{self._resized:,} of the {self._filled:,} images were resized to {side} px."
            yield resized + (self._squaring() if self._excess else "")
        if self.white:
            yield (
                f"Images of more than 8 bits share one scale, on which {self.white:,} is white. "
                f"The brightest include {self._brightest[1]}."
            )
        for lines, text in (
            (self._clipped, "Values above that scale are clipped in {}."),
            (self._faint, "That scale leaves only a few levels of brightness in {}."),
            (self._blank, "There is nothing but one colour in {}."),
            (self._faults, "Skipped {} that cannot be read."),
        ):
            if lines:
                yield text.format(plural(len(lines), "image")) + listed(lines)

    def _squaring(self) -> str:
        count = plural(len(self._excess), "image")
        if self._options.resize != "crop":
            return f" data.resize={self._options.resize} made {count} square."
        return (
            f" Cropping {count} to a square cut off {np.mean(self._excess):.0%} on average and "
            f"{max(self._excess):.0%} at most. data.resize=pad or squash keeps it all."
        )

    def _follow_range(self, needed: int, place: str) -> None:
        if needed > self._brightest[0]:
            self._brightest = needed, place
        white = self._options.white or self._brightest[0]
        self.has_two_scales |= self.white not in (None, white)
        self.white = white
        self._clipped += [place] * (needed > white)

    def _note(self, values: Any, rgb: Any, label: int, position: int) -> None:
        """Both are at the image's own size. Its `values` are also the same at any scale."""
        checked = np.ascontiguousarray(values if self._options.rules > 2 else rgb)
        self._rows.append((label, position, zlib.crc32(checked.data)))
        self._digests[self._filled] = digest_of(values)
        self._filled += 1

    def _make_room(self, size: tuple[int, int]) -> None:
        full, so_far = self._options.side, self._pixels
        if size == so_far.shape[1:3] or so_far.shape[1] == full:
            return
        keeps_size = not self._filled and SIDE <= size[0] == size[1] <= full
        side = size[0] if keeps_size else full
        check_bytes(self._count * side * side * 3, self._origin)
        self._pixels = np.empty((self._count, side, side, 3), np.uint8)
        for row in range(self._filled):
            self._pixels[row] = as_square(Image.fromarray(so_far[row]), side, "crop")
        self._resized = self._filled
