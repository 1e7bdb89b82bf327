"""A config's network: made from the seed, given its first weights, and tried on the data."""

import torch
from torch import nn

from cifar_lab.config.networks import build_network
from cifar_lab.config.plan import Plan
from cifar_lab.config.schema import Config
from cifar_lab.data.dataset import SIDE
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.errors import CifarLabError
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.runs.checkpoints import network_weights, read_checkpoint, resolve_checkpoint
from cifar_lab.runs.model import load_weights


def new_network(config: Config, num_classes: int) -> nn.Module:
    """The seed's initial network, the same in every process."""
    model = config.model
    with keeping_random_states():
        seed_generators(config.seed)
        network = build_network(model.target, model.arguments, num_classes)
    if model.gradient_checkpointing and not enable_checkpointing(network):
        raise CifarLabError(
            f"model.gradient_checkpointing found no blocks in {model.target}. "
            "Keep the blocks in an nn.Sequential, each a module with layers inside."
        )
    return network


def load_initial_weights(network: nn.Module, source: str) -> None:
    path = resolve_checkpoint(source)
    load_weights(network, network_weights(read_checkpoint(path)), path)


def check_network(network: nn.Module, plan: Plan, classes: int) -> None:
    """Refuse a network that does not fit the images, the classes or the micro-batch."""
    name = plan.config.model.target
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise CifarLabError(f"{name} has no parameters to train. Choose another model.")
    count = min(2, plan.config.model.norm_batch or plan.micro_batch)
    for side in sorted({SIDE, *plan.config.data.augment.resolutions}, reverse=True):
        try:
            with torch.no_grad(), keeping_random_states():
                logits = network(torch.randn(count, 3, side, side))
        except (RuntimeError, ValueError, AssertionError) as error:
            remedy = "Choose a model for such images"
            if side != SIDE:
                remedy = f"Remove {side} from data.augment.resolutions"
            elif count == 1:
                remedy += ", or a larger micro-batch and model.norm_batch"
            raise CifarLabError(
                f"{name} cannot take {count} x 3 x {side} x {side} images: {error}. {remedy}."
            ) from error
        if getattr(logits, "shape", None) != (count, classes):
            raise CifarLabError(
                f"{name} must return one tensor of {classes} logits an image, and returned "
                f"{getattr(logits, 'shape', type(logits).__name__)}. Let it take num_classes."
            )


def takes_channels_last(network: nn.Module) -> bool:
    """One that calls `view` does not. This changes the network, so give it a spare one."""
    images = torch.zeros(2, 3, SIDE, SIDE).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad(), keeping_random_states():
            network.to(memory_format=torch.channels_last)(images)
    except RuntimeError:
        return False
    return True
