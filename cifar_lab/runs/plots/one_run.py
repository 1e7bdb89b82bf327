"""Plots of one run: its curves, and its test predictions."""

import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically
from cifar_lab.runs.directory import CURVES_FILE
from cifar_lab.runs.plots.style import axis_of, check_columns, literal, new_figure, short
from cifar_lab.runs.predictions import Calibration
from cifar_lab.runs.run import Run

_MOST_CLASSES_NAMED = 25
_LONGEST_NAME = 24
_SERIES: dict[str, dict[str, Any]] = {
    "train/": {"label": "training batch", "color": "C0", "alpha": 0.3, "linewidth": 1},
    "train/epoch_": {"label": "training epoch", "color": "C0", "marker": "."},
    "val/": {"label": "validation", "color": "C1", "marker": "."},
    "test_curve/": {"label": "test curve", "color": "C2", "marker": "."},
}


def run_curves(run: Run, *columns: str) -> Figure:
    """The given columns of metrics.csv; by default loss, accuracy and learning rate."""
    figure = _chosen_curves(run, columns) if columns else _usual_curves(run)
    figure.suptitle(literal(f"{run.name} on {run.summary['data']['description']}"))
    return figure


def save_curves(run: Run) -> None:
    picture = io.BytesIO()
    run_curves(run).savefig(picture, format="png")
    write_atomically(run.path / CURVES_FILE, picture.getbuffer())


def confusion(run: Run) -> Figure:
    counts, classes = run.predictions.confusion(), run.predictions.classes
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = new_figure(6.4, 5.4)
    axes = figure.subplots()
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="share of the true class (%)")
    if len(classes) <= _MOST_CLASSES_NAMED:
        names = [short(name, _LONGEST_NAME) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 55 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", size=7, c=colour)
    axes.set(xlabel="predicted class", ylabel="true class", title="Confusion, in test images")
    return figure


def per_class(run: Run) -> Figure:
    """Accuracy by class, worst first; of many classes, the worst alone."""
    by_class = run.predictions.accuracy_by_class()
    shown = sorted(by_class, key=by_class.__getitem__)[:_MOST_CLASSES_NAMED]
    figure = new_figure(4.8, max(3.0, 1.4 + 0.4 * min(len(shown), 10) + 0.1 * (len(shown) - 10)))
    axes = figure.subplots()
    names = [short(name, _LONGEST_NAME) for name in shown]
    bars = axes.barh(range(len(shown)), [100 * by_class[name] for name in shown], tick_label=names)
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.invert_yaxis()
    title = (
        "Accuracy by class" if len(shown) == len(by_class) else f"The {len(shown)} worst classes"
    )
    axes.set(xlabel="test accuracy (%)", xlim=(0, 113), title=title)
    return figure


def calibration_of(run: Run) -> Calibration:
    if not np.isfinite(run.predictions.logits).all():
        raise CifarLabError(f"{run.path} diverged, so it has no calibration.")
    return run.predictions.calibration()


def calibration(run: Run) -> Figure:
    bins = calibration_of(run)
    figure = new_figure(5, 5.4)
    upper, lower = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    upper.plot([0, 100], [0, 100], "--", color="0.6", label="perfect calibration")
    upper.plot(100 * bins.confidence, 100 * bins.accuracy, marker="o", label="this run")
    upper.set(ylabel="test accuracy (%)")
    upper.set(title=f"Calibration: expected error {bins.expected_error:.1%}")
    upper.legend()
    lower.bar(100 * bins.confidence, bins.counts, width=3)
    lower.set(xlabel="confidence (%)", ylabel="images")
    return figure


def _chosen_curves(run: Run, columns: tuple[str, ...]) -> Figure:
    metrics, figure = run.metrics_by_epoch, new_figure(1 + 4 * len(columns), 3.6)
    check_columns(columns, metrics)
    for axes, column in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        (scale, label), values = axis_of(column), metrics[column].dropna()
        axes.plot(values * scale, marker="." if len(values) < 30 else None)
        axes.set(xlabel="epoch", ylabel=label)
    return figure


def _usual_curves(run: Run) -> Figure:
    figure = Figure(figsize=(12, 3.6))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.14, top=0.88, wspace=0.3)
    loss, accuracy, rate = figure.subplots(1, 3, sharex=True)
    metrics = run.metrics_by_epoch
    for prefix, style in _SERIES.items():
        for axes, name, scale in ((loss, "loss", 1), (accuracy, "accuracy", 100)):
            if prefix + name in metrics and metrics[prefix + name].notna().any():
                axes.plot(metrics[prefix + name].dropna() * scale, **style)
    rate.plot(metrics["lr"].dropna(), marker="." if len(metrics) < 30 else None)
    loss.set(xlabel="epoch", ylabel="loss")
    accuracy.set(xlabel="epoch", ylabel="accuracy (%)")
    rate.set(xlabel="epoch", ylabel="learning rate")
    if len(metrics):
        loss.legend()
    return figure
