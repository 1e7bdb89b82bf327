"""Transforms that take one image at a time and draw their own random numbers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cifar_lab.config.schema.data import AUGMENT, AugmentConfig
from cifar_lab.config.targets import explaining
from cifar_lab.config.targets.instantiate import build_callable
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.errors import CifarLabError, reason_of

Transform = Callable[[Any], Any]
_POLICIES = {
    "trivial": "torchvision.transforms.v2.TrivialAugmentWide",
    "rand": "torchvision.transforms.v2.RandAugment",
}
_LARGEST_FLOAT = 8.0  # noise may carry a pixel past 1, but not this far
# How far outside 0 to 1 an image's pixels may lie on average. Noise of deviation 0.3 on a black
# image stays below this, and a normalised image is far above.
_MOST_CLAMPED = 0.15
_NO_NORMALIZE = "Leave Normalize out: cifar_lab normalises after the transforms"


def build_transforms(config: AugmentConfig, setting: str = AUGMENT) -> dict[str, Transform]:
    """By their keys under the `setting`, which also name their random streams."""
    nodes = {"policy": {"_target_": _POLICIES[config.policy]}} if config.policy != "none" else {}
    nodes |= {f"transforms.{name}": entry.node for name, entry in config.transforms.items()}
    return {key: build_callable(node, f"{setting}.{key}") for key, node in nodes.items()}


def apply_transforms(
    pixels: Tensor,
    transforms: Mapping[str, Transform],
    seeds: Mapping[str, Tensor],
    setting: str = AUGMENT,
) -> Tensor:
    """Run the transforms on each uint8 image, on the CPU, from that image's seeds."""
    images = list(pixels.cpu().contiguous())
    with keeping_random_states():
        for name, transform in transforms.items():
            key = f"{setting}.{name}"
            prepared = _prepared(transform, key)
            with _explaining_inputs(key):
                for index, seed in enumerate(seeds[name].tolist()):
                    seed_generators(seed)
                    images[index] = _as_pixels(prepared(images[index]), pixels.shape[1:], key)
    return torch.stack(images).to(pixels.device, memory_format=torch.channels_last)


def _prepared(transform: Transform, key: str) -> Transform:
    kinds = list(_kinds_in(transform))
    if any(getattr(kind, "__name__", "").lower() == "normalize" for kind in kinds):
        raise CifarLabError(f"{key} normalises its images. {_NO_NORMALIZE}.")
    if any(str(getattr(kind, "__module__", "")).startswith("kornia.") for kind in kinds):
        return lambda image: transform(image[None] / 255).squeeze(0)  # it takes batches of floats
    return transform


def _kinds_in(transform: Any) -> Iterator[object]:
    """The classes and functions of a transform, and of those that it chains."""
    yield from (*type(transform).__mro__, getattr(transform, "func", transform))
    members = getattr(transform, "transforms", None)
    if not isinstance(members, list | tuple):
        members = list(transform.children()) if isinstance(transform, nn.Module) else []
    for member in members:
        yield from _kinds_in(member)


@contextmanager
def _explaining_inputs(key: str) -> Iterator[None]:
    with explaining(f"{key} cannot take a tensor", "Use one for tensors."):
        try:
            yield
        except (TypeError, ValueError, RuntimeError) as error:
            if not any(word in str(error) for word in ("uint8", "Byte")):
                raise
            raise CifarLabError(
                f"{key} cannot take uint8: {reason_of(error)}. "
                "Name a function that gives it floats: def adapted(image): return "
                "transform(image[None] / 255)[0]"
            ) from error


def _as_pixels(image: Any, shape: torch.Size, key: str) -> Tensor:
    if not isinstance(image, Tensor) or image.shape != shape:
        found = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
        raise CifarLabError(
            f"{key} must return a tensor of shape {tuple(shape)}, and returned {found}."
        )
    if image.dtype == torch.uint8:
        return image
    if not image.is_floating_point() or image.abs().max() > _LARGEST_FLOAT:
        raise CifarLabError(
            f"{key} must return uint8, or floats from 0 to 1, and returned "
            f"{image.dtype} up to {image.max():.0f}. Divide by 255."
        )
    if not (image - image.clamp(0, 1)).abs().mean() <= _MOST_CLAMPED:
        raise CifarLabError(
            f"{key} must return floats from 0 to 1, and returned {image.min():.2f} to "
            f"{image.max():.2f}. {_NO_NORMALIZE}. If it only adds noise, end it with clamp(0, 1)."
        )
    return (image.float() * 255).round().clamp(0, 255).byte()
