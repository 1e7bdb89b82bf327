"""The command `predict`: labelling image files, a batch at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from cifar_lab.console import aside
from cifar_lab.data.file_names import files_below, is_image_name
from cifar_lab.data.readers import Options, options_of
from cifar_lab.data.readers.decoding import Decoded, as_rgb, as_square, decode, is_flat, white_of
from cifar_lab.data.readers.image_stack import listed
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.on_device import ModelOnDevice
from cifar_lab.runs.model import TrainedModel
from cifar_lab.text import plural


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
    members = [ModelOnDevice(model, tta) for model in models]
    ways = [options_of(model.config.data, True, model.white) for model in models]
    images = _read([*_image_files(paths, on_error)], on_error, set(ways))
    while batch := list(itertools.islice(images, models[0].config.evaluation.batch_size)):
        pixels = [np.stack([squares[way] for _, squares in batch]) for way in ways]
        logits = [member.logits(own) for member, own in zip(members, pixels, strict=True)]
        shares = softmax(logits, axis=2).mean(0)
        features = members[0].features(pixels[0]) if with_features else None
        for row, (path, _) in enumerate(batch):
            best = np.argsort(-shares[row], kind="stable")[:top]
            guesses = [(models[0].classes[label], float(shares[row, label])) for label in best]
            yield Label(path, guesses, None if features is None else features[row])


def _image_files(
    paths: Iterable[Path], on_error: Callable[[CifarLabError], None]
) -> Iterator[Path]:
    for given in paths:
        if not given.is_dir():
            yield given
            continue
        files = list(files_below(given, on_error))
        if others := [str(path) for path in files if not is_image_name(path)]:
            aside(f"Skipped {plural(len(others), 'file')} of other kinds.{listed(others)}")
        if len(others) == len(files):
            on_error(CifarLabError(f"{given} holds no images. Check the path."))
        yield from filter(is_image_name, files)


def _read(
    files: list[Path], on_error: Callable[[CifarLabError], None], ways: set[Options]
) -> Iterator[tuple[Path, dict[Options, NDArray[np.uint8]]]]:
    """Each image as each model's training read its own."""
    shared_white = cache(lambda: _white_of_all(files))

    def square(image: Decoded, path: Path, way: Options) -> NDArray[np.uint8]:
        white = None
        if isinstance(image, np.ndarray):  # it has more than 8 bits
            white = way.white or shared_white()
            if white_of(image) > white:
                aside(f"{path} has values above {white:,}, the model's white, which are clipped.")
        pixels = as_square(as_rgb(image, white), way.side, way.resize)
        if is_flat(pixels):
            aside(f"The model sees nothing but one colour in {path}.")
        return pixels

    for path in files:
        try:
            image = decode(path, path)
        except CifarLabError as error:
            on_error(error)
        else:
            yield path, {way: square(image, path, way) for way in ways}


def _white_of_all(files: list[Path]) -> int:
    """For a model that was trained on 8 bits alone: the scale that these would have in training."""
    white = 1
    for path in files:
        with suppress(CifarLabError):  # it is named in its turn
            if isinstance(image := decode(path, path), np.ndarray):
                white = max(white, white_of(image))
    aside(f"Images of more than 8 bits share one scale, on which {white:,} is white.")
    return white
