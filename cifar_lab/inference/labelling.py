"""Labelling image files, a batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from cifar_lab.data.load import options_of
from cifar_lab.data.readers.images import as_square, is_image_name, open_image
from cifar_lab.data.readers.names import files_below
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.scoring import Scorer
from cifar_lab.runs.model import TrainedModel

Guesses = list[tuple[str, float]]


def label_files(
    model: TrainedModel,
    paths: Iterable[Path],
    on_error: Callable[[CifarLabError], None],
    top: int = 1,
    tta: str = "none",
) -> Iterator[tuple[Path, Guesses]]:
    """Yield each image's `top` classes with their probabilities. Folders are searched in depth."""
    scorer, images = Scorer(model, tta), _read(paths, on_error, options_of(model.config.data).side)
    while batch := list(itertools.islice(images, model.config.evaluation.batch_size)):
        plain, augmented = scorer(np.stack([pixels for _, pixels in batch]))
        best = torch.from_numpy(plain if augmented is None else augmented).softmax(1).topk(top)
        for (path, _), labels, shares in zip(batch, best.indices, best.values, strict=True):
            names = [model.classes[label] for label in labels]
            yield path, list(zip(names, shares.tolist(), strict=True))


def _read(
    paths: Iterable[Path], on_error: Callable[[CifarLabError], None], side: int
) -> Iterator[tuple[Path, np.ndarray]]:
    for given in paths:
        found = filter(is_image_name, files_below(given, on_error)) if given.is_dir() else [given]
        count = 0
        for path in found:
            count += 1
            try:
                yield path, as_square(open_image(path, path), side)
            except CifarLabError as error:
                on_error(error)
        if not count:
            on_error(CifarLabError(f"{given} holds no images. Check the path."))
