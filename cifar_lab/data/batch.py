"""What a loader hands to a LightningModule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cifar_lab.data.normalization import Normalize
from cifar_lab.data.sampler import MicroBatch
from cifar_lab.errors import CifarLabError


@dataclass
class Batch:
    """It unpacks as `images, targets`, so it also serves a module that expects a pair."""

    images: Tensor
    labels: Tensor
    indices: Tensor | None = None
    """Each image's index: for a training image, its position in `Run.load_dataset().train`."""
    probabilities: Tensor | None = None
    """With mixup or CutMix: how much of each class an image holds."""
    place: MicroBatch | None = None
    """Where a training batch stands in the run."""
    views: dict[str, Tensor] = field(default_factory=dict)
    """Of a training batch: the same images under each of `data.views`, normalised."""
    view_targets: dict[str, Tensor] = field(default_factory=dict)
    """What `targets` is for the images. They differ from the labels in a view that is mixed."""
    normalized_by: Normalize | None = field(default=None, repr=False)

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """From any loader's (images, labels), or (images, labels, indices)."""
        if isinstance(batch, Batch):
            return batch
        if not (isinstance(batch, Sequence) and len(batch) in (2, 3)):
            kind = "a dictionary" if isinstance(batch, Mapping) else type(batch).__name__
            raise CifarLabError(f"A Classifier's loader must give (images, labels), not {kind}.")
        images, labels, *indices = batch
        if labels.ndim == 2 and labels.is_floating_point():  # as from torchvision's MixUp
            return cls(images, labels.argmax(1), next(iter(indices), None), labels)
        return cls(images, labels, *indices)

    @property
    def targets(self) -> Tensor:
        """What torch's losses take: the labels, or for mixed images the probabilities."""
        return self.labels if self.probabilities is None else self.probabilities

    @property
    def pixels(self) -> Tensor:
        """The images from 0 to 1. They are worked out when asked for, so others pay nothing."""
        return self.pixels_of(self.images)

    def pixels_of(self, images: Tensor) -> Tensor:
        """Undo the normalisation, as of a view."""
        if self.normalized_by is None:
            raise CifarLabError(
                "batch.pixels needs an ImageDataModule, as it is not known how another loader "
                "has normalised its images. Use batch.images."
            )
        return self.normalized_by.to_unit_range(images)

    @property
    def count(self) -> int:
        """The images that count towards updates and logged values: none in a sampler's stand-in."""
        return 0 if self.place is not None and self.place.is_idle else len(self.labels)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.targets))

    def __getitem__(self, index: int) -> Tensor:
        return (self.images, self.targets)[index]

    def __len__(self) -> int:
        return 2
