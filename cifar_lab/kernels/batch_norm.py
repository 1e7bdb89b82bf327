"""The operators for BatchNorm, with the 2x2 max-pooling and the activation that may follow."""

import ctypes
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cifar_lab.kernels.library import call, library, target_for
from cifar_lab.kernels.operators import (
    ACTIVATIONS,
    LAST,
    empty_images,
    needs_torch,
    operator,
    require,
    scratch,
    torch_gradients,
)

_MOST_CHANNELS = 4096  # their sums lie on the stack


class Sizes(ctypes.Structure):
    _fields_ = (
        ("pixels", ctypes.c_long),  # in a group of images
        *((name, ctypes.c_long) for name in ("width", "channels", "pool", "activation")),
        ("part", ctypes.c_long),  # pixels in a task
        ("threads", ctypes.c_long),
    )


def kernels_for(images: Tensor, pool: bool) -> ctypes.CDLL | None:
    """None where torch should do it."""
    _, channels, height, width = images.shape
    if not images.numel() or channels > _MOST_CHANNELS or (pool and (height % 2 or width % 2)):
        return None
    target = target_for(channels)
    return None if target is None else library("batch_norm", target)


@operator
def batch_norm(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pool: bool,
    activation: str,
    skip: Tensor | None = None,
    groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """The output, and the moments: for each group of images, a row of means and one of variances.

    The variances are biased. `skip` is a residual connection, added before the activation.
    """
    sizes, kernels, affine = _checked(images, weight, bias, pool, activation, groups)
    images = images.contiguous(memory_format=LAST)
    output, moments = _empty_results(images, weight, bias, eps, pool, activation, skip, groups)
    skip = _checked_skip(skip, output)
    for own, own_moments, *rest in _by_group(groups, images, moments, skip, output):
        call(kernels.batch_norm_moments, sizes, _sums(sizes), own, own_moments)
        inputs = (own, own_moments, *affine, *rest)
        call(kernels.batch_norm_forward, sizes, ctypes.c_double(eps), *inputs)
    return output, moments


@operator
def normalize(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pool: bool,
    activation: str,
    moments: Tensor,
    skip: Tensor | None = None,
) -> Tensor:
    """With given moments, as in evaluation. It has no gradient."""
    sizes, kernels, affine = _checked(images, weight, bias, pool, activation)
    require(moments.shape == (2, sizes.channels), "normalize", moments)
    inputs = (images.contiguous(memory_format=LAST), moments.contiguous(), *affine)
    output = _empty_results(images, weight, bias, eps, pool, activation)[0]
    skip = _checked_skip(skip, output)
    call(kernels.batch_norm_forward, sizes, ctypes.c_double(eps), *inputs, skip, output)
    return output


@operator
def batch_norm_backward(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pool: bool,
    activation: str,
    moments: Tensor,
    grad_output: Tensor,
    skip: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the images, the weight, the bias and the skip, which is empty if none."""
    groups = max(len(moments) // 2, 1)
    sizes, kernels, affine = _checked(images, weight, bias, pool, activation, groups)
    fits = moments.shape == (2 * groups, sizes.channels)
    fits = fits and grad_output.shape == _output_shape(images, pool)
    require(fits, "batch_norm_backward", moments, grad_output)
    images, grad_output = (t.contiguous(memory_format=LAST) for t in (images, grad_output))
    skip = _checked_skip(skip, grad_output)
    grad_images, _, _, grad_skip = _empty_gradients(images, skip)
    grad_weight, grad_bias = (images.new_empty(groups * sizes.channels) for _ in range(2))
    tensors = (images, moments.contiguous(), skip, grad_output, grad_images, grad_weight, grad_bias)
    for own, own_moments, *rest in _by_group(groups, *tensors, grad_skip):
        inputs = (_sums(sizes), own, own_moments, *affine, *rest)
        call(kernels.batch_norm_backward, sizes, ctypes.c_double(eps), *inputs)
    if groups > 1:
        grad_weight, grad_bias = (t.view(groups, -1).sum(0) for t in (grad_weight, grad_bias))
    return grad_images, grad_weight, grad_bias, grad_skip


def by_torch(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    pool: bool,
    activation: str,
    skip: Tensor | None = None,
    groups: int = 1,
) -> Tensor:
    norm = functools.partial(functional.batch_norm, training=True, eps=eps)
    output = torch.cat([norm(own, None, None, weight, bias) for own in images.chunk(groups)])
    output = functional.max_pool2d(output, 2) if pool else output
    return ACTIVATIONS[activation](output if skip is None else output + skip)


def _checked(
    images: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    pool: bool,
    activation: str,
    groups: int = 1,
) -> tuple[Sizes, Any, list[Tensor | None]]:
    count, channels, height, width = images.shape
    kernels = kernels_for(images, pool)
    fits = all(t is None or t.shape == (channels,) for t in (weight, bias))
    require(
        kernels and fits and groups > 0 and not count % groups, "batch_norm", images, weight, bias
    )
    pixels, choice = count // groups * height * width, list(ACTIVATIONS).index(activation)
    part = min(max(pixels // 64, 64), 1024)  # many for the threads, and short for float32's sums
    sizes = Sizes(pixels, width, channels, pool, choice, part, torch.get_num_threads())
    return sizes, kernels, [None if t is None else t.contiguous() for t in (weight, bias)]


def _by_group(groups: int, *tensors: Tensor | None) -> Iterable[Sequence[Tensor | None]]:
    if groups == 1:
        return [tensors]
    return zip(*([None] * groups if t is None else t.chunk(groups) for t in tensors), strict=True)


def _checked_skip(skip: Tensor | None, output: Tensor) -> Tensor | None:
    if skip is None:
        return None
    require(skip.shape == output.shape, "batch_norm", skip)
    return skip.contiguous(memory_format=LAST)


def _sums(sizes: Sizes) -> Tensor:
    return scratch(math.ceil(sizes.pixels / sizes.part) * 2 * sizes.channels)


def _output_shape(images: Tensor, pool: bool) -> tuple[int, ...]:
    count, channels, height, width = images.shape
    return (count, channels, height // 2, width // 2) if pool else (count, channels, height, width)


def _empty_results(
    images: Tensor,
    weight: object,
    bias: object,
    eps: float,
    pool: bool,
    activation: str,
    skip: object = None,
    groups: int = 1,
) -> tuple[Tensor, Tensor]:
    output = empty_images(images, *_output_shape(images, pool))
    return output, images.new_empty(2 * groups, images.shape[1])


def _empty_gradients(images: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    grad_weight, grad_bias = (images.new_empty(images.shape[1]) for _ in range(2))
    grad_skip = images.new_empty(0) if rest[-1] is None else empty_images(images, *rest[-1].shape)
    return empty_images(images, *images.shape), grad_weight, grad_bias, grad_skip


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.eps, ctx.pool, ctx.activation, skip, ctx.groups = inputs[3:]
    ctx.save_for_backward(*inputs[:3], skip, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    images, weight, bias, skip, moments = ctx.saved_tensors
    options, wanted = (ctx.eps, ctx.pool, ctx.activation), ctx.needs_input_grad
    if grad_output is None:
        return (None,) * len(wanted)
    found: Sequence[Tensor | None]
    if needs_torch(grad_output):
        found = torch_gradients(
            lambda x, w, b, s: by_torch(x, w, b, *options, s, ctx.groups),
            (images, weight, bias, skip),
            (*wanted[:3], skip is not None and wanted[6]),
            grad_output,
        )
    else:
        found = batch_norm_backward(images, weight, bias, *options, moments, grad_output, skip)
    grads = (*found[:3], None, None, None, found[3], None)
    return tuple(grad if want else None for grad, want in zip(grads, wanted, strict=False))


torch.library.register_fake("cifar_lab::batch_norm", _empty_results)
torch.library.register_fake("cifar_lab::normalize", lambda *inputs: _empty_results(*inputs[:6])[0])
torch.library.register_fake("cifar_lab::batch_norm_backward", _empty_gradients)
torch.library.register_autograd("cifar_lab::batch_norm", _backward, setup_context=_save)
