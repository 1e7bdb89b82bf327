"""Runs and sweeps of earlier formats, brought up to date as they are read. No file is changed."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from cifar_lab.config import CONF_DIR
from cifar_lab.config.loading.overrides import choices_in
from cifar_lab.config.loading.saved import read_settings
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import flatten, saved_settings, spell, with_setting
from cifar_lab.config.targets import name_of
from cifar_lab.config.targets.trust import outside_code
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.predictions import read_predictions
from cifar_lab.runs.user_code import PLATFORM

UNKNOWN = "not recorded"
"""In place of a digest. It equals no other."""
_MOST_OVERRIDES = 3
_GROWTH = re.compile(r"grows from (\S+) to (\S+) steps.*?Resuming after step (\S+) ", re.DOTALL)


def stored_settings(directory: Path) -> dict[str, Any]:
    return _migrated_settings(read_settings(directory))


def migrated_summary(summary: dict[str, Any], directory: Path) -> dict[str, Any]:
    if summary["format_version"] < 3 and "data" in summary:
        summary["identity"] = _identity(read_settings(directory), directory)
    if summary["format_version"] == 1 and summary.get("test_images"):
        with suppress(CifarLabError):  # the rest of the summary serves without the predictions
            error = read_predictions(directory).scores()["calibration_error"]
            summary["test_calibration_error"] = None if math.isnan(error) else error
    return summary


def migrated_checkpoint(
    checkpoint: dict[str, Any], record: dict[str, Any], path: Path
) -> dict[str, Any]:
    if record["format_version"] == 1:
        _from_format_1(checkpoint, record)
    if record["format_version"] < 3 and "config" in record:
        record["config"] = _migrated_settings(record["config"])
        record["identity"] = _identity(record["config"], path.parent.parent)
    return checkpoint


def reading_data_like(earlier: Config, config: Config) -> Config:
    """`config`, with the rules by which an earlier run read and split its images."""
    return with_setting(config, "data.rules", earlier.data.rules)


def tested_on(data: Mapping[str, Any]) -> str:
    """From a summary's record of its data. Formats 1 and 2 knew a test set by its pixels alone."""
    return str(data.get("test_set", data["fingerprint"]["test"]))


def guessed_name(config: Mapping[str, Any], matters: Callable[[str], bool]) -> str | None:
    """Format 1 had no names. This is the built-in experiment that needs the fewest overrides."""

    def spelled(settings: Mapping[str, Any]) -> dict[str, str]:
        flat = flatten(settings)
        return {k: spell(flat[k]) for k in flat if matters(k) and k not in ("defaults", "seed")}

    def overrides(experiment: str | None) -> int:
        start = spelled(_composed(experiment))  # what the run lacks did not exist yet
        return sum(start.get(key) != value for key, value in own.items())

    def is_likely(file: dict[str, str]) -> bool:
        differing = sum(own.get(key, value) != value for key, value in file.items())
        return differing <= min(_MOST_OVERRIDES, len(file) / 2)

    own = spelled(config)
    # Composing is slow, so only those are tried whose own file mostly agrees with the run.
    if not (likely := [name for name, file in _experiments().items() if is_likely(spelled(file))]):
        return None
    nearest = min([None, *likely], key=overrides)
    return nearest if overrides(nearest) <= _MOST_OVERRIDES else None


def earlier_job_names(config: Config) -> Iterator[str]:
    """The hashes under which formats 1 and 2 kept a sweep's job or a search's study."""
    yield _hash(config)
    if config.model.name == name_of(config.model.target):  # format 1 left another model's name
        for name in ("custom", *choices_in([CONF_DIR], "model")):
            yield _hash(with_setting(config, "model.name", name))


@cache
def _experiments() -> dict[str, Any]:
    files = sorted((CONF_DIR / "experiment").glob("*.yaml"))
    return {file.stem: yaml.safe_load(file.read_bytes()) for file in files}


@cache
def _composed(experiment: str | None) -> dict[str, Any]:
    from cifar_lab.config.loading.compose import compose  # late, as it needs Hydra

    return saved_settings(compose(*[f"+experiment={experiment}"] if experiment else []))


def _hash(config: Config) -> str:
    settings = saved_settings(config, with_defaults=False)
    settings.pop("name", None)
    for key in ("download", "rules"):
        settings.get("data", {}).pop(key, None)
    settings.get("logger", {}).pop("curves", None)
    settings = {k: v for k, v in settings.items() if v or k not in ("trainer", "logger")}
    # Pydantic takes a limit of 1 for the default of 1.0.
    limits = {k: v for k, v in config.trainer if k.startswith("limit_") and type(v) is int}
    order = [list(transforms)] if len(transforms := config.data.augment.transforms) > 1 else []
    text = json.dumps([settings, limits, *order], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _migrated_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 read and split images by other rules, which their runs keep."""
    if isinstance(data := settings.get("data"), dict):
        return settings | {"data": {"rules": 2} | data}
    return settings


def _identity(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """They recorded no code and no file. Only the log tells of a budget that grew."""
    has_code = any(re.split("[.:]", t)[0] not in PLATFORM for t in outside_code(settings))
    growths = []
    with suppress(OSError):
        growths = _GROWTH.findall((directory / "train.log").read_text("utf-8", "replace"))
    return {
        "code": {"code": UNKNOWN} if has_code else {},
        "files": {"init_from": {"digest": UNKNOWN}} if settings.get("init_from") else {},
        "history": ["extended from {} to {} steps at step {}".format(*each) for each in growths],
    }


def _from_format_1(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    """Format 1 had no scheduler state, and fixed fields for the sums that it kept."""
    progress = record["progress"]
    steps = progress["steps"]
    # Without a state, the scheduler is replayed up to its step.
    state = {"step": steps, "total_steps": record["planned_steps"], "scheduler": None}
    checkpoint["lr_schedulers"] = [state]
    progress["epoch_totals"] = {
        f"train/epoch_{name}": [progress.pop(f"epoch_{name}_sum"), None]
        for name in ("loss", "accuracy")
    }
    scores = {key: progress.pop(key) for key in ("val_accuracy", "val_loss")}
    progress["validation"] = scores if scores["val_accuracy"] is not None else {}
    record |= {"groups": [], "frozen": None, "needs_module": False}
    record["channels_last"] = record["config"]["trainer"]["channels_last"]
