"""Writing a run's checkpoints, and putting a resumed run back as it was."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import CheckpointIO
from torch import nn
from torch.optim import Optimizer

from cifar_lab.config.loading.stages import STEP
from cifar_lab.config.plan import Plan
from cifar_lab.errors import CifarLabError
from cifar_lab.models.masks import PARAMETRIZED, computed_weights, sparsity
from cifar_lab.optim.state import add_saved_groups, group_members, scoring_weights, to_training
from cifar_lab.runs.checkpoints import OWN_KEY, read_checkpoint, write_checkpoint
from cifar_lab.runs.directory import checkpoint_path, update_summary
from cifar_lab.training.callbacks.logged_values import LoggedValues
from cifar_lab.training.module.classifier import Classifier
from cifar_lab.training.summary import Progress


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
        done = self._logged.steps_done
        kept = [f"{STEP}{done}"] * (done in self._plan.config.trainer.save_at_steps)
        # Last comes last: after a kill in between, the resumed run writes the others again.
        self._write(trainer, *kept, *["best"] * is_best, "last")
        if trainer.is_global_zero:
            figures = self._progress.for_summary(self._plan.config.data.batch_size)
            update_summary(self._directory, **figures)

    def keep_start(self, trainer: Trainer) -> None:
        """It is no last.ckpt, since a run that has taken no step starts anew."""
        if 0 in self._plan.config.trainer.save_at_steps:
            self._write(trainer, f"{STEP}0")

    def _write(self, trainer: Trainer, *names: str) -> None:
        first, *copies = (checkpoint_path(self._directory, name) for name in names)
        model = self._model
        with scoring_weights(trainer.optimizers):
            scored = model.network if model.average is None else model.average
            self._progress.sparsity = sparsity(scored)
            trainer.save_checkpoint(first, weights_only=False, storage_options=copies)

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
            "computed": computed_weights(pl_module),
        }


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
        _check_parametrizations(model, saved["state_dict"])
        model.load_state_dict(saved["state_dict"], model.strict_loading)
        if record["frozen"] is not None:
            _freeze_only(model, set(record["frozen"]))
        for optimizer, members in zip(trainer.optimizers, record["groups"], strict=False):
            add_saved_groups(optimizer, model, members)
            _put_in_order(optimizer, model, members)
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


def _check_parametrizations(model: Classifier, saved: dict[str, Any]) -> None:
    """They are code, so only the user's own hooks can bring them back."""
    differing = saved.keys() ^ model.state_dict().keys()
    if lost := sorted(k for k in differing if k.startswith("network.") and PARAMETRIZED in k):
        raise CifarLabError(
            f"Cannot resume, as only one of the checkpoint and the network has {lost[0]}. Register "
            "a parametrization before training begins, and let it switch itself on later."
        )


def _put_in_order(optimizer: Optimizer, module: nn.Module, members: list[list[str]]) -> None:
    """Saved state goes by position, and pruning moves a tensor to the end of its layer's."""
    parameters = dict(module.named_parameters())
    now = group_members(optimizer, module)
    for group, names, saved in zip(optimizer.param_groups, now, members, strict=False):
        if None not in names and set(names) == set(saved):
            group["params"][:] = [parameters[name] for name in saved]


def _freeze_only(module: nn.Module, frozen: set[str]) -> None:
    """Lightning's fine-tuning callbacks freeze at every start, and do not thaw on resume."""
    for name, parameter in module.named_parameters():
        thaws = name not in frozen and not parameter.requires_grad
        owner = module.get_submodule(name.rpartition(".")[0])
        if thaws and getattr(owner, "running_mean", None) is not None:
            owner.track_running_stats = True  # type: ignore[assignment]
        parameter.requires_grad_(name not in frozen)


class SafeCheckpointIO(CheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """`storage_options` are the paths of further copies."""
        write_checkpoint(Path(path), checkpoint, *storage_options or ())

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def loop_state(steps_done: int, steps_per_epoch: int) -> dict[str, Any]:
    """Counters that put Lightning at the start of an epoch, whose loader then skips what is done.

    Its own counters count micro-batches, which mean something else after a change of
    accumulation or strategy.
    """

    def counters(value: int, *names: str) -> dict[str, dict[str, int]]:
        return {scope: dict.fromkeys(names, value) for scope in ("total", "current")}

    epochs = counters(steps_done // steps_per_epoch, "ready", "started", "processed", "completed")
    optimizer = {
        "step": counters(steps_done, "ready", "completed"),
        "zero_grad": counters(steps_done, "ready", "started", "completed"),
    }
    return {
        "fit_loop": {
            "epoch_progress": epochs,
            "epoch_loop.state_dict": {"_batches_that_stepped": steps_done},  # what loggers count by
            "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
            "epoch_loop.manual_optimization.optim_step_progress": optimizer["step"],
        },
        **{name: {} for name in ("validate_loop", "test_loop", "predict_loop")},
    }
