"""The one builder of `_target_`s. They nest by Hydra's rules, and each call is checked.

An *offer* is a value that cifar_lab knows, such as `num_classes`. It goes to every target, at any
depth, that has a parameter of that name and was not given it.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from cifar_lab.config.schema import CLASSIFIER, Config
from cifar_lab.config.schema.fields import Component
from cifar_lab.config.settings import spell
from cifar_lab.config.targets import Target, explaining
from cifar_lab.config.targets.trust import is_ours
from cifar_lab.errors import CifarLabError

_RESERVED = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
_FILLED_BY_US = ("num_classes", "network", "params", "optimizer", "total_steps")
_NOT_TYPES = {"class", "torch", "typing", "Optional", "None"}
Node = Mapping[str, Any]
_NOTHING: Node = {}


def build(
    node: Node,
    setting: str,
    offers: Node = _NOTHING,
    *,
    subject: tuple[str, Any] | None = None,
    keywords: Node = _NOTHING,
) -> Any:
    """Call the node's target, whether or not it says `_partial_`.

    `subject` is the name and value of what it works on, which it may also take first under another
    name. `keywords` are offers to it alone, which its **kwargs take too.
    """
    target = _target_of(node, setting)
    offers = {**offers, **dict([subject] if subject else [])}
    taken = {**target.named(offers), **(keywords if target.takes_any else target.named(keywords))}
    first = []
    if subject and subject[0] not in taken:
        if target.lacks_positional([*node, *taken]):
            first = [subject[1]]
        elif target.takes_any:
            taken[subject[0]] = subject[1]
    return _call(target, node, offers, taken, first)


def build_callable(node: Node, setting: str, offers: Node = _NOTHING) -> Callable[..., Any]:
    """For a loss, a metric or a transform, where a function may be the thing or may make it."""
    target = _target_of(node, setting)
    is_the_thing = not inspect.isclass(target.callee) and (
        node.get("_partial_") or target.lacks_positional([*node, *offers])
    )
    built = _built({**node, "_partial_": is_the_thing}, setting, offers)
    if not callable(built):
        raise CifarLabError(f"{setting}._target_={target.path} makes nothing that can be called.")
    return built


def check_targets(config: Config, imported_by: str | None = None) -> None:
    """Find every target from outside and check its arguments' names, without building any.

    `imported_by` names other processes, which start afresh and cannot see into a script.
    """
    for setting, node in _nodes(config.model_dump(), ""):
        path = node["_target_"]
        if imported_by and re.match(r"__main__[.:]", str(path)):
            raise CifarLabError(
                f"{imported_by} cannot import {setting}._target_={path}. "
                "Move it to a file of its own, and name that module."
            )
        section = getattr(config, setting, None)
        given = section.arguments if isinstance(section, Component) else node
        if path == CLASSIFIER and (stray := next(iter(given), None)):
            raise CifarLabError(f"{setting}.{stray} is for a subclass. Set {setting}._target_ too.")
        if path and not is_ours(path):
            names = [name for name in given if name not in _RESERVED]
            _target_of(node, setting).check_names(names, hidden=_FILLED_BY_US)


def _nodes(value: Any, setting: str) -> Iterator[tuple[str, Node]]:
    if isinstance(value, Mapping) and "_target_" in value:
        yield setting, value
    if isinstance(value, Mapping) and value.get("_recursive_", True):
        for key, item in value.items():
            yield from _nodes(item, f"{setting}.{key}".lstrip("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _nodes(item, f"{setting}.{index}")


def _target_of(node: Node, setting: str) -> Target:
    if not isinstance(path := node.get("_target_"), str | type):
        raise CifarLabError(f"{setting}._target_ must be the import path of a class or a function.")
    return Target(path, setting)


def _built(value: Any, setting: str, offers: Node) -> Any:
    """The value with its targets built. Text is final: nothing in it is interpolated again."""
    if isinstance(value, list):
        return [_built(item, f"{setting}.{i}", offers) for i, item in enumerate(value)]
    if isinstance(value, Mapping) and "_target_" in value:
        target, is_partial = _target_of(value, setting), bool(value.get("_partial_"))
        taken = target.named(offers)
        if is_partial:  # whoever completes it hands it the optimizer or the parameters
            taken = {name: v for name, v in taken.items() if isinstance(v, int | float | str)}
        return _call(target, value, offers, taken, is_partial=is_partial)
    if isinstance(value, Mapping):
        return {key: _built(item, f"{setting}.{key}", offers) for key, item in value.items()}
    if isinstance(value, str) and value in ("planned_steps", "steps_per_epoch"):
        return offers.get(value, value)
    return value


def _call(
    target: Target,
    node: Node,
    offers: Node,
    taken: Node,
    first: Sequence[Any] = (),
    is_partial: bool = False,
) -> Any:
    """`taken` are the offers for this target, and `first` comes before the node's `_args_`."""

    def argument(name: str, value: Any) -> Any:
        is_recursive = node.get("_recursive_", True)
        return _built(value, f"{target.setting}.{name}", offers) if is_recursive else value

    args = (*first, *(argument("_args_", value) for value in node.get("_args_") or ()))
    given = {name: argument(name, value) for name, value in node.items() if name not in _RESERVED}
    kwargs = {**taken, **given}
    for name in given.keys() & target.parameters.keys():
        kwargs[name] = _as_annotated(given[name], target.parameters[name].annotation)
    target.check_names(given, hidden=[*taken, *list(target.parameters)[: len(args)]])
    if is_partial:
        return partial(target.callee, *args, **kwargs)
    target.check_complete(kwargs, len(args))
    typed = ", ".join(f"{target.setting}.{name}={_shown(node[name])}" for name in given)
    what = f"Cannot build {target.setting}._target_={target.path}"
    with explaining(f"{what} with {typed}" if typed else what, "Check its arguments.", given):
        return target.callee(*args, **kwargs)


def _as_annotated(value: Any, annotation: object) -> Any:
    """YAML has no tensors, so a list of numbers stands for one, as for a loss's class weights."""
    words = set(re.findall(r"\w+", str(annotation))) - _NOT_TYPES
    is_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    if is_numbers and words == {"Tensor"}:
        import torch

        return torch.tensor(value, dtype=torch.float32)
    return value


def _shown(value: Any) -> str:
    return spell(value) if value is None or isinstance(value, int | float | str | list) else "..."
