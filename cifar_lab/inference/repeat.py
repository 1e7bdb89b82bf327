"""The check that `evaluate` has repeated a run's own test."""

import numpy as np

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import Run
from cifar_lab.runs.migration import UNKNOWN
from cifar_lab.runs.predictions import Predictions

# Rounding may move this share of the loss, and the images whose two best logits are this close.
_ROUNDING = {"full": 0.01, "half": 0.05}


def check_repeat(run: Run, steps: int, found: Predictions) -> None:
    """`found` is of the run's final weights on its own test images."""
    summary = run.summary
    is_same_test = (summary.get("steps"), summary.get("test_images")) == (steps, len(found.labels))
    if not (summary.get("status") == "finished" and is_same_test and summary["test_loss"]):
        return
    is_on_cpu = summary["hardware"]["accelerator"] == "cpu"  # a GPU rounds fp32 to TF32
    is_full = summary["precision"].startswith(("32", "64")) and is_on_cpu
    rounding, scores = _ROUNDING["full" if is_full else "half"], found.scores()
    second, best = np.sort(found.logits, 1)[:, -2:].T
    close_calls = np.mean(best - second <= rounding * np.abs(found.logits).max(1))
    is_as_accurate = abs(scores["accuracy"] - summary["test_accuracy"]) <= close_calls + 1e-9
    if is_as_accurate and np.isclose(scores["loss"], summary["test_loss"], rounding, 1e-3):
        return
    raise CifarLabError(
        f"This gives {scores['accuracy']:.2%} and a loss of {scores['loss']:.4f}, but the run "
        f"itself scored {summary['test_accuracy']:.2%} and {summary['test_loss']:.4f}. "
        + _likely_cause(run)
    )


def _likely_cause(run: Run) -> str:
    identity = run.identity
    if UNKNOWN in identity.code.values():
        return "It kept no copy of its code, which has probably changed since. Restore that code."
    if identity.code or identity.libraries:
        return (
            "Probably its code/ was edited, a file or library that its code uses has changed, the "
            "model is random in eval mode, or its module scored in a test_step of its own."
        )
    return "Probably its checkpoint was replaced, or a library has changed. Compare the versions."
