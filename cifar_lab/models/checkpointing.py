"""Gradient checkpointing for any network: a block is run again exactly as it ran the first time."""

import random
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from cifar_lab.models.surgery import Mixin, SavedState, mix_in

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Recomputed(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return _recomputed(self, forward, (args, kwargs))


def enable_checkpointing(network: nn.Module, images: Tensor) -> int:
    """Checkpoint the blocks, in place, and return how many they are."""
    blocks = find_blocks(network, images)
    for block in blocks:
        mix_in(block, Recomputed)
    return len(blocks)


def find_blocks(network: nn.Module, images: Tensor) -> dict[nn.Module, Call]:
    """The outermost members of Sequentials and ModuleLists that can be run again from their input.

    A try on `images` shows which are called, with what, and whether that is later overwritten.
    """
    calls: dict[nn.Module, Call] = {}
    inputs: list[tuple[nn.Module, Tensor, int]] = []

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[block] = _with_own_lists((args, kwargs))
        tensors = filter(torch.is_tensor, pytree.tree_leaves(calls[block]))
        inputs.extend((block, tensor, tensor._version) for tensor in tensors)

    with ExitStack() as stack:
        for module in filter(_has_layers, network.modules()):
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _Moment(network).again():
            network(images)
    overwritten = {block for block, tensor, version in inputs if tensor._version != version}
    return {block: calls[block] for block in _outermost(network, calls.keys() - overwritten)}


def _outermost(parent: nn.Module, suitable: Container[nn.Module]) -> Iterator[nn.Module]:
    for child in parent.children():
        if child in suitable and isinstance(parent, nn.Sequential | nn.ModuleList):
            yield child
        else:
            yield from _outermost(child, suitable)


def _has_layers(module: nn.Module) -> bool:
    # A lone layer has nothing between its input and its output to save. A forward on the instance
    # would come before the mixin's, and TorchScript's modules take neither hooks nor mixins.
    is_open = "forward" not in vars(module) and not isinstance(module, torch.jit.ScriptModule)
    return is_open and any(name != "parametrizations" for name, _ in module.named_children())


class _Moment:
    """A block's state, and the generators that torch's checkpoint does not put back."""

    def __init__(self, block: nn.Module) -> None:
        self._state, self._generators = SavedState(block), _generators()

    @contextmanager
    def again(self) -> Iterator[None]:
        present = _generators()
        _set_generators(*self._generators)
        try:
            with self._state.in_place():
                yield
        finally:
            _set_generators(*present)


def _generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_generators(pythons: Any, numpys: Any) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)


def _with_own_lists(call: Call) -> Call:
    """DenseNet, for one, goes on to add to the list that it gave a layer."""
    return pytree.tree_map(lambda leaf: leaf, call)


# The compiler cannot follow the swapping of state. torch.compiler.disable would import it now.
@torch._disable_dynamo
def _recomputed(block: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
    before, (leaves, shape) = _Moment(block), pytree.tree_flatten(call)
    first_call = [call]

    def run(*leaves: Any) -> Any:
        if first_call:
            args, kwargs = first_call.pop()
            return forward(*args, **kwargs)
        args, kwargs = pytree.tree_unflatten(leaves, shape)
        with before.again():
            return forward(*args, **kwargs)

    return checkpoint(run, *leaves, use_reentrant=False)
