"""Callbacks that note what a run is shown. A run copies this file, so it imports no other."""

import json
from pathlib import Path

from lightning.pytorch import Callback
from torch.nn import functional


class Witness(Callback):
    """Notes the pixels that really reach the model, in a file for each side."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_batch_start(self, trainer, module, batch, *_):
        self.note("train", batch)

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.note("val", batch)

    def on_test_batch_start(self, trainer, module, batch, *_):
        self.note("test", batch)

    def note(self, side, batch):
        pixels = (batch.images * 255).round().byte().permute(0, 2, 3, 1)
        with (self.folder / f"{side}.pixels").open("ab") as file:
            file.write(pixels.numpy().tobytes())


class Losses(Callback):
    """Writes down each step's images, with the losses and the left edges that they had."""

    def __init__(self, file):
        self.file = Path(file)

    def on_train_batch_start(self, trainer, module, batch, index):
        losses = functional.cross_entropy(module(batch.images), batch.labels, reduction="none")
        columns = (batch.indices, losses, batch.images[..., 0].sum((1, 2)))
        with self.file.open("a") as file:
            print(json.dumps([column.tolist() for column in columns]), file=file)
