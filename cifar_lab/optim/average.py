"""A moving average of a network's weights and buffers."""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, step: int) -> None:
    # The cap lets the average forget the random start quickly.
    decay = min(decay, (1 + step) / (10 + step))
    sources = network.state_dict().values()
    for kept, source in zip(average.state_dict().values(), sources, strict=True):
        kept.lerp_(source, 1 - decay) if kept.is_floating_point() else kept.copy_(source)
