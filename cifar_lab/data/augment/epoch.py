"""An epoch's training images, each a function of (seed, epoch, position) alone."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cifar_lab.config.schema.data import AUGMENT, AugmentConfig, DataConfig
from cifar_lab.data.augment import transforms
from cifar_lab.data.augment.per_image import Transform, apply_transforms
from cifar_lab.data.batch import Batch
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.normalization import Normalize
from cifar_lab.data.randomness import random_stream


@dataclass(frozen=True)
class StoredImages:
    """A split as tensors on one device."""

    images: Tensor
    labels: Tensor
    source_index: Tensor
    classes: int

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        split: str,
        device: torch.device | str = "cpu",
        labels: np.ndarray | None = None,
    ) -> "StoredImages":
        """`labels` replace the data set's."""
        part = getattr(dataset, split)
        arrays = (part.images, part.labels if labels is None else labels, part.index)
        images, own_labels, index = (torch.from_numpy(array).to(device) for array in arrays)
        return cls(images, own_labels, index, len(dataset.classes))


class AugmentedEpoch:
    """Draws every choice of the epoch up front, so that a step copies nothing to the device."""

    def __init__(
        self,
        stored: StoredImages,
        normalize: Normalize,
        config: DataConfig,
        per_image: Mapping[str, Transform],
        order: np.ndarray,
        seed: int,
        epoch: int,
        visits: np.ndarray | None = None,
        setting: str = AUGMENT,
    ) -> None:
        """`visits` is how often each position's image was seen before; by default once an epoch.

        `setting` is `data.augment`, or that of a view, which has random streams of its own.
        """

        def stream(purpose: str, epoch: int = epoch) -> np.random.RandomState:
            own = purpose if setting == AUGMENT else f"{setting}.{purpose}"
            return random_stream(seed, epoch, own)

        self.stored, self.normalize, self.per_image = stored, normalize, per_image
        self.augment, self.batch_size = config.augmentations[setting], config.batch_size
        self.side, self.setting = config.image_size, setting
        choices = _draw_choices(self.augment, self.side, per_image, order, stream)
        if self.augment.flip == "alternating":
            first = stream("first flip", 0).randint(0, 2, len(stored.images), np.int64)
            choices["flip"] = (first[order] + (epoch if visits is None else visits)) % 2 == 1
        self.choices = {
            name: torch.from_numpy(values).to(stored.images.device)
            for name, values in choices.items()
        }

    def batch(self, start: int, stop: int, side: int | None = None) -> Batch:
        images, labels = self._unmixed(slice(start, stop))
        indices = self.stored.source_index[self.choices["index"][start:stop]]
        batch = Batch(images, labels, indices, normalized_by=self.normalize)
        if "weight" in self.choices:
            positions = torch.arange(start, stop, device=images.device)
            self._mix(batch, positions, start - start % self.batch_size)
        batch.images = transforms.resize(batch.images, side or self.side, self.augment.antialias)
        return batch

    def _mix(self, batch: Batch, positions: Tensor, step_start: int) -> None:
        # The partner comes from the whole step's batch, whichever rank holds it.
        partners, partner_labels = self._unmixed(2 * step_start + self.batch_size - 1 - positions)
        weights, uses_cutmix, centres = (
            self.choices[name][positions] for name in ("weight", "uses_cutmix", "cutmix_centre")
        )
        patches = transforms.square_masks(
            centres, (weights.sqrt() * self.side).round().long(), self.side
        )
        blend = torch.where(uses_cutmix.view(-1, 1, 1, 1), patches, weights.view(-1, 1, 1, 1))
        own, other = (
            functional.one_hot(labels, self.stored.classes).float()
            for labels in (batch.labels, partner_labels)
        )
        batch.images = batch.images.lerp(partners, blend)
        batch.probabilities = own.lerp(other, blend.mean((1, 2, 3))[:, None])

    def _unmixed(self, positions: Tensor | slice) -> tuple[Tensor, Tensor]:
        augment = self.augment
        chosen = {name: values[positions] for name, values in self.choices.items()}
        reflect = augment.crop_fill == "reflect" or not augment.crop_padding
        source, rows = self.stored.images, chosen["index"]
        if source.shape[1] != self.side:
            source = transforms.rescale(source[rows], self.side)
            rows = torch.arange(len(rows), device=rows.device)
        pixels = transforms.gather_shifted(source, rows, chosen["shift"], chosen["flip"], reflect)
        if self.per_image:
            pixels = apply_transforms(pixels, self.per_image, chosen, self.setting)
        if augment.brightness:
            pixels = transforms.adjust_brightness(pixels, chosen["brightness"])
        if augment.contrast:
            pixels = transforms.adjust_contrast(pixels, chosen["contrast"])
        images = self.normalize(pixels)
        if augment.cutout:
            images.masked_fill_(
                transforms.square_masks(chosen["cutout"], augment.cutout, self.side), 0
            )
        return images, self.stored.labels[chosen["index"]]


def _draw_choices(
    augment: AugmentConfig,
    side: int,
    seeded: Collection[str],
    order: np.ndarray,
    stream: Callable[[str], np.random.RandomState],
) -> dict[str, np.ndarray]:
    count = len(order)

    def integers(purpose: str, low: int, high: int, *shape: int) -> np.ndarray:
        return stream(purpose).randint(low, high, (count, *shape), np.int64)

    choices = {
        "index": order,
        "shift": integers("shift", -augment.crop_padding, augment.crop_padding + 1, 2),
        "flip": integers("flip", 0, 2 if augment.flip == "random" else 1) == 1,
    }
    choices |= {name: integers(name, 0, 2**32) for name in seeded}
    if augment.cutout:
        choices["cutout"] = integers("cutout", 0, side, 2)
    for name, spread in (("brightness", augment.brightness), ("contrast", augment.contrast)):
        if spread:
            factors = stream(name).uniform(1 - spread, 1 + spread, count)
            choices[name] = factors.astype(np.float32)
    if augment.mixup or augment.cutmix:
        uses_cutmix = integers("mixer", 0 if augment.mixup else 1, 2 if augment.cutmix else 1) == 1
        alphas = np.where(uses_cutmix, augment.cutmix, augment.mixup)
        weights = stream("mix").beta(alphas, alphas).astype(np.float32)
        centres = integers("cutmix", 0, side, 2)
        choices |= {"weight": weights, "uses_cutmix": uses_cutmix, "cutmix_centre": centres}
    return choices
