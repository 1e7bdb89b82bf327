"""One run directory, read."""

import io
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from cifar_lab.config import CONF_DIR
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import flatten, parse_config, saved_settings, spell
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.runs.copies import as_trained
from cifar_lab.runs.directory import METRICS_FILE, Weights, is_alive, read_summary
from cifar_lab.runs.identity import Identity, matters, targets_of
from cifar_lab.runs.migration import stored_settings
from cifar_lab.runs.predictions import Predictions, read_predictions

if TYPE_CHECKING:
    import pandas

    from cifar_lab.data.dataset import Dataset
    from cifar_lab.runs.model import TrainedModel


@dataclass(frozen=True)
class Run:
    """Each part is read when it is first used. Open the run again to see later changes."""

    path: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        return stored_settings(self.path)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_summary(self.path)

    @cached_property
    def identity(self) -> Identity:
        return Identity.stored(parse_config(self.config), self.summary)

    @cached_property
    def settings(self) -> Config:
        """The checked config. It names the run's own copy of a file that has changed or is gone."""
        return self.identity.with_copies(self.identity.config, self.path)

    def own_code(self, trust_code: bool, *sections: str) -> AbstractContextManager[None]:
        """Within the block, those sections' targets are the code that the run was trained with."""
        targets = targets_of(self.settings, sections) if trust_code else []
        return as_trained(self.identity.code, self.path, targets).in_use()

    @property
    def name(self) -> str:
        """What reports call it."""
        return name_of_run(self.config)

    @property
    def status(self) -> str:
        """The summary's status, except that a run whose process was killed is `interrupted`."""
        status = str(self.summary.get("status"))
        return "interrupted" if status == "running" and not is_alive(self.path) else status

    @cached_property
    def metrics(self) -> "pandas.DataFrame":
        import pandas

        path = self.path / METRICS_FILE
        try:
            content = path.read_bytes()
            whole_lines = content[: content.rfind(b"\n") + 1]  # the run may be writing a row
            table = pandas.read_csv(io.BytesIO(whole_lines), dtype=float)
            return table.assign(step=table["step"].astype(int), epoch=table["epoch"].astype(int))
        except (OSError, ValueError, KeyError) as error:
            raise CifarLabError(f"Cannot read {path}: {error}") from error

    @property
    def metrics_by_epoch(self) -> "pandas.DataFrame":
        """The metrics, indexed by the epochs done, whole or not."""
        epochs = self.metrics["step"] / self.summary["steps_per_epoch"]
        return self.metrics.set_index(epochs.rename("epochs"))

    def figure(self, name: str) -> float:
        """A number of the summary, or a column's last value; NaN if the run has neither."""
        if isinstance(value := self.summary.get(name), int | float):
            return float(value)
        if name == "test_calibration_error" and self.summary.get("test_images"):
            return self.predictions.scores()["calibration_error"]  # format 1 did not record it
        values = list(self.metrics[name].dropna()) if name in self.metrics else []
        return values[-1] if values else math.nan

    @cached_property
    def predictions(self) -> Predictions:
        return read_predictions(self.path)

    def load_dataset(self, data_root: str | None = None, trust_code: bool = False) -> "Dataset":
        """The run's data, read again and never downloaded."""
        from cifar_lab.data.load import load_again
        from cifar_lab.runs.ancestry import inherited

        fingerprint = self.summary["data"]["fingerprint"]
        with self.own_code(trust_code, "data"):
            data, seen = self.settings.data, inherited(self.settings, self.path)
            return load_again(data, fingerprint, data_root, trust_code, seen).in_index_order()

    def load_model(self, weights: Weights = "final", trust_code: bool = False) -> "TrainedModel":
        """The network with its preprocessing, in eval mode on the CPU. This imports torch."""
        from cifar_lab.runs.model import load_model

        return load_model(self.path, weights, trust_code)


def load_run(path: str | os.PathLike[str]) -> Run:
    run = Run(user_path(path))
    _ = run.config, run.summary  # fail now, and not at first use
    return run


_MOST_OVERRIDES = 3


def name_of_run(config: Mapping[str, Any]) -> str:
    """Its own name; for a run from before names, that of its experiment; or else its model's."""
    name = config["name"] if "name" in config else _nearest_experiment(_spelled(config))
    return str(config["model"]["name"] if name is None else name)


def _nearest_experiment(settings: dict[str, str]) -> str | None:
    """The built-in experiment from which the fewest overrides, and only a few, give the run."""

    def overrides(start: dict[str, str]) -> int:
        # What the run lacks did not exist yet.
        return sum(start.get(key) != value for key, value in settings.items())

    # Composing is slow, so only those are tried whose own file mostly agrees with the run.
    likely = [
        name
        for name, own in _experiment_files().items()
        if sum(settings.get(key, value) != value for key, value in own.items())
        <= min(_MOST_OVERRIDES, len(own) / 2)
    ]
    if not likely:
        return None
    nearest = min([None, *likely], key=lambda name: overrides(_composed(name)))
    return nearest if overrides(_composed(nearest)) <= _MOST_OVERRIDES else None


@cache
def _experiment_files() -> dict[str, dict[str, str]]:
    files = sorted((CONF_DIR / "experiment").glob("*.yaml"))
    return {file.stem: _spelled(yaml.safe_load(file.read_bytes())) for file in files}


@cache
def _composed(experiment: str | None) -> dict[str, str]:
    from cifar_lab.config.loading.compose import compose

    return _spelled(saved_settings(compose(*[f"+experiment={experiment}"] if experiment else [])))


def _spelled(settings: Mapping[str, Any]) -> dict[str, str]:
    flat = flatten(settings)
    return {k: spell(flat[k]) for k in flat if matters(k) and k not in ("defaults", "seed")}
