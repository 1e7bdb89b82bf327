"""The images whose labels are most likely wrong, by models that did not train on them.

The method is cleanlab's confident learning (Northcutt, Jiang and Chuang, 2021).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from cifar_lab.config.settings import parse_config
from cifar_lab.data.dataset import Dataset, Split
from cifar_lab.data.selection import select
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.directory import HELD_OUT_FILE
from cifar_lab.runs.predictions import read_predictions
from cifar_lab.runs.run import Run

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Audit:
    split: Split
    classes: tuple[str, ...]
    checked: Rows
    """The rows of the split that some run scored."""
    rows: Rows
    """The suspects, the likeliest first. The rest is in this order too."""
    given: Rows
    suggested: Rows
    scores: NDArray[np.float64]


def audit(runs: Sequence[Run], dataset: Dataset, held_out: bool) -> Audit:
    """Of the training images that the runs' folds `held_out`, or else of the test images."""
    split = dataset.train if held_out else dataset.test
    sums, counts = np.zeros((len(split), len(dataset.classes))), np.zeros(len(split))
    labels = np.full(len(split), -1)
    for run in runs:
        if run.summary["data"]["fingerprint"] != dataset.fingerprint:
            raise CifarLabError(f"{run.path} has other data than {runs[0].path}. Leave one out.")
        rows, given, logits = (_held_out if held_out else _tested)(run, dataset)
        if ((labels[rows] >= 0) & (labels[rows] != given)).any():
            raise CifarLabError(f"{run.path} has other labels than {runs[0].path}. Leave one out.")
        sums[rows] += softmax(logits.astype(float), axis=1)
        counts[rows] += 1
        labels[rows] = given
    checked = np.flatnonzero(counts)
    found, suggested, scores = suspects(sums[checked] / counts[checked, None], labels[checked])
    rows = checked[found]
    return Audit(split, dataset.classes, checked, rows, labels[rows], suggested, scores)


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


def _held_out(run: Run, dataset: Dataset) -> tuple[Rows, Rows, NDArray[np.float32]]:
    """With the labels that the images have where they are trained on, so with any noise."""
    selection = select(parse_config(run.config).data, dataset)
    if selection.record().get("selection") != run.summary["data"].get("selection"):
        raise CifarLabError(f"The subset or labels of {run.path} have changed. Restore its files.")
    logits = read_predictions(run.path, HELD_OUT_FILE).logits
    rows = selection.val[: len(logits)]
    return rows, selection.noisy_labels[rows], logits


def _tested(run: Run, _dataset: Dataset) -> tuple[Rows, Rows, NDArray[np.float32]]:
    found = run.predictions
    logits = found.logits if found.logits_tta is None else found.logits_tta
    return np.arange(len(logits)), found.labels, logits
