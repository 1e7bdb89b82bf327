"""Images of any size and mode, as squares of RGB."""

import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from cifar_lab.config.schema.data import SIDE
from cifar_lab.console import progress_bar
from cifar_lab.data.dataset import Contents, Split, check_bytes, digest_of
from cifar_lab.data.readers.source import Options
from cifar_lab.errors import CifarLabError
from cifar_lab.text import plural

# A fixed list, because Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ENDINGS = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
)  # fmt: skip
_FAULTS_NAMED = 10
Encoded = tuple[Path | BinaryIO, str, int]
"""An image's file, where that is in words, and its label."""


def is_image_name(path: Path) -> bool:
    return path.name.lower().endswith(_ENDINGS)


def open_image(source: Path | BinaryIO, place: object) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(source, formats=_FORMATS) as checked:
                checked.verify()  # decoding alone ignores the checksums of a PNG's pixels
            with Image.open(source, formats=_FORMATS) as opened:
                if opened.width * opened.height > (Image.MAX_IMAGE_PIXELS or np.inf):
                    opened.draft(None, (1024, 1024))  # a JPEG can be decoded at an eighth
                return as_rgb(ImageOps.exif_transpose(opened))
    except Exception as error:  # Pillow's decoders raise many kinds
        causes = {
            UnidentifiedImageError: "it is not an image",
            Image.DecompressionBombError: "it is past the limit of 178 megapixels",
        }
        raise CifarLabError(f"Cannot read {place}: {causes.get(type(error), error)}.") from error


def as_rgb(image: Image.Image) -> Image.Image:
    """Transparency shows white."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def as_square(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Other shapes are cropped to their central square."""
    return np.asarray(image if image.size == (side, side) else ImageOps.fit(image, (side, side)))


class ImageStack:
    """Gathers all images of a data set in one array, split after split.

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
        self._faults: list[str] = []
        self._digests = np.empty(count, np.uint64)

    def start_split(self, name: str, count: int) -> None:
        self._rows = []
        self._splits[name], self._counts[name] = (self._filled, self._rows), count

    def add(self, image: Image.Image, label: int, position: int) -> None:
        self._make_room(image.size)
        self._resized += image.size != self._pixels.shape[1:3]
        self._pixels[self._filled] = as_square(image, self._pixels.shape[1])
        self._note(image, label, position)

    def add_array(self, pixels: NDArray[np.uint8], labels: list[int], position: int) -> None:
        """(count, height, width, 1 or 3), from this position on."""
        self._make_room((pixels.shape[2], pixels.shape[1]))
        fits = pixels.shape[1:3] == self._pixels.shape[1:3]
        for offset, image in enumerate(np.broadcast_to(pixels, (*pixels.shape[:3], 3))):
            if fits:
                self._pixels[self._filled] = image
                self._note(self._pixels[self._filled], labels[offset], position + offset)
            else:
                self.add(Image.fromarray(image), labels[offset], position + offset)

    def decode_split(self, sources: Iterable[Encoded], count: int, name: str) -> None:
        self.start_split(name, count)
        with progress_bar() as bar:
            tracked = bar.track(sources, count, description=f"Decoding {name}")
            for position, (source, place, label) in enumerate(tracked):
                try:
                    image = open_image(source, place)
                except CifarLabError as error:
                    self._faults.append(str(error))
                else:
                    self.add(image, label, position)

    def finish(self, classes: tuple[str, ...]) -> Contents:
        side, faults = self._pixels.shape[1], self._faults
        resized = f"{self._resized:,} of the {self._filled:,} images were resized to {side} px."
        notices = [resized] if self._resized else []
        named = "".join(f"\n  {fault}" for fault in faults[:_FAULTS_NAMED])
        if len(faults) > _FAULTS_NAMED:
            named += f"\n  And {len(faults) - _FAULTS_NAMED:,} more."
        if faults and not self._options.skip_unreadable:
            raise CifarLabError(
                f"{plural(len(faults), 'image')} cannot be read. Replace or remove them, or set "
                f"data.skip_unreadable=true.{named}"
            )
        if faults:
            notices.append(f"Skipped {plural(len(faults), 'unreadable image')}.{named}")
        splits = {
            name: Split(
                self._pixels[first : first + len(rows)],
                *np.array(rows, np.int64).reshape(-1, 3).T.copy(),
                digests=self._digests[first : first + len(rows)],
            )
            for name, (first, rows) in self._splits.items()
        }
        count = self._counts.get(next(iter(splits)), 0)
        return Contents(splits.get("train"), splits.get("test"), classes, tuple(notices), count)

    def _note(self, pixels: Any, label: int, position: int) -> None:
        """`pixels` are as they came, so their checksum is the same at any size."""
        self._rows.append((label, position, zlib.crc32(np.ascontiguousarray(pixels).data)))
        self._digests[self._filled] = digest_of(pixels)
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
            self._pixels[row] = as_square(Image.fromarray(so_far[row]), side)
        self._resized = self._filled
