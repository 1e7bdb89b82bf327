"""The operator for a first convolution: square filters on a few channels, at stride 1."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cifar_lab.kernels.layout import LINE
from cifar_lab.kernels.library import call, library, target_for
from cifar_lab.kernels.operators import (
    LAST,
    empty_images,
    needs_torch,
    operator,
    require,
    scratch,
    torch_gradients,
)

_LARGEST_PATCH = 48  # values; larger ones have too much to copy
_PARTS = 32


class Sizes(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_long) for name in ("images", "height", "width", "inputs", "outputs")),
        ("size", ctypes.c_long),  # the side of a filter
        ("padding", ctypes.c_long),
        ("threads", ctypes.c_long),
        ("parts", ctypes.c_long),  # of the batch, each with a gradient of the filters
        ("canvas", ctypes.c_long),  # floats in a padded image, and in all that a thread needs
        ("thread_floats", ctypes.c_long),
    )


def is_stem(inputs: int, down: int, across: int) -> bool:
    return inputs < 8 and down == across and 0 < inputs * down * across <= _LARGEST_PATCH


def convolve_stem(
    images: Tensor, weight: Tensor, bias: Tensor | None, padding: int
) -> Tensor | None:
    """None where torch should do it."""
    if images.requires_grad or not _kernels(images, weight, padding):
        return None
    return stem(images, weight, bias, padding)


@operator
def stem(images: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    sizes, kernels, room = _checked(images, weight, padding)
    require(bias is None or bias.shape == (sizes.outputs,), "stem", bias)
    last_row = weight.new_zeros(1, sizes.outputs) if bias is None else bias[None]
    filters = torch.cat([weight.permute(2, 3, 1, 0).flatten(0, 2), last_row]).contiguous()
    output = _empty_output(images, weight, bias, padding)
    call(kernels.stem_forward, sizes, room, images.contiguous(memory_format=LAST), filters, output)
    return output


@operator
def stem_backward(grad_output: Tensor, images: Tensor, weight: Tensor, padding: int) -> Tensor:
    """A column for each filter: the gradients of its weights, channels last, and of its bias."""
    sizes, kernels, room = _checked(images, weight, padding)
    fits = grad_output.shape == _output_shape(images, weight, padding)
    require(fits, "stem_backward", grad_output)
    by_part = images.new_empty(sizes.parts, _depth(weight), sizes.outputs)
    inputs = [t.contiguous(memory_format=LAST) for t in (images, grad_output)]
    call(kernels.stem_backward, sizes, room, *inputs, by_part)
    return by_part.sum(0)


def _depth(weight: Tensor) -> int:
    return math.prod(weight.shape[1:]) + 1


def _output_shape(images: Tensor, weight: Tensor, padding: int) -> tuple[int, ...]:
    sides = (side + 2 * padding - weight.shape[2] + 1 for side in images.shape[2:])
    return images.shape[0], weight.shape[0], *sides


def _kernels(images: Tensor, weight: Tensor, padding: int) -> ctypes.CDLL | None:
    outputs, inputs, down, across = weight.shape
    fits = inputs == images.shape[1] and is_stem(inputs, down, across)
    fits = fits and padding >= 0 and images.numel() > 0
    if fits and min(_output_shape(images, weight, padding)) > 0 and (target := target_for(outputs)):
        return library("stem", target)
    return None


def _checked(images: Tensor, weight: Tensor, padding: int) -> tuple[Sizes, Any, Tensor]:
    kernels = _kernels(images, weight, padding)
    require(kernels, "stem", images, weight)
    (count, inputs, height, width), threads = images.shape, torch.get_num_threads()
    # Copies move whole lines, so the canvas and each strip of the patches have one to spare.
    canvas = (math.ceil((height + 2 * padding) * (width + 2 * padding) * inputs / LINE) + 1) * LINE
    own = canvas + math.ceil(_depth(weight) / LINE) * (width + 2 * padding + 2) * LINE
    geometry = (count, height, width, inputs, weight.shape[0], weight.shape[2], padding)
    sizes = Sizes(*geometry, threads, min(count, _PARTS), canvas, own)
    return sizes, kernels, scratch(threads * own)


def _empty_output(images: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    return empty_images(images, *_output_shape(images, weight, padding))


def _empty_gradient(grad_output: Tensor, images: Tensor, weight: Tensor, padding: int) -> Tensor:
    return weight.new_empty(_depth(weight), weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.padding = inputs[3]


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    (images, weight, bias), wanted = ctx.saved_tensors, ctx.needs_input_grad
    if wanted[0] or needs_torch(grad_output):
        function = functools.partial(functional.conv2d, padding=ctx.padding)
        return *torch_gradients(function, (images, weight, bias), wanted, grad_output), None
    columns = stem_backward(grad_output, images, weight, ctx.padding)
    grad_weight = columns[:-1].unflatten(0, (*weight.shape[2:], -1)).permute(3, 2, 0, 1)
    return None, grad_weight if wanted[1] else None, columns[-1] if wanted[2] else None, None


torch.library.register_fake("cifar_lab::stem", _empty_output)
torch.library.register_fake("cifar_lab::stem_backward", _empty_gradient)
torch.library.register_autograd("cifar_lab::stem", _backward, setup_context=_save)
