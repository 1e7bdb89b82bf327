"""Folders of noise photos, and the sides that a recipe puts them on."""

import io
from functools import cache

import numpy as np
from PIL import Image

from cifar_lab import compose
from cifar_lab.data.load import load_dataset
from cifar_lab.data.splits import select
from cifar_lab.runs.ancestry import inherited
from tests.helpers import TINY

SMALL = ("model=resmlp", "model.width=4", "model.depth=1", "trainer.max_epochs=1")
PLAIN = ("data.augment.crop_padding=0", "data.augment.flip=none", "data.normalize=false")


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=0)
    return path


def photos(root, count, side=40):
    """Noise in three classes. A larger count gives the same pictures and more."""
    for label, name in enumerate("abc"):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / name / f"{number}.png").write_bytes(_photo(label, number, side))
    return root


@cache
def _photo(label, number, side):
    noise = np.random.RandomState([label, number]).randint(0, 256, (40, 40, 3), np.uint8)
    Image.fromarray(noise).resize((side, side)).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def on(root, *overrides):
    data = ("data=folder", f"data.root={root}", "data.val_size=null", "data.batch_size=8")
    return (*SMALL, *data, *overrides)


def chosen(*overrides):
    config = compose(*TINY, *overrides)
    dataset = load_dataset(config.data, inherited(config))
    return dataset, select(config.data, dataset)


def sides(*overrides):
    """The names of the training, validation and test images."""
    dataset, selection = chosen(*overrides)
    names = dataset.train.names
    return (
        as_text(names[selection.train]),
        as_text(names[selection.val]),
        as_text(dataset.test.names),
    )


def as_text(names):
    return {name.decode() for name in names}
