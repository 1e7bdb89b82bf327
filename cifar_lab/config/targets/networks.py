"""From the model's settings to a network."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from cifar_lab.config.hardware.host import host_memory
from cifar_lab.config.schema.data import SIDE
from cifar_lab.config.targets import Target, explaining
from cifar_lab.config.targets.instantiate import build
from cifar_lab.config.targets.trust import TIMM, is_ours
from cifar_lab.errors import CifarLabError
from cifar_lab.models.surgery import evaluating
from cifar_lab.text import format_bytes

MAX_PARAMETERS, MAX_TENSORS = 1_000_000_000, 20_000
_QUICK_TO_BUILD = 50_000_000


def build_network(
    target: str,
    arguments: Mapping[str, Any],
    num_classes: int,
    image_size: int = SIDE,
    fetch: bool = True,
) -> nn.Module:
    """`num_classes` and `image_size` go to every constructor that names them.

    Without `fetch`, timm leaves out its published weights, for a caller that has others.
    """
    if "num_classes" in arguments:
        raise CifarLabError("model.num_classes follows the data. Leave it out.")
    constructor = Target(target, "model")
    for name in arguments.keys() & constructor.parameters.keys() if is_ours(target) else ():
        _check_type(name, arguments[name], constructor.parameters[name].annotation)
    classes = {"num_classes": num_classes}
    # At 32 px a constructor keeps its own default, which may be the size that it scales up to.
    is_told_size = image_size != SIDE or "image_size" in constructor.required
    offers = classes | ({"image_size": image_size} if is_told_size else {})
    make = partial(build, setting="model", offers=offers, keywords=classes)
    node = {"_target_": target, **arguments}
    unfetched = node | {"pretrained": False} if target in (TIMM, "timm.create_model") else node
    limit = _SizeLimit(partial(make, unfetched) if is_ours(target) else None)
    with register_module_parameter_registration_hook(limit.count):
        network = make(node if fetch else unfetched)
    if not isinstance(network, nn.Module):
        raise CifarLabError(f"model._target_={target} must make a torch.nn.Module.")
    if any(map(is_lazy, (*network.parameters(), *network.buffers()))):
        _settle_lazy_layers(network, target, image_size)
    return network


class _SizeLimit:
    """Counts parameters as they are registered, which is before their memory is touched."""

    def __init__(self, make_again: Callable[[], object] | None) -> None:
        """With `make_again`, a large network is first built without values, to refuse it sooner."""
        self._make_again, self._values, self._tensors = make_again, 0, 0
        self._room = host_memory().total

    def count(self, _module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        self._values += 0 if is_lazy(parameter) else parameter.numel()
        self._tensors += 1
        if self._values > MAX_PARAMETERS or self._tensors > MAX_TENSORS:
            raise CifarLabError(
                f"The model is past the limit of {MAX_PARAMETERS:,} parameters in "
                f"{MAX_TENSORS:,} tensors. Make it narrower or shallower."
            )
        if 4 * self._values > self._room:
            raise CifarLabError(
                f"The model's weights alone need more than the {format_bytes(self._room)} of this "
                "machine or job. Make it narrower or shallower."
            )
        if self._values > _QUICK_TO_BUILD and (make_again := self._make_again):
            so_far = self._values, self._tensors
            self._make_again, self._values, self._tensors = None, 0, 0
            with torch.device("meta"):
                make_again()
            self._values, self._tensors = so_far


def _settle_lazy_layers(network: nn.Module, target: str, side: int) -> None:
    what = f"{target} cannot take images of {side} px"
    with evaluating(network), explaining(what, "Set data.image_size to the size that it needs."):
        network(torch.zeros(2, 3, side, side))


def _check_type(name: str, value: Any, annotation: Any) -> None:
    try:
        TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise CifarLabError(f"model.{name}={value} is not allowed. {problem}.") from None
