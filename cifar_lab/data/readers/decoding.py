"""From an image file or array of any size, mode and depth to a square of 8-bit RGB."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from cifar_lab.data.file_names import UNREAD_ENDINGS
from cifar_lab.errors import CifarLabError

_OVERSHOOT = 0.25  # bicubic resizing leaves floats a little outside 0 to 1
# A fixed list, because Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
Decoded = Image.Image | NDArray[Any]
"""An image of more than 8 bits is an array of its values, as it has no scale yet."""


def decode(source: Path | BinaryIO, place: object, rules: int = 3) -> Decoded:
    try:
        with _opened(source, rules) as checked:
            checked.verify()  # decoding alone ignores the checksums of a PNG's pixels
        with _opened(source, rules) as opened:
            if opened.width * opened.height > (Image.MAX_IMAGE_PIXELS or np.inf):
                opened.draft(None, (1024, 1024))  # a JPEG can be decoded at an eighth
            low_tiles = _low_byte_tiles(opened)
            image = ImageOps.exif_transpose(opened)
        if not low_tiles:
            return from_pillow(image, rules)
        with _opened(source, rules) as opened:
            opened.tile = low_tiles
            return np.asarray(image, np.uint16) << 8 | np.asarray(ImageOps.exif_transpose(opened))
    except Exception as error:  # Pillow's decoders raise many kinds
        causes = {
            UnidentifiedImageError: "its format is not read, so convert it to JPEG or PNG"
            if str(place).lower().endswith(UNREAD_ENDINGS)
            else "it is not an image",
            Image.DecompressionBombError: "it is past the limit of 178 megapixels",
        }
        raise CifarLabError(f"Cannot read {place}: {causes.get(type(error), error)}.") from error


def from_pillow(image: Image.Image, rules: int = 3) -> Decoded:
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if rules == 2:
        if image.mode == "F":
            raise ValueError("floating-point pixels have no agreed range")
    elif not (values.min() >= -_OVERSHOOT and np.isfinite(values.max())):
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, not from 0")
    return values.astype(np.float32 if image.mode == "F" else np.int32)


def white_of(values: NDArray[Any]) -> int:
    """The top of the fewest bits that hold an image, so that one more seldom changes the scale."""
    highest = (values[..., :3] if values.ndim == 3 else values).max()
    if values.dtype.kind != "f":
        return 2 ** max(8, int(highest).bit_length()) - 1
    return 1 if highest <= 1 + _OVERSHOOT else 2 ** max(2, int(highest).bit_length()) - 1


def as_rgb(image: Decoded, white: int | None) -> Image.Image:
    """`white` is the scale of an image of more than 8 bits. Transparency shows white."""
    if isinstance(image, np.ndarray):
        assert white is not None
        levels = image * 255.0 + 0.5 if white == 1 else image * (256 / (white + 1))
        if image.shape[2:] == (4,):
            levels[..., 3] = image[..., 3] >> 8
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def as_square(image: Image.Image, side: int, resize: str) -> NDArray[np.uint8]:
    """`resize` is `data.resize`."""
    if image.size == (side, side):
        return np.asarray(image)
    if resize == "crop":
        return np.asarray(ImageOps.fit(image, (side, side)))
    if resize == "squash":
        return np.asarray(image.resize((side, side)))
    width, height = (max(1, int(n * side / max(image.size) + 0.5)) for n in image.size)
    padded = Image.new(image.mode, (side, side))
    padded.paste(image.resize((width, height)), ((side - width) // 2, (side - height) // 2))
    return np.asarray(padded)


def is_flat(pixels: NDArray[Any]) -> bool:
    """Whether an image has one colour."""
    return pixels.flat[0] == pixels[len(pixels) // 2].flat[0] and (pixels == pixels[0, 0]).all()


def channels_last(images: NDArray[Any], place: object) -> NDArray[Any]:
    """From (count, height, width), or with 1 or 3 channels before or after those."""
    if images.ndim == 3 and images.size:
        return images[..., None]
    if images.ndim == 4 and images.size and images.shape[3] in (1, 3):
        return images
    if images.ndim == 4 and images.size and images.shape[1] in (1, 3):
        return images.transpose(0, 2, 3, 1)
    raise CifarLabError(
        f"{place} has images of shape {images.shape[1:]}. Give them a height and a width, and 1 "
        "or 3 channels before or after those."
    )


def scale_of(dtype: np.dtype[Any], lowest: float, highest: float, place: object) -> int:
    """The factor that brings pixels with these extremes to the range from 0 to 255."""
    if dtype.kind in "fb" and -_OVERSHOOT <= lowest <= highest <= 1 + _OVERSHOOT:
        return 255
    if not 0 <= lowest <= highest <= 255:
        raise CifarLabError(
            f"{place} has pixels from {lowest:g} to {highest:g}. Give them from 0 to 255, or as "
            "floats from 0 to 1, and not normalised. NumPy's files may also hold uint16."
        )
    return 1


def as_bytes(images: NDArray[Any], scale: int) -> NDArray[np.uint8]:
    if images.dtype == np.uint8:
        return images
    return (images.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)


@contextmanager
def _opened(source: Path | BinaryIO, rules: int) -> Iterator[ImageFile.ImageFile]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        with Image.open(source, formats=(*_FORMATS, "AVIF") if rules > 2 else _FORMATS) as opened:
            yield opened


def _low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Pillow keeps the high bytes of 16-bit colour. In the other byte order, it keeps the low."""
    tiles = []
    for tile in image.tile:
        raw, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if str(raw)[:-1] not in ("RGB;16", "RGBA;16"):
            return []
        raw = str(raw)[:-1] + _OTHER_BYTE[str(raw)[-1]]
        tiles.append(tile._replace(args=(raw, *rest) if rest else raw))
    return tiles
