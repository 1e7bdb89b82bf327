"""Limits on YAML from outside, so that a small file cannot take all of the memory or time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from cifar_lab.config.settings import value_at
from cifar_lab.errors import CifarLabError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 32, 20_000


def check_yaml(file: Path) -> None:
    with file.open("rb") as stream:
        check_yaml_stream(stream, str(file))


def check_yaml_stream(stream: BinaryIO, file: str) -> None:
    """Walk the parser's events, which neither recurses nor copies what an alias names."""
    if len(stream.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise CifarLabError(f"{file} is over the limit of 1 MB for a config. Check the path.")
    stream.seek(0)
    total = 0
    anchored: dict[str, tuple[int, int]] = {}  # the number of values, and their depth
    opened: list[tuple[str | None, int]] = []  # the anchor, and the values before it
    deepest = [0]  # within the file, and within each open list or mapping
    for event in _events(stream, file):
        count, depth = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            deepest.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), count, depth = opened.pop(), 0, deepest.pop() + 1
            anchored[anchor or ""] = (total - before, depth)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise CifarLabError(f"In {file}, &{event.anchor} holds itself. Remove that alias.")
            count, depth = anchored.get(event.anchor or "", (1, 0))
        total, deepest[-1] = total + count, max(deepest[-1], depth)
        if len(opened) + depth > MAX_DEPTH:
            raise _too_deep(file)
        if total > MAX_VALUES:
            raise CifarLabError(
                f"{file} holds more than {MAX_VALUES:,} values, counting those that its aliases "
                "repeat. Keep long lists in a file of their own, and give its path."
            )


def check_interpolations(tree: Any) -> None:
    """OmegaConf copies what `${...}` names, and a few lines can double a value again and again."""
    sizes: dict[tuple[str, ...], int] = {}

    def size_at(path: tuple[str, ...], depth: int) -> int:
        if path not in sizes:
            if depth > 2 * MAX_DEPTH:
                raise CifarLabError("The config's ${...} lead on and on. Give the values instead.")
            sizes[path], value = 0, value_at(tree, path)  # OmegaConf explains a circle itself
            own = 0 if value is None else 50 + (len(value) if isinstance(value, str) else 0)
            sizes[path] = own + sum(size_at(part, depth + 1) for part in _parts(value, path))
        return sizes[path]

    if size_at((), 0) > 2 * MAX_BYTES:
        raise CifarLabError("The config's ${...} would make it larger than 2 MB. Use fewer.")


def _events(stream: BinaryIO, file: str) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(stream, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and meets its own limit first
            raise _too_deep(file) from None
        raise


def _too_deep(file: str) -> CifarLabError:
    return CifarLabError(f"{file} nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _parts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The places of what a value holds, or may name in an interpolation."""
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        yield from ((*path, str(key)) for key in keys)
    elif isinstance(value, str):
        for dots, name in re.findall(r"(?:\$\{|\$\{[\w.]+:)\s*(\.*)([\w.\[\]-]+)\s*[,}]", value):
            yield (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", name))
