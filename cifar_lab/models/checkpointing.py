"""Gradient checkpointing for any network, with unchanged keys and unchanged buffers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def scratch_buffers(network: nn.Module) -> Iterator[None]:
    """Let a forward pass update copies of the buffers, such as BatchNorm's statistics."""
    originals = [
        (module, name, buffer)
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


class CheckpointedSequential(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        for layer in self:
            if torch.is_grad_enabled() and _is_block(layer):
                features = _recomputed(layer, features)
            else:
                features = layer(features)
        return features


def enable_checkpointing(network: nn.Module) -> int:
    """Checkpoint the blocks of the outermost `nn.Sequential`s, in place. Return how many."""
    if type(network).forward is nn.Sequential.forward and any(map(_is_block, network.children())):
        network.__class__ = CheckpointedSequential
        return sum(map(_is_block, network.children()))
    return sum(map(enable_checkpointing, network.children()))


def _is_block(layer: nn.Module) -> bool:
    # A lone layer has nothing between its input and its output to save.
    return next(layer.children(), None) is not None


# The compiler cannot follow the swapping of buffers. torch.compiler.disable would import it now.
@torch._disable_dynamo
def _recomputed(block: nn.Module, features: Tensor) -> Tensor:
    return checkpoint(block, features, use_reentrant=False, context_fn=partial(_contexts, block))


def _contexts(block: nn.Module) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return nullcontext(), scratch_buffers(block)
