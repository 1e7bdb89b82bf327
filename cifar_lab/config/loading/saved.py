"""A run's config.yaml, and the user's changes to it when the run is resumed."""

import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from cifar_lab.config.loading.limits import check_yaml, check_yaml_stream
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import (
    assign,
    flatten,
    parse_config,
    remove_null_entries,
    saved_settings,
)
from cifar_lab.config.targets import name_of
from cifar_lab.config.targets.trust import outside_code, require_own_code
from cifar_lab.errors import CifarLabError
from cifar_lab.files import load_torch_file, write_atomically
from cifar_lab.text import printable

CONFIG_FILE, SUMMARY_FILE = "config.yaml", "summary.json"


def write_settings(directory: Path, config: Config) -> None:
    write_atomically(directory / CONFIG_FILE, _as_yaml(config))


def check_readable_when_saved(config: Config) -> None:
    check_yaml_stream(io.BytesIO(_as_yaml(config)), "The config")


def read_settings(directory: Path) -> dict[str, Any]:
    """Read config.yaml as data alone: no tags, and no interpolation."""
    path = directory / CONFIG_FILE
    try:
        check_yaml(path)
        settings = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError):
        raise CifarLabError(
            f"{directory} is not a run directory: it has no {CONFIG_FILE}. Check the path."
        ) from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise CifarLabError(f"Cannot read {path}; restore it from a copy. {error}") from None
    if not isinstance(settings, dict):
        raise CifarLabError(f"{path} holds no settings; restore it from a copy.")
    return settings


def settings_of(path: Path) -> dict[str, Any]:
    """Of a run or a checkpoint. Nothing for a file from elsewhere, or for a damaged one."""
    if (path / CONFIG_FILE).is_file():
        return read_settings(path)
    if path.is_file():
        with suppress(Exception):
            return dict(load_torch_file(path, peek=True)["cifar_lab"]["config"])
    return {}


def resumed_config(directory: Path, changes: Mapping[str, Any]) -> Config:
    """Lay the settings that the user gave, as dotted keys, over those of a saved run."""
    settings = saved_settings(parse_config(read_settings(directory)))
    saved = flatten(settings)
    root = settings["data"]["root"]
    if root is not None and not Path(root).exists():
        settings["data"]["root"] = None  # another machine: look in the usual place
    changes = {"trainer.fit_memory": False, **changes}  # the run has made that choice
    for key in [key for key in changes if key.endswith("._target_")]:
        section = key.removesuffix("._target_")
        if changes[key] != saved.get(key):
            assign(settings, section, {})  # the saved arguments were for another target
        elif changes.get(f"{section}.name") == name_of(changes[key]):
            del changes[f"{section}.name"]  # naming the target again does not rename the run
        if changes[key] is None and "." not in section:
            del changes[key]
    for key, value in changes.items():
        assign(settings, key, value)
    remove_null_entries(settings)

    if changes.get("trust_code") is not True:
        named = set(outside_code(changes))
        require_own_code(settings, directory / CONFIG_FILE, "add trust_code=true", named)
    return parse_config(settings)


def _as_yaml(config: Config) -> bytes:
    settings = saved_settings(config)
    try:
        text = yaml.dump(settings, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
    except UnicodeEncodeError as error:
        raise CifarLabError(
            f"{printable(error.object)} is not UTF-8, so the config cannot be saved. Rename it."
        ) from None
    return text.encode()
