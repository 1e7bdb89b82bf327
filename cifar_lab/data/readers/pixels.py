"""Arrays of images in any of the usual arrangements, as bytes with their channels last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.errors import CifarLabError

OVERSHOOT = 0.25  # bicubic resizing leaves floats a little outside 0 to 1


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
    if dtype.kind in "fb" and -OVERSHOOT <= lowest <= highest <= 1 + OVERSHOOT:
        return 255
    if not 0 <= lowest <= highest <= 255:
        raise CifarLabError(
            f"{place} has pixels from {lowest:g} to {highest:g}. Give them from 0 to 255, or as "
            "floats from 0 to 1, and not normalised."
        )
    return 1


def as_bytes(images: NDArray[Any], scale: int) -> NDArray[np.uint8]:
    if images.dtype == np.uint8:
        return images
    return (images.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
