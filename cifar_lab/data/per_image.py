"""Transforms that take one image at a time and draw their own random numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cifar_lab.config.build import build_callable
from cifar_lab.config.schema.data import AugmentConfig
from cifar_lab.config.targets import explaining
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.errors import CifarLabError

Transform = Callable[[Any], Any]
_POLICIES = {
    "trivial": "torchvision.transforms.v2.TrivialAugmentWide",
    "rand": "torchvision.transforms.v2.RandAugment",
}
_LARGEST_FLOAT = 8.0  # noise may carry a pixel past 1, but not this far


def build_transforms(config: AugmentConfig) -> dict[str, Transform]:
    """By their keys under `data.augment`, which also name their random streams."""
    nodes = {"policy": {"_target_": _POLICIES[config.policy]}} if config.policy != "none" else {}
    nodes |= {f"transforms.{name}": entry.node for name, entry in config.transforms.items()}
    return {key: build_callable(node, f"data.augment.{key}") for key, node in nodes.items()}


def apply_transforms(
    pixels: Tensor, transforms: Mapping[str, Transform], seeds: Mapping[str, Tensor]
) -> Tensor:
    """Run the transforms on each uint8 image, on the CPU, from that image's seeds."""
    images = list(pixels.cpu().contiguous())
    with keeping_random_states():
        for key, transform in transforms.items():
            with explaining(f"data.augment.{key} cannot take a tensor", "Use one for tensors."):
                for index, seed in enumerate(seeds[key].tolist()):
                    seed_generators(seed)
                    images[index] = _as_pixels(transform(images[index]), pixels.shape[1:], key)
    return torch.stack(images).to(pixels.device, memory_format=torch.channels_last)


def _as_pixels(image: Any, shape: torch.Size, key: str) -> Tensor:
    if not isinstance(image, Tensor) or image.shape != shape:
        found = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
        raise CifarLabError(
            f"data.augment.{key} must return a tensor of shape {tuple(shape)}, "
            f"and returned {found}."
        )
    if image.dtype == torch.uint8:
        return image
    if not image.is_floating_point() or image.abs().max() > _LARGEST_FLOAT:
        raise CifarLabError(
            f"data.augment.{key} must return uint8, or floats from 0 to 1, and returned "
            f"{image.dtype} up to {image.max():.0f}. Divide by 255."
        )
    return (image.float() * 255).round().clamp(0, 255).byte()
