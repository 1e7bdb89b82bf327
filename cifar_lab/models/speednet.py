"""The whitening-stem network of Keller Jordan's airbench (arXiv 2404.00498), after David Page."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cifar_lab.models.layers import conv3x3, global_max, require_positive

_PATCH_VALUES = 3 * 2 * 2
_EIGENVALUE_FLOOR = 5e-4  # keeps the faintest directions, which are mostly noise, from exploding


class SpeedNet(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        widths: Sequence[int] = (64, 256, 256),
        activation: Literal["silu", "gelu"] = "silu",
        whitening: bool = True,
        pooling: Literal["max", "max_plus_mean"] = "max",
        residual: Sequence[int] = (0, 0, 0),
    ) -> None:
        """`residual` gives each group a residual pair of that inner width, or with 0 none."""
        super().__init__()
        if len(widths) != 3:
            raise ValueError("widths must list three numbers")
        if not isinstance(residual, Sequence) or len(residual) != 3 or min(residual) < 0:
            raise ValueError("residual must list three widths, with 0 for a group without a pair")
        require_positive(widths=min(widths))
        activate = nn.SiLU if activation == "silu" else nn.GELU
        self.whiten = nn.Conv2d(3, 2 * _PATCH_VALUES, 2, bias=False).requires_grad_(False)
        self.whitening, self.pooling = whitening, pooling
        self.activate = activate()
        inputs = [self.whiten.out_channels, *widths[:-1]]
        self.blocks = nn.Sequential(
            *(_group(*sizes, activate) for sizes in zip(inputs, widths, residual, strict=True))
        )
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        with torch.no_grad():
            self.head.weight.div_(self.head.weight.std())

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.activate(self.whiten(images)))
        pooled = global_max(features)
        if self.pooling == "max_plus_mean":
            pooled = pooled + features.mean((2, 3))
        return self.head(pooled) / self.head.in_features

    @torch.no_grad()
    def initialize_from_data(self, images: Tensor) -> None:
        """Make the stem's filters the whitening vectors of 2x2 patches, and their negatives."""
        if not self.whitening:
            return
        tiles = images.unfold(2, 2, 2).unfold(3, 2, 2)
        # In float64 the sum hardly depends on how many threads take it.
        patches = tiles.permute(0, 2, 3, 1, 4, 5).reshape(-1, _PATCH_VALUES).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + _EIGENVALUE_FLOOR).sqrt()).T.reshape(-1, 3, 2, 2)
        self.whiten.weight.copy_(torch.cat([filters, -filters]))


class ResidualPair(nn.Module):
    def __init__(self, width: int, inner: int, activate: type[nn.Module]) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_normed(width, inner), activate(), *_normed(inner, width))
        self.activate = activate()

    def forward(self, features: Tensor) -> Tensor:
        return self.activate(self.branch(features) + features)


def _group(inputs: int, width: int, inner: int, activate: type[nn.Module]) -> nn.Sequential:
    conv, norm = _normed(inputs, width)
    opening = nn.Sequential(conv, nn.MaxPool2d(2), norm, activate())
    if inner:
        return nn.Sequential(opening, ResidualPair(width, inner, activate))
    return opening.extend([*_normed(width, width), activate()])


def _normed(inputs: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    return _identity_conv(inputs, outputs), _shift_only_norm(outputs)


def _identity_conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = conv3x3(inputs, outputs)
    nn.init.dirac_(conv.weight.data[:inputs])
    return conv


def _shift_only_norm(channels: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels, eps=1e-12, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm
