"""The order and the fingerprint that follow from images' content, found without a second copy."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_PIECE_BYTES = 2**22


def content_order(
    images: NDArray[np.uint8], labels: NDArray[np.int64], classes: int
) -> tuple[NDArray[np.int64], str]:
    """Sort the records, hash them, and shuffle them so that any prefix is a fair sample.

    A record is a label and then the red, green and blue planes, as in CIFAR's binary files.
    """
    count, side = images.shape[:2]
    prefixes = labels.astype(">u1" if classes <= 256 else ">u2")
    planes = images.reshape(count, 3, side, side)  # the same memory
    _transpose_in_place(images, planes, (0, 3, 1, 2))
    order = planes.reshape(count, -1).view(f"V{3 * side * side}").ravel().argsort(kind="stable")
    order = order[labels[order].argsort(kind="stable")]
    digest = hashlib.sha256()
    for index in order:
        digest.update(prefixes[index : index + 1].data)
        digest.update(planes[index])
    _transpose_in_place(planes, images, (0, 2, 3, 1))
    return order[np.random.RandomState(0).permutation(count)], digest.hexdigest()


def reorder_in_place(images: NDArray[np.uint8], order: NDArray[np.int64]) -> None:
    """As `images[:] = images[order]`, along the cycles of the permutation."""
    sources = order.tolist()
    for start in range(len(sources)):
        if sources[start] == start:
            continue
        first, place = images[start].copy(), start
        while (source := sources[place]) != start:
            images[place], sources[place], place = images[source], place, source
        images[place], sources[place] = first, place


def _transpose_in_place(
    source: NDArray[np.uint8], target: NDArray[np.uint8], axes: tuple[int, ...]
) -> None:
    rows = _PIECE_BYTES // source[0].nbytes
    for start in range(0, len(source), rows):
        piece = source[start : start + rows].copy().transpose(axes)
        if axes[-1] == 1:  # channel by channel, NumPy is several times quicker
            for channel in range(3):
                target[start : start + rows, ..., channel] = piece[..., channel]
        else:
            target[start : start + rows] = piece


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
