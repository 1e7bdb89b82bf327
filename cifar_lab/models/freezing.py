"""Holding layers still: their parameters, and their running statistics."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from cifar_lab.errors import CifarLabError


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
        if isinstance(layer, _NormBase) and all(_matches(each, patterns) for each in own):
            layer.register_forward_pre_hook(_use_running_statistics)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def _use_running_statistics(norm: nn.Module, _inputs: Any) -> None:
    norm.training = False  # at each call, since anyone may call train() on the network
