"""Who set what: the files that Hydra merged, in order, and then the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from cifar_lab.config.choices import CONF_DIR
from cifar_lab.config.overrides import parse
from cifar_lab.config.settings import assign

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


def layers_of(tree: DictConfig, overrides: Sequence[str]) -> list[Layer]:
    """For a tree that Hydra, still initialised, has composed from these tidy overrides."""
    sources = [
        SourcesRegistry.instance().resolve(s.schema)(s.provider, f"{s.schema}://{s.path}")
        for s in tree.hydra.runtime.config_sources
    ]
    loader, main = GlobalHydra.instance().config_loader(), tree.hydra.job.config_name
    layers = []
    for entry in loader.compute_defaults_list(main, list(overrides), RunMode.RUN).defaults:
        name = str(entry.config_path)
        if not name.startswith("hydra/"):
            source = next(source for source in sources if source.is_config(name))
            content: Any = OmegaConf.to_container(source.load_config(name).config)
            content.pop("defaults", None)
            settings: dict[str, Any] = {}
            assign(settings, entry.package, content) if entry.package else settings.update(content)
            layers.append(Layer(name, settings, source.path == str(CONF_DIR)))
    typed: DictConfig = OmegaConf.create()
    for override in map(parse, overrides):
        if not override.is_delete() and not override.key_or_group.startswith("hydra"):
            OmegaConf.update(typed, override.key_or_group, override.value())
    settings = OmegaConf.to_container(typed)  # type: ignore[assignment]
    return [*layers, Layer(COMMAND_LINE, settings)]
