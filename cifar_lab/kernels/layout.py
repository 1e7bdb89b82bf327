"""How Winograd's kernels cut a convolution into tiles and blocks, and whether that pays."""

import ctypes
import functools
import math
from typing import NamedTuple

from cifar_lab.kernels.matrices import TILES, point_count

LINE = 16  # floats in a cache line
# Sizes of a layer's transformed filters, in floats. Small ones fit a core's own cache, so each
# thread can have a gradient of its own. Large ones come from memory, so they must serve many rows.
_SMALL_FILTERS, _LARGE_FILTERS = 2**17, 2**22
_ALL_COPIES = 2**20  # a few threads can afford larger gradients of their own
_ROWS, _MANY_ROWS = 64, 256
# Measured costs, each as the extra size of a matrix product that would take as long.
_FILTER_ROWS = 24
_TRANSFORM_CHANNELS = 12


class Shape(NamedTuple):
    images: int
    inputs: int
    height: int
    width: int
    outputs: int
    stride: int
    pool: bool
    """Whether to take the maximum of each 2x2 window."""

    def computed(self, side: int) -> int:
        """The output's side before pooling, which drops an odd last row and column."""
        full = math.ceil(side / self.stride)
        return full - full % 2 if self.pool else full


class Grid(ctypes.Structure):
    """As in c/transforms.h."""

    _fields_ = tuple(
        (name, ctypes.c_long) for name in ("height", "width", "channels", "pixel", "down", "across")
    )


class Layout(ctypes.Structure):
    """A plane is a matrix with a row per tile: its input channels, then its output channels."""

    _fields_ = (
        ("input", Grid),
        ("output", Grid),
        ("images", ctypes.c_long),
        ("pool", ctypes.c_long),
        ("planes", ctypes.c_long),
        ("threads", ctypes.c_long),
        ("teams", ctypes.c_long),  # one, or one for each thread
        ("block", ctypes.c_long),  # images that a team takes at once
        ("strip", ctypes.c_long),  # floats in a strip of a plane, in a plane, and so on
        ("plane", ctypes.c_long),
        ("filter_plane", ctypes.c_long),
        ("canvas", ctypes.c_long),  # an output image before pooling
        ("team_floats", ctypes.c_long),
    )

    @property
    def scratch_floats(self) -> int:
        return int(self.planes * self.filter_plane + self.teams * self.team_floats)


@functools.lru_cache(maxsize=1024)
def best_tile(shape: Shape) -> int | None:
    """None where the kernels cannot serve, or would be slower than torch's."""
    pixels = shape.computed(shape.height) * shape.computed(shape.width)
    if not pixels * shape.images:
        return None
    tile = min(TILES[shape.stride], key=functools.partial(_cost, shape))
    return tile if _cost(shape, tile) < 12 * pixels * shape.images else None


@functools.lru_cache(maxsize=1024)
def lay_out(shape: Shape, tile: int, threads: int, backward: bool) -> Layout:
    images, inputs, height, width, outputs, stride, pool = shape
    down, across = (math.ceil(shape.computed(side) / tile) for side in (height, width))
    planes = point_count(tile, stride) ** 2
    filter_plane = _odd_lines((_lines(inputs) * LINE + 1) * (_lines(outputs) * LINE + 1))
    are_small = planes * filter_plane <= max(_SMALL_FILTERS, _ALL_COPIES // threads)
    teams = threads if are_small and images >= threads else 1
    rows = _MANY_ROWS if planes * filter_plane > _LARGE_FILTERS else _ROWS
    most = max(math.ceil(rows / (down * across)), threads // teams)
    block = _even_share(math.ceil(images / teams), most)
    strip = _odd_lines(block * down * across * LINE + LINE)
    plane = _odd_lines((_lines(inputs) + _lines(outputs)) * strip)
    sides = (shape.computed(height), shape.computed(width))
    canvas = _odd_lines(math.prod(sides) * outputs * pool)
    team_floats = planes * (plane + filter_plane * backward) + threads // teams * canvas
    return Layout(
        Grid(height, width, inputs, inputs, down, across),
        Grid(*sides, outputs, outputs, down, across),
        *(images, pool, planes, threads, teams, block),
        *(strip, plane, filter_plane, canvas, team_floats),
    )


def _cost(shape: Shape, tile: int) -> float:
    """In products of a row and a filter matrix."""
    tiles = math.prod(math.ceil(shape.computed(s) / tile) for s in (shape.height, shape.width))
    transforms = _TRANSFORM_CHANNELS / shape.stride * (1 / shape.inputs + 1 / shape.outputs)
    rows = shape.images * tiles * (1 + transforms) + _FILTER_ROWS
    return point_count(tile, shape.stride) ** 2 * rows


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))


def _lines(floats: int) -> int:
    return math.ceil(floats / LINE)


def _odd_lines(floats: int) -> int:
    """Steps of an odd number of lines visit every set of a cache."""
    return (_lines(floats) | 1) * LINE
