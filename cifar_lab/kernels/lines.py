"""The C functions that transform one line of a tile, written out from Winograd's matrices."""

import functools

import numpy as np

from cifar_lab.kernels.matrices import Matrix, matrices, point_count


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
