"""curves.png: one run's loss, accuracy and learning rate."""

import io
from typing import Any

from matplotlib.figure import Figure

from cifar_lab.files import write_atomically
from cifar_lab.runs.directory import CURVES_FILE
from cifar_lab.runs.plots.style import axis_of, check_columns, literal, new_figure
from cifar_lab.runs.run import Run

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


def save_curves(run: Run) -> None:
    picture = io.BytesIO()
    run_curves(run).savefig(picture, format="png")
    write_atomically(run.path / CURVES_FILE, picture.getbuffer())
