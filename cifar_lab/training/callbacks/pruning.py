"""Keeping a run exact while its callbacks and hooks prune or parametrize the network."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn

from cifar_lab.errors import CifarLabError
from cifar_lab.models.masks import apply_masks, follow, keep_still_in_eval, masks_in
from cifar_lab.training.module.first_weights import refuse_opacus


class FollowMasks(Callback):
    """Brings the masked weights and the average up to date wherever a run may save or score.

    It does so whether or not the run saves there, so a resumed run prunes the same weights.
    """

    def __init__(self, shares_weights: bool) -> None:
        self._shares_weights = shares_weights
        self._shared: list[Tensor] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        refuse_opacus(*pl_module.modules(), *trainer.optimizers)

    def on_train_epoch_start(
        self, trainer: Trainer, pl_module: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._shares_weights and trainer.training:
            self._check_masks_stay(pl_module.network)
        if pl_module.average is not None:
            follow(pl_module.average, pl_module.network)
        apply_masks(pl_module)
        keep_still_in_eval(pl_module)

    on_train_batch_start = on_train_batch_end = on_train_end = on_train_epoch_start
    on_validation_start = on_test_start = on_train_epoch_start

    def _check_masks_stay(self, network: nn.Module) -> None:
        masks = [getattr(layer, f"{h._tensor_name}_mask") for _, layer, h in masks_in(network)]
        self._shared = masks if self._shared is None else self._shared
        if list(map(id, masks)) != list(map(id, self._shared)):
            raise CifarLabError(
                "Each of Hogwild's workers would prune by itself. Prune before training begins, "
                "or use trainer.strategy=ddp."
            )


class ResumablePruning(ModelPruning):
    """Lightning's also prunes the average, and keeps too little in a checkpoint to resume."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._make_pruning_permanent = False  # a run opens and exports with its masks
        if stage != "fit":
            return
        needs_channels = str(self._pruning_method_name).endswith("_structured")
        self._parameters_to_prune = self._parameters_to_prune or [
            (layer, name)
            for name in self._parameter_names
            for layer in pl_module.network.modules()
            for own, tensor in layer.named_parameters(recurse=False)
            if own in (name, f"{name}_orig") and (tensor.ndim > 1 or not needs_channels)
        ]
        apply_masks(pl_module)  # with no gradient, so that the layers can be copied
        super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        return {"first_weights": self._first_weights()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for own, saved in zip(self._first_weights(), state_dict["first_weights"], strict=False):
            own.copy_(saved)

    @staticmethod
    def _copy_param(new: nn.Module, old: nn.Module, name: str) -> None:
        """On a CPU, Lightning would go on to train the very tensors that it rewinds to."""
        own = getattr(new, f"{name}_orig" if hasattr(new, f"{name}_orig") else name)
        own.data.copy_(getattr(old, name).data)

    def _first_weights(self) -> list[Tensor]:
        copies = (self._original_layers or {}).values()
        return [getattr(copy["data"], name).data for copy in copies for _, name in copy["names"]]


def resumable(kind: type[ModelPruning]) -> type[ModelPruning]:
    """A subclass's own methods come first."""
    bases = (ResumablePruning,) if kind is ModelPruning else (kind, ResumablePruning)
    return type(kind.__name__, bases, {"__module__": kind.__module__})
