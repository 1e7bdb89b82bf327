"""One call of a torch layer, by the kernels. Each function gives None to leave the call to torch,
which also has the words for a wrong input."""

import torch
from torch import Tensor, nn

from cifar_lab.kernels.batch_norm import batch_norm, kernels_for, normalize
from cifar_lab.kernels.operators import LAST, is_dispatched, is_transformed
from cifar_lab.kernels.stem import convolve_stem
from cifar_lab.kernels.winograd import convolve


def run_conv(
    conv: nn.Conv2d, images: Tensor, weight: Tensor, bias: Tensor | None, pool: bool = False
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
        result = convolve(images, weight, bias, conv.stride[0], pool)
    if result is None and not pool and conv.stride == (1, 1) and padding in ((0, 0), (1, 1)):
        result = convolve_stem(images, weight, bias, int(padding[0]))
    return result


def run_norm(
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


def run_silu(images: Tensor) -> Tensor | None:
    if not _suits_norm(images, False) or _need_gradients(images):
        return None
    unchanged = images.new_tensor([[0], [1]]).expand(2, images.shape[1])
    return normalize(images, None, None, 0.0, False, "silu", unchanged)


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
