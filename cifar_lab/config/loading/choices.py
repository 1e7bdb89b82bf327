"""Hydra's config groups: the folders of conf/, and the choices in them."""

from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
DEFAULT_GROUPS = ("model", "data", "optimizer", "scheduler", "logger")
"""Those in the defaults list of conf/config.yaml, whose choice Hydra overrides."""
ADDED_GROUPS = ("loss", "module", "metrics", "search")
"""Those whose choice Hydra appends."""
GROUPS = ("experiment", *DEFAULT_GROUPS, *ADDED_GROUPS)
SUFFIXES = (".yaml", ".yml")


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
