"""The layouts in which people keep images.

A layout's module has a `find(folder, options)`, which offers each `Source` that it could read
there. `data/load.py` lists those functions, and chooses among their offers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cifar_lab.config.schema.data import SIDE, DataConfig
from cifar_lab.data.dataset import Contents


@dataclass(frozen=True)
class Options:
    side: int = SIDE
    """That of the stored images, unless all have one square size from 32 px up to this."""
    skip_unreadable: bool = False
    test_only: bool = False
    """Whether training images may be left out, where there are test images."""
    resize: str = "crop"
    letter_case: str | None = None
    rules: int = 3
    """`data.rules`. With 2, a stored run's files give the images and classes that they gave it."""
    white: int | None = None
    """In images of more than 8 bits, the value that becomes 255; None to follow their range."""


def options_of(config: DataConfig, test_only: bool = False, white: int | None = None) -> Options:
    """For a trained model's new images, give `test_only` and the model's `white`."""
    side, rules = max(SIDE, config.image_size), 3 if test_only else config.rules
    white = 65_535 if config.rules == 2 else white
    choices = (config.resize, config.letter_case, rules, white)
    return Options(side, config.skip_unreadable, test_only, *choices)


@dataclass(frozen=True)
class Source:
    kind: str
    path: Path
    read: Callable[[], Contents]
    family: str | None = None
    """cifar10 or cifar100, where that shows before reading."""
    is_loose: bool = False
    """Whether files that were never meant as a data set could look like this."""
