"""How the kernels cut a convolution into tiles and blocks, and whether that pays."""

import ctypes
import functools
import math

from cifar_lab.kernels.matrices import TILES

_LANES = 8  # channels in a vector
_LINE = 16  # floats in a cache line
_ROWS_AT_ONCE = 4  # in a matrix product
# Measured costs, each as the extra size of a matrix product that would take as long.
_FILTER_ROWS = 32
_TRANSFORM_CHANNELS = 12


class Layout(ctypes.Structure):
    """A plane is a matrix with a row per tile: its input channels, then its output channels."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("images", "height", "width", "inputs", "outputs")),
        ("pool", ctypes.c_long),  # 1 to take the maximum of each 2x2 window
        ("tile", ctypes.c_long),  # the side of a tile of the output
        ("down", ctypes.c_long),  # tiles in an image, by direction
        ("across", ctypes.c_long),
        ("threads", ctypes.c_long),
        ("block", ctypes.c_long),  # images that a thread takes at once
        ("stride", ctypes.c_long),  # floats in a row, in a plane, and in all that a thread needs
        ("plane", ctypes.c_long),
        ("workspace", ctypes.c_long),
    )


@functools.lru_cache(maxsize=1024)
def best_layout(shape: tuple[int, ...], outputs: int, pool: bool, threads: int) -> Layout | None:
    """For images of this shape; None where the kernels cannot serve, or would be slower."""
    images, inputs, height, width = shape
    if inputs % _LANES or outputs % _LANES or min(shape) < 1 + pool:
        return None
    best = min((lay_out(shape, outputs, pool, threads, tile) for tile in TILES), key=_cost)
    return best if _cost(best) < 9 * height * width * images / threads else None


def lay_out(shape: tuple[int, ...], outputs: int, pool: bool, threads: int, tile: int) -> Layout:
    images, inputs, height, width = shape
    # Pooling drops an odd last row and column, so they are never computed.
    down, across = (math.ceil((side - side % (1 + pool)) / tile) for side in (height, width))
    threads = min(threads, images)
    # Wide filters come from memory, so they must serve many rows; narrow ones leave room in cache.
    rows = min(max(inputs, 64), 256)
    block = _even_share(math.ceil(images / threads), max(1, rows // (down * across)))
    stride = _odd_lines(inputs + outputs)
    plane = _odd_lines(_round_up(block * down * across, _ROWS_AT_ONCE) * stride)
    canvas = (down * tile + 2) * (across * tile + 2) * max(inputs, outputs)
    workspace = _odd_lines((tile + 2) ** 2 * plane + canvas)
    sizes = (tile, down, across, threads, block, stride, plane, workspace)
    return Layout(images, height, width, inputs, outputs, pool, *sizes)


def _cost(layout: Layout) -> float:
    """In products of a row and a filter matrix, on the busiest thread."""
    rows = math.ceil(layout.images / layout.threads) * layout.down * layout.across
    transforms = _TRANSFORM_CHANNELS * (1 / layout.inputs + 1 / layout.outputs)
    return (layout.tile + 2) ** 2 * (rows * (1 + transforms) + _FILTER_ROWS)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


def _odd_lines(floats: int) -> int:
    """Steps of an odd number of lines visit every set of a cache."""
    return (math.ceil(floats / _LINE) | 1) * _LINE
