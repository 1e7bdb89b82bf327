"""Plots of a comparison, with a colour or a row for each group."""

import textwrap
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from cifar_lab.errors import CifarLabError
from cifar_lab.runs.analysis.arms import axis_called, curves_over, number, place_on
from cifar_lab.runs.analysis.comparison import Comparison
from cifar_lab.runs.analysis.groups import Group
from cifar_lab.runs.plots.one_run import calibration_of
from cifar_lab.runs.plots.style import axis_of, check_columns, literal, new_figure, short
from cifar_lab.runs.reports import cells

_COLOURS = [f"C{index}" for index in range(10) if index != 7]  # C7 is the grey of the rest
MOST_COLOURED = len(_COLOURS)
_MOST_ROWS, _MOST_TICKS = 40, 12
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
    axes.set(xlabel="time to the final score (s)", ylabel=literal(f"{name.replace('_', ' ')} (%)"))
    axes.set(title="Accuracy against time, a point for each run")
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
    return _with_legend(figure, comparison)


def calibrations(comparison: Comparison) -> Figure:
    """Accuracy against confidence, for the first run of each group that has a colour."""
    figure = new_figure(8, 4.2)
    axes = figure.subplots()
    axes.plot([0, 100], [0, 100], "--", color="0.6")
    for group, style in _styled(comparison):
        if style["color"] != _REST:
            with suppress(CifarLabError):  # a run that diverged, or was not scored
                bins = calibration_of(group.runs[0])
                axes.plot(100 * bins.confidence, 100 * bins.accuracy, marker=".", **style)
    if len(axes.lines) == 1:
        raise CifarLabError("These runs have no test predictions that are numbers.")
    axes.set(xlabel="confidence (%)", ylabel="test accuracy (%)")
    axes.set(title="Calibration of each group's first run")
    return _with_legend(figure, comparison, with_rest=False)


def metric(comparison: Comparison) -> Figure:
    """The comparison's metric: a point for each run, and each group's mean with its interval."""
    groups, (scale, label) = comparison.leading(_MOST_ROWS), axis_of(comparison.metric)
    figure = new_figure(8, 1.4 + 0.3 * len(groups))
    axes = figure.subplots()
    for row, group in enumerate(groups):
        values = group.rows[comparison.metric] * scale
        axes.plot(values, [row] * len(values), ".", color="0.55", zorder=3)
        axes.plot([end * scale for end in comparison.interval(group)], [row, row], "C0")
        axes.plot(values.mean(), row, "|", color="C0", ms=14)
    axes.set(xlabel=label)
    _name_rows(figure, comparison, groups, "Each run, and the mean with its 95% interval")
    return figure


def metric_over(comparison: Comparison, setting: str) -> Figure:
    """The metric over a setting: each arm's mean as a curve, in the band of its 95% intervals."""
    key, (scale, label) = axis_called(setting, comparison.groups), axis_of(comparison.metric)
    arms, figure = curves_over(comparison.groups, key), new_figure(8, 4.6)
    axes, ticks, lines = figure.subplots(), set[float](), []
    for arm, colour in zip(arms, chain(_COLOURS, repeat(_REST)), strict=False):
        xs = [x for group in arm.groups if (x := number(place_on(key, group))) is not None]
        means = [group.estimate(comparison.metric).mean * scale for group in arm.groups]
        lows, highs = scale * np.array([comparison.interval(group) for group in arm.groups]).T
        band: dict[str, Any] = {"color": colour, "alpha": 0.15, "linewidth": 0}
        if xs:
            lines += axes.plot(xs, means, "o-", color=colour, ms=4)
            axes.fill_between(xs, lows, highs, **band)
            axes.vlines(xs, lows, highs, color=colour, alpha=0.3)  # a lone point has no band
        else:  # such as a baseline that has no such setting
            lines.append(axes.axhline(means[0], color=colour, linestyle="--"))
            axes.axhspan(lows[0], highs[0], **band)
        ticks.update(xs)
    _scale_for(axes, sorted(ticks))
    axes.set(xlabel=literal(key), ylabel=label)
    figure.suptitle("Mean over seeds, in the band of its 95% interval")
    names = [short(arm.label.removeprefix("name="), 48) for arm in arms[:MOST_COLOURED]]
    names += [f"the other {len(arms) - MOST_COLOURED}"] * (len(arms) > MOST_COLOURED)
    figure.legend(lines[: len(names)], names, loc="outside lower center", ncols=2)
    return figure


def _scale_for(axes: Axes, values: list[float]) -> None:
    """Logarithmic where that spaces the values more evenly, with 0 as one more step to the left."""
    positive = np.array([value for value in values if value > 0])

    def widest_gap(points: NDArray[np.float64]) -> float:
        return float(np.diff(points).max() / np.ptp(points))

    is_wide = values[0] >= 0 and len(positive) > 1 and positive[-1] >= 4 * positive[0]
    if is_wide and (len(positive) == 2 or widest_gap(np.log(positive)) < widest_gap(positive)):
        if values[0]:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
    places = axes.xaxis.get_transform().transform(np.array(values))
    if (np.diff(places) * _MOST_TICKS >= np.ptp(places)).all():  # a search's values may crowd
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.minorticks_off()


def costs(comparison: Comparison) -> Figure:
    """Speed and memory by setting, with 95% intervals where there are several seeds."""
    groups = comparison.leading(_MOST_ROWS)
    figure = new_figure(11, 1.4 + 0.26 * len(groups))
    panels = {
        "images_per_second": ("training speed (images/s)", 1),
        "peak_memory_bytes": ("peak memory (MB)", 1e6),
        "activation_bytes": ("activations (MB)", 1e6),
    }
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (name, (label, unit)) in zip(row, panels.items(), strict=True):
        found = [group.estimate(name) for group in groups]
        means, margins = [e.mean / unit for e in found], [(e.high - e.mean) / unit for e in found]
        axes.barh(range(len(groups)), means, 0.7, xerr=margins)
        axes.set(xlabel=label, xlim=(0, None))
    _name_rows(figure, comparison, groups, "Cost")
    return figure


def _name_rows(figure: Figure, comparison: Comparison, shown: list[Group], title: str) -> None:
    keys, names = _labels(comparison)
    figure.axes[0].set_yticks(range(len(shown)), [names[id(group)] for group in shown])
    figure.axes[0].set_ylim(len(shown) - 0.4, -0.6)
    title += f", by {short(keys, 48)}" if keys != "name" else ""
    if len(shown) < len(comparison.groups):
        title += f"\nThe baseline and the best {len(shown) - 1} of {len(comparison.groups)} groups"
    figure.suptitle(title)


def _styled(comparison: Comparison) -> Iterator[tuple[Group, dict[str, Any]]]:
    """Colours run out, so the baseline and the best groups get them, and the rest are grey."""
    colours = dict(zip(map(id, comparison.leading(MOST_COLOURED)), _COLOURS, strict=False))
    for group in comparison.groups:
        colour = colours.get(id(group), _REST)
        yield group, {"color": colour, "zorder": 2 if colour == _REST else 3}


def _with_legend(figure: Figure, comparison: Comparison, with_rest: bool = True) -> Figure:
    keys, names = _labels(comparison)
    entries = {style["color"]: names[id(group)] for group, style in _styled(comparison)}
    if entries.pop(_REST, None) and with_rest:
        entries[_REST] = f"the other {len(comparison.groups) - MOST_COLOURED}"
    lines = [Line2D([], [], color=colour, linewidth=4) for colour in entries]
    title = None if keys == "name" else textwrap.fill(literal(keys), 32)
    figure.legend(lines, entries.values(), loc="outside right center", title=title)
    return figure


def _labels(comparison: Comparison) -> tuple[str, dict[int, str]]:
    """The tables' headings, and the cells of each group by its id."""
    keys, *rows = map(", ".join, cells.as_rows(cells.labels(comparison)))
    return keys, {id(g): short(row, 48) for g, row in zip(comparison.groups, rows, strict=True)}


def _metrics_by_epoch(group: Group) -> pandas.DataFrame:
    return pandas.concat(run.metrics_by_epoch for run in group.runs)


def _band(axes: Axes, values: pandas.Series, style: dict[str, Any]) -> None:
    seeds = values.dropna().groupby(level=0)
    mean = seeds.mean()
    axes.plot(mean, marker="." if len(mean) < 30 else None, **style)
    if style["color"] != _REST:
        axes.fill_between(mean.index, seeds.min(), seeds.max(), alpha=0.2, linewidth=0, **style)
