"""The wrong predictions that are most worth a look."""

from dataclasses import dataclass

import numpy as np

from cifar_lab.runs.predictions import Predictions


@dataclass(frozen=True)
class Mistake:
    index: int
    """Its row in the predictions, and its place among the test images."""
    true: str
    predicted: str
    confidence: float


def surest_mistakes(predictions: Predictions, count: int) -> list[Mistake]:
    labels, classes = predictions.labels, predictions.classes
    predicted, confidence = predictions.predicted, predictions.confidence
    wrong = np.flatnonzero(predicted != labels)
    return [
        Mistake(index, classes[labels[index]], classes[predicted[index]], confidence[index])
        for index in wrong[np.argsort(-confidence[wrong], kind="stable")][:count]
    ]
