"""How cifar_lab changes a user's network: freezing it, giving it behaviour, and trying it out.

All is done in place, with the same keys, and by subclasses alone. So `isinstance` and the user's
own methods hold after gradient checkpointing and the CPU kernels.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from cifar_lab.errors import CifarLabError

Module = TypeVar("Module", bound=nn.Module)


class Mixin(nn.Module):
    """Behaviour that `mix_in` puts in front of a module's own class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()  # the class has no import path


def mix_in(module: nn.Module, mixin: type[Mixin]) -> None:
    if not isinstance(module, mixin):
        classes: tuple[type, type] = mixin, type(module)
        module.__class__ = _mixed(*classes)


def class_of(module: nn.Module) -> type:
    return type(module).__bases__[1] if isinstance(module, Mixin) else type(module)


def specialize(module: nn.Module, subclass: type) -> None:
    """Replace its class with a subclass, and keep any mixin."""
    is_mixed = isinstance(module, Mixin)
    module.__class__ = _mixed(type(module).__bases__[0], subclass) if is_mixed else subclass


def freeze(network: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern names parameters, or a layer with all that it holds."""
    parameters = dict(network.named_parameters(remove_duplicate=False))
    layers = dict(network.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in (*parameters, *layers)):
            names = dict.fromkeys(".".join(name.split(".")[:-1][:2]) or name for name in parameters)
            raise CifarLabError(
                f"model.freeze has {pattern}, which matches no parameter. "
                f"The network has: {', '.join(list(names)[:30])}."
            )
    for name, parameter in parameters.items():
        if _matches(name, patterns):
            parameter.requires_grad_(False)
    for name, layer in layers.items():
        own = [own_name for own_name, _ in layer.named_parameters(name)] or [name]
        if has_statistics(layer) and all(_matches(each, patterns) for each in own):
            layer.register_forward_pre_hook(_use_running_statistics)


def has_statistics(layer: nn.Module) -> bool:
    """Whether it is a BatchNorm or an InstanceNorm, of any number of dimensions."""
    return isinstance(layer, _NormBase)


def copy_of(network: Module) -> Module:
    """`deepcopy` alone refuses a tensor that a layer has computed and kept, as weight_norm does."""
    computed = {
        id(value): value.detach().clone()
        for module in network.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(network, computed)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, after which each layer has its own mode again."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    with torch.no_grad():
        yield
    for module, mode in modes:
        module.training = mode


class SavedState:
    """What a forward pass may change in a network: its buffers, and its layers' attributes."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = [
            (module, dict(vars(module)), _cloned(module._buffers)) for module in network.modules()
        ]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block the network has this state, and what it does to that is dropped."""
        present = [(module, vars(module)) for module, _, _ in self._layers]
        for module, attributes, buffers in self._layers:
            module.__dict__ = attributes | {"_buffers": _cloned(buffers)}
        try:
            yield
        finally:
            for module, attributes in present:
                module.__dict__ = attributes


@contextmanager
def on_trial(network: nn.Module) -> Iterator[None]:
    """Passes within the block leave no trace in the network, or in torch's random numbers."""
    with SavedState(network).in_place(), torch.random.fork_rng(devices=[]):
        yield


def _cloned(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}


@functools.cache
def _mixed(mixin: type, base: type) -> type[nn.Module]:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


def _blank(mixin: type, base: type) -> nn.Module:
    return object.__new__(_mixed(mixin, base))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def _use_running_statistics(norm: nn.Module, _inputs: Any) -> None:
    norm.training = False  # at each call, since anyone may call train() on the network
