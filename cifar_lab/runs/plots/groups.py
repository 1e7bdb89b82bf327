"""Plots of a comparison, with a colour or a row for each group."""

import textwrap
from collections.abc import Iterator
from typing import Any

import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cifar_lab.runs.comparison import Comparison, Group
from cifar_lab.runs.plots.style import axis_of, check_columns, literal, new_figure
from cifar_lab.runs.summary import lower_is_better

_COLOURS = [f"C{index}" for index in range(10) if index != 7]  # C7 is the grey of the rest
_REST = "0.8"
_ACCURACIES = ("val/accuracy", "test_curve/accuracy")


def curves(comparison: Comparison, *columns: str) -> Figure:
    """Columns of metrics.csv, by default loss and accuracy, as the mean over seeds in a band."""
    by_group = [(_metrics_by_epoch(group), style) for group, style in _styled(comparison)]
    check_columns(columns, pandas.concat(metrics for metrics, _ in by_group))
    known = [c for c in _ACCURACIES if all(c in m and m[c].notna().any() for m, _ in by_group)]
    columns = columns or ("train/epoch_loss", known[0] if known else "train/epoch_accuracy")
    figure = new_figure(3 + 4 * len(columns), 4.2)
    for axes, column in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        scale, label = axis_of(column)
        for metrics, style in by_group:
            if column in metrics:
                _band(axes, metrics[column] * scale, style)
        axes.set(xlabel="epoch", ylabel=label)
    figure.suptitle("Mean over seeds, in a band from the lowest to the highest")
    return _with_legend(figure, comparison)


def rates(comparison: Comparison) -> Figure:
    figure = new_figure(8, 4.2)
    axes = figure.subplots()
    for group, style in _styled(comparison):
        rate = _metrics_by_epoch(group)["lr"].dropna().groupby(level=0).first()
        axes.plot(rate, marker="." if len(rate) < 30 else None, **style)
    axes.set(xlabel="epoch", ylabel="learning rate", title="Learning rate schedule")
    return _with_legend(figure, comparison)


def accuracy_against_time(comparison: Comparison) -> Figure:
    """A point for each run."""
    figure = new_figure(8, 4.2)
    axes = figure.subplots()
    name = comparison.metric if "accuracy" in comparison.metric else "test_accuracy"
    for group, style in _styled(comparison):
        axes.scatter(group.rows["total_seconds"], group.rows[name] * 100, **style)
    axes.set(xlabel="time to the final score (s)", ylabel=f"{name.replace('_', ' ')} (%)")
    axes.set(title="Accuracy against time, a point for each run")
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    return _with_legend(figure, comparison)


def metric(comparison: Comparison) -> Figure:
    """The comparison's metric: a point for each run, and each group's mean with its interval."""
    groups, (scale, label) = comparison.groups, axis_of(comparison.metric)
    figure = new_figure(8, 1.4 + 0.3 * len(groups))
    axes = figure.subplots()
    for row, group in enumerate(groups):
        values, found = group.rows[comparison.metric] * scale, group.estimate(comparison.metric)
        axes.plot(values, [row] * len(values), ".", color="0.55", zorder=3)
        axes.errorbar(
            found.mean * scale, row, xerr=found.margin * scale, fmt="|", color="C0", ms=14
        )
    axes.set_yticks(range(len(groups)), [_values(group) for group in groups])
    axes.set(xlabel=label, ylim=(len(groups) - 0.4, -0.6))
    figure.suptitle("Each run, and the mean with its 95% interval")
    return figure


def costs(comparison: Comparison) -> Figure:
    """Speed and memory by setting, with 95% intervals where there are several seeds."""
    groups = comparison.groups
    figure = new_figure(11, 1.4 + 0.26 * len(groups))
    panels = {
        "images_per_second": ("training speed (images/s)", 1),
        "peak_memory_bytes": ("peak memory (MB)", 1e6),
        "activation_bytes": ("activations (MB)", 1e6),
    }
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (name, (label, unit)) in zip(row, panels.items(), strict=True):
        found = [group.estimate(name) for group in groups]
        means, margins = [e.mean / unit for e in found], [e.margin / unit for e in found]
        axes.barh(range(len(groups)), means, 0.7, xerr=margins)
        axes.set(xlabel=label, xlim=(0, None))
    row[0].set_yticks(range(len(groups)), [_values(group) for group in groups])
    row[0].set_ylim(len(groups) - 0.4, -0.6)
    figure.suptitle(f"Cost by {_keys(comparison)}" if comparison.settings else "Cost")
    return figure


def _styled(comparison: Comparison) -> Iterator[tuple[Group, dict[str, Any]]]:
    """Colours run out, so the baseline and the best groups get them, and the rest are grey."""
    sign = 1 if lower_is_better(comparison.metric) else -1
    ranked = sorted(
        comparison.groups,
        key=lambda g: (g is not comparison.baseline, sign * g.estimate(comparison.metric).mean),
    )
    chosen = {id(group) for group in ranked[: len(_COLOURS)]}
    colours = iter(_COLOURS)
    for group in comparison.groups:
        named = id(group) in chosen
        yield group, {"color": next(colours) if named else _REST, "zorder": 3 if named else 2}


def _with_legend(figure: Figure, comparison: Comparison) -> Figure:
    entries = {style["color"]: _values(group) for group, style in _styled(comparison)}
    if entries.pop(_REST, None):
        entries[_REST] = f"the other {len(comparison.groups) - len(_COLOURS)}"
    if comparison.settings:
        lines = [Line2D([], [], color=colour, linewidth=4) for colour in entries]
        title = textwrap.fill(_keys(comparison), 32)
        figure.legend(lines, entries.values(), loc="outside right center", title=title)
    return figure


def _keys(comparison: Comparison) -> str:
    return literal(", ".join(comparison.settings))


def _values(group: Group) -> str:
    text = ", ".join(group.settings.values()) or group.label
    return literal(text if len(text) <= 48 else f"{text[:23]}…{text[-24:]}")


def _metrics_by_epoch(group: Group) -> pandas.DataFrame:
    return pandas.concat(run.metrics_by_epoch for run in group.runs)


def _band(axes: Axes, values: pandas.Series, style: dict[str, Any]) -> None:
    seeds = values.dropna().groupby(level=0)
    mean = seeds.mean()
    axes.plot(mean, marker="." if len(mean) < 30 else None, **style)
    axes.fill_between(mean.index, seeds.min(), seeds.max(), alpha=0.2, linewidth=0, **style)
