"""The matrices of Winograd's F(tile, 3), by Toom-Cook interpolation (Lavin and Gray, 2015)."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

# Exact in binary, and in the order that keeps rounding errors small (Barabasz and others, 2018).
_POINTS = np.array([0, 1, -1, 2, -1 / 2, 1 / 2, -2, -1 / 4])
TILES = range(2, len(_POINTS))


class Matrices(NamedTuple):
    """`output @ ((filter @ g) * (input @ d))` slides three taps g over tile + 2 values d."""

    input: np.ndarray
    filter: np.ndarray
    output: np.ndarray


def matrices(tile: int) -> Matrices:
    points = _POINTS[: tile + 1]

    def evaluation(terms: int) -> np.ndarray:  # the last point is infinity
        return np.vstack([polynomial.polyvander(points, terms - 1), np.eye(terms)[-1]])

    bases = [polynomial.polyfromroots(points[points != point]) for point in points]
    scales = [*(polynomial.polyval(*pair) for pair in zip(points, bases, strict=True)), 1]
    return Matrices(
        input=np.vstack([np.pad(bases, ((0, 0), (0, 1))), polynomial.polyfromroots(points)]),
        filter=evaluation(3) / np.array(scales)[:, None],
        output=evaluation(tile).T,
    )
