"""Validation after the steps that the plan names."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cifar_lab.config.plan import Plan


class ValidationSchedule(Callback):
    """Lightning's own intervals count micro-batches, so it is made to ask after every batch."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def trainer_arguments(self) -> dict[str, Any]:
        if not self._plan.scored_val_images:
            # Stock intervals, by which ModelCheckpoint and EarlyStopping act at an epoch's end.
            return {"limit_val_batches": 0}
        return {"val_check_interval": 1, "check_val_every_n_epoch": None}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        done = batch.place.done_after
        is_due = done and self._plan.scored_val_images and self._plan.validates_after(done)
        trainer.limit_val_batches = 1.0 if is_due else 0
