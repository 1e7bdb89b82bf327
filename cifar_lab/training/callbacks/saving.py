"""Writing a run's checkpoints."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cifar_lab.config.plan import Plan
from cifar_lab.optim.state import group_members, scoring_weights
from cifar_lab.runs.checkpoints import OWN_KEY
from cifar_lab.runs.directory import checkpoint_path, update_summary
from cifar_lab.training.callbacks.logged_values import LoggedValues
from cifar_lab.training.checkpoint_io import loop_state
from cifar_lab.training.classifier import Classifier
from cifar_lab.training.progress import Progress


class Saving(Callback):
    def __init__(
        self,
        plan: Plan,
        model: Classifier,
        directory: Path,
        progress: Progress,
        logged: LoggedValues,
    ) -> None:
        self._plan, self._model, self._directory = plan, model, directory
        self._progress, self._logged = progress, logged

    def save(self, trainer: Trainer, is_best: bool) -> None:
        """All ranks must call this together."""
        # Best first: after a kill between the two, the resumed run finds the same best again.
        with scoring_weights(trainer.optimizers):
            for name in ("best", "last") if is_best else ("last",):
                trainer.save_checkpoint(checkpoint_path(self._directory, name), weights_only=False)
        if trainer.is_global_zero:
            figures = self._progress.for_summary(self._plan.config.data.batch_size)
            update_summary(self._directory, **figures)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A Hogwild worker counts only its own steps, and the next batch may have been fetched.
        done, per_epoch = self._logged.steps_done, self._plan.steps_per_epoch
        checkpoint |= {"global_step": done, "epoch": max(done - 1, 0) // per_epoch}
        checkpoint["loops"] = loop_state(done, per_epoch)
        checkpoint["ImageDataModule"]["steps_done"] = done
        checkpoint[OWN_KEY] = self._model.checkpoint_record() | {
            "planned_steps": self._plan.steps,
            "progress": asdict(self._progress),
            "groups": [group_members(optimizer, pl_module) for optimizer in trainer.optimizers],
            "frozen": [name for name, p in pl_module.named_parameters() if not p.requires_grad],
        }
