"""A trained model's logits, computed as its run computed them where this machine can."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from cifar_lab.config.hardware.accelerators import CUDA
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.outputs import features_before_head
from cifar_lab.runs.model import TrainedModel
from cifar_lab.runs.scoring import batch_logits

Logits = NDArray[np.float32]


class Scorer:
    def __init__(self, model: TrainedModel, views: str = "none") -> None:
        """This moves the model to the run's GPU, or any, unless the run ruled that out."""
        trainer = model.config.trainer
        listed = trainer.devices if isinstance(trainer.devices, list) else []
        wanted = TrainerConfig.model_validate(
            {
                "accelerator": "cpu" if trainer.accelerator == "cpu" else "auto",
                "devices": [gpu for gpu in listed if gpu < CUDA.count()][:1] or 1,
                "precision": model.precision,
                "emulate_precision": trainer.emulate_precision,
                "channels_last": model.channels_last,
                "winograd": trainer.winograd,
            }
        )
        self.hardware = resolve_hardware(wanted)
        self.model, self.views = model.to(self.hardware.device()), views
        model.network.to(self.hardware.weight_dtype)
        if self.hardware.winograd:
            use_winograd(model.network)

    @torch.no_grad()
    def __call__(self, images: NDArray[np.uint8]) -> tuple[Logits, Logits | None]:
        """The plain logits of one batch, and those with test-time augmentation if asked for."""
        return self._logits(images, self.views)

    @torch.no_grad()
    def features(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        forward = partial(self._logits, images, "none")
        found = features_before_head(self.model, len(self.model.classes), forward)
        return found.float().cpu().numpy()

    def _logits(self, images: NDArray[np.uint8], views: str) -> tuple[Logits, Logits | None]:
        hardware, config = self.hardware, self.model.config
        inputs = self.model.preprocess(torch.from_numpy(images).to(hardware.device()))
        with hardware.autocast(), hardware.accelerator.tuned(config.trainer.tf32):
            plain, augmented = batch_logits(
                self.model.network,
                inputs.to(hardware.weight_dtype),
                views,
                config.evaluation.tta_margin,
            )
        return plain.cpu().numpy(), None if augmented is None else augmented.cpu().numpy()
