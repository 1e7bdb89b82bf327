"""Putting a resumed run back exactly where it was saved."""

import copy
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from cifar_lab.config.plan import Plan
from cifar_lab.optim.state import add_saved_groups, to_training
from cifar_lab.runs.checkpoints import OWN_KEY
from cifar_lab.training.callbacks.logged_values import LoggedValues
from cifar_lab.training.checkpoint_io import loop_state
from cifar_lab.training.classifier import Classifier


class Restoring(Callback):
    """Lightning loads a checkpoint first, and then runs the hooks of a start once more.

    Those may reset a sum, add a group of parameters or change a learning rate. So the state is
    loaded again in the hook in which it was saved: an epoch's start, or else a batch's.
    """

    def __init__(self, plan: Plan, model: Classifier, logged: LoggedValues) -> None:
        self._plan, self._model, self._logged = plan, model, logged
        self._saved: dict[str, Any] | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["loops"] = loop_state(self._logged.steps_done, self._plan.steps_per_epoch)
        if trainer.state.fn == "fit":
            self._saved = checkpoint | {"callbacks": copy.deepcopy(checkpoint.get("callbacks", {}))}
            # The optimizer may lack some of its groups until then.
            checkpoint |= {"optimizer_states": [], "lr_schedulers": []}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saved and self._logged.steps_done % self._plan.steps_per_epoch == 0:
            self._restore(trainer, self._saved)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._saved:
            self._restore(trainer, self._saved)

    def _restore(self, trainer: Trainer, saved: dict[str, Any]) -> None:
        self._saved, model, record = None, self._model, saved[OWN_KEY]
        self._logged.forget()
        model.on_load_checkpoint(saved)
        model.load_state_dict(saved["state_dict"], model.strict_loading)
        if record["frozen"] is not None:
            _freeze_only(model, set(record["frozen"]))
        for optimizer, members in zip(trainer.optimizers, record["groups"], strict=False):
            add_saved_groups(optimizer, model, members)
        trainer.strategy.load_optimizer_state_dict(saved)
        to_training(trainer.optimizers)
        for config, state in zip(trainer.lr_scheduler_configs, saved["lr_schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback is not self:
                callback.on_load_checkpoint(trainer, model, saved)
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        trainer.strategy.on_train_start()  # Hogwild must share the tensors that were just loaded


def _freeze_only(module: nn.Module, frozen: set[str]) -> None:
    """Lightning's fine-tuning callbacks freeze at every start, and do not thaw on resume."""
    for name, parameter in module.named_parameters():
        thaws = name not in frozen and not parameter.requires_grad
        owner = module.get_submodule(name.rpartition(".")[0])
        if thaws and getattr(owner, "running_mean", None) is not None:
            owner.track_running_stats = True  # type: ignore[assignment]
        parameter.requires_grad_(name not in frozen)
