"""Our modules in a Trainer of the user's own."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from cifar_lab import Classifier, ImageDataModule, compose
from tests.helpers import TINY

SHAPES = {"train_size": 150, "val_size": 23, "test_size": 31, "batch_size": 24}


def stock(**arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(each, ModelCheckpoint) for each in arguments.get("callbacks", ()))
    return Trainer(accelerator="cpu", enable_checkpointing=saves, **quiet | arguments)


def from_config(*overrides):
    # The config's own length is wrong on purpose: the Trainer's counts.
    config = compose(*TINY, *overrides, "trainer.max_epochs=7")
    data = ImageDataModule.from_config(config)
    return Classifier.from_config(config, data), data
