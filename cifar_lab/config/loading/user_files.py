"""Users' config files, read so that a line in a file means what it does on the command line."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.hydra_internals import FolderSource, register_source
from cifar_lab.config.loading.limits import check_yaml
from cifar_lab.config.loading.overrides import (
    ADDED_GROUPS,
    DEFAULT_GROUPS,
    SUFFIXES,
    choices_in,
    find_choice,
    unknown_choice,
)
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import NAMED_ENTRIES, schema_fields
from cifar_lab.errors import CifarLabError

_KEYED_BY_SETTINGS = ("search.space", "hydra.sweeper.params")
_SECTIONS = {key.rpartition(".")[0] for key, _ in schema_fields()}
_SECTIONS |= {*NAMED_ENTRIES, "hydra", "hydra.sweeper"}


class LimitedFileSource(FolderSource):
    """In place of Hydra's own source, for `--config-path` and `hydra.searchpath`."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file_of(config_path)
        if not file.is_relative_to(CONF_DIR) and file.is_file():
            check_yaml(file)
        return super().load_config(config_path)


# A launcher pickles the registry, and Hydra then compares the sources' names with its own.
LimitedFileSource.__name__ = "FileConfigSource"


class UserFolderSource(FolderSource):
    """Hydra's source for the folder of `--config-dir`."""

    @staticmethod
    def scheme() -> str:
        return "cifar-lab"

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path) or Path(self.path, config_path)
        check_yaml(file)
        text = file.read_text("utf-8-sig")
        if not text.strip():
            raise CifarLabError(f"{file} is empty. Write its settings into it.")
        header, settings = self.header_of(text), OmegaConf.to_container(OmegaConf.load(file))
        group = Path(config_path).parts[0]
        if isinstance(settings, dict) and (
            group == "experiment" or header["package"] == "_global_"
        ):
            header["package"] = header["package"] or "_global_"
            choices_of = partial(choices_in, [CONF_DIR, Path(self.path)])
            settings = as_experiment(settings, choices_of, str(file))
        elif isinstance(settings, dict) and group in Config.model_fields:
            settings = _nested(settings, group, str(file))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(settings), header)

    def _file(self, config_path: str) -> Path | None:
        stem = os.path.join(self.path, config_path.removesuffix(".yaml"))  # noqa: PTH118
        found = [file for suffix in SUFFIXES if (file := Path(stem + suffix)).is_file()]
        if len(found) > 1:
            raise CifarLabError(f"Both {found[0]} and {found[1].name} exist. Keep one of them.")
        return next(iter(found), None)


register_source(UserFolderSource)


def as_experiment(
    settings: Mapping[Any, Any], choices_of: Callable[[str], list[str]], origin: str
) -> dict[str, Any]:
    """Nest the dotted keys, and move `model: wrn` or `model: {name: wrn}` to the defaults list."""
    body = _nested(settings, "", origin)
    defaults = list(body.pop("defaults", None) or [])
    if isinstance(body.get("experiment"), str):
        base = _take_choice(body, "experiment", choices_of("experiment"), origin)
        defaults.insert(0, f"/experiment/{base}@_here_")
    for group in (*DEFAULT_GROUPS, *ADDED_GROUPS):
        if choice := _take_choice(body, group, choices_of(group), origin):
            entry = f"override /{group}" if group in DEFAULT_GROUPS else f"/{group}"
            defaults = [d for d in defaults if not (isinstance(d, dict) and entry in d)]
            # Hydra wants overrides last.
            defaults.insert(len(defaults) if group in DEFAULT_GROUPS else 0, {entry: choice})
    return {"defaults": defaults, **body} if defaults else body


def _take_choice(body: dict[str, Any], group: str, choices: list[str], origin: str) -> str | None:
    section = body.get(group)
    if isinstance(section, str) and "${" not in section:
        if not (choice := find_choice(section, choices)):
            raise CifarLabError(f"{origin}: there is {unknown_choice(group, section, choices)}")
        del body[group]
        return choice
    if isinstance(section, dict) and "_target_" not in section:
        if choice := find_choice(section.get("name"), choices):
            del section["name"]
        return choice
    return None


def _nested(settings: Mapping[Any, Any], section: str, origin: str) -> dict[str, Any]:
    """Only the schema's own sections are touched: an argument may well have dots in its keys."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        head, _, rest = key.partition(".") if isinstance(key, str) else (key, "", "")
        place = f"{section}.{head}".lstrip(".")
        value = {rest: value} if rest else value
        is_section = re.sub(r"^data\.views\.[^.]+", "data.augment", place) in _SECTIONS
        splits = (rest or is_section) and place not in _KEYED_BY_SETTINGS
        if is_section and isinstance(value, list):
            raise CifarLabError(f"{origin}: {place} cannot be a list. Give each entry a name.")
        if splits and isinstance(value, dict):
            value = _nested(value, place, origin)
        nested[head] = _joined(nested[head], value, place, origin) if head in nested else value
    return nested


def _joined(first: Any, second: Any, place: str, origin: str) -> dict[str, Any]:
    if place in DEFAULT_GROUPS:  # `model: wrn` beside `model.depth: 16`
        first, second = ({"name": x} if isinstance(x, str) else x for x in (first, second))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise CifarLabError(f"{origin} sets {place} twice. Keep one of them.")
    return first | {
        key: _joined(first[key], value, f"{place}.{key}", origin) if key in first else value
        for key, value in second.items()
    }
