"""A model's logits on labelled images: their scores, their files, and the mean of several."""

import io
import math
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically

PREDICTIONS_FILE = "predictions.npz"
HELD_OUT_FILE = "val_predictions.npz"


@dataclass(frozen=True)
class Predictions:
    """Row i is the i-th image of `Dataset.test`, and was number `source_index[i]` in its files."""

    logits: NDArray[np.float32]
    labels: NDArray[np.int64]
    source_index: NDArray[np.int64]
    classes: tuple[str, ...]
    logits_tta: NDArray[np.float32] | None = None
    seen: NDArray[np.bool_] | None = None
    """For images from elsewhere: which of them the model was trained on."""

    def __getitem__(self, rows: NDArray[np.bool_]) -> "Predictions":
        parts: Any = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **parts)

    @property
    def predicted(self) -> NDArray[np.int64]:
        return self.logits.argmax(1)

    @property
    def best_logits(self) -> NDArray[np.float32]:
        """With test-time augmentation, if there was any."""
        return self.logits if self.logits_tta is None else self.logits_tta

    @property
    def true_logits(self) -> NDArray[np.float32]:
        """Each image's logit for its own label."""
        return self.logits[np.arange(len(self.labels)), self.labels]

    @property
    def correct(self) -> NDArray[np.bool_]:
        return self.predicted == self.labels

    @property
    def confidence(self) -> NDArray[np.float64]:
        """The probability of each image's predicted class."""
        return 1 / np.exp(self.logits - self.logits.max(1, keepdims=True), dtype=np.float64).sum(1)

    @property
    def loss(self) -> float:
        """The mean cross-entropy, in nats."""
        log_sums = np.logaddexp.reduce(self.logits.astype(np.float64), axis=1)
        return float((log_sums - self.true_logits).mean())

    def scores(self) -> dict[str, float]:
        """Accuracy is correct / total. A diverged network has no loss and no calibration."""
        finite = bool(np.isfinite(self.logits).all())
        scores = {
            "accuracy": float(self.correct.mean()),
            "loss": self.loss if finite else math.nan,
            "calibration_error": self.calibration().expected_error if finite else math.nan,
        }
        if self.logits_tta is not None:
            scores["accuracy_tta"] = float((self.logits_tta.argmax(1) == self.labels).mean())
        return scores

    def accuracy_by_class(self) -> dict[str, float]:
        """For the classes that have test images."""
        correct = self.correct
        present = np.unique(self.labels)
        return {self.classes[c]: float(correct[self.labels == c].mean()) for c in present}

    def confusion(self) -> NDArray[np.int64]:
        """Counts, with a row for each true class and a column for each predicted one."""
        size = len(self.classes)
        return np.bincount(self.labels * size + self.predicted, minlength=size**2).reshape(size, -1)

    def calibration(self, bins: int = 15) -> "Calibration":
        """Accuracy against confidence, in those of `bins` equal bins that hold any image."""
        confidence = self.confidence
        index = np.minimum((confidence * bins).astype(int), bins - 1)
        counts = np.bincount(index)
        used = counts > 0
        confidences, hits = (np.bincount(index, v)[used] for v in (confidence, self.correct))
        return Calibration(counts[used], confidences / counts[used], hits / counts[used])


@dataclass(frozen=True)
class Calibration:
    counts: NDArray[np.int64]
    confidence: NDArray[np.float64]
    accuracy: NDArray[np.float64]

    @property
    def expected_error(self) -> float:
        return float(np.average(abs(self.accuracy - self.confidence), weights=self.counts))


@dataclass(frozen=True)
class Mistake:
    index: int
    """Its row in the predictions, and its place among the test images."""
    true: str
    predicted: str
    confidence: float


def write_predictions(
    directory: Path, predictions: Predictions, file: str = PREDICTIONS_FILE
) -> None:
    packed = io.BytesIO()
    np.savez(packed, **{name: v for name, v in vars(predictions).items() if v is not None})
    write_atomically(directory / file, packed.getbuffer())


def read_predictions(directory: Path, file: str = PREDICTIONS_FILE) -> Predictions:
    path = directory / file
    try:
        with path.open("rb") as stream, np.load(stream) as saved:
            arrays = [saved[name] for name in ("logits", "labels", "source_index")]
            classes = tuple(saved["classes"].tolist())
            return Predictions(arrays[0], arrays[1], arrays[2], classes, saved.get("logits_tta"))
    except FileNotFoundError:
        raise CifarLabError(
            f"{directory} has no {file}. Use a finished run that trained a classifier, and whose "
            f"trainer.limit_{'test' if file == PREDICTIONS_FILE else 'val'}_batches is above 0."
        ) from None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise CifarLabError(f"{path} is damaged: {error}. Restore it from a copy.") from error


def surest_mistakes(predictions: Predictions, count: int) -> list[Mistake]:
    labels, classes = predictions.labels, predictions.classes
    predicted, confidence = predictions.predicted, predictions.confidence
    wrong = np.flatnonzero(predicted != labels)
    return [
        Mistake(index, classes[labels[index]], classes[predicted[index]], confidence[index])
        for index in wrong[np.argsort(-confidence[wrong], kind="stable")][:count]
    ]


def average_predictions(members: Iterable[Predictions]) -> Predictions:
    """The ensemble's predictions, whose logits are the logarithms of the mean probabilities.

    It has `logits_tta` if every member has. Members are taken one at a time, to spare memory.
    """
    from scipy.special import log_softmax  # late, as a run has no use for SciPy

    members = iter(members)
    if (first := next(members, None)) is None:
        raise CifarLabError("An ensemble needs predictions. Give it at least one run's.")
    log_sums: dict[str, Any] = dict.fromkeys(("logits", "logits_tta"), -np.inf)
    for count, member in enumerate(chain([first], members), 1):  # noqa: B007
        if not _are_of_same_images(member, first):
            raise CifarLabError(
                "These predictions are of different images or classes, so they cannot be "
                "averaged. Choose runs that were scored on the same data."
            )
        # As logarithms, since a confident model's small probabilities would round to 0.
        with np.errstate(invalid="ignore"):  # a diverged member makes the mean NaN
            log_sums = {
                name: np.logaddexp(log_sum, log_softmax(logits.astype(float), axis=1))
                for name, log_sum in log_sums.items()
                if (logits := getattr(member, name)) is not None
            }
    means = {name: (total - math.log(count)).astype(np.float32) for name, total in log_sums.items()}
    return replace(first, logits=means["logits"], logits_tta=means.get("logits_tta"))


def _are_of_same_images(one: Predictions, other: Predictions) -> bool:
    return (
        one.classes == other.classes
        and np.array_equal(one.labels, other.labels)
        and np.array_equal(one.source_index, other.source_index)
    )
