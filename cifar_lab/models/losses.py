"""Losses that are a plain mean over the images, and so the same however a batch is split."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cifar_lab.errors import CifarLabError


class WeightedCrossEntropy(nn.Module):
    """torch's own divides by the weights of the batch, and so depends on how a batch is split."""

    weight: Tensor

    def __init__(
        self, num_classes: int, class_weights: Sequence[float] | str, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        weights = [1.0] * num_classes if isinstance(class_weights, str) else class_weights
        if len(weights) != num_classes:
            raise ValueError(f"class_weights needs a number for each of {num_classes} classes")
        self.register_buffer("weight", torch.tensor(weights, dtype=torch.float32))
        self.label_smoothing = label_smoothing

    def balance(self, labels: Tensor) -> None:
        """Give each class that has images the same total weight, and the images a mean of 1."""
        counts = labels.bincount(minlength=len(self.weight))
        self.weight.copy_((len(labels) / (counts.count_nonzero() * counts)).nan_to_num(posinf=0))

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        each = functional.cross_entropy(
            logits, targets, self.weight, reduction="none", label_smoothing=self.label_smoothing
        )
        return each.mean()


def check_splittable(
    weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean", **_others: Any
) -> None:
    """Refuse those arguments of torch's losses whose result depends on the micro-batch."""
    if reduction == "sum":
        fault, remedy = "is a sum over the images", "Use reduction=mean, and a higher optimizer.lr"
    elif reduction == "mean" and weight is not None:
        fault = "divides by the sum of its images' `weight`"
        remedy = "Use the built-in loss with loss.class_weights"
    elif reduction == "mean" and ignore_index >= 0:
        fault = "divides by the number of images that `ignore_index` leaves"
        remedy = "Use the built-in loss with a 0 in loss.class_weights"
    else:
        return
    raise CifarLabError(
        f"The loss {fault}, so it would depend on how devices and accumulation split the batch. "
        f"{remedy}; or use one device and trainer.accumulate_grad_batches=1."
    )
