"""What a network costs for one image, found by a pass over two or three."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cifar_lab.models.checkpointing import Call, find_blocks
from cifar_lab.models.surgery import SavedState


@dataclass(frozen=True)
class Held:
    """The bytes that a forward pass holds for backward, counting each storage once."""

    total: int
    largest: int
    """Of one tensor."""


def held_per_image(network: nn.Module, three_images: Tensor) -> Held:
    """What a third image adds, which leaves out the weights and autocast's copies of them."""
    return _growth(network, ((three_images[:2].clone(),), {}), ((three_images[:3].clone(),), {}))


def held_by_blocks(network: nn.Module, three_images: Tensor) -> list[Held]:
    """What gradient checkpointing holds again, one block at a time, in the backward pass."""
    two, three = (find_blocks(network, three_images[:count]) for count in (2, 3))
    return [_growth(block, two[block], three[block]) for block in two]


def flops_per_image(network: nn.Module, images: Tensor) -> int | None:
    """Of the products and convolutions of a forward pass, with a multiply-add counted as two."""
    counter = FlopCounterMode(display=False)
    # The counter does not know the CPU's fused attention, nor what a user's layer may call.
    with suppress(Exception), SavedState(network).in_place(), sdpa_kernel(SDPBackend.MATH):
        with counter, torch.random.fork_rng(devices=[]), torch.enable_grad():
            network.eval()(images)
        return counter.get_total_flops() // len(images)
    return None


def _growth(module: nn.Module, with_two: Call, with_three: Call) -> Held:
    two, three = _storages(module, with_two), _storages(module, with_three)
    grown = [more - fewer for fewer, more in zip(two, three, strict=False)]
    return Held(sum(three) - sum(two), max(grown, default=0))


def _storages(module: nn.Module, call: Call) -> list[int]:
    held: dict[int, Any] = {}

    def record(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        held[id(storage)] = storage

    hooks = torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0))
    with (
        SavedState(module).in_place(),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        hooks,
    ):
        module(*call[0], **call[1])
    return [storage.nbytes() for storage in held.values()]
