"""From an import path and arguments to a network, with wrong arguments refused by name."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.models import BUILT_IN_PREFIX


def locate(target: str, setting: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise CifarLabError(
            f"Cannot import {setting}={target}: {error}. "
            "Give module.name, and run from a folder where Python finds that module."
        ) from error
    if not callable(found):
        raise CifarLabError(f"{setting}={target} is not a class or a function.")
    return found


def build_network(target: str, arguments: Mapping[str, Any], num_classes: int) -> nn.Module:
    """`num_classes` goes to every constructor that can take it."""
    constructor = locate(target, "model._target_")
    built_in = target.startswith(BUILT_IN_PREFIX)
    # Saved runs may name built-ins unconfirmed, so the prefix must not be a path to other code.
    if built_in and not _is_own_module_class(constructor):
        raise CifarLabError(f"model._target_={target} is not one of cifar_lab's networks.")
    if "num_classes" in arguments:
        raise CifarLabError("model.num_classes follows the data. Leave it out.")
    parameters = inspect.signature(constructor).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name, value in arguments.items():
        if name not in parameters and not takes_any:
            known = [f"model.{p}" for p in (*parameters, "gradient_checkpointing")]
            known = [key for key in known if key != "model.num_classes"]
            hint = did_you_mean(f"model.{name}", known)
            raise CifarLabError(
                f"This model has no setting model.{name}.{hint} It has: {', '.join(known)}."
            )
        if built_in:
            _check_type(name, value, parameters[name].annotation)

    given = ", ".join(f"model.{name}={value}" for name, value in arguments.items())
    classes = {"num_classes": num_classes} if takes_any or "num_classes" in parameters else {}
    try:
        network = constructor(**arguments, **classes)
    except (ValueError, TypeError) as error:
        if built_in and isinstance(error, TypeError):
            raise
        raise CifarLabError(
            f"Cannot build {target} with {given or 'no settings'}: {error}"
        ) from error
    if not isinstance(network, nn.Module):
        raise CifarLabError(f"model._target_={target} must make a torch.nn.Module.")
    return network


def _is_own_module_class(found: object) -> bool:
    return (
        isinstance(found, type)
        and issubclass(found, nn.Module)
        and found.__module__.startswith(BUILT_IN_PREFIX)
    )


def _check_type(name: str, value: Any, annotation: Any) -> None:
    try:
        TypeAdapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise CifarLabError(f"model.{name}={value} is not allowed. {problem}.") from None
