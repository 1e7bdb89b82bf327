"""A Hydra of our own, which also tells who set what.

This is the one file that uses Hydra's private parts. tests/test_private_hooks.py tries each.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext
from hydra.version import VersionBase
from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.overrides import parse

COMMAND_LINE = "the command line"
SCHEMA = "schema_defaults"
_BUILT_IN = f"file://{CONF_DIR}"
_MERGED: dict[tuple[object, ...], bytes] = {}


@dataclass(frozen=True)
class Layer:
    """One of the files that Hydra merged, or the command line."""

    name: str
    """Such as `model/wrn` or `experiment/fast90`."""
    settings: dict[str, Any]
    is_built_in: bool = False

    def section(self, key: str) -> dict[str, Any]:
        found = self.settings.get(key)
        return found if isinstance(found, dict) else {}


class FolderSource(FileConfigSource):
    """Hydra's source for a folder of YAML files, to build on."""

    def file_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))

    def header_of(self, text: str) -> dict[str, str | None]:
        return self._get_header_dict(text)


def register_source(source: type[FolderSource]) -> None:
    SourcesRegistry.instance().register(source)


@contextmanager
def own_hydra(folder: Path, file_source: type[FolderSource]) -> Iterator[GlobalHydra]:
    """A Hydra that reads files by `file_source`. One that the caller has set up is put back."""
    kinds = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    singletons = Singleton._instances
    callers: dict[type, Any] = {kind: singletons.pop(kind) for kind in kinds if kind in singletons}
    Plugins.instance()  # its first use registers Hydra's own sources
    sources = SourcesRegistry.instance().types
    own_source, sources["file"] = sources["file"], file_source
    try:
        hydra.initialize_config_dir(os.fspath(folder.resolve()), "train", "1.3")
        yield GlobalHydra.instance()
    finally:
        sources["file"] = own_source
        for kind in kinds:
            singletons.pop(kind, None)
        singletons.update(callers)


def compose_in_layers(config_name: str, overrides: list[str]) -> tuple[DictConfig, list[Layer]]:
    """`hydra.compose`, within `own_hydra`, and what went into the result, in order."""
    given = [parse(override) for override in overrides]
    # Plain values are put in afterwards, so that runs that differ in them share the merged files.
    values = [] if any(o.is_delete() for o in given) else [*filter(_is_value, given)]
    choices = tuple(text for text in overrides if not values or not _is_value(parse(text)))
    tree, layers = _merged_files(config_name, choices)
    _apply_values(tree, values, given)
    # For ${hydra:...} in users' files. set_config would spend a fifth of the time on a copy.
    HydraConfig.instance().cfg = cast(Any, tree)
    typed = OmegaConf.create()
    for override in given:
        if not override.is_delete() and not override.key_or_group.startswith("hydra"):
            OmegaConf.update(typed, override.key_or_group, override.value())
    return tree, [*layers, Layer(COMMAND_LINE, _plain(typed))]


def launcher_context(instance: GlobalHydra, tree: DictConfig) -> HydraContext:
    return HydraContext(instance.config_loader(), Callbacks(tree))


def _is_value(override: Override) -> bool:
    """Whether it leaves the choice of files alone."""
    if override.key_or_group.startswith("hydra."):
        return override.get_key_element() in ("hydra.run.dir", "hydra.sweep.dir")
    return override.is_force_add() and override.package is None


def _merged_files(config_name: str, choices: tuple[str, ...]) -> tuple[DictConfig, list[Layer]]:
    """Merging takes Hydra 0.15 s, so the jobs of a sweep share it where only conf/ is read."""
    loader: Any = GlobalHydra.instance().config_loader()
    files = hash(tuple(file.read_bytes() for file in CONF_DIR.rglob("*.yaml") if file.is_file()))
    key = (config_name, choices, tuple(map(repr, loader.get_sources())), files)
    if key in _MERGED:
        return pickle.loads(_MERGED[key])  # our own, and far quicker than a deepcopy
    layers, places = [], set()

    def load_and_note(default: Any, repo: Any) -> ConfigResult:
        name = default.config_path
        result = ConfigLoaderImpl._load_single_config(loader, default, repo)
        if name != SCHEMA and result.provider != "hydra":
            places.add(result.path)
        if not name.startswith("hydra/"):
            layers.append(Layer(name, _plain(result.config), result.path == _BUILT_IN))
        return result

    loader._load_single_config = load_and_note
    tree = hydra.compose(config_name, list(choices), return_hydra_config=True)
    if places <= {_BUILT_IN}:
        _MERGED[key] = pickle.dumps((tree, layers))
    return tree, layers


def _apply_values(tree: DictConfig, values: list[Override], given: Sequence[Override]) -> None:
    """End a composition that left out the `values`, as if it had had all that were `given`."""
    for value in values:
        try:
            OmegaConf.update(tree, value.key_or_group, value.value(), force_add=True)
        except OmegaConfBaseException as error:
            raise ValueError(f"Error merging override {value.input_line}") from error
    tree.hydra.runtime.cwd = os.fspath(Path.cwd())
    task = [override for override in given if not override.is_hydra_override()]
    tree.hydra.overrides.task = [override.input_line for override in task]
    tree.hydra.overrides.hydra = [o.input_line for o in given if o.is_hydra_override()]
    style = tree.hydra.job.config.override_dirname
    tree.hydra.job.override_dirname = get_overrides_dirname(
        task, style.exclude_keys, style.item_sep, style.kv_sep
    )


def _plain(config: Container) -> Any:
    return OmegaConf.to_container(config)
