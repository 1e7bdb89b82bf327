"""What each update really used."""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from cifar_lab.config.plan import Plan
from cifar_lab.training.callbacks.logged_values import LoggedValues
from cifar_lab.training.callbacks.step_metrics import SKIPPED


class OptimizerWatch(Callback):
    """Notes the learning rate, and whether the fp16 scaler will skip the update.

    It comes after the user's callbacks, which may change either.
    """

    def __init__(self, plan: Plan, logged: LoggedValues) -> None:
        self._peak_lr, self._logged = plan.peak_lr, logged
        self._may_skip = plan.hardware.precision == "16-mixed"

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        groups = optimizer.param_groups
        main = next((group for group in groups if group.get("peak_lr") == self._peak_lr), groups[0])
        if "lr" in main and "lr" not in self._logged.in_batch:
            self._logged.note("lr", float(main["lr"]), "step")
        if self._may_skip:
            gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            overflowed = ~nn.utils.get_total_norm(gradients, float("inf")).isfinite()
            self._logged.note(SKIPPED, overflowed, "step", "max")
