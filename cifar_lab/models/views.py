"""Test-time augmentation: a weighted mean of the logits of several views of each image."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.backends import cudnn
from torch.nn import functional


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
