"""Fast, exact and honest CIFAR-10 training. docs/python.md describes this interface."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cifar_lab.runs import Run

__all__ = ["fit", "sweep"]


def fit(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> "Run | None":
    """Train as the command line would with these overrides. A dry run returns None."""
    from cifar_lab.config.compose import Composer
    from cifar_lab.training import run

    composed = Composer(Path(config_dir) if config_dir else None).compose_run(overrides)
    return run(composed.config, composed.run_dir)


def sweep(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> Path:
    """Sweep as `-m` would with these overrides, and return the sweep's directory."""
    from cifar_lab import sweeps
    from cifar_lab.config.compose import Composer

    return sweeps.sweep(Composer(Path(config_dir) if config_dir else None), overrides)
