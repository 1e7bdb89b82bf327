"""Fast, exact and honest CIFAR-10 training. docs/python.md describes this interface."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cifar_lab.runs import Run

__all__ = ["fit"]


def fit(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> "Run | None":
    """Train as the command line would with these overrides. A dry run returns None."""
    from cifar_lab.config.compose import Composer
    from cifar_lab.training import run

    composed = Composer(Path(config_dir) if config_dir else None).compose(overrides)
    return run(composed.config, composed.run_dir)
