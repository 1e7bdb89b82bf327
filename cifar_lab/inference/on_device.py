"""A trained model on this machine's device, computing as its run did where the machine can."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cifar_lab import console
from cifar_lab.config.hardware.accelerators import CUDA
from cifar_lab.config.hardware.resolve import Hardware, resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.data.batch import Batch
from cifar_lab.data.dataset import Split
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.outputs import features_before_head
from cifar_lab.runs.model import TrainedModel
from cifar_lab.runs.predictions import Predictions
from cifar_lab.runs.scoring import batch_logits, predict
from cifar_lab.text import plural


def hardware_for(model: TrainedModel) -> Hardware:
    """The run's GPU, or any, unless the run ruled that out."""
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
    return resolve_hardware(wanted)


class ModelOnDevice:
    def __init__(self, model: TrainedModel, views: str = "none") -> None:
        """This moves the model."""
        self.hardware = hardware_for(model)
        self.model, self.views = model.to(self.hardware.device()), views
        model.network.to(self.hardware.weight_dtype)
        if self.hardware.winograd:
            use_winograd(model.network)
        self._margin = model.config.evaluation.tta_margin

    def __str__(self) -> str:
        config, steps = self.model.config, plural(self.model.steps, "step")
        return f"{config.name or config.model.name} after {steps}, in {self.hardware.precision}"

    def predictions(self, split: Split, class_numbers: NDArray[np.int64]) -> Predictions:
        """`class_numbers` has the model's number for each of the split's classes."""
        size, labels = self.model.config.evaluation.batch_size, class_numbers[split.labels]
        with console.progress_bar() as bar:
            starts = bar.track(range(0, len(split), size), description="Testing")
            rows = (slice(start, start + size) for start in starts)
            batches = (Batch(self._inputs(split.images[r]), torch.tensor(labels[r])) for r in rows)
            found = predict(self._network, batches, views=self.views, margin=self._margin)
        return replace(found, source_index=split.index, classes=self.model.classes)

    @torch.no_grad()
    def logits(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Of one batch, with test-time augmentation if that was asked for."""
        inputs = self._inputs(images)
        plain, augmented = batch_logits(self._network, inputs, self.views, self._margin)
        return (plain if augmented is None else augmented).cpu().numpy()

    @torch.no_grad()
    def features(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        inputs, classes = self._inputs(images), len(self.model.classes)
        found = features_before_head(self.model, classes, lambda: self._network(inputs))
        return found.float().cpu().numpy()

    def _inputs(self, images: NDArray[np.uint8]) -> Tensor:
        pixels = torch.from_numpy(images).to(self.hardware.device())
        return self.model.preprocess(pixels).to(self.hardware.weight_dtype)

    def _network(self, inputs: Tensor) -> Tensor:
        hardware = self.hardware
        with hardware.autocast(), hardware.accelerator.tuned(self.model.config.trainer.tf32):
            return self.model.network(inputs)
