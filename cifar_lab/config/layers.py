"""Who set what: the files that Hydra merged, in order, and then the command line."""

from dataclasses import dataclass
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from cifar_lab.config.choices import CONF_DIR
from cifar_lab.config.overrides import parse

COMMAND_LINE = "the command line"
SCHEMA = "schema_defaults"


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
    loader: Any = GlobalHydra.instance().config_loader()
    load, layers = type(loader)._load_single_config, []

    def load_and_note(default: Any, repo: Any) -> Any:
        result = load(loader, default, repo)
        if not default.config_path.startswith("hydra/"):
            is_built_in = result.path == f"file://{CONF_DIR}"
            layers.append(Layer(default.config_path, _plain(result.config), is_built_in))
        return result

    # Hydra has no hook for this, and reading the files again would double the time of a sweep.
    loader._load_single_config = load_and_note
    tree = hydra.compose(config_name, overrides, return_hydra_config=True)
    typed = OmegaConf.create()
    for override in map(parse, overrides):
        if not override.is_delete() and not override.key_or_group.startswith("hydra"):
            OmegaConf.update(typed, override.key_or_group, override.value())
    return tree, [*layers, Layer(COMMAND_LINE, _plain(typed))]


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config)
