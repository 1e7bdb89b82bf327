"""A config's network: made from the seed, and tried on images of the run's sizes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from cifar_lab.config.networks import build_network
from cifar_lab.config.plan import Plan
from cifar_lab.config.schema import Config
from cifar_lab.config.trust import is_ours
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.errors import CifarLabError
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.models.freezing import freeze
from cifar_lab.models.outputs import check_logits, logits_of
from cifar_lab.models.surgery import evaluating


def new_network(config: Config, num_classes: int, fetch: bool = False) -> nn.Module:
    """The seed's initial network, the same in every process. `fetch` gets any published weights."""
    model, side = config.model, config.data.image_size
    with keeping_random_states():
        seed_generators(config.seed)
        network = build_network(model.target, model.arguments, num_classes, side, fetch)
    freeze(network, model.freeze)
    if model.gradient_checkpointing:
        with _explaining_sizes(config, images := noise_images(config, 2)):
            blocks = enable_checkpointing(network, images)
        if not blocks:
            raise CifarLabError(
                f"model.gradient_checkpointing found no blocks in {model.target}. Keep them in an "
                "nn.Sequential or ModuleList, each a module with layers inside, that does not "
                "change its input in place."
            )
    return network


def noise_images(config: Config, count: int, side: int | None = None) -> Tensor:
    side = side or config.data.image_size
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(0))


def check_network(network: nn.Module, plan: Plan, classes: int) -> None:
    """Refuse a network that does not fit the images, the classes or the micro-batch."""
    config, name = plan.config, plan.config.model.target
    if not any(parameter.requires_grad for parameter in network.parameters()):
        remedy = "Leave some out of model.freeze" if config.model.freeze else "Choose another model"
        raise CifarLabError(f"{name} has no parameters to train. {remedy}.")
    count = min(2, config.model.norm_batch or plan.micro_batch)
    for side in sorted({config.data.image_size, *config.data.sides}, reverse=True):
        images = noise_images(config, count, side)
        with _explaining_sizes(config, images), torch.no_grad(), keeping_random_states():
            logits = logits_of(network(images))
        if getattr(logits, "shape", None) != (count, classes):
            raise CifarLabError(
                f"{name} must return {classes} logits an image, and returned "
                f"{getattr(logits, 'shape', type(logits).__name__)}. Let it take num_classes, and "
                "return the logits alone, first of several, or under the name `logits`."
            )
    if not is_ours(name):
        images = noise_images(config, count)
        with _explaining_sizes(config, images), keeping_random_states():
            check_logits(logits_of(network(images)), name)
            with evaluating(network):
                check_logits(logits_of(network(images)), name)


def takes_channels_last(network: nn.Module, config: Config) -> bool:
    """One that calls `view` does not. This changes the network, so give it a spare one."""
    images = noise_images(config, 2).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad(), keeping_random_states():
            network.to(memory_format=torch.channels_last)(images)
    except RuntimeError:
        return False
    return True


@contextmanager
def _explaining_sizes(config: Config, images: Tensor) -> Iterator[None]:
    count, _, side, _ = images.shape
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        remedy = "Set data.image_size to the size that it needs"
        if side != config.data.image_size:
            written = config.data.augment.resolutions[config.data.sides.index(side)]
            remedy = f"Remove {written} from data.augment.resolutions"
        elif count == 1:
            remedy += ", or use a larger micro-batch and model.norm_batch"
        raise CifarLabError(
            f"{config.model.target} cannot take {count} x 3 x {side} x {side} images: "
            f"{str(error).rstrip('.')}. {remedy}."
        ) from error
