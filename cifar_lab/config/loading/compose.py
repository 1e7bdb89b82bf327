"""From overrides to a checked Config, through Hydra."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.hydra_internals import SCHEMA, Layer, compose_in_layers, own_hydra
from cifar_lab.config.loading.inheritance import settle_targets, take_architecture
from cifar_lab.config.loading.limits import check_interpolations
from cifar_lab.config.loading.overrides import (
    DEFAULT_GROUPS,
    GROUPS,
    choices_in,
    key_of,
    literal,
    tidy,
)
from cifar_lab.config.loading.saved import SUMMARY_FILE, resumed_config
from cifar_lab.config.loading.stages import take_own_stages
from cifar_lab.config.loading.user_files import LimitedFileSource, UserFolderSource, as_experiment
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import (
    assign,
    differing_keys,
    flatten,
    is_under,
    parse_config,
    remove_null_entries,
)
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.files import user_path

Settings = Config | Mapping[str, Any]
"""A whole config, or any part of one: a dict, or the DictConfig of a user's own Hydra app."""
_SUBMITIT_CHOICES = ("hydra/launcher=slurm", "hydra/launcher=submitit")
_HONOURED_HYDRA_KEYS = (
    "hydra.run.dir", "hydra.sweep.dir", "hydra.sweeper.params", "hydra.launcher",
    "hydra/launcher", "hydra.searchpath", "hydra.mode", "hydra.job.name",
)  # fmt: skip
_GIVEN = "given"  # the group under which Hydra finds settings that came as an object
_WHOLE, _PART = "config", "settings"

ConfigStore.instance().store(name=SCHEMA, node=Config().model_dump())


@dataclass(frozen=True)
class Destination:
    """Where output goes. A name made from the clock gets a number when it is already taken."""

    path: Path
    from_clock: bool = False


@dataclass(frozen=True)
class Composed:
    config: Config
    run_dir: Destination
    sweep_dir: Destination
    hydra_config: DictConfig
    notices: tuple[str, ...] = ()
    has_auto_seed: bool = False
    """The config then has the first seed, and a sweep decides how many follow."""

    @property
    def uses_launcher(self) -> bool:
        """Whether one of Hydra's plugins, and not this machine, runs a sweep's jobs."""
        return not self.hydra_config.hydra.launcher._target_.endswith("BasicLauncher")


@dataclass(frozen=True)
class ConfigLoader:
    """Composes configs from conf/, and from a user's folder of the same shape."""

    config_dir: Path | None = None
    config_path: Path = CONF_DIR
    config_name: str = "config"
    given: Settings | None = None
    """Settings that count as one more experiment."""

    @classmethod
    def for_call(
        cls, arguments: Sequence[str | Settings], config_dir: str | os.PathLike[str] | None
    ) -> tuple[Self, list[str]]:
        """The loader and the overrides for the arguments of `fit`, `sweep` or `compose`."""
        loader = cls(Path(config_dir) if config_dir else None)
        if arguments and isinstance(given := arguments[0], Config | Mapping):
            if isinstance(given, DictConfig):  # now, while the caller's own Hydra is in place
                with _as_short_errors():
                    given = _resolved(given)
            loader, arguments = replace(loader, given=given), arguments[1:]
        if wrong := [argument for argument in arguments if not isinstance(argument, str)]:
            raise CifarLabError(
                f"Cannot use {wrong[0]!r} as an override. Give at most one config, and then "
                "each override as a string of its own."
            )
        return loader, cast(list[str], list(arguments))

    @contextmanager
    def hydra(self) -> Iterator[GlobalHydra]:
        """A Hydra of our own. One that the caller has set up is put back afterwards."""
        for folder in (self.config_dir, self.config_path):
            if folder is not None and not folder.is_dir():
                raise CifarLabError(f"There is no config folder {folder}. Check the path.")
        with own_hydra(self.config_path, LimitedFileSource) as instance:
            yield instance

    def tidy(self, overrides: Sequence[str]) -> list[str]:
        tidied = [tidy(override, self.choices_of) for override in overrides]
        if any(override.startswith(_SUBMITIT_CHOICES) for override in overrides):
            require_extra("slurm", "That launcher", "submitit")
        if self.config_dir is not None and "hydra.searchpath" not in map(key_of, tidied):
            folder = str(self.config_dir.resolve()).replace('"', '\\"')
            tidied.append(f'hydra.searchpath=["{UserFolderSource.scheme()}://{folder}"]')
        return tidied if self.given is None else [*self._store_given(tidied), *tidied]

    def choices_of(self, group: str) -> list[str]:
        return choices_in(filter(None, (self.config_path, self.config_dir)), group)

    def compose(self, overrides: Sequence[str], is_whole: bool = False) -> Composed:
        """Overrides are whole if they describe one run, and not only what a sweep's jobs share."""
        with self.hydra():
            tree, settings, notices, has_auto_seed = self._merge(overrides, is_whole)
            resume = settings.get("resume")
            if isinstance(resume, str) and resume not in ("", "auto"):
                config = resumed_config(user_path(resume), self._changes(overrides, settings))
            else:
                remove_null_entries(settings)
                config = parse_config(settings)
            with _as_short_errors():
                directories = _destination(tree.hydra.run), _destination(tree.hydra.sweep)
            return Composed(config, *directories, tree, tuple(notices), has_auto_seed)

    def compose_run(self, overrides: Sequence[str]) -> Composed:
        composed = self.compose(overrides, is_whole=True)
        has_grid = composed.hydra_config.hydra.sweeper.get("params") or composed.has_auto_seed
        if has_grid or composed.config.search.space or composed.uses_launcher:
            raise CifarLabError("This config describes a sweep or a search. Add -m to run it.")
        return composed

    def hydra_settings(self, overrides: Sequence[str]) -> DictConfig:
        """The unchecked config, for reading how to sweep before any job is known."""
        with self.hydra(), _as_short_errors():
            return hydra.compose(self.config_name, self.tidy(overrides), return_hydra_config=True)

    def _merge(
        self, overrides: Sequence[str], is_whole: bool = False
    ) -> tuple[DictConfig, dict[str, Any], list[str], bool]:
        """Hydra's whole tree, our unchecked settings, notices, and whether the seed is `auto`."""
        with _as_short_errors():
            tidied = self.tidy(overrides)
            tree, layers = compose_in_layers(self.config_name, tidied)
            is_auto = not OmegaConf.is_interpolation(tree, "seed") and tree.get("seed") == "auto"
            if is_auto:  # before ${seed} is resolved
                tree.seed = 0
            settings = _own_settings(tree)
        typed = _typed_groups(tidied)
        notices = settle_targets(settings, layers, typed)
        take_own_stages(settings, is_whole)
        has_its_network = take_architecture(settings, layers, typed)
        if not any("code_from" in layer.settings for layer in layers if layer.name != SCHEMA):
            if (self.config_path / SUMMARY_FILE).is_file():  # the repeat of a run
                settings["code_from"] = str(self.config_path.absolute())
            elif has_its_network:
                settings["code_from"] = settings["init_from"]
        if _sets(layers, "model", "gradient_checkpointing"):
            assign(settings, "trainer.fit_memory", False)
        if settings.get("name") is None:
            settings["name"] = _experiment_name(layers)
        return tree, settings, [*notices, *_idle_hydra_settings(layers, overrides)], is_auto

    def _store_given(self, overrides: Sequence[str]) -> list[str]:
        """Make the given settings a file to Hydra, and return the overrides that load it."""
        removed = []
        if isinstance(self.given, Config):
            if typed := sorted(_typed_groups(overrides)):
                raise CifarLabError(
                    f"A whole config has made its choices, so {typed[0]}= cannot follow it. "
                    "Give that choice to compose, or give all settings as overrides."
                )
            settings = _escaped(self.given.model_dump())
            removed = [f"~{group}" for group in DEFAULT_GROUPS]
        else:
            settings = as_experiment(_escaped(self.given), self.choices_of, "The config")
        name = _WHOLE if removed else _PART
        ConfigStore.instance().store(name, settings, _GIVEN)
        return [*removed, f"+{_GIVEN}@_global_={name}"]

    def _changes(self, overrides: Sequence[str], settings: dict[str, Any]) -> dict[str, Any]:
        """What the user asked for: the keys that they named, and those that their choices set."""
        asked = flatten(settings)
        changed = differing_keys(asked, flatten(replace(self, given=None)._merge([])[1]))
        named = [key_of(override) for override in overrides]
        groups = [key for key in named if self.choices_of(key)]
        named = [key for key in named if key not in groups]
        named += [f"{group}.{key}" for group in groups for key in ("name", "_target_")]
        named += flatten(self.given) if isinstance(self.given, Mapping) else ()
        # Asking for a built-in choice is asking for no target.
        asked = {key: None for key in named if key.endswith("._target_")} | asked
        return {
            key: value for key, value in asked.items() if key in changed or is_under(key, *named)
        }


def compose(*overrides: str | Settings, config_dir: str | os.PathLike[str] | None = None) -> Config:
    """Return the checked config that the command line would make of these overrides."""
    loader, texts = ConfigLoader.for_call(overrides, config_dir)
    if (composed := loader.compose(texts, is_whole=True)).has_auto_seed:
        raise CifarLabError("A config has one seed. Give seed=auto to `sweep` instead.")
    return composed.config


def default_run_dir() -> Destination:
    return ConfigLoader().compose([]).run_dir


def _typed_groups(tidy_overrides: Sequence[str]) -> set[str]:
    chosen = (override for override in tidy_overrides if not override.startswith(("++", "~")))
    return {key_of(override).partition("@")[0] for override in chosen} & set(GROUPS)


def _sets(layers: Sequence[Layer], section: str, key: str) -> bool:
    """Whether a setting was chosen, and is not merely the default."""
    chosen = (layer for layer in layers if layer.name not in (SCHEMA, f"{_GIVEN}/{_WHOLE}"))
    return any(key in layer.section(section) for layer in chosen)


def _experiment_name(layers: Sequence[Layer]) -> str | None:
    """The last one's, since an experiment comes after those that it builds on."""
    names = [layer.name for layer in layers if layer.name.startswith("experiment/")]
    return names[-1].removeprefix("experiment/") if names else None


def _idle_hydra_settings(layers: Sequence[Layer], overrides: Sequence[str]) -> Iterator[str]:
    in_files = [key for layer in layers for key in flatten(layer.section("hydra"), "hydra.")]
    typed = [key for key in map(key_of, overrides) if key.startswith(("hydra.", "hydra/"))]
    idle = [key for key in (*in_files, *typed) if not is_under(key, *_HONOURED_HYDRA_KEYS)]
    idle = ["hydra.callbacks" if is_under(key, "hydra.callbacks") else key for key in idle]
    for key in dict.fromkeys(idle):
        yield f"{key} has no effect: cifar_lab keeps its own directories, logs and sweeper."


def _own_settings(tree: DictConfig) -> dict[str, Any]:
    """All but Hydra's own, resolved. That takes a slow copy, which most configs can do without."""
    settings = cast(dict[str, Any], OmegaConf.to_container(tree))
    check_interpolations(settings)
    del settings["hydra"]
    if not any(mark in repr(settings) for mark in ("${", "???")):
        return settings
    return _resolved(OmegaConf.masked_copy(tree, list(map(str, settings))))


def _resolved(tree: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))


def _escaped(value: Any) -> Any:
    """Text in an object is final, and Hydra must not interpolate it."""
    if isinstance(value, Mapping):
        return {key: item if key == "hydra" else _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value))
    if isinstance(value, str | os.PathLike):
        return literal(value)
    return value


def _destination(node: DictConfig) -> Destination:
    unresolved = cast(dict[str, Any], OmegaConf.to_container(node))["dir"]
    return Destination(user_path(node.dir), from_clock="${now:" in str(unresolved))


@contextmanager
def _as_short_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        # Hydra appends its search path, and OmegaConf its internal types.
        causes = [str(cause) for cause in (error, error.__cause__) if cause is not None]
        text = " ".join(re.split(r"Config search path|\n +full_key", c)[0].strip() for c in causes)
        if isinstance(error, UnicodeError | yaml.reader.ReaderError):
            text = "a YAML file is not UTF-8. Save it as UTF-8."
        raise CifarLabError(f"Cannot compose the config: {text}") from error
