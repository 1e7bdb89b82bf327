"""A trained network with its preprocessing."""

import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import SIDE
from cifar_lab.data.preparation import Normalization, Normalize
from cifar_lab.data.readers.decoding import as_square
from cifar_lab.data.transforms import rescale
from cifar_lab.errors import CifarLabError
from cifar_lab.models.features import features_before_head
from cifar_lab.models.outputs import logits_of
from cifar_lab.runs.copies import as_trained
from cifar_lab.runs.identity import Identity, targets_of

_DARKEST = 3.0  # normalised pixels stay below this, and hardly a photograph does


class TrainedModel(nn.Module):
    """Maps RGB images of shape (count, height, width, 3), with values from 0 to 255, to logits.

    Images of another size are brought to the model's as its training did, by `data.resize`.
    """

    def __init__(
        self, network: nn.Module, config: Config, record: dict[str, Any], steps: int, path: Path
    ) -> None:
        super().__init__()
        self.normalize = Normalize(Normalization(**record["normalization"]))
        self.network = network
        self.config, self.checkpoint = config, path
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

    def own_code(self, trust_code: bool, *sections: str) -> AbstractContextManager[None]:
        """Within the block, those sections' targets are the code that it was trained with."""
        targets = targets_of(self.config, sections) if trust_code else []
        digests = Identity.stored(self.config, self.record).code
        return as_trained(digests, self.checkpoint, targets).in_use()

    def preprocess(self, images: Tensor) -> Tensor:
        _check_pixels(images)
        height, width, stored = *images.shape[1:3], max(SIDE, self.image_size)
        if height != width or not (SIDE <= height <= stored or height == self.image_size):
            images = _as_files_are_read(images, stored, self.config.data.resize)
        prepared = self.normalize(rescale(images, self.image_size).permute(0, 3, 1, 2))
        return prepared if self.channels_last else prepared.contiguous()


def _as_files_are_read(images: Tensor, side: int, resize: str) -> Tensor:
    """By Pillow itself, so no gradient passes."""
    pixels = images.detach().expand(-1, -1, -1, 3).float().round().clamp(0, 255).byte().cpu()
    squares = [as_square(Image.fromarray(image), side, resize) for image in pixels.numpy()]
    return torch.from_numpy(np.array(squares, np.uint8).reshape(-1, side, side, 3)).to(
        images.device
    )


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
