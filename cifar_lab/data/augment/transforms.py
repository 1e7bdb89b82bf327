"""Augmentations of whole batches. They draw nothing: each takes its random choices as tensors."""

import functools

import torch
from torch import Tensor
from torch.nn import functional


def gather_shifted(
    images: Tensor, indices: Tensor, shifts: Tensor, flips: Tensor, reflect: bool
) -> Tensor:
    """Select, crop and flip in one gather.

    `images` is (all, side, side, 3), and `shifts` is (count, 2): how far down and right each crop
    lies. The result is (count, 3, side, side), channels-last.
    """
    side = images.shape[1]
    sources, inside = _lines(side, images.device)
    rows, columns = (0, shifts[:, 0]), (flips.long(), shifts[:, 1])
    row_starts = sources[rows].add_(indices[:, None], alpha=side)
    pixels = sources[columns][:, None, :].add(row_starts[:, :, None], alpha=side).flatten()
    batch = images.view(-1, 3).index_select(0, pixels).view(-1, side, side * 3)
    if not reflect:
        batch *= inside[rows][:, :, None]
        batch *= inside[columns].repeat_interleave(3, dim=1)[:, None, :]
    return batch.view(-1, side, side, 3).permute(0, 3, 1, 2)


@functools.cache
def _lines(side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """By flip and shift: the source of each pixel of a line, and whether it needs no padding."""
    grid = torch.arange(side, device=device)
    shifts = torch.cat([grid, -grid[1:].flip(0)])  # so that a negative shift is its own index
    places = torch.stack([grid, grid.flip(0)])[:, None, :] + shifts[:, None]
    reflected = side - 1 - (side - 1 - places.abs()).abs()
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


def square_masks(centres: Tensor, sides: Tensor | int, side: int) -> Tensor:
    """(count, 1, side, side), true within squares that the image's edge may cut off."""
    sides = sides[:, None, None] if isinstance(sides, Tensor) else sides
    offsets = torch.arange(side, device=centres.device) - centres[:, :, None] + sides // 2
    within = (offsets >= 0) & (offsets < sides)
    return (within[:, 0, :, None] & within[:, 1, None, :])[:, None]


def resize(images: Tensor, side: int, antialias: bool = False) -> Tensor:
    if side == images.shape[-1]:
        return images
    if images.is_cuda and not antialias:
        return resize_as_one_image(images, side)
    return functional.interpolate(images, size=side, mode="bilinear", antialias=antialias)


def resize_as_one_image(images: Tensor, side: int) -> Tensor:
    """With fewer than 16 channels, CUDA's kernel has each thread loop over the whole batch."""
    count, channels, height, width = images.shape
    folded = images.permute(2, 3, 0, 1).contiguous().view(1, height, width, count * channels)
    resized = functional.interpolate(folded.permute(0, 3, 1, 2), size=side, mode="bilinear")
    return resized[0].unflatten(0, (count, channels))


def rescale(pixels: Tensor, side: int) -> Tensor:
    """(count, height, width, 3) to a square, as Pillow does it for image files."""
    if pixels.shape[1:3] == (side, side):
        return pixels
    scale = functools.partial(functional.interpolate, mode="bicubic", antialias=True)
    images = pixels.permute(0, 3, 1, 2)
    if pixels.is_cpu and pixels.dtype == torch.uint8:
        images = scale(images, (side, side))
    else:  # torch has that kernel for CPUs alone
        for size in ((images.shape[2], side), (side, side)):
            images = scale(images.float(), size).round_().clamp_(0, 255)
    return images.permute(0, 2, 3, 1).to(pixels.dtype).contiguous()
