"""A `_target_` in a config: what it names, what that takes, and whose fault an error is."""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cifar_lab.config.schema import CLASSIFIER
from cifar_lab.config.targets.trust import TIMM, is_ours
from cifar_lab.errors import CifarLabError, did_you_mean, reason_of

_LIBRARIES = {
    "torch", "torchvision", "torchmetrics", "timm", "lightning", "lightning_utilities", "numpy",
    "PIL", "hydra", "omegaconf", "cifar_lab", *sys.stdlib_module_names,
}  # fmt: skip
_PARAMETER = inspect.Parameter
_POSITIONAL = (_PARAMETER.POSITIONAL_ONLY, _PARAMETER.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_PARAMETER.VAR_POSITIONAL, _PARAMETER.VAR_KEYWORD)


class Signature:
    """What a class or a function takes."""

    def __init__(self, callee: Callable[..., Any]) -> None:
        try:
            every = list(inspect.signature(callee).parameters.values())
        except ValueError:  # written in C
            every = [_PARAMETER(f"any{kind}", kind) for kind in _VARIADIC]
        self.callee = callee
        self.parameters = {p.name: p for p in every if p.kind not in _VARIADIC}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        self.takes_positional = any(p.kind is p.VAR_POSITIONAL for p in every)
        self.required = [name for name, p in self.parameters.items() if p.default is p.empty]

    def named(self, offers: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the offers that it names."""
        return {name: value for name, value in offers.items() if name in self.parameters}

    def lacks_positional(self, given: Collection[str]) -> bool:
        missing = (self.parameters[name] for name in self.required if name not in given)
        return self.takes_positional or any(p.kind in _POSITIONAL for p in missing)


class Target(Signature):
    def __init__(self, path: str | type, setting: str) -> None:
        """`setting` is the section that holds the `_target_`, for messages."""
        super().__init__(_locate(path, f"{setting}._target_") if isinstance(path, str) else path)
        self.path, self.setting = path if isinstance(path, str) else path.__name__, setting

    @property
    def is_in_library(self) -> bool:
        return _in_library(getattr(self.callee, "__module__", None) or "builtins")

    def check_names(self, given: Collection[str], hidden: Collection[str] = ()) -> None:
        """`hidden` are the parameters that cifar_lab fills."""
        known = [f"{self.setting}.{name}" for name in self.parameters if name not in hidden]
        for name in given:
            if name not in self.parameters and not self.takes_any:
                key = f"{self.setting}.{name}"
                raise CifarLabError(
                    f"{self.path} has no setting {key}.{did_you_mean(key, known)} "
                    f"It has: {', '.join(known) or 'none'}."
                )

    def check_complete(self, given: Collection[str], positional: int) -> None:
        filled = [name for name, p in self.parameters.items() if p.kind in _POSITIONAL][:positional]
        if missing := [name for name in self.required if name not in (*given, *filled)]:
            keys = " and ".join(f"{self.setting}.{name}" for name in missing)
            raise CifarLabError(f"{self.path} needs more arguments. Set {keys}.")


def name_of(target: object) -> str:
    return str(target).replace(":", ".").rpartition(".")[2]


@contextmanager
def explaining(what: str, remedy: str, given: Collection[str] = ()) -> Iterator[None]:
    """Make a library's refusal a message. An error in the user's own code keeps its traceback."""
    try:
        yield
    except (CifarLabError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        is_our_bug = is_ours(modules[-1]) and not isinstance(error, ValueError)
        # A subclass hands its **kwargs on, so a wrong one is only refused further up.
        stray = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        is_wrong_name = isinstance(error, TypeError) and stray and stray[1] in given
        if not is_wrong_name and (is_our_bug or not all(map(_in_library, modules))):
            raise
        raise CifarLabError(f"{what}: {reason_of(error)}. {remedy}") from error


def _in_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _locate(path: str, key: str) -> Callable[..., Any]:
    """Attributes come before modules: torchvision.models.googlenet is both."""
    parts, found = re.split("[.:]", path), None
    for count, part in enumerate(parts, 1):
        module = ".".join(parts[:count])
        if found is not None and hasattr(found, part):
            attribute = getattr(found, part)
            is_hidden = count < len(parts) and not hasattr(attribute, parts[count])
            found = sys.modules.get(module, attribute) if is_hidden else attribute
            continue
        try:
            found = importlib.import_module(module or "''")
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}.") and module:
                raise  # the module exists, and one of its own imports fails
            hint = " Give module.name, and run from a folder where Python finds that module."
            if found is not None:
                hint = did_you_mean(part, dir(found)) or " Check the name."
            raise CifarLabError(
                f"Cannot import {key}={path}: there is no {module}.{hint}"
            ) from None
    if not callable(found):
        raise CifarLabError(f"{key}={path} is not a class or a function.")
    # Saved runs may name ours unconfirmed, so their prefix must not be a path to other code.
    if is_ours(path) and path not in (CLASSIFIER, TIMM) and not _is_own_class(found):
        raise CifarLabError(f"{key}={path} is not one of cifar_lab's classes.")
    return found


def _is_own_class(found: object) -> bool:
    from torch import nn, optim

    kinds = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler)
    return isinstance(found, type) and issubclass(found, kinds) and is_ours(f"{found.__module__}.")
