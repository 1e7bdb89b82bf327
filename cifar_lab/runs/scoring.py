"""From a network to its scores: for validation, the test, the test curve and `evaluate` alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.backends import cudnn
from torch.nn import functional

from cifar_lab.config.schema import Config
from cifar_lab.config.targets import explaining
from cifar_lab.config.targets.instantiate import build_callable
from cifar_lab.data.batch import Batch
from cifar_lab.errors import CifarLabError
from cifar_lab.models.outputs import check_logits, logits_of
from cifar_lab.runs.predictions import Predictions

Network = Callable[[Tensor], Tensor]
Metrics = Mapping[str, Callable[..., Any]]
"""torchmetrics metrics, or functions of (logits, labels), by name."""
BUILT_IN = ("accuracy", "accuracy_tta", "loss", "calibration_error", "images")


class Ranks(Protocol):
    def gather(self, item: Any) -> list[Any]: ...


class Evaluation:
    """The logits of one validation or test, from all its batches and ranks."""

    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[Tensor | None, ...]]] = defaultdict(list)

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def add(
        self, split: str, network: Network, batch: Batch, views: str = "none", margin: float = 0.0
    ) -> None:
        """Everything stays on its device until the end."""
        part: tuple[Tensor | None, ...] = ()
        if len(batch.labels):  # a rank has none when there are more ranks than images
            plain, augmented = batch_logits(network, batch.images, views, margin)
            part = (plain, batch.labels, batch.indices, augmented)
        self._parts[split].append(part)

    def gather(self, ranks: Ranks | None = None) -> dict[str, Predictions]:
        """Ranks hold consecutive parts of each batch, so taking them in turn restores the order.

        Without ranks it is a finished run that is scored, whose outputs are taken as they are.
        """
        own = {
            split: [
                [None if t is None else t.detach().cpu().numpy() for t in part] for part in parts
            ]
            for split, parts in self._parts.items()
        }
        self._parts.clear()
        everyone = [own] if ranks is None else ranks.gather(own)
        gathered = {}
        for split in everyone[0]:
            in_order = chain.from_iterable(zip_longest(*(rank.get(split, ()) for rank in everyone)))
            logits, labels, indices, augmented = zip(*filter(None, in_order), strict=True)
            count = sum(map(len, labels))
            gathered[split] = Predictions(
                np.concatenate(logits),
                np.concatenate(labels),
                np.arange(count) if indices[0] is None else np.concatenate(indices),
                tuple(map(str, range(logits[0].shape[1]))),
                None if augmented[0] is None else np.concatenate(augmented),
            )
            if ranks is not None:
                check_logits(torch.from_numpy(gathered[split].logits), "The model")
        return gathered


@torch.no_grad()
def predict(
    network: Network,
    batches: Iterable[Batch],
    ranks: Ranks | None = None,
    views: str = "none",
    margin: float = 0.0,
) -> Predictions:
    """What validation and the test do in Lightning's loops, for batches outside of those."""
    evaluation = Evaluation()
    for batch in batches:
        evaluation.add("", network, batch, views, margin)
    return evaluation.gather(ranks)[""]


def score(
    network: Network, batches: Iterable[Batch], metrics: Metrics, ranks: Ranks
) -> dict[str, float]:
    return scores_of(predict(network, batches, ranks), metrics)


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


def batch_logits(
    network: Network, images: Tensor, views: str, margin: float
) -> tuple[Tensor, Tensor | None]:
    """The plain logits, and those with test-time augmentation if `views` asks for any."""

    def logits(batch: Tensor) -> Any:
        return logits_of(network(batch))

    plain = logits(images).float()
    if views == "none":
        return plain, None
    return plain, augmented_logits(logits, images, plain, views, margin).float()


def augmented_logits(
    network: Network, images: Tensor, plain: Tensor, views: str, margin: float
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


@contextmanager
def _without_tuning() -> Iterator[None]:
    """cuDNN would time its kernels for each new size of batch, and few come twice."""
    before, cudnn.benchmark = cudnn.benchmark, False
    try:
        yield
    finally:
        cudnn.benchmark = before
