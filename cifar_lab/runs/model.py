"""A trained network, rebuilt from a checkpoint alone."""

import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from cifar_lab.config.loading.overrides import path_override
from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import SIDE
from cifar_lab.config.settings import parse_config
from cifar_lab.config.targets import Target
from cifar_lab.config.targets.networks import build_network
from cifar_lab.config.targets.trust import require_own_code
from cifar_lab.data.augment.transforms import rescale
from cifar_lab.data.normalization import Normalization, Normalize
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.data.readers.decoding import as_square
from cifar_lab.errors import CifarLabError
from cifar_lab.models.masks import (
    allow_pruning_channels_last,
    apply_masks,
    keep_still_in_eval,
    match_masks,
    with_computed,
)
from cifar_lab.models.outputs import features_before_head, logits_of
from cifar_lab.runs.checkpoints import (
    OWN_KEY,
    network_weights,
    read_checkpoint,
    read_weights,
    resolve_checkpoint,
)
from cifar_lab.runs.code_copy import as_trained
from cifar_lab.runs.directory import Weights, read_summary
from cifar_lab.runs.identity import Identity, run_of, targets_of
from cifar_lab.text import shell_line

MODULE_SECTIONS = ("model", "module", "loss", "optimizer", "scheduler", "metrics")
"""The parts of a config from which a LightningModule is built."""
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

    def require_classifier(self) -> None:
        if self.record.get("classifies") is False:
            raise CifarLabError(
                f"{self.checkpoint} is of a run that trained no classifier, as its compute_step "
                "returned no logits. Train a head on it with init_from and model.freeze."
            )

    def own_code(self, trust_code: bool, *sections: str) -> AbstractContextManager[None]:
        """Within the block, those sections' targets are the code that it was trained with."""
        targets = targets_of(self.config, sections) if trust_code else []
        digests = Identity.stored(self.config, self.record).code
        return as_trained(digests, self.checkpoint, targets).in_use()

    def preprocess(self, images: Tensor) -> Tensor:
        _check_pixels(images)
        return self.network_input(images)

    def network_input(self, images: Tensor) -> Tensor:
        given, (height, width), stored = images, images.shape[1:3], max(SIDE, self.image_size)
        if height != width or not (SIDE <= height <= stored or height == self.image_size):
            images = _as_files_are_read(images, stored, self.config.data.resize)
        pixels = rescale(images, self.image_size).permute(0, 3, 1, 2)
        if given.requires_grad and height == width != self.image_size:
            # Resizing rounds, which would give an attack a gradient of zero, and no error.
            planes, size = given.permute(0, 3, 1, 2), pixels.shape[2:]
            smooth = functional.interpolate(planes, size, mode="bicubic", antialias=True)
            pixels = pixels.detach() + (smooth - smooth.detach())
        prepared = self.normalize(pixels)
        return prepared if self.channels_last else prepared.contiguous()


class UnitRangeModel(nn.Module):
    """Maps floats from 0 to 1, of shape (count, 3, height, width), to logits."""

    def __init__(self, model: TrainedModel, batch_size: int | None = None) -> None:
        """With a `batch_size`, it takes any number of images, so many at a time."""
        super().__init__()
        self.trained, self.classes, self.batch_size = model, model.classes, batch_size
        self.eval()

    @property
    def network(self) -> nn.Module:
        return self.trained.network

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._logits(part) for part in self._parts(images)])

    def features(self, images: Tensor) -> Tensor:
        """What the network's head takes, as (count, features)."""
        passes = (partial(self._logits, part) for part in self._parts(images))
        return torch.cat([features_before_head(self.network, len(self.classes), p) for p in passes])

    def _logits(self, images: Tensor) -> Tensor:
        inputs = self.trained.network_input(images.permute(0, 2, 3, 1) * 255)
        return logits_of(self.network(inputs))

    def _parts(self, images: Tensor) -> Sequence[Tensor]:
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
            raise CifarLabError(
                "With unit_range, the model takes floats of shape (count, 3, height, width), and "
                f"got {images.dtype} of shape {tuple(images.shape)}."
            )
        if _is_eager() and images.mean() > _DARKEST:
            warnings.warn("The model takes pixels from 0 to 1. Divide these by 255.", stacklevel=2)
        return images.split(self.batch_size) if self.batch_size else [images]


def load_model(
    source: str | os.PathLike[str], weights: Weights = "final", trust_code: bool = False
) -> TrainedModel:
    """Load from a run directory or a checkpoint.

    `final` is what the run scored: the averaged weights if it kept any, else the last ones.
    `last` is never averaged, and `best` is what scored best on validation.
    """
    if weights not in get_args(Weights):
        raise CifarLabError(
            f"weights must be one of {', '.join(get_args(Weights))}, not {weights}."
        )
    path = resolve_checkpoint(source, "best" if weights == "best" else "last")
    checkpoint = _own_checkpoint(path)
    record = checkpoint[OWN_KEY]
    if "config" not in record:
        raise CifarLabError(
            f"{path} is of a Classifier that was not made from a config. "
            "Load it with Classifier.load_from_checkpoint(path, network=...)."
        )
    identity = Identity.stored(parse_config(record["config"]), record)
    run = run_of(path)
    if run and (problem := read_summary(run).get("loading_problem")):
        raise CifarLabError(f"{path} does not load as it was trained: {problem}")
    config = identity.with_copies(identity.config, run) if run else identity.config
    sections = {"model", "module"} if record["needs_module"] else {"model"}
    if not trust_code:
        built = config.model_dump(include=sections)
        require_own_code(built, path, "add --trust-code (in Python, trust_code=True)")
    averaged = {"averaged": True, "last": False}.get(weights)
    chosen = network_weights(checkpoint, averaged)
    if record["needs_module"]:  # the network alone would give other logits than the run's
        with as_trained(identity.code, path, targets_of(config, MODULE_SECTIONS)).in_use():
            kind: Any = Target(config.module.target, "module").callee
            network = kind.load_from_checkpoint(path, trust_code=trust_code)
        network.average = None if weights == "last" else network.average
    else:
        with as_trained(identity.code, path, targets_of(config, sections)).in_use():
            network = plain_network(config, len(record["data"]["classes"]))
        computed = network_weights(checkpoint, averaged, computed=True)
        _load_weights(network, with_computed(chosen, computed, network.state_dict()), path)
        if record["channels_last"]:
            network.to(memory_format=torch.channels_last)
    return TrainedModel(network, config, record, checkpoint["global_step"], path).eval()


def plain_network(config: Config, classes: int, fetch: bool = False) -> nn.Module:
    """From the run's seed, since a network may keep random values outside its state dict."""
    allow_pruning_channels_last()
    with keeping_random_states():
        seed_generators(config.seed)
        model, side = config.model, config.data.image_size
        network = build_network(model.target, model.arguments, classes, side, fetch)
    keep_still_in_eval(network)
    return network


def _own_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return read_checkpoint(path)
    except CifarLabError:
        if read_weights(str(path)).record:
            raise
    start = shell_line(path_override("init_from", path))
    raise CifarLabError(
        f"{path} holds weights from elsewhere. Make a run of them first, naming their model: "
        f"python -m cifar_lab.train model=NAME {start} trainer.max_steps=0"
    )


def _load_weights(network: nn.Module, weights: dict[str, Tensor], origin: object) -> None:
    match_masks(network, weights)
    own = {key: tuple(value.shape) for key, value in network.state_dict().items()}
    given = {key: tuple(value.shape) for key, value in weights.items()}
    for key in (*own, *given):
        if own.get(key) != given.get(key):
            raise CifarLabError(
                f"The weights in {origin} do not fit this model: {key} is "
                f"{given.get(key, 'absent')} there, and {own.get(key, 'absent')} here. "
                "Use the same model settings and number of classes."
            )
    network.load_state_dict(weights)
    apply_masks(network)


def _as_files_are_read(images: Tensor, side: int, resize: str) -> Tensor:
    """By Pillow itself, so no gradient passes."""
    pixels = images.detach().expand(-1, -1, -1, 3).float().round().clamp(0, 255).byte().cpu()
    squares = [as_square(Image.fromarray(image), side, resize) for image in pixels.numpy()]
    stacked = np.array(squares, np.uint8).reshape(-1, side, side, 3)
    return torch.from_numpy(stacked).to(images.device)


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def _check_pixels(images: Tensor) -> None:
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        remedy = "Use images.permute(0, 2, 3, 1)" if images.ndim == 4 else "Stack them in a batch"
        raise CifarLabError(
            f"The model takes (count, height, width, 3), and got {tuple(images.shape)}. {remedy}."
        )
    if _is_eager() and images.is_floating_point() and images.any() and images.max() <= _DARKEST:
        warnings.warn(
            f"The model takes pixels from 0 to 255, and these reach {images.max():.3g}. "
            "Multiply those from 0 to 1 by 255, and do not normalise them.",
            stacklevel=2,
        )
