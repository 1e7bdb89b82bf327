"""What the operators share: registration, checks, scratch memory and torch's own derivatives."""

import mmap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

LAST = torch.channels_last
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda features: features,
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
}
"""In the order of c/activations.h."""

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("cifar_lab", "DEF")
_HUGE_PAGE = 2 * 2**20
_kept = threading.local()


def operator(function: _Function) -> _Function:
    """Define `torch.ops.cifar_lab.NAME`. `torch.library.custom_op` would cost more at each call."""
    name = function.__name__
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, "CPU")
    defined: _Function = getattr(torch.ops.cifar_lab, name).default
    return defined


def require(condition: object, name: str, *tensors: Tensor | None) -> None:
    """The kernels would read and write past the end of a tensor of another size or type."""
    if not condition or any(t is not None and t.dtype != torch.float32 for t in tensors):
        raise ValueError(f"{name} has no kernel for these arguments.")


def empty_images(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=like.device, memory_format=LAST)


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, or under forward-mode differentiation."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def is_dispatched() -> bool:
    """Whether a TorchDispatchMode, such as a counter of flops, watches torch's operators."""
    return torch._C._len_torch_dispatch_stack() > 0


def needs_torch(grad_output: Tensor) -> bool:
    """Whether a backward pass is itself differentiated, or mapped over many gradients."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(grad_output)
    return is_batched or torch.is_grad_enabled() or is_transformed()


def torch_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    grad_output: Tensor,
) -> list[Tensor | None]:
    """The gradients of an operator, from a `function` that does the same with torch's own."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through views, or a weight that an earlier layer shares would count that layer's use too.
        views = [t if t is None else t.view_as(t) for t in inputs]
        leaves = [t for t, want in zip(views, wanted, strict=False) if want and t is not None]
        found = leaves and torch.autograd.grad(
            function(*views), leaves, grad_output, None, create_graph
        )
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted[: len(inputs)]]


def scratch(floats: int) -> Tensor:
    """At least this many floats, of any content. The thread's next call gets the same memory."""
    room: Tensor | None = getattr(_kept, "room", None)
    if room is None or room.shape[0] < floats:
        _kept.room = room = None
        size = (4 * floats // _HUGE_PAGE + 2) * _HUGE_PAGE
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"can't allocate {size} bytes for the CPU kernels") from error
        # A transform writes to a hundred planes at once, more pages than the processor tracks.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        _kept.room = room = torch.frombuffer(memory, dtype=torch.float32)
    return room
