"""What a run is known by. Every skip, resume and grouping asks this, and nothing else.

docs/identity.md explains it for users.
"""

import shutil
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cifar_lab.config.loading.saved import CONFIG_FILE
from cifar_lab.config.loading.stages import STEP, source_path
from cifar_lab.config.schema import Config, ModelConfig
from cifar_lab.config.schema.data import DataConfig
from cifar_lab.config.settings import (
    COMMAND_KEYS,
    differing_keys,
    flatten,
    is_under,
    parse_config,
    saved_settings,
    spell,
)
from cifar_lab.config.targets.trust import is_ours, outside_code
from cifar_lab.data.dataset import official_name
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading, user_path, writing_atomically
from cifar_lab.runs.directory import CHECKPOINTS, CODE, SUMMARY_FILE, read_summary
from cifar_lab.runs.migration import UNKNOWN, stored_settings
from cifar_lab.runs.user_code import Code, digest_of, digest_of_file

BUDGET = ("trainer.max_epochs", "trainer.max_steps")
DEFAULTS = flatten(saved_settings(Config()))
SMALL_FILE_BYTES = 10_000_000
_RECIPE_IN_TRAINER = (
    *BUDGET, "trainer.limit_train_batches", "trainer.limit_val_batches",
    "trainer.limit_test_batches", "trainer.overfit_batches", "trainer.gradient_clip_val",
    "trainer.gradient_clip_algorithm",
)  # fmt: skip
_SETUP = ("trainer", "model.name", "model.gradient_checkpointing", "evaluation.batch_size")
_IMMATERIAL = (
    *COMMAND_KEYS, "name", "logger", "trainer.enable_progress_bar", "trainer.launcher",
    "trainer.ddp.log_rank_losses", "trainer.ddp.timeout_seconds",
    "data.root", "data.download", "data.rules",  # what these lead to is the data
)  # fmt: skip
_FILE_SETTINGS = ("init_from", "data.labels", "data.subset")
_OUR_KEYS = {
    "data": tuple(DataConfig.model_fields),
    "model": tuple(ModelConfig.model_fields),
    "optimizer": ("name",),
    "scheduler": ("name", "monitor"),
}
"""Beside a `_target_`, these are not its arguments."""


@cache
def matters(key: str) -> bool:
    """Whether a setting bears on the result or on its cost, and so sets two runs apart."""
    return not is_under(key, *_IMMATERIAL)


def is_recipe(key: str) -> bool:
    """Whether a setting bears on what is learned or scored, and so is fixed for a run's life."""
    return key in _RECIPE_IN_TRAINER or (matters(key) and not is_under(key, *_SETUP))


class Named(NamedTuple):
    """A file or a run that a setting names."""

    digest: str
    family: str | None = None
    """Of a run: what it shares with its repeats."""
    outside_data: str | None = None


class Change(NamedTuple):
    part: Literal["recipe", "code", "file", "data", "history"]
    name: str
    text: str


@dataclass(frozen=True, repr=False)
class Identity:
    config: Config
    code: dict[str, str] = field(default_factory=dict)
    """The digest of each of the user's files."""
    libraries: dict[str, str] = field(default_factory=dict)
    files: dict[str, Named] = field(default_factory=dict)
    """By their setting."""
    history: tuple[str, ...] = ()
    """What changed between two parts of the run."""
    data: dict[str, Any] = field(default_factory=dict)
    """The summary's record of the data; empty until that has been read."""

    def __repr__(self) -> str:
        return self.digest

    @classmethod
    def of(cls, config: Config, code: Code) -> "Identity":
        """That of a run which starts now."""
        found = {key: _named(path) for key, path in paths_in(config).items()}
        files = {key: named for key, named in found.items() if named}
        return cls(config, code.digests, code.libraries, files)

    @classmethod
    def stored(cls, config: Config, record: Mapping[str, Any]) -> "Identity":
        """From a summary, or from a checkpoint's record."""
        own = record.get("identity") or {}  # a job that failed early has none
        files = {key: Named(**named) for key, named in own.get("files", {}).items()}
        code, libraries = own.get("code", {}), own.get("libraries", {})
        history, data = tuple(own.get("history", ())), record.get("data", {})
        return cls(config, code, libraries, files, history, data)

    @classmethod
    def of_run(cls, run: Path) -> "Identity":
        return cls.stored(parse_config(stored_settings(run)), read_summary(run))

    def record(self) -> dict[str, Any]:
        """The parts that the config and the data's record do not hold."""
        files = {key: named._asdict() for key, named in self.files.items()}
        parts = {"code": self.code, "libraries": self.libraries, "files": files}
        return parts | {"history": list(self.history)}

    def settings(self, text_of: Mapping[str, str]) -> dict[str, Any]:
        """Those that matter, as dotted keys, with the given text in place of a file's path."""
        tree = _with_paths(self._tree, lambda key, path: text_of.get(key, path))
        flat = {key: value for key, value in flatten(tree).items() if matters(key)}
        return flat | self.transform_orders

    @property
    def transform_orders(self) -> dict[str, list[str]]:
        """Their order counts, which dotted keys do not show."""
        augmentations = self.config.data.augmentations.items()
        return {f"{key}.transforms": list(augment.transforms) for key, augment in augmentations}

    @property
    def digest(self) -> str:
        return self._digest({key: named.digest for key, named in self.files.items()}, ())

    @property
    def family(self) -> str:
        """It is the same for runs that differ in the seed alone, and in what may follow from it."""
        files = {key: named.family or named.digest for key, named in self.files.items()}
        return self._digest(files, ("seed", "data.split_seed", "selection"))

    @property
    def outside_data(self) -> str | None:
        """The published weights that it stands on, through any chain of runs."""
        model = self.config.model
        if model.arguments.get("pretrained") and not self.config.init_from:
            name = model.arguments.get("architecture") or model.arguments.get("model_name")
            return f"the published weights of {name or model.name}"
        return next(filter(None, (named.outside_data for named in self.files.values())), None)

    @property
    def job(self) -> str:
        """What a sweep looks a job up by: the settings, apart from any text that may be a path."""
        return self.settings_hash(paths_in(self.config))

    def settings_hash(self, without: Iterable[str]) -> str:
        return digest_of(_chosen(self.settings(dict.fromkeys(without, ""))))[:10]

    def changes_since(self, earlier: "Identity") -> list[Change]:
        """All that keeps an earlier run from being this one. Hardware settings do not count."""
        changes = []
        shared = [key for key in self.files if key in earlier.files]
        old, new = (side.settings(dict.fromkeys(shared, "")) for side in (earlier, self))
        for key in filter(is_recipe, differing_keys(old, new)):
            text = f"{key}: {spell(old.get(key))} -> {spell(new.get(key))}"
            changes.append(Change("recipe", key, text))
        for file, digest in earlier.code.items():
            if digest == UNKNOWN:
                changes.append(Change("code", UNKNOWN, "its code was not recorded"))
            elif self.code.get(file) != digest:
                how = "has changed" if file in self.code else "is gone"
                changes.append(Change("code", file, f"{file} {how}"))
        for name, version in earlier.libraries.items():
            if (now := self.libraries.get(name, version)) != version:
                changes.append(Change("code", name, f"{name} has gone from {version} to {now}"))
            elif {f"{name}.py", f"{name}/__init__.py"} & self.code.keys():
                changes.append(Change("code", name, f"{name} is now your own copy"))
        paths = paths_in(self.config)
        for key, named in earlier.files.items():
            if key in paths and self.files.get(key, Named("")).digest != named.digest:
                how = "was not recorded" if named.digest == UNKNOWN else "has changed"
                how = how if key in self.files else "is gone"
                changes.append(Change("file", key, f"{key}={paths[key]} {how}"))
        if self.data and earlier.data:
            changes += self._changes_of_data(earlier)
        return changes + [Change("history", "", text) for text in earlier.history]

    def keep_files(self, run: Path) -> None:
        """Copy the small ones into a run's directory."""
        for key, text in paths_in(self.config).items():
            path, copy = user_path(text), self.copy_of(key, run)
            is_small = copy and path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES
            if copy and is_small and not copy.exists() and _named(text) == self.files[key]:
                with reading(path), path.open("rb") as file, writing_atomically(copy) as target:
                    shutil.copyfileobj(file, target)

    def copy_of(self, key: str, run: Path) -> Path | None:
        if key not in self.files or not self.files[key].digest.isalnum():  # it comes from a file
            return None
        name = Path(paths_in(self.config).get(key, "").replace("\\", "/")).name
        return run / CODE / "input-files" / self.files[key].digest / name

    def with_copies(
        self, config: Config, run: Path, if_changed: bool = True, only: str | None = None
    ) -> Config:
        """Where a config names a file as this run did, and that file is gone, name the copy."""
        own = paths_in(self.config)

        def choose(key: str, path: str) -> str:
            copy = self.copy_of(key, run) if is_under(key, only or key) else None
            if own.get(key) != path or not (copy and copy.is_file()):
                return path
            now = _named(path)
            stays = now == self.files[key] or (now and not if_changed)
            return path if stays else str(copy.absolute())

        return parse_config(_with_paths(config.model_dump(), choose)) if self.files else config

    def with_data(self, record: dict[str, Any]) -> "Identity":
        return replace(self, data=record)

    @cached_property
    def _tree(self) -> dict[str, Any]:
        return saved_settings(self.config)

    def _digest(self, files: Mapping[str, str], without: Container[str]) -> str:
        data = {key: self.data.get(key) for key in ("fingerprint", "selection")}
        traits = _chosen(self.settings(files)) | data | self.record() | {"files": None}
        return digest_of(sorted((k, spell(v)) for k, v in traits.items() if k not in without))

    def _changes_of_data(self, earlier: "Identity") -> list[Change]:
        old, new = earlier.data, self.data
        classes = [list(map(official_name, side["classes"])) for side in (old, new)]
        if old["fingerprint"] != new["fingerprint"] or classes[0] != classes[1]:
            text = (
                f"it was trained on other data ({old['description']}, from {old['origin']}) than "
                f"{new['origin']} holds now"
            )
            return [Change("data", "data.root", text)]
        if old.get("selection") != new.get("selection"):
            text = "it was trained on other images or labels than the settings select now"
            return [Change("data", "selection", text)]
        return []


def targets_of(config: Config, sections: Iterable[str] | None = None) -> list[str]:
    """The code from outside cifar_lab that these sections name."""
    chosen = None if sections is None else set(sections)
    return list(outside_code(config.model_dump(include=chosen)))


def paths_in(config: Config) -> dict[str, str]:
    """By setting, each text that may name an input: some of ours, and any argument of theirs."""
    found: dict[str, str] = {}
    _with_paths(config.model_dump(), found.setdefault)
    return found


def run_of(path: Path) -> Path | None:
    """The run that a path names, itself or by one of its checkpoints."""
    folder = path.parent.parent if path.parent.name == CHECKPOINTS and path.is_file() else path
    is_run = (folder / SUMMARY_FILE).is_file() and (folder / CONFIG_FILE).is_file()
    return folder if is_run else None


def _with_paths(
    value: Any, change: Callable[[str, str], str], key: str = "", is_argument: bool = False
) -> Any:
    if isinstance(value, str):
        is_path = key in _FILE_SETTINGS or (is_argument and is_recipe(key))
        return change(key, value) if is_path else value
    if isinstance(value, list):
        return [_with_paths(v, change, f"{key}.{i}", is_argument) for i, v in enumerate(value)]
    if not isinstance(value, dict):
        return value
    is_argument |= "_target_" in value and not is_ours(value["_target_"])
    changed = {}
    for name, item in value.items():
        is_own = name in ("_target_", *_OUR_KEYS.get(key, ()))
        inner = f"{key}.{name}".lstrip(".")
        changed[name] = _with_paths(item, change, inner, is_argument and not is_own)
    return changed


def _chosen(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without defaults, so that a setting which a later release adds changes no digest."""
    return {key: settings[key] for key in differing_keys(settings, DEFAULTS) if key in settings}


def _named(text: str) -> Named | None:
    try:
        run, is_file = run_of(path := source_path(text)), path.is_file()
    except (OSError, ValueError):  # the text is no path
        return None
    if run:
        summary, which = read_summary(run), "last.ckpt" if run == path else path.name
        identity, steps = Identity.of_run(run), summary.get("steps")
        if which.startswith(STEP):  # those weights stay as they are while the run goes on
            steps = None
        has_ended = summary.get("status") == "finished" and not which.startswith(STEP)
        family = (identity.family, which, has_ended or steps)
        return Named(
            digest_of((identity.digest, which, steps)), digest_of(family), identity.outside_data
        )
    named = Named(digest_of_file(path)) if is_file else None
    if named and path.suffix == ".ckpt":
        from cifar_lab.runs.checkpoints import OWN_KEY, read_checkpoint  # late, as it needs torch

        with suppress(CifarLabError, KeyError):  # it may come from elsewhere
            record = read_checkpoint(path)[OWN_KEY]
            source = Identity.stored(parse_config(record["config"]), record)
            return named._replace(outside_data=source.outside_data)
    return named
