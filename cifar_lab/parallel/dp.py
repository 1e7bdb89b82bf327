"""The `dp` strategy, which Lightning 2 dropped: one process that spreads each batch."""

from collections.abc import Callable
from functools import partial

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor, nn

from cifar_lab.models.checkpointing import scratch_buffers


class DataParallelStrategy(SingleDeviceStrategy):
    strategy_name = "dp"

    def __init__(self, device: torch.device, gpus: tuple[int, ...], devices: int) -> None:
        super().__init__(device)
        self._gpus, self._devices = gpus, devices

    def spread(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        """The network as a function over all devices. The LightningModule calls through this."""
        if not self._gpus:
            return partial(_chunk_by_chunk, network, self._devices)
        replicated = nn.DataParallel(_WithAutocast(network), list(self._gpus))

        def forward(images: Tensor) -> Tensor:
            enabled = torch.is_autocast_enabled("cuda")
            return replicated(images, torch.get_autocast_dtype("cuda"), enabled)

        return forward


class _WithAutocast(nn.Module):
    """Replicas run in threads of their own, which do not inherit autocast's dtype."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor, dtype: torch.dtype, enabled: bool) -> Tensor:
        with torch.autocast("cuda", dtype, enabled):
            return self.network(images)


def _chunk_by_chunk(network: nn.Module, devices: int, images: Tensor) -> Tensor:
    """DataParallel's result on a CPU: statistics by chunk, and only the first chunk's are kept."""
    first, *others = images.chunk(devices)
    logits = [network(first)]
    for chunk in others:
        with scratch_buffers(network):
            logits.append(network(chunk))
    return torch.cat(logits)
