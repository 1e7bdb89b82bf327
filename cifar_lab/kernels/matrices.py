"""The matrices of Winograd's F(tile, 3), by Toom-Cook interpolation (Lavin and Gray, 2015)."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

# By tile, beside zero and infinity: short binary fractions near the points that amplify rounding
# errors least. Opposite points share half of their arithmetic.
_POINTS = {
    2: (1, -1),
    3: (0.75, -0.75, 2),
    4: (0.625, -0.625, 1.5, -1.5),
    5: (1, -1, 0.5, -0.5, 2.5),
    6: (1, -1, 0.5, -0.5, 2, -2),
    7: (0.75, -0.75, 1.1875, -1.1875, 2.25, -2.25, 0.3125),
    8: (0.4375, -0.4375, 0.8125, -0.8125, 1.25, -1.25, 2.375, -2.375),
}
TILES = {1: tuple(_POINTS), 2: (2, 4)}
"""By stride."""


class Matrices(NamedTuple):
    """`output.T @ ((filter @ g) * (input @ d))` slides three taps g over the values d."""

    input: Matrix
    filter: Matrix
    output: Matrix


def point_count(tile: int, stride: int) -> int:
    return stride * (tile - 1) + 3


def matrices(tile: int, stride: int) -> Matrices:
    if stride == 1:
        return _toom_cook(tile, taps=3)
    # The outer taps slide over the even values. The middle tap only scales the odd ones.
    outer, size = _toom_cook(tile, taps=2), point_count(tile, stride)
    values, taps = np.eye(size), np.eye(3)
    return Matrices(
        input=np.vstack([outer.input @ values[::2], values[1::2]]),
        filter=np.vstack([outer.filter @ taps[::2], taps[[1] * tile]]),
        output=np.vstack([outer.output, np.eye(tile)]),
    )


def _toom_cook(tile: int, taps: int) -> Matrices:
    count = tile + taps - 3
    points = np.array([0, *_POINTS.get(count, (1,))], dtype=float)

    def evaluation(terms: int) -> Matrix:  # the last point is infinity
        return np.vstack([polynomial.polyvander(points, terms - 1), np.eye(terms)[-1]])

    bases = [polynomial.polyfromroots(points[points != point]) for point in points]
    scales = [*(polynomial.polyval(*pair) for pair in zip(points, bases, strict=True)), 1]
    return Matrices(
        input=np.vstack([np.pad(bases, ((0, 0), (0, 1))), polynomial.polyfromroots(points)]),
        filter=evaluation(taps) / np.array(scales)[:, None],
        output=evaluation(tile),
    )


@functools.cache
def line_transforms(tile: int, stride: int) -> str:
    """What c/transforms.c expects to be defined before it."""
    points = point_count(tile, stride)
    sizes = {"TILE": tile, "STEP": tile * stride, "SPAN": points, "POINTS": points}
    source = [f"#define {name} {size}" for name, size in sizes.items()]
    for name, matrix in matrices(tile, stride)._asdict().items():
        butterflies, sparse = _factor(matrix)
        source.append(_function(f"{name}_to_points", sparse, butterflies))
        source.append(_function(f"{name}_from_points", butterflies.T, sparse.T))
    return "\n".join(['#include "vectors.h"', *source, ""])


def _factor(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """Rows of opposite points differ only in signs: they are a sum and a difference of halves."""
    butterflies, sparse = np.eye(len(matrix)), matrix.copy()
    for row in range(1, len(matrix) - 2, 2):
        pair = slice(row, row + 2)
        first, second = matrix[pair]
        if np.allclose(abs(first), abs(second)) and not np.allclose(first, second):
            butterflies[pair, pair] = [[1, 1], [1, -1]]
            sparse[pair] = (first + second) / 2, (first - second) / 2
    return butterflies, sparse


def _function(name: str, first: Matrix, second: Matrix) -> str:
    lines = [f"Floats v{i} = {_sum(row, 'from[{}]')};" for i, row in enumerate(first)]
    lines += [f"to[{i}] = {_sum(row, 'v{}')};" for i, row in enumerate(second)]
    return "\n".join([f"INLINE void {name}(const Floats *from, Floats *to) {{", *lines, "}"])


def _sum(weights: Matrix, value: str) -> str:
    # A term of weight 1 goes first: it needs no product, and each later one is a fused one.
    order = sorted(np.flatnonzero(abs(weights) > 1e-12), key=lambda k: abs(weights[k]) != 1)
    return " + ".join(f"{weights[k]:.9e}f * {value.format(k)}" for k in order)
