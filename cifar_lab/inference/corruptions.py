"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, 2019), by corruption and severity."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cifar_lab import console
from cifar_lab.data.file_names import entries, plain_name
from cifar_lab.data.readers import options_of
from cifar_lab.data.readers.arrays import StoredArray, array_files, read_pairs
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import class_numbers
from cifar_lab.inference.on_device import ModelOnDevice
from cifar_lab.runs.model import TrainedModel
from cifar_lab.runs.predictions import Predictions, average_predictions
from cifar_lab.text import format_table

SEVERITIES = 5
_STANDARD = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur",
    "zoom_blur", "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate",
    "jpeg_compression",
)  # fmt: skip
_EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
Scores = dict[str, list[float]]
"""By corruption, the accuracy at each severity."""


def find_corruptions(root: Path) -> tuple[list[Path], Path] | None:
    """The files of the corruptions, and that of the labels. `root` may name one corruption."""
    while root.is_dir() and len(inside := entries(root)) == 1 and inside[0].is_dir():
        root = inside[0]
    if not (folder := root if root.is_dir() else root.parent).is_dir():
        return None
    files = {plain_name(path.name): path for path in array_files(folder)}
    labels = files.pop("labels.npy", None)
    is_known = any(f"{name}.npy" in files for name in (*_STANDARD, *_EXTRA))
    chosen = [path for path in files.values() if root in (folder, path)]
    return (chosen, labels) if labels and is_known and chosen else None


def score_corruptions(
    models: Sequence[TrainedModel], files: list[Path], labels: Path, views: str
) -> Scores:
    """Each file holds the test set once for each severity, from the mildest on."""
    members = [ModelOnDevice(model, views) for model in models]
    for member in members:
        console.say(f"{member}, with --tta {views}, on {labels.parent}")
    return _scores(members, files, labels, None)


def images_in(labels: Path, limit: int | None) -> int:
    """How many are scored at each severity."""
    return len(range(math.prod(StoredArray(labels).shape[:1]) // SEVERITIES)[:limit])


def results_of(
    model: TrainedModel, files: list[Path], labels: Path, views: str, limit: int | None
) -> dict[str, float]:
    """For a stored evaluation. Its `accuracy` is the table's last mean, which papers give."""
    scores = _scores([ModelOnDevice(model, views)], files, labels, limit)
    *rows, (_, overall) = _with_means(scores)
    results = {"accuracy": overall[-1]}
    for name, values in (("severity", overall), *rows[: len(scores)]):
        results |= {f"{name}_{n}_accuracy": v for n, v in enumerate(values[:-1], 1)}
    return results | {f"{name}_accuracy": values[-1] for name, values in rows[: len(scores)]}


def corruption_rows(scores: Scores) -> list[list[object]]:
    heading = ["corruption", *(f"severity_{n}" for n in range(1, SEVERITIES + 1)), "mean"]
    return [[*heading], *([name, *values] for name, values in _with_means(scores))]


def corruption_text(scores: Scores) -> str:
    heading = ["Accuracy at severity", *map(str, range(1, SEVERITIES + 1)), "mean"]
    rows = ([name, *(f"{v:.2%}" for v in values)] for name, values in _with_means(scores))
    return format_table([heading, *rows])


def _scores(
    members: list[ModelOnDevice], files: list[Path], labels: Path, limit: int | None
) -> Scores:
    scores = {}
    for file in files:
        found = average_predictions(_predictions(m, file, labels, limit) for m in members)
        correct = found.best_logits.argmax(1) == found.labels
        scores[plain_name(file.stem)] = correct.reshape(SEVERITIES, -1).mean(1).tolist()
    return scores


def _predictions(member: ModelOnDevice, file: Path, labels: Path, limit: int | None) -> Predictions:
    pair = (StoredArray(file), StoredArray(labels))
    contents = read_pairs(file, {"test": pair}, (), options_of(member.model.config.data, True))
    if not contents.test or len(contents.test) % SEVERITIES:
        raise CifarLabError(f"{file} must hold {SEVERITIES} severities of as many images each.")
    rows = np.arange(len(contents.test)).reshape(SEVERITIES, -1)[:, :limit].ravel()
    return member.predictions(
        contents.test[rows], class_numbers(contents.classes, member.model, labels)
    )


def _with_means(scores: Scores) -> Iterator[tuple[str, list[float]]]:
    rows = scores | {"mean": np.mean(list(scores.values()), 0).tolist()}
    if {*_STANDARD} < scores.keys():  # papers leave the others out
        rows["mean of the standard 15"] = np.mean([scores[name] for name in _STANDARD], 0).tolist()
    return ((name, [*values, float(np.mean(values))]) for name, values in rows.items())
