"""Cross-entropy with class weights, as a plain mean over the images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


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
