"""Choosing images with each class in proportion. They come in a random order, so the first do."""

import numpy as np
from numpy.typing import NDArray


def rank_in_class(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    counts, ranks = np.bincount(labels), np.empty_like(labels)
    starts = np.repeat(counts.cumsum() - counts, counts)
    ranks[labels.argsort(kind="stable")] = np.arange(len(labels)) - starts
    return ranks


def stratified(
    labels: NDArray[np.int64], count: int, allowed: NDArray[np.bool_] | None = None
) -> NDArray[np.bool_]:
    """A class that has too few `allowed` images gives fewer than its share."""
    quotas, remainders = np.divmod(np.bincount(labels) * count, len(labels))
    quotas[np.argsort(-remainders, kind="stable")[: count - quotas.sum()]] += 1
    chosen = np.ones(len(labels), bool) if allowed is None else allowed.copy()
    candidates = labels[chosen]
    chosen[chosen.nonzero()] = rank_in_class(candidates) < quotas[candidates]
    return chosen


def with_copies(chosen: NDArray[np.bool_], digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
    return np.isin(digests, digests[chosen])


def fold_numbers(labels: NDArray[np.int64], folds: int) -> NDArray[np.int64]:
    """Deal the images out in turn, class after class."""
    numbers = np.empty_like(labels)
    numbers[labels.argsort(kind="stable")] = np.arange(len(labels)) % folds
    return numbers


def lasting_fold_numbers(
    labels: NDArray[np.int64], folds: int, digests: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Copies share a fold, and a fold is a stretch of each class, so a new image moves few."""
    firsts, group = np.unique(digests, return_index=True, return_inverse=True)[1:]
    leaders = np.sort(firsts)
    own, numbers = labels[leaders], np.empty_like(labels)
    dealt = fold_numbers(own, folds)
    numbers[leaders[own.argsort(kind="stable")]] = dealt[np.lexsort((dealt, own))]
    return numbers[firsts[group]]
