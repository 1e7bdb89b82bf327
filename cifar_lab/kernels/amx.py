"""How the kernels for Intel's matrix units (AMX) divide a convolution, and whether they can run."""

import ctypes
import functools
import math

from cifar_lab.kernels.layout import Shape
from cifar_lab.kernels.library import AVX512, library, targets

AMX = AVX512._replace(
    flags=(*AVX512.flags, "-mavx512bw", "-mavx512bf16", "-mamx-tile", "-mamx-bf16")
)
DIRECT = 1
"""The tile that stands for these kernels: Winograd's F(1, 3) is the plain convolution."""

_SIDE, _SLAB_FLOATS = 32, 33 * 16  # as in c/slabs.h
_CACHED_SLABS = 300  # a third of a core's own cache
_PIXELS = 16  # that a filter should serve, once it has been fetched
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class Map(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in ("height", "width", "channels"))


class Layout(ctypes.Structure):
    _fields_ = (
        ("input", Map),
        ("output", Map),  # before pooling
        *((name, ctypes.c_long) for name in ("images", "pool", "threads", "teams")),
        ("chunk", ctypes.c_long),  # lines that a team takes at once
        ("team_slabs", ctypes.c_long),
    )
    scratch_floats: int


@functools.cache
def has_amx() -> bool:
    """Linux lets a process use the units once it has asked, and refuses where there are none."""
    request = (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)
    return AVX512 in targets() and ctypes.CDLL(None).syscall(*request) == 0


def suits(shape: Shape) -> bool:
    pixels = shape.images * shape.computed(shape.height) * shape.computed(shape.width)
    return shape.stride == 1 and pixels > 0 and shape.inputs >= 16 and shape.outputs % 16 == 0


def kernels_for(shape: Shape) -> ctypes.CDLL | None:
    return library("amx", AMX) if suits(shape) and has_amx() else None


@functools.lru_cache(maxsize=1024)
def lay_out(shape: Shape, threads: int, backward: bool) -> Layout:
    images, inputs, height, width, outputs, _, pool = shape
    ins, outs = math.ceil(inputs / _SIDE), math.ceil(outputs / _SIDE)
    lines, filters = math.ceil(images / _SIDE) * height, 9 * ins * outs
    line = width * (ins + 2 * outs * backward)
    least = math.ceil(_PIXELS / width)
    chunk = max(_CACHED_SLABS // line - 3, least)
    teams = max(min(threads, lines // least), 1)
    team_slabs = (chunk + 3) * line + 2 * filters * backward
    output = Map(shape.computed(height), shape.computed(width), outputs)
    layout = Layout(
        Map(height, width, inputs), output, images, pool, threads, teams, chunk, team_slabs
    )
    layout.scratch_floats = (filters + teams * team_slabs) * _SLAB_FLOATS
    return layout
