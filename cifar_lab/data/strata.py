"""Choosing images with each class in proportion. They come in a random order, so the first do."""

import numpy as np
from numpy.typing import NDArray


def rank_in_class(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    counts, ranks = np.bincount(labels), np.empty_like(labels)
    starts = np.repeat(counts.cumsum() - counts, counts)
    ranks[labels.argsort(kind="stable")] = np.arange(len(labels)) - starts
    return ranks


def stratified(labels: NDArray[np.int64], count: int) -> NDArray[np.bool_]:
    quotas, remainders = np.divmod(np.bincount(labels) * count, len(labels))
    quotas[np.argsort(-remainders, kind="stable")[: count - quotas.sum()]] += 1
    return rank_in_class(labels) < quotas[labels]


def fold_numbers(labels: NDArray[np.int64], folds: int) -> NDArray[np.int64]:
    """Deal the images out in turn, class after class."""
    numbers = np.empty_like(labels)
    numbers[labels.argsort(kind="stable")] = np.arange(len(labels)) % folds
    return numbers
