"""The labels that are most likely wrong, by the class probabilities of their images.

The method is cleanlab's confident learning (Northcutt, Jiang and Chuang, 2021).
"""

import numpy as np
from numpy.typing import NDArray

from cifar_lab.data.selection import Rows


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
