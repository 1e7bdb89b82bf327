"""The kernels as a differentiable function."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cifar_lab.kernels.layout import Layout
from cifar_lab.kernels.library import library
from cifar_lab.kernels.matrices import matrices

_LAST = torch.channels_last


class Convolve(torch.autograd.Function):
    """The kernels check nothing: tensors must be fp32, on the CPU, and of the layout's sizes."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, layout: Layout) -> Tensor:
        images = images.contiguous(memory_format=_LAST)
        sides = (layout.height >> layout.pool, layout.width >> layout.pool)
        shape = (layout.images, layout.outputs, *sides)
        output = torch.empty(shape, dtype=torch.float32, memory_format=_LAST)
        winners = torch.empty(output.numel() * layout.pool, dtype=torch.uint8)
        filters = _filter_transform(layout.tile) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
        _call(library(layout.tile).forward, layout, images, filters, output, winners)
        ctx.save_for_backward(images, weight, winners)
        ctx.layout = layout
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        images, weight, winners = ctx.saved_tensors
        layout, transform = ctx.layout, _filter_transform(ctx.layout.tile)
        filters = of_images = of_filters = None
        if ctx.needs_input_grad[0]:
            filters = transform @ weight.permute(2, 3, 0, 1).reshape(9, -1)
            of_images = torch.empty_like(images)
        if ctx.needs_input_grad[1]:
            of_filters = images.new_empty(layout.threads, len(transform), weight.numel() // 9)
        of_output = of_output.contiguous(memory_format=_LAST)
        tensors = (images, filters, of_output, winners, of_images, of_filters)
        _call(library(layout.tile).backward, layout, *tensors)
        if of_filters is None:
            return of_images, None, None
        taps = (transform.T @ of_filters).sum(0).view(3, 3, layout.inputs, layout.outputs)
        return of_images, taps.permute(3, 2, 0, 1), None


@functools.cache
def _filter_transform(tile: int) -> Tensor:
    matrix = matrices(tile).filter
    return torch.from_numpy(np.kron(matrix, matrix)).float()


def _call(kernel: Callable[..., None], layout: Layout, *tensors: Tensor | None) -> None:
    workspaces = torch.empty(layout.threads, layout.workspace, dtype=torch.float32)
    addresses = (None if t is None else t.data_ptr() for t in (workspaces, *tensors))
    kernel(ctypes.byref(layout), *map(ctypes.c_void_p, addresses))
