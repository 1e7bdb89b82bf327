"""The loggers and callbacks that a config adds to the Trainer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cifar_lab.config.schema import Config, LoggerConfig
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.models.build import locate

if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import Logger

# Each of these would take over something that the plan decides.
_REPLACED_CALLBACKS = {
    "StochasticWeightAveraging": "average.decay",
    "WeightAveraging": "average.decay",
    "GradientAccumulationScheduler": "trainer.accumulate_grad_batches",
    "BatchSizeFinder": "data.batch_size",
    "LearningRateFinder": "a search over optimizer.lr",
}


def check_extensions(config: Config) -> None:
    name = config.logger.name
    if name != "csv":
        require_extra(name, f"logger={name}", name)
    build_callbacks(config)


def build_callbacks(config: Config) -> list["Callback"]:
    if not config.trainer.callbacks:
        return []
    from lightning.pytorch import Callback
    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    callbacks = []
    for name, settings in config.trainer.callbacks.items():
        key, arguments = f"trainer.callbacks.{name}", dict(settings)
        kind = locate(str(arguments.pop("_target_", "")), f"{key}._target_")
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise CifarLabError(f"{key}._target_ must name a subclass of Lightning's Callback.")
        for ancestor in kind.__mro__:
            if instead := _REPLACED_CALLBACKS.get(ancestor.__name__):
                raise CifarLabError(f"{key} cannot be a {ancestor.__name__}. Use {instead}.")
        try:
            callbacks.append(kind(**arguments))
        except (TypeError, ValueError, MisconfigurationException) as error:
            raise CifarLabError(f"Cannot build {key}: {error}. Check its arguments.") from error
    return callbacks


@contextmanager
def explaining_callback_errors(config: Config) -> Iterator[None]:
    from lightning.pytorch.utilities.exceptions import MisconfigurationException

    try:
        yield
    except (MisconfigurationException, RuntimeError) as error:
        refused = isinstance(error, MisconfigurationException) or "Early stopping" in str(error)
        if refused and config.trainer.callbacks:
            raise CifarLabError(f"Lightning refuses trainer.callbacks: {error}") from error
        raise


def build_loggers(config: LoggerConfig, directory: Path) -> list["Logger"]:
    from lightning.pytorch import loggers

    match config.name:
        case "csv":
            return []
        case "tensorboard":
            return [
                loggers.TensorBoardLogger(directory, "", "tensorboard", default_hp_metric=False)
            ]
        case "mlflow":
            uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
            artifacts = None if uri else (directory / "mlflow").absolute().as_uri()
            uri = uri or f"sqlite:///{directory.absolute() / 'mlflow.db'}"
            return [
                loggers.MLFlowLogger(
                    config.project, directory.name, uri, artifact_location=artifacts
                )
            ]
        case "wandb":
            name, project = directory.name, config.project
            return [loggers.WandbLogger(name, directory, offline=config.offline, project=project)]


def close_logger(logger: "Logger") -> None:
    from lightning.pytorch.loggers import WandbLogger

    logger.finalize("success")
    if isinstance(logger, WandbLogger):  # or the process's next run would be added to this one
        logger.experiment.finish()
