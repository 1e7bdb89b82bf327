"""torch.compile for the training passes, once for each resolution."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from cifar_lab.config.plan import Plan


class Compiling(Callback):
    """In place, so that the weights keep their names; and late, as Costs measures a plain pass."""

    def __init__(self, plan: Plan, undo: ExitStack) -> None:
        self._resolutions, self._undo = len(set(plan.config.data.sides)), undo

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        from torch._dynamo import config, utils

        # Past its limit, which earlier runs of this process count against, torch stops compiling.
        needed = utils.counters["stats"]["unique_graphs"] + self._resolutions
        self._undo.enter_context(config.patch(recompile_limit=config.recompile_limit + needed))
        pl_module.network.compile(dynamic=False)
        pl_module.call_network = _scoring_uncompiled(pl_module.call_network)


def _scoring_uncompiled(call: Callable[[nn.Module, Tensor], Any]) -> Callable[..., Any]:
    """Scoring has many shapes and few batches of each, and must agree with `evaluate`."""

    def call_network(network: nn.Module, images: Tensor) -> Any:
        if network.training:
            return call(network, images)
        with torch.compiler.set_stance("force_eager"):
            return call(network, images)

    return call_network
