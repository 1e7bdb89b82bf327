"""Image files of any size and mode, as 32 x 32 RGB."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from cifar_lab.console import progress_bar
from cifar_lab.data.dataset import SIDE
from cifar_lab.errors import CifarLabError

# A fixed list, because Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ENDINGS = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
)  # fmt: skip


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8]
    resized: bool


def is_image_name(path: Path) -> bool:
    return path.name.lower().endswith(_ENDINGS)


def decode_image(source: Path | BinaryIO, place: object) -> Decoded:
    """Other shapes are cropped to their central square; transparency shows white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(source, formats=_FORMATS) as checked:
                checked.verify()  # decoding alone ignores the checksums of a PNG's pixels
            with Image.open(source, formats=_FORMATS) as opened:
                image = _as_rgb(ImageOps.exif_transpose(opened))
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise CifarLabError(f"Cannot read {place}: {cause}. Replace or remove it.") from error
    resized = image.size != (SIDE, SIDE)
    return Decoded(np.asarray(ImageOps.fit(image, (SIDE, SIDE)) if resized else image), resized)


def decode_all(
    sources: Iterable[tuple[Path | BinaryIO, object]], count: int, name: str
) -> tuple[NDArray[np.uint8], tuple[str, ...]]:
    """Return the images, and a notice if any were resized."""
    images = np.empty((count, SIDE, SIDE, 3), np.uint8)
    resized = 0
    with progress_bar() as bar:
        for index, source in enumerate(bar.track(sources, count, description=f"Decoding {name}")):
            images[index], was_resized = decode_image(*source)
            resized += was_resized
    notice = f"{resized:,} of the {count:,} {name} images were resized to {SIDE} x {SIDE}."
    return images, (notice,) if resized else ()


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
