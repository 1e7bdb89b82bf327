"""From the model's settings to a network."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from cifar_lab.config.build import build
from cifar_lab.config.targets import Target
from cifar_lab.config.trust import is_ours
from cifar_lab.errors import CifarLabError


def build_network(target: str, arguments: Mapping[str, Any], num_classes: int) -> nn.Module:
    """`num_classes` goes to every constructor that can take it."""
    if "num_classes" in arguments:
        raise CifarLabError("model.num_classes follows the data. Leave it out.")
    parameters = Target(target, "model").parameters
    for name in arguments.keys() & parameters.keys() if is_ours(target) else ():
        _check_type(name, arguments[name], parameters[name].annotation)
    classes = {"num_classes": num_classes}
    network = build({"_target_": target, **arguments}, "model", classes, keywords=classes)
    if not isinstance(network, nn.Module):
        raise CifarLabError(f"model._target_={target} must make a torch.nn.Module.")
    return network


def _check_type(name: str, value: Any, annotation: Any) -> None:
    try:
        TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise CifarLabError(f"model.{name}={value} is not allowed. {problem}.") from None
