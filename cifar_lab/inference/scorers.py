"""The built-in scorers. Each is called as a user's is: `scorer(model, images, labels, ...)`."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional

from cifar_lab import console
from cifar_lab.config.schema.fields import Count, Fraction, Portion
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.predictions import Predictions

_KEPT = 0.95  # of the familiar images, where false positives are counted
_TEMPERATURES = (0.01, 100.0)


def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    epsilon: Fraction = 8 / 255,
    steps: Count = 20,
    restarts: Count = 1,
    step_size: Portion | None = None,
) -> dict[str, float]:
    """Projected gradient descent within an L-infinity ball (Madry et al., 2018).

    An image holds if it is labelled rightly at every point tried, so a fallen one is let go.
    """
    holds = model(images).argmax(1) == labels
    clean, steepest = int(holds.sum()), 0.0
    batch_size = getattr(model, "batch_size", None) or len(images)
    size = step_size or epsilon * max(1 / 4, 2.5 / steps)  # few steps must still cross the ball
    with console.progress_bar() as bar:
        task = bar.add_task("Attacking", total=restarts)
        for _ in range(restarts):
            starts = torch.rand_like(images)  # for all, so that every run meets the same ones
            for rows in (batches := holds.nonzero()[:, 0].split(batch_size)):
                point = images[rows] + epsilon * (2 * starts[rows] - 1)
                for step in range(steps + 1):
                    near = point.clamp(images[rows] - epsilon, images[rows] + epsilon)
                    logits = model(point := near.clamp(0, 1).requires_grad_())
                    holds[rows] = right = logits.argmax(1) == labels[rows]
                    if step == steps or not right.any():
                        break
                    loss = functional.cross_entropy(logits, labels[rows], reduction="sum")
                    (gradient,) = torch.autograd.grad(loss, point)
                    steepest = max(steepest, float(gradient.abs().max()))
                    point, rows = (point.detach() + size * gradient.sign())[right], rows[right]
                bar.advance(task, 1 / len(batches))
    if holds.any() and not steepest:
        raise CifarLabError(
            "The model gives no gradient for its input, so pgd would overstate its robustness. "
            "Use an attack that needs none."
        )
    return {"accuracy": int(holds.sum()) / len(labels), "clean_accuracy": clean / len(labels)}


def ood(model: nn.Module, images: Tensor, labels: Tensor, outliers: Tensor) -> dict[str, float]:
    """How well the logits tell the images, which are the positives, from the outliers.

    By the maximum softmax (Hendrycks and Gimpel, 2017), and by the energy (Liu et al., 2020).
    """
    logits, results = [_logits(model, part) for part in (images, outliers)], {}
    for name, score in (
        ("softmax", lambda x: x.log_softmax(1).amax(1)),  # the probability itself would round to 1
        ("energy", lambda x: x.logsumexp(1)),
    ):
        familiar, foreign = (np.sort(score(part).numpy()) for part in logits)
        below = sum(foreign.searchsorted(familiar, side) for side in ("left", "right")) / 2
        results[f"{name}_auroc"] = float(np.mean(below)) / len(foreign)  # a tie counts half
        threshold = familiar[-math.ceil(_KEPT * len(familiar))]
        results[f"{name}_fpr95"] = float(np.mean(foreign >= threshold))
    return results


def temperature(
    model: nn.Module, images: Tensor, labels: Tensor, validation: tuple[Tensor, Tensor]
) -> dict[str, float]:
    """Temperature scaling (Guo et al., 2017), fitted on the validation images alone."""
    logits, targets = _logits(model, validation[0]), validation[1].cpu()
    if (logits.argmax(1) == targets).all():
        raise CifarLabError(
            "The model labels every validation image rightly, so no temperature fits best. "
            "Use a run with a larger data.val_size."
        )
    fit = minimize_scalar(
        lambda log: functional.cross_entropy(logits / math.exp(log), targets).item(),
        bounds=np.log(_TEMPERATURES),
    )
    found, rows = math.exp(fit.x), np.arange(len(labels))
    plain = Predictions(_logits(model, images).numpy(), labels.cpu().numpy(), rows, ())
    results: dict[str, float] = {}
    for prefix, own in (("", replace(plain, logits=plain.logits / found)), ("unscaled_", plain)):
        results |= {prefix + key: own.scores()[key] for key in ("loss", "calibration_error")}
    return results | {"temperature": found}


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    logits: Tensor = model(images).cpu().double()
    if not logits.isfinite().all():
        raise CifarLabError("The model's logits are not all finite. Check the run's curves.")
    return logits
