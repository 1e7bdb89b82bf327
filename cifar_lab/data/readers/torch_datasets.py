"""Any torch Dataset of (image, label), named by `data._target_` and read once into memory."""

import operator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cifar_lab.config.schema.data import OwnDataConfig
from cifar_lab.config.targets import Target, explaining
from cifar_lab.config.targets.instantiate import build
from cifar_lab.console import progress_bar
from cifar_lab.data.dataset import MAX_CLASSES, Contents
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.data.readers import Options
from cifar_lab.data.readers.class_names import listed_classes
from cifar_lab.data.readers.decoding import as_bytes, channels_last, from_pillow, scale_of
from cifar_lab.data.readers.image_stack import ImageStack, gather
from cifar_lab.errors import CifarLabError


def read_torch_datasets(config: OwnDataConfig, root: Path, options: Options) -> Contents:
    with keeping_random_states():
        seed_generators(0)  # every rank and every resume must read the same images
        offers = {"root": str(root), "download": config.download.enabled}
        datasets = {
            split: build(config.node | choice, "data", offers)
            for split, choice in _choices(config).items()
        }
        what = f"data._target_={config.target} cannot give (image, label) by position"
        with explaining(what, "Use a Dataset with a length."):
            names = listed_classes([*map(str, getattr(datasets["train"], "classes", ()))], options)
            fill = partial(_read, datasets, len(names) or MAX_CLASSES, config)
            count = sum(map(len, datasets.values()))
            contents = gather(fill, count, names, options, config.target)
    return contents if names else _with_numbers_for_names(contents)


def _with_numbers_for_names(contents: Contents) -> Contents:
    splits = {name: split for name in ("train", "test") if (split := getattr(contents, name))}
    used = np.unique([label for split in splits.values() for label in split.labels])
    numbered: dict[str, Any] = {
        name: replace(split, labels=used.searchsorted(split.labels))
        for name, split in splits.items()
    }
    return replace(contents, classes=tuple(map(str, used)), **numbered)


def _choices(config: OwnDataConfig) -> dict[str, dict[str, Any]]:
    """torchvision's classes choose a split by `train` or by `split`. EMNIST takes both."""
    target, given = Target(config.target, "data"), config.arguments
    takes_train = "train" in target.parameters or (target.takes_any and "split" in given)
    if takes_train and "train" not in given:
        return {"train": {"train": True}, "test": {"train": False}}
    if "split" in target.parameters and "split" not in given:
        return {"train": {"split": "train"}, "test": {"split": "test"}}
    return {"train": {}}


def _read(datasets: dict[str, Any], classes: int, config: OwnDataConfig, stack: ImageStack) -> None:
    for split, dataset in datasets.items():
        stack.start_split(split, len(dataset))
        title = f"{config.name}'s {split} images"
        with progress_bar() as bar:
            for position in bar.track(range(len(dataset)), description=f"Reading {title}"):
                image, label = dataset[position]
                place = f"Item {position} of {title}"
                if not 0 <= (label := operator.index(label)) < classes:
                    raise CifarLabError(f"{place} has the label {label}, not 0 to {classes - 1}.")
                if isinstance(image, Image.Image):
                    if image.info and config.rules > 2:  # upright, as `predict` will see its file
                        image = ImageOps.exif_transpose(image)
                    stack.add(from_pillow(image, config.rules), label, position, place)
                else:
                    pixels = channels_last(np.asarray(image)[None], place)
                    scale = scale_of(pixels.dtype, pixels.min(), pixels.max(), place)
                    stack.add_array(as_bytes(pixels, scale), [label], position)
