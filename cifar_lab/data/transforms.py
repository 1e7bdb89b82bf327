"""Augmentations of whole batches. They draw nothing: each takes its random choices as tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from cifar_lab.data.dataset import SIDE

_LUMA = (0.2989, 0.587, 0.114)  # torchvision's weights for grey


def gather_shifted(
    images: Tensor, indices: Tensor, shifts: Tensor, flips: Tensor, reflect: bool
) -> Tensor:
    """Select, crop and flip in one gather.

    `images` is (all, 32, 32, 3), and `shifts` is (count, 2): how far down and right each crop
    lies. The result is (count, 3, 32, 32), channels-last.
    """
    grid = torch.arange(SIDE, device=images.device)
    rows = grid + shifts[:, :1]
    columns = torch.where(flips[:, None], SIDE - 1 - grid, grid) + shifts[:, 1:]
    inner_rows, inner_columns = (SIDE - 1 - (SIDE - 1 - i.abs()).abs() for i in (rows, columns))
    row_starts = (indices[:, None] * SIDE + inner_rows) * SIDE
    pixels = (row_starts[:, :, None] + inner_columns[:, None, :]).flatten()
    batch = images.view(-1, 3).index_select(0, pixels).view(-1, SIDE, SIDE * 3)
    if not reflect:
        batch *= (rows == inner_rows)[:, :, None]
        batch *= (columns == inner_columns).repeat_interleave(3, dim=1)[:, None, :]
    return batch.view(-1, SIDE, SIDE, 3).permute(0, 3, 1, 2)


def adjust_brightness(pixels: Tensor, factors: Tensor) -> Tensor:
    return (pixels * factors.view(-1, 1, 1, 1)).clamp_(0, 255)


def adjust_contrast(pixels: Tensor, factors: Tensor) -> Tensor:
    channel_means = pixels.float().mean((2, 3))
    grey = sum(weight * channel_means[:, c] for c, weight in enumerate(_LUMA))
    offsets = (1 - factors) * grey
    return (pixels * factors.view(-1, 1, 1, 1) + offsets.view(-1, 1, 1, 1)).clamp_(0, 255)


def square_masks(centres: Tensor, sides: Tensor | int) -> Tensor:
    """(count, 1, 32, 32), true within squares that the image's edge may cut off."""
    sides = sides[:, None, None] if isinstance(sides, Tensor) else sides
    offsets = torch.arange(SIDE, device=centres.device) - centres[:, :, None] + sides // 2
    within = (offsets >= 0) & (offsets < sides)
    return (within[:, 0, :, None] & within[:, 1, None, :])[:, None]


def resize(images: Tensor, side: int, antialias: bool = False) -> Tensor:
    if side == SIDE:
        return images
    return functional.interpolate(images, size=side, mode="bilinear", antialias=antialias)
