"""A synthetic data set: ten noisy shapes in random places, sizes and colours.

It uses integers and NumPy's frozen RandomState alone, so every machine generates the same bytes.
Every shape is its own mirror image, so flips keep the labels true.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cifar_lab.config.schema.data import SIDE
from cifar_lab.data.dataset import Contents, Split

# Each takes the distance across, the signed distance down, and the radius.
_SHAPES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "bars": lambda x, y, r: x // 2 % 2 == 0,
    "cross": lambda x, y, r: abs(x - abs(y)) <= 1,
    "diamond": lambda x, y, r: x + abs(y) <= r,
    "disc": lambda x, y, r: x * x + y * y <= r * r + r,
    "frame": lambda x, y, r: np.maximum(x, abs(y)) >= r - 1,
    "plus": lambda x, y, r: np.minimum(x, abs(y)) <= 1,
    "ring": lambda x, y, r: abs(x * x + y * y - r * r + 2 * r) <= 2 * r,
    "square": lambda x, y, r: x >= 0,
    "stripes": lambda x, y, r: y // 2 % 2 == 0,
    "triangle": lambda x, y, r: 2 * x <= y + r,
}
_CHUNK = 1000


def generate_shapes(train_size: int, test_size: int) -> Contents:
    return Contents(
        draw_shapes(train_size, stream=0), draw_shapes(test_size, stream=1), tuple(_SHAPES)
    )


def draw_shapes(count: int, stream: int = 0) -> Split:
    random = np.random.RandomState(stream)
    labels = np.arange(count, dtype=np.int64) % len(_SHAPES)
    images = np.empty((count, SIDE, SIDE, 3), np.uint8)
    for start in range(0, count, _CHUNK):
        images[start : start + _CHUNK] = _pictures(labels[start : start + _CHUNK], random)
    return Split(images, labels)


def _pictures(labels: Any, random: np.random.RandomState) -> Any:
    def integers(low: int, high: int, *shape: int) -> Any:
        return random.randint(low, high, (len(labels), *shape), dtype=np.int16)

    grid = np.arange(SIDE, dtype=np.int16)
    radius = integers(6, 11, 1, 1)
    across, down = abs(grid - integers(11, 21, 1, 1)), grid[:, None] - integers(11, 21, 1, 1)
    inside = (across <= radius) & (abs(down) <= radius)
    for label, shape in enumerate(_SHAPES.values()):
        chosen = labels == label
        inside[chosen] &= shape(across[chosen], down[chosen], radius[chosen])
    colours = np.where(inside[..., None], integers(110, 256, 1, 1, 3), integers(0, 120, 1, 1, 3))
    return (colours + integers(-40, 41, SIDE, SIDE, 3)).clip(0, 255)
