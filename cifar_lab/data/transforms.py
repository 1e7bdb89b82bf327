"""Augmentations of whole batches. They draw nothing: each takes its random choices as tensors."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from cifar_lab.data.dataset import SIDE


def gather_shifted(
    images: Tensor, indices: Tensor, shifts: Tensor, flips: Tensor, reflect: bool
) -> Tensor:
    """Select, crop and flip in one gather.

    `images` is (all, 32, 32, 3), and `shifts` is (count, 2): how far down and right each crop
    lies. The result is (count, 3, 32, 32), channels-last.
    """
    sources, inside = _lines(images.device)
    rows, columns = (0, shifts[:, 0]), (flips.long(), shifts[:, 1])
    row_starts = sources[rows].add_(indices[:, None], alpha=SIDE)
    pixels = sources[columns][:, None, :].add(row_starts[:, :, None], alpha=SIDE).flatten()
    batch = images.view(-1, 3).index_select(0, pixels).view(-1, SIDE, SIDE * 3)
    if not reflect:
        batch *= inside[rows][:, :, None]
        batch *= inside[columns].repeat_interleave(3, dim=1)[:, None, :]
    return batch.view(-1, SIDE, SIDE, 3).permute(0, 3, 1, 2)


@functools.cache
def _lines(device: torch.device) -> tuple[Tensor, Tensor]:
    """By flip and shift: the source of each pixel of a line, and whether it needs no padding."""
    grid = torch.arange(SIDE, device=device)
    shifts = torch.cat([grid, -grid[1:].flip(0)])  # so that a negative shift is its own index
    places = torch.stack([grid, grid.flip(0)])[:, None, :] + shifts[:, None]
    reflected = SIDE - 1 - (SIDE - 1 - places.abs()).abs()
    return reflected, places == reflected


def adjust_brightness(pixels: Tensor, factors: Tensor) -> Tensor:
    return (pixels * factors.view(-1, 1, 1, 1)).clamp_(0, 255)


def adjust_contrast(pixels: Tensor, factors: Tensor) -> Tensor:
    pixels = pixels.float()
    grey = (pixels.mean((2, 3)) * _luma(pixels.device)).sum(1).view(-1, 1, 1, 1)
    return torch.lerp(grey, pixels, factors.view(-1, 1, 1, 1)).clamp_(0, 255)


@functools.cache
def _luma(device: torch.device) -> Tensor:
    return torch.tensor([0.2989, 0.587, 0.114], dtype=torch.float32, device=device)  # torchvision's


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
