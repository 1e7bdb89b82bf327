"""Several models as one, by the mean of their class probabilities."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cifar_lab.errors import CifarLabError
from cifar_lab.runs.predictions import Predictions


def average_predictions(members: Iterable[Predictions]) -> Predictions:
    """The ensemble's predictions, whose logits are the logarithms of the mean probabilities.

    It has `logits_tta` if every member has. Members are taken one at a time, to spare memory.
    """
    members = iter(members)
    if (first := next(members, None)) is None:
        raise CifarLabError("An ensemble needs predictions. Give it at least one run's.")
    plain, augmented = _Mean(first.logits), None
    if first.logits_tta is not None:
        augmented = _Mean(first.logits_tta)
    for member in members:
        if not _are_of_same_images(member, first):
            raise CifarLabError(
                "These predictions are of different images or classes, so they cannot be "
                "averaged. Choose runs that were scored on the same data."
            )
        plain.add(member.logits)
        if augmented and member.logits_tta is not None:
            augmented.add(member.logits_tta)
        else:
            augmented = None
    return replace(first, logits=plain.logits, logits_tta=augmented.logits if augmented else None)


def _are_of_same_images(one: Predictions, other: Predictions) -> bool:
    return (
        one.classes == other.classes
        and np.array_equal(one.labels, other.labels)
        and np.array_equal(one.source_index, other.source_index)
    )


class _Mean:
    """Kept as a logarithm, since a confident model's small probabilities would round to 0."""

    def __init__(self, logits: NDArray[np.float32]) -> None:
        self._log_sum, self._count = np.full(logits.shape, -np.inf), 0
        self.add(logits)

    def add(self, logits: NDArray[np.float32]) -> None:
        from scipy.special import log_softmax

        with np.errstate(invalid="ignore"):  # a diverged member makes the mean NaN
            self._log_sum = np.logaddexp(self._log_sum, log_softmax(logits.astype(float), axis=1))
        self._count += 1

    @property
    def logits(self) -> NDArray[np.float32]:
        return (self._log_sum - math.log(self._count)).astype(np.float32)
