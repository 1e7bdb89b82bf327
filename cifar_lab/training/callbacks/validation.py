"""When to validate, and what else is scored: the test curve, a fold, and the training images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cifar_lab.config.plan import Plan
from cifar_lab.models.surgery import evaluating
from cifar_lab.optim.state import scoring_weights
from cifar_lab.parallel.ranks import ranks_of
from cifar_lab.runs.examples import write_examples
from cifar_lab.runs.predictions import HELD_OUT_FILE, write_predictions
from cifar_lab.runs.scoring import score
from cifar_lab.training.callbacks.costs import Costs
from cifar_lab.training.callbacks.logged_values import LoggedValues
from cifar_lab.training.data_module import ImageDataModule


class ValidationSchedule(Callback):
    """Lightning's own intervals count micro-batches, so it is made to ask after every batch."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        done = batch.place.done_after
        is_due = done and self._plan.scored_val_images and self._plan.validates_after(done)
        trainer.limit_val_batches = 1.0 if is_due else 0


class TestCurve(Callback):
    """Outside Lightning's validation loop, where a user's hooks would count the test images."""

    def __init__(self, data: ImageDataModule, logged: LoggedValues, costs: Costs) -> None:
        self._data, self._logged, self._costs = data, logged, costs

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        done = batch.place.done_after
        if not (done and self._data.plan.validates_after(done) and pl_module.classifies):
            return
        precision = trainer.precision_plugin
        with (
            self._costs.not_training(),
            scoring_weights(trainer.optimizers),
            evaluating(pl_module),
            precision.val_step_context(),
        ):
            trainer.strategy.on_validation_start()
            batches = map(precision.convert_input, self._data.test_dataloader())
            scores = score(pl_module, batches, pl_module.metrics, ranks_of(trainer))
        for name, value in scores.items():
            self._logged.note_after_step(f"test_curve/{name}", value)


class FoldPredictions(Callback):
    """Keeps the predictions for a fold's images at every validation, so no checkpoint is newer."""

    def __init__(self, directory: Path, classes: tuple[str, ...]) -> None:
        self._directory, self._classes = directory, classes

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and (predictions := pl_module.predictions.get("val")):
            named = replace(predictions, classes=self._classes)
            write_predictions(self._directory, named, HELD_OUT_FILE)


class RecordedExamples(Callback):
    """Writes examples.npz before each checkpoint, so that no checkpoint is newer."""

    def __init__(self, directory: Path, data: ImageDataModule) -> None:
        self._directory, self._data = directory, data

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        if (arrays := self._data.recorded()) and trainer.is_global_zero:
            write_examples(self._directory, arrays)
