"""The `dp` strategy, which Lightning 2 dropped: one process that spreads each batch."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from cifar_lab.models.outputs import concatenate
from cifar_lab.models.surgery import SavedState


class DataParallelStrategy(SingleDeviceStrategy):
    strategy_name = "dp"

    def __init__(self, device: torch.device, gpus: tuple[int, ...], devices: int) -> None:
        super().__init__(device)
        self._gpus, self._devices = gpus, devices

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        module: Any = trainer.lightning_module
        if self._gpus:
            module.call_network = partial(_over_gpus, self._gpus)
        else:
            module.call_network = partial(_chunk_by_chunk, self._devices)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """The module has seeded the first GPU for this batch; the others follow."""
        for offset, gpu in enumerate(self._gpus[1:], 1):
            torch.cuda.default_generators[gpu].manual_seed(torch.initial_seed() + offset)


def _over_gpus(gpus: tuple[int, ...], network: nn.Module, images: Tensor) -> Any:
    autocast = (torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"))
    return nn.parallel.data_parallel(_WithAutocast(network), (images, *autocast), list(gpus))


class _WithAutocast(nn.Module):
    """Replicas run in threads of their own, which do not inherit autocast's dtype."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, dtype: torch.dtype, enabled: bool) -> Any:
        with torch.autocast("cuda", dtype, enabled):
            return self.network(images)


def _chunk_by_chunk(devices: int, network: nn.Module, images: Tensor) -> Any:
    """DataParallel's result on a CPU: statistics by chunk, and only the first chunk's are kept."""
    first, *others = images.chunk(devices)
    before, outputs = SavedState(network), [network(first)]
    for chunk in others:
        with before.in_place():
            outputs.append(network(chunk))
    return concatenate(outputs)
