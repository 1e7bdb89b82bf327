"""A small vision transformer (Dosovitskiy and others, 2020), with a mean in place of a token."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cifar_lab.models.layers import Residual, require_positive


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        by_head = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2])
        return self.project(torch.cat(mixed.unbind(1), 2))


class VisionTransformer(nn.Module):
    def __init__(
        self,
        num_classes: int = 10,
        image_size: int = 32,
        patch: int = 4,
        width: int = 128,
        depth: int = 4,
        heads: int = 4,
    ) -> None:
        super().__init__()
        require_positive(patch=patch, width=width, depth=depth, heads=heads)
        if image_size % patch or width % heads:
            raise ValueError("patch must divide data.image_size, and heads must divide width")
        self.embed = nn.Conv2d(3, width, patch, patch)
        self.positions = nn.Parameter(torch.empty((image_size // patch) ** 2, width))
        nn.init.normal_(self.positions, std=0.2)
        self.blocks = nn.Sequential(*(_block(width, heads) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images).flatten(2).mT + self.positions
        return self.head(self.norm(self.blocks(tokens)).mean(1))


def _block(width: int, heads: int) -> nn.Sequential:
    perceptron = (nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
    return nn.Sequential(
        Residual(nn.LayerNorm(width), Attention(width, heads)),
        Residual(nn.LayerNorm(width), *perceptron),
    )
