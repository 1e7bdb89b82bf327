"""Who set what: the files that Hydra merged, in order, and then the command line."""

import pickle
from dataclasses import dataclass
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import Container, DictConfig, OmegaConf

from cifar_lab.config.loading.choices import CONF_DIR
from cifar_lab.config.loading.hydra_internals import apply_values, compose_noting
from cifar_lab.config.loading.overrides import parse

COMMAND_LINE = "the command line"
SCHEMA = "schema_defaults"
_BUILT_IN = f"file://{CONF_DIR}"
_MERGED: dict[tuple[object, ...], bytes] = {}


@dataclass(frozen=True)
class Layer:
    name: str
    """Such as `model/wrn` or `experiment/fast90`."""
    settings: dict[str, Any]
    is_built_in: bool = False

    def section(self, key: str) -> dict[str, Any]:
        found = self.settings.get(key)
        return found if isinstance(found, dict) else {}


def compose_in_layers(config_name: str, overrides: list[str]) -> tuple[DictConfig, list[Layer]]:
    """`hydra.compose`, within a Hydra of our own, and what went into the result."""
    given = [parse(override) for override in overrides]
    values = [] if any(o.is_delete() for o in given) else [*filter(_is_value, given)]
    choices = tuple(text for text in overrides if not values or not _is_value(parse(text)))
    tree, layers = _merged_files(config_name, choices)
    apply_values(tree, values, given)
    typed = OmegaConf.create()
    for override in given:
        if not override.is_delete() and not override.key_or_group.startswith("hydra"):
            OmegaConf.update(typed, override.key_or_group, override.value())
    return tree, [*layers, Layer(COMMAND_LINE, _plain(typed))]


def _is_value(override: Override) -> bool:
    """Whether it leaves the choice of files alone."""
    key = override.key_or_group
    return key != "hydra.searchpath" and (override.is_force_add() or key.startswith("hydra."))


def _merged_files(config_name: str, choices: tuple[str, ...]) -> tuple[DictConfig, list[Layer]]:
    """Merging takes Hydra 0.15 s, so the jobs of a sweep share it where only conf/ is read."""
    sources = tuple(map(repr, GlobalHydra.instance().config_loader().get_sources()))
    files = hash(tuple(file.read_bytes() for file in CONF_DIR.rglob("*.yaml") if file.is_file()))
    key = (config_name, choices, sources, files)
    if key in _MERGED:
        return pickle.loads(_MERGED[key])  # our own, and far quicker than a deepcopy
    layers, places = [], set()

    def note(name: str, result: ConfigResult) -> None:
        places.add("" if name == SCHEMA or result.provider == "hydra" else result.path)
        if not name.startswith("hydra/"):
            layers.append(Layer(name, _plain(result.config), result.path == _BUILT_IN))

    tree = compose_noting(config_name, choices, note)
    if places <= {"", _BUILT_IN}:
        _MERGED[key] = pickle.dumps((tree, layers))
    return tree, layers


def _plain(config: Container) -> Any:
    return OmegaConf.to_container(config)
