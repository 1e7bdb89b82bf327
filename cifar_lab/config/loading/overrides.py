"""Overrides as people type them, of settings and of the choices in conf/, made fit for Hydra."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.text import shell_line

DEFAULT_GROUPS = ("model", "data", "optimizer", "scheduler", "logger")
"""Those in the defaults list of conf/config.yaml, whose choice Hydra overrides."""
ADDED_GROUPS = ("loss", "module", "metrics", "search")
"""Those whose choice Hydra appends."""
GROUPS = ("experiment", *DEFAULT_GROUPS, *ADDED_GROUPS)
SUFFIXES = (".yaml", ".yml")
_PATH_KEYS = (
    "data.root", "data.labels", "resume", "init_from", "code_from", "hydra.run.dir",
    "hydra.sweep.dir",
)  # fmt: skip
_QUOTES = ("'", '"')


def choices_in(folders: Iterable[Path], group: str) -> list[str]:
    names = {
        file.relative_to(folder / group).with_suffix("").as_posix()
        for folder in folders
        if group.isidentifier()
        for file in (folder / group).rglob("*")
        if file.suffix in SUFFIXES
    }
    return sorted(names)


def find_choice(typed: object, choices: list[str]) -> str | None:
    """The choice that a name means, in any letter case."""
    matches = [choice for choice in choices if choice.casefold() == str(typed).casefold()]
    return str(typed) if typed in matches else next(iter(matches), None)


def unknown_choice(group: str, typed: str, choices: list[str]) -> str:
    listed = ", ".join(choices) or "none"
    return f"no {group} called {typed}.{did_you_mean(typed, choices)} The choices are: {listed}."


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def literal(text: str | os.PathLike[str]) -> str:
    """Spelled so that Hydra does not interpolate it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(text))


def path_override(key: str, path: os.PathLike[str]) -> str:
    """It names just this path, even under `-m`, where a comma would start a list."""
    text = literal(path)
    return f"{key}={_quote(text) if ',' in text or text[0] in _QUOTES else text}"


@functools.lru_cache(maxsize=1024)
def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        key, equals, value = override.partition("=")
        if not equals:
            raise CifarLabError(f"Cannot read {override!r}. Write settings as key=value.") from None
        quoted = shell_line(f"{key}={_quote(value)}")
        raise CifarLabError(
            f"Hydra cannot parse {override}. If the value is text, quote it: {quoted}"
        ) from None


def tidy(override: str, choices_of: Callable[[str], list[str]], sweeping: bool = False) -> str:
    """Quote a path, check a choice, and make a leading `+` unnecessary."""
    key, value = key_of(override), override.partition("=")[2]
    if key in _PATH_KEYS and "=" in override and _needs_quotes(override, sweeping):
        override = f"{key}={_quote(value)}"
    parsed = parse(override)
    if parsed.is_sweep_override() and not sweeping:
        raise CifarLabError(f"{override} lists several values. Add -m to sweep over them.")
    if parsed.is_delete() or key.startswith(("hydra.", "hydra/")):
        return override
    value = override.partition("=")[2]
    group = key.removesuffix(".name")
    if choice := find_choice(value, choices_of(group)):
        # Reports write model.name=wrn, which must not merely rename another model.
        key, value = group, choice
    choices = choices_of(key)
    if not choices:
        # The schema, not Hydra, refuses unknown keys, since it can suggest the right one.
        return f"++{key}={value}"
    if not parsed.is_sweep_override() and value[:1] not in "['\"" and value not in choices:
        raise CifarLabError(f"There is {unknown_choice(key, value, choices)}")
    if key == "experiment":  # whether or not Hydra sees a `# @package` line in the file
        return f"+experiment@_global_={value}"
    return f"+{key}={value}" if key in ADDED_GROUPS else f"{key}={value}"


def _needs_quotes(override: str, sweeping: bool) -> bool:
    """A path stays text: unquoted, Hydra refuses accents and reads 2026_12_25 as a number."""
    value = override.partition("=")[2]
    if value == "null" or value[:1] in _QUOTES:
        return False
    try:
        return not (sweeping and parse(override).is_sweep_override())
    except CifarLabError:
        return True


def _quote(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()
