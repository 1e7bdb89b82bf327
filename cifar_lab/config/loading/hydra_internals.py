"""All that cifar_lab needs of Hydra's private parts. tests/test_private_hooks.py tries each."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
from omegaconf import DictConfig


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


def compose_noting(
    config_name: str, overrides: Sequence[str], note: Callable[[str, ConfigResult], None]
) -> DictConfig:
    """`hydra.compose`, which tells `note` of each file that it merges, in order."""
    loader: Any = GlobalHydra.instance().config_loader()

    def load_and_note(default: Any, repo: Any) -> ConfigResult:
        result = ConfigLoaderImpl._load_single_config(loader, default, repo)
        note(default.config_path, result)
        return result

    loader._load_single_config = load_and_note
    return hydra.compose(config_name, list(overrides), return_hydra_config=True)


def apply_values(tree: DictConfig, values: list[Override], given: Sequence[Override]) -> None:
    """End a composition that left out the `values`, as if it had had all that were `given`."""
    ConfigLoaderImpl._apply_overrides_to_config(values, tree)
    tree.hydra.runtime.cwd = os.fspath(Path.cwd())
    task = [override for override in given if not override.is_hydra_override()]
    tree.hydra.overrides.task = [override.input_line for override in task]
    tree.hydra.overrides.hydra = [o.input_line for o in given if o.is_hydra_override()]
    style = tree.hydra.job.config.override_dirname
    tree.hydra.job.override_dirname = get_overrides_dirname(
        task, style.exclude_keys, style.item_sep, style.kv_sep
    )


def launcher_context(instance: GlobalHydra, tree: DictConfig) -> HydraContext:
    return HydraContext(instance.config_loader(), Callbacks(tree))
