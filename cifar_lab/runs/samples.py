"""A group's figure, with what its runs' predictions add: its noise, and the ensemble's score."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.errors import CifarLabError
from cifar_lab.runs.ensemble import average_predictions
from cifar_lab.runs.groups import Group
from cifar_lab.runs.predictions import Predictions, read_predictions
from cifar_lab.runs.statistics import Sample

_EXACT = ("parameters", "flops", "steps", "planned_steps", "test_images", "activation_bytes")
_OF_ENSEMBLES = ("test_accuracy", "test_accuracy_tta", "test_loss", "test_calibration_error")
_ACCURACIES = {
    "test_images": ("test_accuracy", "test_accuracy_tta", "test_top5", "test_curve/accuracy"),
    "val_images": ("val_accuracy", "best_val_accuracy", "val/accuracy", "val_top5", "val/top5"),
}


def _true_logits(found: Predictions) -> NDArray[np.float32]:
    return found.logits[np.arange(len(found.labels)), found.labels]


_BY_IMAGE: dict[str, Callable[[Predictions], NDArray[Any]]] = {
    "test_accuracy": lambda found: found.correct,
    "test_accuracy_tta": lambda found: found.best_logits.argmax(1) == found.labels,
    "test_top5": lambda found: (found.logits > _true_logits(found)[:, None]).sum(1) < 5,
    "test_loss": lambda found: np.logaddexp.reduce(found.logits, axis=1) - _true_logits(found),
}


def sample_of(group: Group, metric: str) -> tuple[Sample, float]:
    """The sample and the ensemble's score. Each run's predictions are read once, in turn."""
    scores = group.by_seed(metric)
    if len(scores) < 2:
        return Sample(scores), math.nan
    sample = Sample(scores, bound=_binomial_variance(group, metric), exact=metric in _EXACT)
    outcomes: dict[int, NDArray[np.float32]] = {}
    images: set[bytes] = set()

    def members() -> Iterator[Predictions]:
        for seed, path in zip(group.rows["seed"], group.rows["path"], strict=True):
            found = read_predictions(path)
            if metric in _BY_IMAGE and seed in scores and np.isfinite(found.logits).all():
                order = found.source_index.argsort(kind="stable")  # another size, another order
                outcomes[seed] = _BY_IMAGE[metric](found)[order].astype(np.float32)
                images.add(found.source_index[order].tobytes())
            yield found

    unread, score = members(), math.nan
    if metric in _OF_ENSEMBLES:
        with suppress(CifarLabError):  # the summaries compare without predictions.npz
            ensemble = average_predictions(unread)
            if np.isfinite(ensemble.logits).all():
                score = ensemble.scores().get(metric.removeprefix("test_"), math.nan)
    with suppress(CifarLabError):
        for _ in unread if metric in _BY_IMAGE else ():
            pass
    if len(outcomes) == len(scores) and len(images) == 1:
        sample = replace(sample, outcomes=outcomes, images=images.pop())
    if outcomes and not sample.bound:
        sample = replace(sample, bound=fmean(one.var() / len(one) for one in outcomes.values()))
    return sample, score


def _binomial_variance(group: Group, metric: str) -> float:
    """Of an accuracy, as if every image were equally hard, which gives the most. Otherwise 0."""
    key = next((key for key, names in _ACCURACIES.items() if metric in names), None)
    summary = group.runs[0].summary
    count = (summary["data"] | summary).get(key)
    mean = group.estimate(metric).mean
    if not count or not 0 <= mean <= 1:
        return 0.0
    share = (mean * count + 1) / (count + 2)  # 100% on a few images is no certainty
    return float(share * (1 - share) / count)
