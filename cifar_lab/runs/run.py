"""One run directory, read."""

import io
import math
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from cifar_lab.config.schema import Config
from cifar_lab.config.settings import parse_config
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.runs.code_copy import as_trained
from cifar_lab.runs.directory import METRICS_FILE, Weights, is_alive, read_summary
from cifar_lab.runs.evaluations import StoredEvaluation, current_evaluations, stored_names
from cifar_lab.runs.examples import read_examples
from cifar_lab.runs.identity import Identity, matters, targets_of
from cifar_lab.runs.migration import guessed_name, stored_settings
from cifar_lab.runs.predictions import Predictions, read_predictions

if TYPE_CHECKING:
    import pandas

    from cifar_lab.data.dataset import Dataset
    from cifar_lab.runs.model import TrainedModel, UnitRangeModel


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
        """What reports call it: its own name, or else its model's."""
        name = self.config["name"] if "name" in self.config else guessed_name(self.config, matters)
        return str(self.config["model"]["name"] if name is None else name)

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
        """A number of the summary, an evaluation's NAME/KEY, or a column's last value; or NaN."""
        evaluation, _, key = name.partition("/")
        if evaluation in self.evaluations and key in self.evaluations[evaluation].results:
            return self.evaluations[evaluation].results[key]
        if isinstance(value := self.summary.get(name), int | float):
            return float(value)
        values = list(self.metrics[name].dropna()) if name in self.metrics else []
        return values[-1] if values else math.nan

    @cached_property
    def predictions(self) -> Predictions:
        return read_predictions(self.path)

    @cached_property
    def examples(self) -> "pandas.DataFrame":
        """With `data.record_examples`: each training image's `loss` and `correct`, by epoch."""
        return read_examples(self.path)

    @cached_property
    def evaluations(self) -> dict[str, StoredEvaluation]:
        """What `evaluate --as NAME` has stored about the weights that the run has now."""
        return current_evaluations(self.path, self.summary)

    @property
    def stale_evaluations(self) -> list[str]:
        """The names of those that are of earlier weights, or cannot be read."""
        return [name for name in stored_names(self.path) if name not in self.evaluations]

    def load_dataset(self, data_root: str | None = None, trust_code: bool = False) -> "Dataset":
        """The run's data, read again and never downloaded."""
        from cifar_lab.data.load import load_again
        from cifar_lab.runs.ancestry import inherited

        fingerprint = self.summary["data"]["fingerprint"]
        with self.own_code(trust_code, "data"):
            data, seen = self.settings.data, inherited(self.settings, self.path)
            return load_again(data, fingerprint, data_root, trust_code, seen).in_index_order()

    @overload
    def load_model(self, weights: Weights = ..., trust_code: bool = ...) -> "TrainedModel": ...
    @overload
    def load_model(
        self, weights: Weights = ..., trust_code: bool = ..., *, unit_range: bool
    ) -> "TrainedModel | UnitRangeModel": ...
    def load_model(
        self, weights: Weights = "final", trust_code: bool = False, *, unit_range: bool = False
    ) -> "TrainedModel | UnitRangeModel":
        """The network with its preprocessing, in eval mode on the CPU. This imports torch.

        With `unit_range`, it takes floats from 0 to 1 with the channels first.
        """
        from cifar_lab.runs.model import UnitRangeModel, load_model

        model = load_model(self.path, weights, trust_code)
        return UnitRangeModel(model) if unit_range else model


def load_run(path: str | os.PathLike[str]) -> Run:
    run = Run(user_path(path))
    _ = run.config, run.summary  # fail now, and not at first use
    return run
