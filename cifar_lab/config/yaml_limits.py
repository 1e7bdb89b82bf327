"""A quick refusal of YAML that would take a parser's stack, or the machine's memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import yaml

from cifar_lab.errors import CifarLabError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 32, 20_000
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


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


def _events(stream: BinaryIO, file: str) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(stream, LOADER)
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and meets its own limit first
            raise _too_deep(file) from None
        raise


def _too_deep(file: str) -> CifarLabError:
    return CifarLabError(f"{file} nests more than {MAX_DEPTH} levels deep. Flatten it.")
