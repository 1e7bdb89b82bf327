"""Putting the kernels into any network, with unchanged keys and the same meaning for each layer."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from cifar_lab.kernels.function import Convolve
from cifar_lab.kernels.layout import best_layout


class WinogradConv2d(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        result = self.by_kernels(images, pool=False)
        return super().forward(images) if result is None else result

    def by_kernels(self, images: Tensor, pool: bool) -> Tensor | None:
        """None leaves the call to torch, which also has the words for a wrong input."""
        weight = self.weight
        if (
            not all(t.is_cpu and t.dtype == torch.float32 for t in (images, weight))
            or images.ndim != 4
            or weight.shape[1:] != (images.shape[1], 3, 3)
            or torch.is_autocast_enabled("cpu")
        ):
            return None
        layout = best_layout(images.shape, len(weight), pool, torch.get_num_threads())
        if layout is None:
            return None
        result = Convolve.apply(images, weight, layout)
        return result if self.bias is None else result.add_(self.bias.view(-1, 1, 1))


class PoolingSequential(nn.Sequential):
    """Lets a convolution do the pooling that follows it, so its full output is never stored."""

    def forward(self, features: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            layer, pooled = layers.pop(0), None
            if isinstance(layer, WinogradConv2d) and layers and _can_fuse(layer, layers[0]):
                pooled = layer.by_kernels(features, pool=True)
            if pooled is None:
                features = layer(features)
            else:
                features, layers = pooled, layers[1:]
        return features


def use_winograd(network: nn.Module) -> None:
    """Change, in place, the plain 3x3 convolutions and the Sequentials that pool them."""
    for module in network.modules():
        if type(module) is nn.Conv2d and _is_plain_3x3(module):
            module.__class__ = WinogradConv2d
    for module in network.modules():
        if type(module) is nn.Sequential and any(_can_fuse(*pair) for pair in pairwise(module)):
            module.__class__ = PoolingSequential


def _is_plain_3x3(conv: nn.Conv2d) -> bool:
    geometry = (conv.kernel_size, conv.stride, conv.dilation, conv.groups, conv.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and conv.padding in ((1, 1), "same")


def _can_fuse(conv: nn.Module, pool: nn.Module) -> bool:
    if type(conv) is not WinogradConv2d or type(pool) is not nn.MaxPool2d:
        return False
    geometry = (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooked = any(getattr(layer, kind) for layer in (conv, pool) for kind in kinds)
    return geometry == (2, 2, 0, 1, False) and not pool.return_indices and not hooked
