"""Where `logger=` sends the rows of metrics.csv: TensorBoard, MLflow or Weights & Biases."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import loggers

from cifar_lab.config.schema import Config, LoggerConfig
from cifar_lab.config.settings import flatten, saved_settings
from cifar_lab.runs.metrics import Row


class CsvOnly(loggers.Logger):
    """For callbacks that need a logger. metrics.csv is written whatever the logger."""

    name = version = ""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        pass

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass


class RowLogger:
    """A Lightning logger whose `log_metrics` leads to `collect`, on every rank.

    A callback's values so reach it with the row of their step, reduced over the ranks.
    """

    def __init__(self, logger: loggers.Logger, collect: Callable[..., None]) -> None:
        self.logger, self.send = logger, logger.log_metrics
        logger.log_metrics = collect  # type: ignore[method-assign]

    def write(self, rows: Sequence[Row], _saves: bool) -> None:
        for row in rows:
            self.send(row, int(row["step"]))


@contextmanager
def open_logger(
    config: Config, directory: Path, collect: Callable[..., None]
) -> Iterator[RowLogger]:
    logger = _build(config.logger, directory)
    logger.log_hyperparams(flatten(saved_settings(config)))
    failed = True
    try:
        yield RowLogger(logger, collect)
        failed = False
    finally:
        logger.finalize("failed" if failed else "success")
        if isinstance(logger, loggers.WandbLogger):  # its finalize leaves the run open
            logger.experiment.finish(exit_code=int(failed))


def _build(config: LoggerConfig, directory: Path) -> loggers.Logger:
    match config.name:
        case "csv":
            return CsvOnly()
        case "tensorboard":
            return loggers.TensorBoardLogger(directory, "", "tensorboard", default_hp_metric=False)
        case "mlflow":
            uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
            artifacts = None if uri else (directory / "mlflow").absolute().as_uri()
            uri = uri or f"sqlite:///{directory.absolute() / 'mlflow.db'}"
            return loggers.MLFlowLogger(
                config.project, directory.name, uri, artifact_location=artifacts
            )
        case "wandb":
            name, project = directory.name, config.project
            return loggers.WandbLogger(name, directory, offline=config.offline, project=project)
