"""The operator for 3x3 convolutions with padding 1, and the 2x2 max-pooling that may follow."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cifar_lab.kernels import amx
from cifar_lab.kernels.layout import Shape, best_tile, lay_out
from cifar_lab.kernels.library import Target, call, library, target_for
from cifar_lab.kernels.matrices import TILES, line_transforms
from cifar_lab.kernels.operators import (
    LAST,
    empty_images,
    needs_torch,
    operator,
    require,
    scratch,
    torch_gradients,
)


def convolve(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    pool: bool,
    on_amx: bool = False,
) -> Tensor | None:
    """With the cheapest tile; None where torch should do it."""
    shape = _shape(images, weight, stride, pool)
    if on_amx and amx.kernels_for(shape):
        return winograd(images, weight, bias, stride, pool, amx.DIRECT)[0]
    has_target = target_for(shape.inputs, shape.outputs)
    if not (has_target and (tile := best_tile(shape)) and _kernels_for(shape, tile)):
        return None
    return winograd(images, weight, bias, stride, pool, tile)[0]


@operator
def winograd(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, pool: bool, tile: int
) -> tuple[Tensor, Tensor]:
    """The output, and which value won each window."""
    shape, kernels, transforms = _checked(images, weight, stride, pool, tile)
    require(bias is None or bias.shape == (shape.outputs,), "winograd", bias)
    results = _empty_results(images, weight, bias, stride, pool, tile)
    inputs = (images.contiguous(memory_format=LAST), weight.contiguous(memory_format=LAST))
    bias = None if bias is None else bias.contiguous()
    if tile == amx.DIRECT:
        direct = amx.lay_out(shape, torch.get_num_threads(), False)
        results[1].zero_()  # the kernel fills only a part
        call(kernels.amx_forward, direct, scratch(direct.scratch_floats), *inputs, bias, *results)
        return results
    layout = lay_out(shape, tile, torch.get_num_threads(), False)
    room = scratch(layout.scratch_floats)
    call(kernels.winograd_forward, layout, transforms, room, *inputs, bias, *results)
    return results


@operator
def winograd_backward(
    grad_output: Tensor,
    images: Tensor,
    weight: Tensor,
    winners: Tensor,
    stride: int,
    pool: bool,
    tile: int,
    wanted: list[bool],
) -> tuple[Tensor, Tensor]:
    """The gradients of the images and the weight. One that is not wanted is empty."""
    shape, kernels, transforms = _checked(images, weight, stride, pool, tile)
    fits = (grad_output.shape, winners.shape) == _result_shapes(shape)
    require(fits and winners.dtype == torch.int32, "winograd_backward", grad_output)
    inputs = [t.contiguous(memory_format=LAST) for t in (images, weight, grad_output)]
    inputs.append(winners.contiguous())
    grad_images, grad_weight = _empty_gradients(grad_output, images, weight, wanted)
    if tile == amx.DIRECT:
        direct = amx.lay_out(shape, torch.get_num_threads(), True)
        room = scratch(direct.scratch_floats)
        call(kernels.amx_backward, direct, room, *inputs, grad_images, grad_weight)
        return grad_images, grad_weight
    layout = lay_out(shape, tile, torch.get_num_threads(), True)
    is_shared = wanted[1] and layout.teams > 1
    filters = (layout.teams, shape.outputs, 3, 3, shape.inputs)
    by_team = images.new_empty(filters) if is_shared else grad_weight
    room = scratch(layout.scratch_floats)
    call(kernels.winograd_backward, layout, transforms, room, *inputs, grad_images, by_team)
    return grad_images, by_team.sum(0).permute(0, 3, 1, 2) if is_shared else grad_weight


def by_torch(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, pool: bool
) -> Tensor:
    output = functional.conv2d(images, weight, bias, stride, padding=1)
    return functional.max_pool2d(output, 2) if pool else output


def _shape(images: Tensor, weight: Tensor, stride: int, pool: bool) -> Shape:
    count, inputs, height, width = images.shape
    return Shape(count, inputs, height, width, weight.shape[0], stride, pool)


def _result_shapes(shape: Shape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    window = 2 if shape.pool else 1
    height, width = (shape.computed(side) // window for side in (shape.height, shape.width))
    words = (height * width + 15) // 16 if shape.pool else 0
    return (shape.images, shape.outputs, height, width), (shape.images, words, shape.outputs)


def _kernels_for(shape: Shape, tile: int) -> tuple[ctypes.CDLL, Any] | None:
    if tile == amx.DIRECT:
        return (kernels, None) if (kernels := amx.kernels_for(shape)) else None
    # Planes are padded to whole lines, so only the transforms need vectors that the inputs fill.
    narrow, wide = target_for(shape.inputs, shape.outputs), target_for(shape.outputs)
    return _kernels(narrow, wide, tile, shape.stride) if narrow and wide else None


@functools.cache
def _kernels(
    narrow: Target, wide: Target, tile: int, stride: int
) -> tuple[ctypes.CDLL, Any] | None:
    kernels = library("winograd", wide)
    own = kernels and library("transforms", narrow, line_transforms(tile, stride))
    if kernels is None or own is None:
        return None
    return kernels, ctypes.byref(ctypes.c_void_p.in_dll(own, "transforms"))


def _checked(
    images: Tensor, weight: Tensor, stride: int, pool: bool, tile: int
) -> tuple[Shape, ctypes.CDLL, Any]:
    shape = _shape(images, weight, stride, pool)
    fits = weight.shape[1:] == (shape.inputs, 3, 3) and tile in (amx.DIRECT, *TILES.get(stride, ()))
    fits = fits and shape.inputs > 0 and not (pool and stride > 1) and all(_result_shapes(shape)[0])
    kernels: Any = fits and _kernels_for(shape, tile)
    require(kernels, "winograd", images, weight)
    return shape, kernels[0], kernels[1]


def _empty_results(
    images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, pool: bool, tile: int
) -> tuple[Tensor, Tensor]:
    output, winners = _result_shapes(_shape(images, weight, stride, pool))
    return empty_images(images, *output), images.new_empty(winners, dtype=torch.int32)


def _empty_gradients(_: Tensor, images: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    pairs = zip((images, weight), rest[-1], strict=True)
    return tuple(empty_images(t, *t.shape) if wanted else t.new_empty(0) for t, wanted in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[3:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    images, weight, bias, winners = ctx.saved_tensors
    (stride, pool, tile), wanted = ctx.options, ctx.needs_input_grad
    if grad_output is None:
        return (None,) * 6
    if needs_torch(grad_output):
        function = functools.partial(by_torch, stride=stride, pool=pool)
        found = torch_gradients(function, (images, weight, bias), wanted, grad_output)
        return *found, None, None, None
    grad_images, grad_weight = winograd_backward(
        grad_output, images, weight, winners, stride, pool, tile, list(wanted[:2])
    )
    return (
        grad_images if wanted[0] else None,
        grad_weight if wanted[1] else None,
        grad_output.sum((0, 2, 3)) if wanted[2] else None,
        *(None,) * 3,
    )


torch.library.register_fake("cifar_lab::winograd", _empty_results)
torch.library.register_fake("cifar_lab::winograd_backward", _empty_gradients)
torch.library.register_autograd("cifar_lab::winograd", _backward, setup_context=_save)
