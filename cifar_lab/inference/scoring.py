"""A trained model's logits, computed as its run computed them where this machine can."""

import numpy as np
import torch
from numpy.typing import NDArray

from cifar_lab.config.hardware import resolve_hardware
from cifar_lab.config.schema import TrainerConfig
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.runs.model import TrainedModel
from cifar_lab.runs.scoring import batch_logits

_DTYPES = {"32": torch.float32, "64": torch.float64, "bf16": torch.bfloat16, "16": torch.float16}
Logits = NDArray[np.float32]


class Scorer:
    def __init__(self, model: TrainedModel, views: str = "none") -> None:
        """This moves the model to the GPU, if there is one and the run did not rule it out."""
        trainer = model.config.trainer
        wanted = TrainerConfig.model_validate(
            {
                "accelerator": "cpu" if trainer.accelerator == "cpu" else "auto",
                "precision": model.precision,
                "emulate_precision": trainer.emulate_precision,
                "channels_last": model.channels_last,
                "winograd": trainer.winograd,
            }
        )
        self.hardware = resolve_hardware(wanted)
        kind, mode = self.hardware.precision.split("-")
        self._mixed, self._dtype = mode == "mixed", _DTYPES[kind]
        self._stored_dtype = torch.float32 if self._mixed else self._dtype
        self.model, self._views = model.to(self.hardware.accelerator), views
        model.network.to(self._stored_dtype)
        if self.hardware.winograd:
            use_winograd(model.network)

    @torch.no_grad()
    def __call__(self, images: NDArray[np.uint8]) -> tuple[Logits, Logits | None]:
        """The plain logits of one batch, and those with test-time augmentation if asked for."""
        device, network = self.hardware.accelerator, self.model.network
        inputs = self.model.preprocess(torch.from_numpy(images).to(device)).to(self._stored_dtype)
        with torch.autocast(device, self._dtype if self._mixed else None, enabled=self._mixed):
            margin = self.model.config.evaluation.tta_margin
            plain, augmented = batch_logits(network, inputs, self._views, margin)
        return plain.cpu().numpy(), None if augmented is None else augmented.cpu().numpy()
