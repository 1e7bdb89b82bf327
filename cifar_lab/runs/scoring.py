"""From a network to its scores, for training and for `evaluate` alike."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn
from torch.nn import functional

from cifar_lab.config.schema import Config
from cifar_lab.config.targets import explaining
from cifar_lab.config.targets.instantiate import build_callable
from cifar_lab.errors import CifarLabError
from cifar_lab.models.outputs import logits_of
from cifar_lab.runs.predictions import Predictions

Metrics = Mapping[str, Callable[..., Any]]
"""torchmetrics metrics, or functions of (logits, labels), by name."""
BUILT_IN = ("accuracy", "accuracy_tta", "loss", "calibration_error", "images")


def batch_logits(
    network: Callable[[Tensor], Tensor], images: Tensor, views: str, margin: float
) -> tuple[Tensor, Tensor | None]:
    """The plain logits, and those with test-time augmentation if `views` asks for any."""

    def logits(batch: Tensor) -> Any:
        return logits_of(network(batch))

    plain = logits(images).float()
    if views == "none":
        return plain, None
    return plain, augmented_logits(logits, images, plain, views, margin).float()


def scores_of(predictions: Predictions, metrics: Metrics) -> dict[str, float]:
    """Each is taken over all images at once, so that no batching or sharing can change it."""
    logits, labels = torch.from_numpy(predictions.logits), torch.from_numpy(predictions.labels)
    own = {name: _apply(name, metric, logits, labels) for name, metric in metrics.items()}
    return predictions.scores() | own


def build_metrics(config: Config, num_classes: int) -> Metrics:
    offers = {"num_classes": num_classes, "task": "multiclass"}
    return {
        name: build_callable(entry.node, f"metrics.{name}", offers)
        for name, entry in config.metrics.items()
    }


def check_metric_names(metrics: Metrics) -> None:
    for name in metrics.keys() & BUILT_IN:
        raise CifarLabError(f"metrics.{name} would replace a built-in figure. Use another name.")


def _apply(name: str, metric: Any, logits: Tensor, labels: Tensor) -> float:
    # Copies, since the logits are saved afterwards.
    logits, labels = logits.clone(), labels.clone()
    with explaining(f"metrics.{name} cannot take logits and labels", "Check its arguments."):
        if hasattr(metric, "compute"):
            metric.distributed_available_fn = bool  # gives False: every rank has all the images
            metric.reset()
            metric.update(logits, labels)
            value = metric.compute()
        else:
            value = metric(logits, labels)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise CifarLabError(
            f"metrics.{name} must give one number, and gave {found}. Average it over the classes."
        ) from None


def augmented_logits(
    network: Callable[[Tensor], Tensor], images: Tensor, plain: Tensor, views: str, margin: float
) -> Tensor:
    """Add `views` (mirror, six or adaptive) to the `plain` logits that are already known."""
    if views == "adaptive":
        # A threshold, unlike a quantile, makes each image's result independent of its batch.
        best = plain.softmax(1).topk(2).values
        uncertain = best[:, 0] - best[:, 1] < margin
        logits = plain.clone()
        if uncertain.any():
            with _without_tuning():
                logits[uncertain] = augmented_logits(
                    network, images[uncertain], plain[uncertain], "six", margin
                )
        return logits

    mirrored = (plain + network(images.flip(3))) / 2
    if views == "mirror":
        return mirrored
    padded = functional.pad(images, (1, 1, 1, 1), mode="reflect")
    shifts = (padded[:, :, :-2, :-2], padded[:, :, 2:, 2:])
    shifted = sum(network(view) + network(view.flip(3)) for view in shifts) / 4
    return (mirrored + shifted) / 2


@contextmanager
def _without_tuning() -> Iterator[None]:
    """cuDNN would time its kernels for each new size of batch, and few come twice."""
    before, cudnn.benchmark = cudnn.benchmark, False
    try:
        yield
    finally:
        cudnn.benchmark = before
