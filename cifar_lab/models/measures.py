"""What a network costs for one image, found by a pass over a few."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cifar_lab.models.checkpointing import Call, find_blocks
from cifar_lab.models.surgery import on_trial


@dataclass(frozen=True)
class Held:
    """The bytes that a forward pass holds for backward, counting each storage once."""

    total: int
    largest: int
    """Of one tensor."""


def held_per_image(network: nn.Module, four_images: Tensor) -> Held:
    """Half of what two more images add, which leaves out the weights and any copies of them."""
    return _growth(network, ((four_images[:2].clone(),), {}), ((four_images[:4].clone(),), {}))


def held_by_blocks(network: nn.Module, four_images: Tensor) -> list[Held]:
    """What gradient checkpointing holds again, one block at a time, in the backward pass."""
    two, four = (find_blocks(network, four_images[:count]) for count in (2, 4))
    return [_growth(block, two[block], four[block]) for block in two]


def flops_per_image(network: nn.Module, images: Tensor) -> int | None:
    """Of the products and convolutions of a forward pass, with a multiply-add counted as two."""
    counter = FlopCounterMode(display=False)
    # The counter does not know the CPU's fused attention, nor what a user's layer may call.
    with suppress(Exception), on_trial(network), sdpa_kernel(SDPBackend.MATH):
        with counter, torch.enable_grad():
            network.eval()(images)
        return counter.get_total_flops() // len(images)
    return None


def _growth(module: nn.Module, with_two: Call, with_four: Call) -> Held:
    two, four = _storages(module, with_two), _storages(module, with_four)
    grown = [more - fewer for fewer, more in zip(two, four, strict=False)]
    return Held((sum(four) - sum(two)) // 2, max(grown, default=0) // 2)


def _storages(module: nn.Module, call: Call) -> list[int]:
    held: dict[int, Any] = {}

    def record(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            held[id(storage)] = storage
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor)
    with on_trial(module), torch.enable_grad(), hooks:
        module(*call[0], **call[1])
    return [storage.nbytes() for storage in held.values()]
