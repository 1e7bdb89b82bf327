"""From overrides to a checked Config, through Hydra."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cifar_lab.config.overrides import key_of, tidy
from cifar_lab.config.saved import resumed_config
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import differing_keys, flatten, is_under, parse_config
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.files import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_SUBMITIT_CHOICES = ("hydra/launcher=slurm", "hydra/launcher=submitit")

ConfigStore.instance().store(name="schema_defaults", node=Config().model_dump())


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

    @property
    def uses_launcher(self) -> bool:
        """Whether one of Hydra's plugins, and not this machine, runs a sweep's jobs."""
        return not self.hydra_config.hydra.launcher._target_.endswith("BasicLauncher")


@dataclass(frozen=True)
class Composer:
    """Composes configs from conf/, and from a user's folder of the same shape."""

    config_dir: Path | None = None
    config_path: Path = CONF_DIR
    config_name: str = "config"

    @contextmanager
    def hydra(self) -> Iterator[GlobalHydra]:
        for folder in (self.config_dir, self.config_path):
            if folder is not None and not folder.is_dir():
                raise CifarLabError(f"There is no config folder {folder}. Check the path.")
        with hydra.initialize_config_dir(str(self.config_path.resolve()), "train", "1.3"):
            yield GlobalHydra.instance()

    def tidy(self, overrides: Sequence[str]) -> list[str]:
        tidied = [tidy(override, self.choices_of) for override in overrides]
        if any(override.startswith(_SUBMITIT_CHOICES) for override in overrides):
            require_extra("slurm", "That launcher", "submitit")
        if self.config_dir is not None and "hydra.searchpath" not in map(key_of, tidied):
            folder = str(self.config_dir.resolve()).replace('"', '\\"')
            tidied.append(f'hydra.searchpath=["file://{folder}"]')
        for override in overrides if self.config_dir else ():
            group, _, choice = override.lstrip("+").partition("=")
            if choice in self.choices_of(group):
                file = Path(self.config_dir or "", group, f"{choice}.yaml")
                if file.is_file() and not file.read_bytes().strip():
                    raise CifarLabError(f"{file} is empty. Write its settings into it.")
        return tidied

    def choices_of(self, group: str) -> list[str]:
        folders = [self.config_path, *([self.config_dir] if self.config_dir else [])]
        names = {
            file.relative_to(folder / group).with_suffix("").as_posix()
            for folder in folders
            if group.isidentifier()
            for file in (folder / group).rglob("*.yaml")
        }
        return sorted(names)

    def compose(self, overrides: Sequence[str]) -> Composed:
        with self.hydra(), _as_short_errors():
            tree = self._compose(overrides)
            settings = _settings_of(tree)
            resume = settings.get("resume")
            if isinstance(resume, str) and resume not in ("", "auto"):
                config = resumed_config(user_path(resume), self._changes(overrides, tree))
            else:
                config = parse_config(settings)
            return Composed(
                config, _destination(tree.hydra.run), _destination(tree.hydra.sweep), tree
            )

    def compose_run(self, overrides: Sequence[str]) -> Composed:
        composed = self.compose(overrides)
        has_grid = composed.hydra_config.hydra.sweeper.get("params")
        if has_grid or composed.config.search.space or composed.uses_launcher:
            raise CifarLabError("This config describes a sweep or a search. Add -m to run it.")
        return composed

    def hydra_settings(self, overrides: Sequence[str]) -> DictConfig:
        """The unchecked config, for reading how to sweep before any job is known."""
        with self.hydra(), _as_short_errors():
            return self._compose(overrides)

    def _compose(self, overrides: Sequence[str]) -> DictConfig:
        return hydra.compose(self.config_name, self.tidy(overrides), return_hydra_config=True)

    def _changes(self, overrides: Sequence[str], tree: DictConfig) -> dict[str, Any]:
        """What the user asked for: the keys that they named, and those that their choices set."""
        asked = flatten(_settings_of(tree))
        changed = differing_keys(asked, flatten(_settings_of(self._compose([]))))
        named = [key_of(override) for override in overrides]
        named = [f"{key}.name" if self.choices_of(key) else key for key in named]
        return {
            key: value for key, value in asked.items() if key in changed or is_under(key, *named)
        }


def compose(*overrides: str, config_dir: str | Path | None = None) -> Config:
    """Return the checked config that the command line would make of these overrides."""
    return Composer(Path(config_dir) if config_dir else None).compose(overrides).config


def default_run_dir() -> Destination:
    return _destination(Composer().hydra_settings([]).hydra.run)


def _settings_of(tree: DictConfig) -> dict[str, Any]:
    HydraConfig.instance().set_config(tree)  # for ${hydra:...} in users' files
    keys = [str(key) for key in tree if key != "hydra"]
    plain = OmegaConf.to_container(
        OmegaConf.masked_copy(tree, keys), resolve=True, throw_on_missing=True
    )
    return cast(dict[str, Any], plain)


def _destination(node: DictConfig) -> Destination:
    unresolved = cast(dict[str, Any], OmegaConf.to_container(node))["dir"]
    return Destination(user_path(node.dir), from_clock="${now:" in unresolved)


@contextmanager
def _as_short_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        # Hydra appends its search path, and OmegaConf its internal types.
        causes = [str(cause) for cause in (error, error.__cause__) if cause is not None]
        text = " ".join(re.split(r"Config search path|\n +full_key", c)[0].strip() for c in causes)
        if isinstance(error, UnicodeError):
            text = "a YAML file is not UTF-8. Save it as UTF-8."
        raise CifarLabError(f"Cannot compose the config: {text}") from error
