"""Pieces that several families share."""

import torch
from torch import Tensor, nn

MAX_DEPTH = 2000


def conv3x3(inputs: int, outputs: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=bias)


def with_norm_and_relu(conv: nn.Conv2d, *after: nn.Module) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True), *after)


def global_max(features: Tensor) -> Tensor:
    """`amax` shares the gradient between ties. Compiled in half precision, it divides by zero."""
    if torch.compiler.is_compiling():
        return features.flatten(2).max(2).values
    return features.amax((2, 3))


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class PooledClassifier(nn.Module):
    """Blocks, a global average and a linear layer. Each block is a unit of checkpointing."""

    def __init__(self, blocks: list[nn.Module], features: int, num_classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(features, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(images).mean((2, 3)))


def stages(widths: list[int], blocks_each: int, inputs: int) -> list[tuple[int, int, int]]:
    """(inputs, outputs, stride) of a ResNet's blocks; each later stage halves the size."""
    shapes = []
    for stage, width in enumerate(widths):
        shapes += [(inputs, width, 2 if stage else 1)] + [(width, width, 1)] * (blocks_each - 1)
        inputs = width
    return shapes


def blocks_per_stage(depth: int, other_layers: int) -> int:
    if depth > MAX_DEPTH:
        raise ValueError(f"depth has a limit of {MAX_DEPTH:,}")
    blocks, remainder = divmod(depth - other_layers, 6)
    if remainder or blocks < 1:
        nearest = [6 * n + other_layers for n in (max(blocks, 1), max(blocks, 1) + 1)]
        raise ValueError(f"depth must be 6n + {other_layers}, such as {nearest[0]} or {nearest[1]}")
    return blocks


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be 1 or more")


def dropout_layer(probability: float) -> nn.Module:
    """Always one module, so that the keys of the weights do not depend on the probability."""
    if not 0 <= probability < 1:
        raise ValueError("dropout must be from 0 up to, but not including, 1")
    return nn.Dropout(probability) if probability else nn.Identity()
