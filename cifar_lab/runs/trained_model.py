"""A trained network with its preprocessing."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import SIDE
from cifar_lab.data.preparation import Normalization, Normalize
from cifar_lab.data.transforms import rescale
from cifar_lab.errors import CifarLabError
from cifar_lab.models.features import features_before_head
from cifar_lab.models.outputs import logits_of

_DARKEST = 3.0  # normalised pixels stay below this, and hardly a photograph does


class TrainedModel(nn.Module):
    """Maps RGB images of shape (count, side, side, 3), with values from 0 to 255, to logits."""

    def __init__(
        self, network: nn.Module, config: Config, record: dict[str, Any], steps: int
    ) -> None:
        super().__init__()
        self.normalize = Normalize(Normalization(**record["normalization"]))
        self.network = network
        self.config = config
        self.classes: tuple[str, ...] = tuple(record["data"]["classes"])
        self.fingerprint: dict[str, str] = record["data"]["fingerprint"]
        self.white: int | None = record["data"].get("white")
        """In its image files of more than 8 bits, the value that became 255."""
        self.record = record
        """What the checkpoint says about the run."""
        self.precision: str = record["precision"]
        self.steps, self.image_size = steps, config.data.image_size
        self.channels_last: bool = record["channels_last"]

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.network(self.preprocess(images)))

    def features(self, images: Tensor) -> Tensor:
        """What the network's head takes, as (count, features)."""
        return features_before_head(self.network, len(self.classes), lambda: self(images))

    def preprocess(self, images: Tensor) -> Tensor:
        _check_pixels(images)
        if self.image_size != SIDE:
            images = rescale(images, self.image_size)
        prepared = self.normalize(images.permute(0, 3, 1, 2))
        return prepared if self.channels_last else prepared.contiguous()


def _check_pixels(images: Tensor) -> None:
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        remedy = "Use images.permute(0, 2, 3, 1)" if images.ndim == 4 else "Stack them in a batch"
        raise CifarLabError(
            f"The model takes (count, height, width, 3), and got {tuple(images.shape)}. {remedy}."
        )
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if is_eager and images.is_floating_point() and images.any() and images.max() <= _DARKEST:
        warnings.warn(
            f"The model takes pixels from 0 to 255, and these reach {images.max():.3g}. "
            "Multiply those from 0 to 1 by 255, and do not normalise them.",
            stacklevel=2,
        )
