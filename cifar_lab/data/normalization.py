"""The normalisation: measuring it on the training images, and applying it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cifar_lab.config.schema.data import DataConfig


@dataclass(frozen=True)
class Normalization:
    """Channel statistics of pixels that run from 0 to 1."""

    mean: list[float]
    std: list[float]


def measure_normalization(config: DataConfig, images: NDArray[np.uint8]) -> Normalization:
    if not config.normalize:
        return Normalization([0.0] * 3, [1.0] * 3)
    # Counting the 256 levels is exact, so the result does not depend on the threads.
    pixels = torch.from_numpy(images).view(-1, 3)
    counts = sum(
        np.stack([torch.bincount(piece[:, c], minlength=256).numpy() for c in range(3)])
        for piece in pixels.split(2**24)
    )
    shares, levels = counts / len(pixels), np.arange(256) / 255
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    std[std < 1e-6] = 1.0  # a constant channel
    return Normalization(config.mean or mean.round(6).tolist(), config.std or std.round(6).tolist())


class Normalize(torch.nn.Module):
    """From (count, 3, height, width) pixels between 0 and 255 to a network's input."""

    scale: Tensor
    shift: Tensor

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        mean, std = torch.tensor([normalization.mean, normalization.std]).view(2, 3, 1, 1)
        self.register_buffer("scale", 1 / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.float() * self.scale + self.shift

    def from_unit_range(self, pixels: Tensor) -> Tensor:
        return (pixels * (255 * self.scale) + self.shift).to(pixels.dtype)

    def to_unit_range(self, images: Tensor) -> Tensor:
        return ((images - self.shift) / (255 * self.scale)).clamp(0, 1).to(images.dtype)
