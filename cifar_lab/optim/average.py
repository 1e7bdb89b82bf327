"""A moving average of a network's weights and buffers."""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, decay: float, step: int) -> None:
    # The cap lets the average forget the random start quickly.
    decay = min(decay, (1 + step) / (10 + step))
    # keep_vars saves an operator for each tensor, as does updating them together.
    pairs = zip(*(n.state_dict(keep_vars=True).values() for n in (average, network)), strict=True)
    unique = {id(kept): (kept, source) for kept, source in pairs}.values()  # tied weights move once
    if floats := [pair for pair in unique if pair[0].is_floating_point()]:
        kept, sources = zip(*floats, strict=True)
        torch._foreach_lerp_(kept, sources, 1 - decay)
    if counters := [pair for pair in unique if not pair[0].is_floating_point()]:
        kept, sources = zip(*counters, strict=True)
        torch._foreach_copy_(kept, sources)
