"""Putting the kernels into any network, with unchanged keys and the same meaning for each layer.

The classes keep torch's names, which printed networks and some initialisers go by.
"""

import copy
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

from cifar_lab.kernels.amx import AMX, has_amx
from cifar_lab.kernels.batch_norm import batch_norm, kernels_for, normalize
from cifar_lab.kernels.layout import Shape, best_tile
from cifar_lab.kernels.library import Target, failure_to_build, target_for
from cifar_lab.kernels.matrices import line_transforms
from cifar_lab.kernels.operators import ACTIVATIONS, LAST, is_dispatched, is_transformed
from cifar_lab.kernels.stem import convolve_stem, is_stem
from cifar_lab.kernels.winograd import convolve
from cifar_lab.models import resnet, speednet
from cifar_lab.models.norm_groups import in_groups
from cifar_lab.models.surgery import class_of, on_trial, specialize

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_own_hooks = attrgetter(*_HOOKS)
_global_hooks = attrgetter(*(f"_global{kind}" for kind in _HOOKS))


def _as_torchs_own(layer: Any) -> nn.Module:
    """For TorchScript, which cannot compile the kernels' Python."""
    plain: nn.Module = copy.copy(layer)
    plain.__class__ = type(layer).__bases__[0]
    return plain


class Conv2d(nn.Conv2d):
    __prepare_scriptable__ = _as_torchs_own
    trains_on_amx = False

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = _run_conv(self, input, weight, bias)
        return super()._conv_forward(input, weight, bias) if result is None else result


class BatchNorm2d(nn.BatchNorm2d):
    __prepare_scriptable__ = _as_torchs_own
    groups = 1
    """Of images, each with statistics of its own. NormGroups sets it, for one pass."""

    def forward(self, input: Tensor) -> Tensor:
        # A subclass may compute its weight, with side effects, each time that it is read.
        result = _run_norm(self, input) if type(self) is BatchNorm2d else None
        if result is None and self.groups > 1:
            return in_groups(self, super().forward, input, self.groups)
        return super().forward(input) if result is None else result


class SiLU(nn.SiLU):
    __prepare_scriptable__ = _as_torchs_own

    def forward(self, input: Tensor) -> Tensor:
        result = None if self.inplace else _run_silu(input)
        return super().forward(input) if result is None else result


class Sequential(nn.Sequential):
    """Lets a layer do the pooling and the activation after it, so its output is never stored."""

    __prepare_scriptable__ = _as_torchs_own

    def forward(self, input: Any) -> Any:
        return _run_in_turn(list(self), input)


class BasicBlock(resnet.BasicBlock):
    """Lets the last BatchNorm add the skip connection and apply the ReLU."""

    __prepare_scriptable__ = _as_torchs_own

    def forward(self, features: Tensor) -> Tensor:
        result = _run_residual(self.branch, self.skip, "relu", features)
        return super().forward(features) if result is None else result


class ResidualPair(speednet.ResidualPair):
    __prepare_scriptable__ = _as_torchs_own

    def forward(self, features: Tensor) -> Tensor:
        result = _run_residual(self.branch, lambda same: same, _role(self.activate), features)
        return super().forward(features) if result is None else result


_REPLACEMENTS: dict[type, type[nn.Module]] = {
    nn.Conv2d: Conv2d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.SiLU: SiLU,
    resnet.BasicBlock: BasicBlock,
    speednet.ResidualPair: ResidualPair,
}
_ROLES: dict[type, str] = {
    Conv2d: "conv",
    BatchNorm2d: "norm",
    nn.MaxPool2d: "pool",
    nn.ReLU: "relu",
    SiLU: "silu",
    Sequential: "sequence",
}
# Longest first. ReLU and max-pooling commute; SiLU and max-pooling do not.
_FUSIONS = (
    ("norm", "pool", "relu"),
    ("norm", "relu", "pool"),
    ("norm", "pool", "silu"),
    ("norm", "relu"),
    ("norm", "silu"),
    ("norm", "pool"),
    ("conv", "pool"),
)


def use_winograd(network: nn.Module, on_amx: bool = False) -> None:
    """Change, in place, the layers of exactly these classes, and Sequentials of them."""
    for module in network.modules():
        if class_of(module) in _REPLACEMENTS:
            specialize(module, _REPLACEMENTS[class_of(module)])
        if on_amx and isinstance(module, Conv2d):
            module.trains_on_amx = True
    for module in network.modules():
        if class_of(module) is nn.Sequential and _can_fuse(cast(nn.Sequential, module)):
            specialize(module, Sequential)


def trains_on_amx(network: nn.Module) -> bool:
    asked = (m.weight for m in network.modules() if isinstance(m, Conv2d) and m.trains_on_amx)
    return any(weight.is_cpu for weight in asked) and has_amx()


def build_kernels(
    network: nn.Module, samples: list[Tensor], batch: int, on_amx: bool = False
) -> str | None:
    """Build now what batches like the samples will need, so that a plan can say whether it runs.

    Return a notice if a build fails.
    """
    needed: dict[tuple[str, Target, str], None] = {("amx", AMX, ""): None} if on_amx else {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].ndim == 4:
            needed.update(dict.fromkeys(_libraries_for(layer, inputs[0], batch)))

    with on_trial(network), torch.no_grad(), ExitStack() as hooks:
        for layer in network.modules():
            if class_of(layer) in (nn.Conv2d, nn.BatchNorm2d, nn.SiLU):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        for images in samples:
            network(images)
    with ThreadPoolExecutor() as compilers:
        failures = compilers.map(lambda each: failure_to_build(*each), needed)
        return next(filter(None, failures), None)


def _libraries_for(
    layer: nn.Module, images: Tensor, batch: int
) -> Iterator[tuple[str, Target, str]]:
    _, inputs, height, width = images.shape
    if not isinstance(layer, nn.Conv2d):
        if target := target_for(inputs):
            yield "batch_norm", target, ""
        return
    outputs, stride = layer.out_channels, layer.stride[0]
    narrow, wide = target_for(inputs, outputs), target_for(outputs)
    if not wide or (layer.dilation, layer.groups) != ((1, 1), 1):
        return
    is_winograd = layer.kernel_size == (3, 3) and layer.padding in ((1, 1), "same") and stride <= 2
    shape = Shape(batch, inputs, height, width, outputs, stride, pool=False)
    if is_winograd and narrow and (tile := best_tile(shape)):
        yield "winograd", wide, ""
        yield "transforms", narrow, line_transforms(tile, stride)
    elif stride == 1 and is_stem(inputs, *layer.kernel_size):
        yield "stem", wide, ""


def _can_fuse(sequence: nn.Sequential) -> bool:
    is_flat = not any(layer is None or list(layer.children()) for layer in sequence)
    return is_flat and any(pair in _FUSIONS for pair in pairwise(map(_role, sequence)))


def _run_in_turn(layers: list[nn.Module], features: Any) -> Any:
    roles = tuple(map(_role, layers))
    while layers:
        features, count = _run_fused(layers[0], roles, features) or (layers[0](features), 1)
        layers, roles = layers[count:], roles[count:]
    return features


def _run_residual(
    branch: nn.Sequential, skip: Callable[[Tensor], Tensor], activation: str | None, images: Tensor
) -> Tensor | None:
    if activation not in ACTIVATIONS or (_role(branch), _role(branch[-1])) != ("sequence", "norm"):
        return None
    *layers, norm = branch
    hidden, skipped = _run_in_turn(layers, images), skip(images)
    result = _run_norm(cast(BatchNorm2d, norm), hidden, activation=activation, skip=skipped)
    return ACTIVATIONS[activation](norm(hidden) + skipped) if result is None else result


def _run_fused(first: Any, roles: tuple[str | None, ...], images: Any) -> tuple[Tensor, int] | None:
    """The output of this layer and of some that follow, and how many they were."""
    for fusion in _FUSIONS:
        if roles[: len(fusion)] != fusion:
            continue
        if fusion[0] == "conv":
            result = _run_conv(first, images, first.weight, first.bias, pool=True)
        else:
            activation = next((role for role in fusion[1:] if role != "pool"), "none")
            result = _run_norm(first, images, "pool" in fusion, activation)
        if result is not None:
            return result, len(fusion)
    return None


def _role(layer: Any) -> str | None:
    """None for a layer that must be called: one with hooks, or with methods of its own."""
    role = _ROLES.get(type(layer))
    if role is None or not vars(layer).keys().isdisjoint(("forward", "_conv_forward")):
        return None
    if any(_own_hooks(layer)) or any(_global_hooks(nn.modules.module)):
        return None
    return None if role == "pool" and not _halves(layer) else role


def _halves(pool: nn.MaxPool2d) -> bool:
    sizes = ((pool.kernel_size, 2), (pool.stride, 2), (pool.padding, 0), (pool.dilation, 1))
    is_plain = not pool.ceil_mode and not pool.return_indices
    return is_plain and all(size in (wanted, (wanted, wanted)) for size, wanted in sizes)


def _run_conv(
    conv: Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None, pool: bool = False
) -> Tensor | None:
    if not (
        _are_ordinary(images, weight, bias)
        and images.ndim == weight.ndim == 4
        and (_is_channels_last(images) or _is_channels_last(weight))
        and images.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
    ):
        return None
    size, result = weight.shape[2:], None
    padding = (1, 1) if (conv.padding, size) == ("same", (3, 3)) else conv.padding
    strides = ((1, 1),) if pool else ((1, 1), (2, 2))
    if size == (3, 3) and padding == (1, 1) and conv.stride in strides:
        on_amx = conv.trains_on_amx and conv.training  # scores stay those of fp32 on any machine
        result = convolve(images, weight, bias, conv.stride[0], pool, on_amx)
    if result is None and not pool and conv.stride == (1, 1) and padding in ((0, 0), (1, 1)):
        result = convolve_stem(images, weight, bias, int(padding[0]))
    return result


def _run_norm(
    norm: nn.BatchNorm2d,
    images: Tensor,
    pool: bool = False,
    activation: str = "none",
    skip: Tensor | None = None,
) -> Tensor | None:
    weight, bias, mean, variance = vectors = (
        *(norm.weight, norm.bias),
        *(norm.running_mean, norm.running_var),
    )
    if not (
        _suits_norm(images, pool, *vectors, skip)
        and (skip is None or skip.shape == images.shape)
        and all(t is None or t.shape == images.shape[1:2] for t in vectors)
        and (mean is None) == (variance is None)
        and norm.eps > 0
    ):
        return None
    if not norm.training and mean is not None and variance is not None:
        if _need_gradients(images, *vectors, skip):
            return None
        moments = torch.stack([mean, variance])
        return normalize(images, weight, bias, norm.eps, pool, activation, moments, skip)
    groups = getattr(norm, "groups", 1)
    output, moments = batch_norm(images, weight, bias, norm.eps, pool, activation, skip, groups)
    if norm.training and norm.track_running_stats:
        moments = moments.view(groups, 2, -1).mean(0) if groups > 1 else moments
        _track(norm, moments, images.numel() // images.shape[1] // groups)
    return output


def _run_silu(images: Tensor) -> Tensor | None:
    if not _suits_norm(images, False) or _need_gradients(images):
        return None
    # Channels mean nothing to an activation, so long rows can fill the widest vectors.
    pixels = images.movedim(1, -1)
    rows = pixels.view(-1, math.gcd(images.numel(), 256), 1, 1)
    unchanged = images.new_tensor([[0], [1]]).expand(2, rows.shape[1])
    return normalize(rows, None, None, 0.0, False, "silu", unchanged).view_as(pixels).movedim(-1, 1)


def _track(norm: nn.BatchNorm2d, moments: Tensor, count: int) -> None:
    momentum = norm.momentum or 0.0
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    if norm.running_mean is not None and norm.running_var is not None:
        # Through .data: like torch's own update, it must not count as a change to a saved tensor.
        norm.running_mean.data.lerp_(moments[0], momentum)
        norm.running_var.data.lerp_(moments[1] * (count / (count - 1)), momentum)


def _suits_norm(images: Tensor, pool: bool, *vectors: Tensor | None) -> bool:
    return (
        _are_ordinary(images, *vectors)
        and _is_channels_last(images)
        and kernels_for(images, pool) is not None
    )


def _are_ordinary(*tensors: Tensor | None) -> bool:
    """Plain fp32 tensors, with nothing that watches or rewrites torch's operators."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if is_transformed() or is_dispatched() or tensors[0] is None:
        return False
    return not torch.overrides.has_torch_function(tensors) and all(
        type(t) in (Tensor, nn.Parameter)
        and (t.dtype, t.layout, t.is_cpu, t.is_nested)
        == (torch.float32, torch.strided, True, False)
        for t in tensors
        if t is not None
    )


def _is_channels_last(tensor: Tensor) -> bool:
    """Only then is torch's own output channels-last, which a later `view` may depend on."""
    return tensor.is_contiguous(memory_format=LAST) and not tensor.is_contiguous()


def _need_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
