"""Fast, exact and honest CIFAR-10 training. docs/python.md describes this interface."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cifar_lab.config.loading.compose import Settings, compose
    from cifar_lab.data.batch import Batch
    from cifar_lab.runs import Run
    from cifar_lab.training.data_module import ImageDataModule
    from cifar_lab.training.module.classifier import Classifier

__all__ = ["Batch", "Classifier", "ImageDataModule", "compose", "fit", "sweep"]
_HOMES = {
    "Batch": "data.batch",
    "Classifier": "training.module.classifier",
    "ImageDataModule": "training.data_module",
    "compose": "config.loading.compose",
}


def __getattr__(name: str) -> Any:
    """Every command imports this package, and not every one needs Lightning."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def fit(
    *overrides: "str | Settings", config_dir: str | os.PathLike[str] | None = None
) -> "Run | None":
    """Train as the command line would. A config may come before the overrides, or stand alone.

    A dry run and a `trainer.fast_dev_run` return None.
    """
    from cifar_lab.config.loading.compose import ConfigLoader
    from cifar_lab.training.run import run

    loader, texts = ConfigLoader.for_call(overrides, config_dir)
    composed = loader.compose_run(texts)
    return run(composed.config, composed.run_dir, notices=composed.notices)


def sweep(*overrides: "str | Settings", config_dir: str | os.PathLike[str] | None = None) -> Path:
    """Sweep as `-m` would, with arguments as for `fit`, and return the sweep's directory."""
    from cifar_lab import sweeps
    from cifar_lab.config.loading.compose import ConfigLoader

    return sweeps.sweep(*ConfigLoader.for_call(overrides, config_dir))
