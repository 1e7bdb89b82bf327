"""Labelling image files, a batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from cifar_lab.data.readers.images import as_square, is_image_name, open_image
from cifar_lab.data.readers.names import files_below
from cifar_lab.data.readers.source import options_of
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.scoring import Scorer
from cifar_lab.runs.trained_model import TrainedModel


class Label(NamedTuple):
    path: Path
    guesses: list[tuple[str, float]]
    features: NDArray[np.float32] | None = None


def label_files(
    models: Sequence[TrainedModel],
    paths: Iterable[Path],
    on_error: Callable[[CifarLabError], None],
    top: int = 1,
    tta: str = "none",
    with_features: bool = False,
) -> Iterator[Label]:
    """Each image's `top` classes, by the models' mean probabilities. Folders are searched."""
    scorers = [Scorer(model, tta) for model in models]
    sides = [options_of(model.config.data).side for model in models]
    images = _read(paths, on_error, set(sides))
    while batch := list(itertools.islice(images, models[0].config.evaluation.batch_size)):
        pixels = [np.stack([by_side[side] for _, by_side in batch]) for side in sides]
        shares = np.mean([_shares(*pair) for pair in zip(scorers, pixels, strict=True)], 0)
        features = scorers[0].features(pixels[0]) if with_features else None
        for row, (path, _) in enumerate(batch):
            best = np.argsort(-shares[row], kind="stable")[:top]
            guesses = [(models[0].classes[label], float(shares[row, label])) for label in best]
            yield Label(path, guesses, None if features is None else features[row])


def _shares(scorer: Scorer, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    plain, augmented = scorer(pixels)
    return softmax(plain if augmented is None else augmented, axis=1)


def _read(
    paths: Iterable[Path], on_error: Callable[[CifarLabError], None], sides: set[int]
) -> Iterator[tuple[Path, dict[int, NDArray[np.uint8]]]]:
    for given in paths:
        found = filter(is_image_name, files_below(given, on_error)) if given.is_dir() else [given]
        count = 0
        for path in found:
            count += 1
            try:
                image = open_image(path, path)
            except CifarLabError as error:
                on_error(error)
            else:
                yield path, {side: as_square(image, side) for side in sides}
        if not count:
            on_error(CifarLabError(f"{given} holds no images. Check the path."))
