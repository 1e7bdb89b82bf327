"""A run's config.yaml, and the user's changes to it when the run is resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from cifar_lab.config.schema import Config
from cifar_lab.config.settings import assign, flatten, parse_config, saved_settings
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically
from cifar_lab.models import BUILT_IN_PREFIX

CONFIG_FILE = "config.yaml"


def write_settings(directory: Path, config: Config) -> None:
    text = yaml.safe_dump(saved_settings(config), sort_keys=False, allow_unicode=True)
    write_atomically(directory / CONFIG_FILE, text.encode())


def read_settings(directory: Path) -> dict[str, Any]:
    """Read config.yaml as data alone: no tags, and no interpolation."""
    path = directory / CONFIG_FILE
    try:
        settings = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (FileNotFoundError, NotADirectoryError):
        raise CifarLabError(
            f"{directory} is not a run directory: it has no {CONFIG_FILE}. Check the path."
        ) from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise CifarLabError(f"Cannot read {path}; restore it from a copy. {error}") from None
    if not isinstance(settings, dict):
        raise CifarLabError(f"{path} holds no settings; restore it from a copy.")
    return settings


def resumed_config(directory: Path, changes: Mapping[str, Any]) -> Config:
    """Lay the settings that the user gave, as dotted keys, over those of a saved run."""
    settings = saved_settings(parse_config(read_settings(directory)))
    unconfirmed = [
        str(value)
        for key, value in flatten(settings).items()
        if _names_outside_code(key, value) and key not in changes
    ]
    if unconfirmed and changes.get("trust_code") is not True:
        raise CifarLabError(
            f"{directory / CONFIG_FILE} names code from outside cifar_lab: "
            f"{', '.join(unconfirmed)}. If you trust the run, add trust_code=true."
        )
    root = settings["data"]["root"]
    if root is not None and not Path(root).exists():
        settings["data"]["root"] = None  # another machine: look in the usual place
    if (
        changes.get("model._target_", settings["model"]["_target_"])
        != settings["model"]["_target_"]
    ):
        settings["model"] = {}
    for key, value in changes.items():
        assign(settings, key, value)
    return parse_config(settings)


def _names_outside_code(key: str, value: Any) -> bool:
    if key == "model._target_":
        return not value.startswith(BUILT_IN_PREFIX)
    is_callback = key.startswith("trainer.callbacks.") and key.endswith("._target_")
    return is_callback or (key.startswith("trainer.ddp.env.") and "PLUGIN" in key)
