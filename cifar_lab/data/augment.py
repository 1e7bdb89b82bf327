"""An epoch's training images, each a function of (seed, epoch, position) alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cifar_lab.config.schema import DataConfig
from cifar_lab.data import transforms
from cifar_lab.data.dataset import SIDE
from cifar_lab.data.preparation import Normalize
from cifar_lab.data.sampler import random_stream


class Examples(NamedTuple):
    images: Tensor
    labels: Tensor
    partner_labels: Tensor | None = None
    partner_weights: Tensor | None = None
    """With mixup or CutMix: how much of each image is its partner."""


class AugmentedEpoch:
    """Draws every choice of the epoch up front, so that a step copies nothing to the device."""

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        normalize: Normalize,
        config: DataConfig,
        order: np.ndarray,
        seed: int,
        epoch: int,
    ) -> None:
        self.images, self.labels, self.normalize = images, labels, normalize
        self.augment, self.batch_size = config.augment, config.batch_size
        self.choices = {
            name: torch.from_numpy(values).to(images.device)
            for name, values in _draw_choices(config, order, len(images), seed, epoch).items()
        }

    def examples(self, start: int, stop: int, side: int = SIDE) -> Examples:
        positions = torch.arange(start, stop, device=self.images.device)
        images, labels = self._unmixed(positions)
        if "weight" not in self.choices:
            return Examples(transforms.resize(images, side, self.augment.antialias), labels)

        # The partner comes from the whole step's batch, whichever rank holds it.
        batch_start = start - start % self.batch_size
        partners, partner_labels = self._unmixed(2 * batch_start + self.batch_size - 1 - positions)
        weights, uses_cutmix, centres = (
            self.choices[name][positions] for name in ("weight", "uses_cutmix", "cutmix_centre")
        )
        patches = transforms.square_masks(centres, (weights.sqrt() * SIDE).round().long())
        blend = torch.where(uses_cutmix.view(-1, 1, 1, 1), patches, weights.view(-1, 1, 1, 1))
        images = transforms.resize(images.lerp(partners, blend), side, self.augment.antialias)
        return Examples(images, labels, partner_labels, blend.mean((1, 2, 3)))

    def _unmixed(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        augment = self.augment
        chosen = {name: values[positions] for name, values in self.choices.items()}
        reflect = augment.crop_fill == "reflect" or not augment.crop_padding
        pixels = transforms.gather_shifted(
            self.images, chosen["index"], chosen["shift"], chosen["flip"], reflect
        )
        if augment.policy != "none":
            pixels = transforms.apply_policy(pixels, augment.policy, chosen["policy"].tolist())
        if augment.brightness:
            pixels = transforms.adjust_brightness(pixels, chosen["brightness"])
        if augment.contrast:
            pixels = transforms.adjust_contrast(pixels, chosen["contrast"])
        images = self.normalize(pixels)
        if augment.cutout:
            images.masked_fill_(transforms.square_masks(chosen["cutout"], augment.cutout), 0)
        return images, self.labels[chosen["index"]]


def _draw_choices(
    config: DataConfig, order: np.ndarray, stored: int, seed: int, epoch: int
) -> dict[str, np.ndarray]:
    augment, count = config.augment, len(order)

    def integers(purpose: str, low: int, high: int, *shape: int) -> np.ndarray:
        return random_stream(seed, epoch, purpose).randint(low, high, (count, *shape), np.int64)

    choices = {
        "index": order,
        "shift": integers("shift", -augment.crop_padding, augment.crop_padding + 1, 2),
        "flip": integers("flip", 0, 2 if augment.flip == "random" else 1) == 1,
    }
    if augment.flip == "alternating":
        first_flips = random_stream(seed, 0, "first flip").randint(0, 2, stored, np.int64)
        choices["flip"] = (first_flips[order] + epoch) % 2 == 1
    if augment.policy != "none":
        choices["policy"] = integers("policy", 0, 2**32)
    if augment.cutout:
        choices["cutout"] = integers("cutout", 0, SIDE, 2)
    for name, spread in (("brightness", augment.brightness), ("contrast", augment.contrast)):
        if spread:
            factors = random_stream(seed, epoch, name).uniform(1 - spread, 1 + spread, count)
            choices[name] = factors.astype(np.float32)
    if augment.mixup or augment.cutmix:
        uses_cutmix = integers("mixer", 0 if augment.mixup else 1, 2 if augment.cutmix else 1) == 1
        alphas = np.where(uses_cutmix, augment.cutmix, augment.mixup)
        weights = random_stream(seed, epoch, "mix").beta(alphas, alphas).astype(np.float32)
        centres = integers("cutmix", 0, SIDE, 2)
        choices |= {"weight": weights, "uses_cutmix": uses_cutmix, "cutmix_centre": centres}
    return choices
