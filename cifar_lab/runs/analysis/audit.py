"""An audit of a data set's labels, by runs that did not train on the images that they judge."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas
from numpy.typing import NDArray
from scipy.special import softmax

from cifar_lab.console import notice
from cifar_lab.data.dataset import Dataset, Split
from cifar_lab.data.load import load_again
from cifar_lab.data.splits import Rows, select
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.ancestry import inherited
from cifar_lab.runs.migration import tested_on
from cifar_lab.runs.predictions import HELD_OUT_FILE, read_predictions
from cifar_lab.runs.run import Run
from cifar_lab.text import plural

SplitName = Literal["train", "test"]
_Judged = tuple[Rows, Rows, NDArray[np.float32]]
"""Rows of a split, their labels, and a run's logits for them."""


@dataclass(frozen=True)
class Audit:
    split: SplitName
    dataset: Dataset
    runs: int
    checked: Rows
    """The rows of `data` that some run scored."""
    rows: Rows
    """The suspects, the likeliest first."""
    table: pandas.DataFrame
    """A row for each suspect, in the same order."""

    @property
    def data(self) -> Split:
        return self.dataset.train if self.split == "train" else self.dataset.test

    @property
    def images(self) -> NDArray[np.uint8]:
        return self.data.images[self.rows]

    @property
    def heading(self) -> str:
        images = f"{len(self.data):,} {'training' if self.split == 'train' else 'test'} images"
        if len(self.checked) < len(self.data):
            images = f"{len(self.checked):,} of the {images}"
        return f"{plural(len(self.rows), 'suspect')} among {images}, by {plural(self.runs, 'run')}."


def audit_labels(
    *paths: str | os.PathLike[str],
    split: SplitName | None = None,
    data_root: str | None = None,
    trust_code: bool = False,
) -> Audit:
    """By the finished runs at or below the paths: of the training images if those have folds."""
    runs, split = _chosen_runs(paths, split)
    first = runs[0]
    config, fingerprint = first.settings, first.summary["data"]["fingerprint"]
    with first.own_code(trust_code, "data"):
        seen = inherited(config, first.path)
        dataset = load_again(config.data, fingerprint, data_root, trust_code, seen)
    data: Split = getattr(dataset, split)
    checked, labels, probabilities = _mean_probabilities(runs, dataset, split)
    found, suggested, scores = suspects(probabilities, labels)
    rows, names = checked[found], np.array(dataset.classes, object)
    table = pandas.DataFrame({"index": data.index[rows]})
    if data.paths is not None:
        table["path"] = pandas.Series(map(os.fsdecode, data.paths[rows]), dtype=object)
    for column, classes in {"given_label": labels[found], "suggested_label": suggested}.items():
        table[column] = pandas.Series(names[classes], dtype=object)  # a name need not be UTF-8
    return Audit(split, dataset, len(runs), checked, rows, table.assign(score=scores))


def _chosen_runs(
    paths: Sequence[str | os.PathLike[str]], split: SplitName | None
) -> tuple[list[Run], SplitName]:
    if split not in ("train", "test", None):
        raise CifarLabError(f"split must be train or test, not {split}.")
    table = load_runs(*paths)
    runs = [Run(path) for path in table["path"][table["status"] == "finished"]]
    if not runs:
        places = ", ".join(map(str, paths))
        raise CifarLabError(f"There is no finished run in {places}. Check the path.")
    if unfinished := len(table) - len(runs):
        notice(f"Left out {plural(unfinished, 'run')} that did not finish.")
    folds = [run for run in runs if run.config["data"].get("folds")]
    if split == "test" or not (split or folds):
        return runs, "test"
    if not folds:
        raise CifarLabError(
            "Training labels are judged by runs that held those images out. "
            "Sweep over them: -m data.folds=3 data.fold=0,1,2"
        )
    if others := len(runs) - len(folds):
        notice(f"Left out {plural(others, 'run')} without folds.")
    return folds, "train"


def _mean_probabilities(
    runs: Sequence[Run], dataset: Dataset, split: SplitName
) -> tuple[Rows, Rows, NDArray[np.float64]]:
    """The rows that any run scored, their labels, and their mean class probabilities."""
    size = len(getattr(dataset, split))
    sums, counts, labels = np.zeros((size, len(dataset.classes))), np.zeros(size), np.full(size, -1)
    for run in runs:
        record = run.summary["data"]  # a stored run may have the same images in another order
        if (record["fingerprint"], tested_on(record)) != (dataset.fingerprint, dataset.test_set):
            raise CifarLabError(f"{run.path} has other data than {runs[0].path}. Leave one out.")
        rows, given, logits = _held_out(run, dataset) if split == "train" else _tested(run)
        if ((labels[rows] >= 0) & (labels[rows] != given)).any():
            raise CifarLabError(f"{run.path} has other labels than {runs[0].path}. Leave one out.")
        sums[rows] += softmax(logits.astype(float), axis=1)
        counts[rows] += 1
        labels[rows] = given
    checked = np.flatnonzero(counts)
    return checked, labels[checked], sums[checked] / counts[checked, None]


def _held_out(run: Run, dataset: Dataset) -> _Judged:
    """With the labels that the images have where they are trained on, so with any noise."""
    config = run.settings
    selection = select(config.data, replace(dataset, seen=inherited(config, run.path)))
    if selection.record().get("selection") != run.summary["data"].get("selection"):
        raise CifarLabError(f"The subset or labels of {run.path} have changed. Restore its files.")
    logits = read_predictions(run.path, HELD_OUT_FILE).logits
    rows = selection.val[: len(logits)]
    return rows, selection.noisy_labels[rows], logits


def _tested(run: Run) -> _Judged:
    found = run.predictions
    return np.arange(len(found.labels)), found.labels, found.best_logits


def suspects(
    probabilities: NDArray[np.float64], labels: Rows
) -> tuple[Rows, Rows, NDArray[np.float64]]:
    """Their rows, the suggested classes, and the scores: 1 less the probability of the label.

    An image is a suspect if its likeliest class is not its label, and another class is as likely
    for it as for that class's own images on average.
    """
    classes, own = probabilities.shape[1], probabilities[np.arange(len(labels)), labels]
    counts = np.bincount(labels, minlength=classes)
    thresholds = np.where(counts, np.bincount(labels, own, classes) / np.maximum(counts, 1), np.inf)
    confident = np.where(probabilities >= thresholds - 1e-9, probabilities, 0)
    is_other = (confident.argmax(1) != labels) & (probabilities.max(1) > own)
    rows = np.flatnonzero(confident.any(1) & is_other)
    rows = rows[np.argsort(own[rows], kind="stable")]
    return rows, probabilities[rows].argmax(1), 1 - own[rows]
