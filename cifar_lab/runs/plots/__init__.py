"""Plots of a comparison, a run or an audit. Each returns a Matplotlib figure, and shows nothing."""

from cifar_lab.runs.plots.compared import (
    accuracy_against_time,
    calibrations,
    costs,
    curves,
    metric,
    metric_over,
    rates,
)
from cifar_lab.runs.plots.images import augmentation, mistakes, suspects
from cifar_lab.runs.plots.one_run import calibration, confusion, per_class, run_curves

__all__ = [
    "accuracy_against_time",
    "augmentation",
    "calibration",
    "calibrations",
    "confusion",
    "costs",
    "curves",
    "metric",
    "metric_over",
    "mistakes",
    "per_class",
    "rates",
    "run_curves",
    "suspects",
]
