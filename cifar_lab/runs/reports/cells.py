"""A comparison's tables as cells of text, for the terminal, the page and a paper alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cifar_lab.runs.analysis.arms import curves_over, place_on
from cifar_lab.runs.analysis.comparison import Comparison
from cifar_lab.runs.analysis.groups import sort_key
from cifar_lab.runs.analysis.statistics import MOST_SEEDS
from cifar_lab.runs.metrics import is_share
from cifar_lab.text import format_bytes, printable

Columns = dict[str, list[str]]
"""Each heading with a cell for each group."""
MISSING = "-"
_SPARSE = 0.01


def heading(comparison: Comparison) -> str:
    groups = comparison.groups
    data = " and on ".join(dict.fromkeys(group.rows["data"].iloc[0] for group in groups))
    source = f" on {data}"
    if scorers := dict.fromkeys(g.evaluation.description for g in groups if g.evaluation):
        source = f", trained on {data} and scored by {' and by '.join(scorers)}"
    tuned = ", each arm at its best on validation" if groups[0].tuned else ""
    stopping = comparison.stopping and f", {comparison.stopping}"
    unit = " in %" if is_share(comparison.metric) else ""
    names = set(labels(comparison).get("name", ()))
    of_one = f" of {names.pop()}" if len(names) == 1 else ""
    return (
        f"{comparison.metric}{unit}{of_one}{source}{tuned}: means over seeds, with "
        f"95% intervals from Student's t{stopping}."
    )


def labels(comparison: Comparison) -> Columns:
    """The groups' names, where they say more than the model's, and their settings."""
    groups, keys = comparison.groups, comparison.settings
    columns = {key: [group.settings[key] for group in groups] for key in keys}
    if not keys or any(group.name != group.rows["model.name"].iloc[0] for group in groups):
        columns = {"name": [group.name for group in groups]} | columns
    return {printable(key): list(map(printable, cells)) for key, cells in columns.items()}


def labels_under_heading(comparison: Comparison) -> Columns:
    """Without a name that all groups share, which the heading has."""
    columns = labels(comparison)
    if len(columns) > 1 and len(set(columns.get("name", ()))) == 1:
        del columns["name"]
    return columns


def scores(comparison: Comparison) -> Columns:
    table, form = comparison.table, _Form.of(comparison)
    columns = {
        "n": list(map(str, table["n"])),
        "mean": form.numbers(table["mean"]),
        "deviation": form.numbers(table["deviation"]),
        "interval": form.spans(table["low"], table["high"]),
    }
    if comparison.groups[0].tuned:
        columns = {"tried": list(map(str, table["tried"]))} | columns
    if comparison.metric == "test_accuracy":
        columns |= _if_any("with TTA", form.numbers(table["test_accuracy_tta"]))
    return columns | _if_any("ensemble", form.numbers(table["ensemble"]))


def curves(comparison: Comparison, key: str) -> tuple[Columns, Columns]:
    """The arms' labels, and a column of their means for each value of a setting."""
    arms, form = curves_over(comparison.groups, key), _Form.of(comparison)
    means = [
        {place_on(key, group): group.estimate(comparison.metric).mean for group in arm.groups}
        for arm in arms
    ]
    values = sorted({value for own in means for value in own}, key=sort_key)
    keys = [k for k in arms[0].settings if k != key]
    names = {printable(k): [printable(arm.settings[k]) for arm in arms] for k in keys}
    return names or {"name": [printable(arm.groups[0].name) for arm in arms]}, {
        printable(value): form.numbers([own.get(value, math.nan) for own in means])
        for value in values
    }


def differences(comparison: Comparison) -> Columns:
    if len(comparison.groups) == 1:
        return {}
    table, form = comparison.table, _Form.of(comparison)
    pairs = [
        MISSING if math.isnan(low) else str(count or "none")
        for low, count in zip(table["corrected_low"], table["pairs"], strict=True)
    ]
    return {
        "difference": form.numbers(table["difference"], "+"),
        "its interval": form.spans(table["corrected_low"], table["corrected_high"], "+"),
        "verdict": list(table["verdict"]),
        "pairs": pairs,
    } | _if_any("n needed", _cells(table["seeds_needed"], _seeds))


def costs(comparison: Comparison) -> Columns:
    table = comparison.table
    is_pruned = table["sparsity"].max() >= _SPARSE
    columns = {
        "precision": list(map(printable, table["precision"])),
        "parameters": _cells(table["parameters"], _count),
        **({"sparsity": _cells(table["sparsity"], "{:.1%}".format)} if is_pruned else {}),
        "FLOPs": _cells(table["flops"], _count),
        "total s": _cells(table["total_seconds"], "{:.1f}".format),
        "epoch s": _cells(table["epoch_seconds"], "{:.1f}".format),
        "images/s": _cells(table["images_per_second"], "{:,.0f}".format),
        "speed-up": _cells(table["speed_up"], "{:.2f}".format),
        "peak memory": _cells(table["peak_memory_bytes"], format_bytes),
        "activations": _cells(table["activation_bytes"], format_bytes),
    }
    return {key: cells for key, cells in columns.items() if key not in comparison.settings}


def results_for_paper(comparison: Comparison) -> Columns:
    """The columns beside `labels` in the one table that a paper needs."""
    score, gap, cost = scores(comparison), differences(comparison), costs(comparison)
    title = printable(comparison.metric).replace("_", " ")
    title += " (%)" if is_share(comparison.metric) else ""
    columns = {"n": score["n"], title: _joined("{} ± {}", score["mean"], score["deviation"])}
    if gap:
        spans = [span.replace(" to ", ", ") for span in gap["its interval"]]
        cells = _joined("{} [{}]", gap["difference"], spans)
        columns["difference [95% CI]"] = [
            verdict if verdict in ("baseline", "other data") else cell
            for cell, verdict in zip(cells, gap["verdict"], strict=True)
        ]
    if "ensemble" in score:
        columns["ensemble"] = score["ensemble"]
    seconds = _cells(comparison.table["total_seconds"], _three_digits)
    return columns | {"parameters": cost["parameters"], "FLOPs": cost["FLOPs"], "time (s)": seconds}


def as_rows(columns: Columns) -> list[list[str]]:
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


@dataclass(frozen=True)
class _Form:
    """How the values of a metric are written."""

    scale: int
    digits: int

    @classmethod
    def of(cls, comparison: Comparison) -> "_Form":
        """Three decimals; more if a small figure needs them, and fewer for a large one."""
        if is_share(comparison.metric):
            return cls(100, 2)
        largest = comparison.table["mean"].abs().max()
        power = math.floor(math.log10(largest)) if 0 < largest < math.inf else 0
        return cls(1, min(2 - power, 12) if power < 0 else max(3 - power, 0))

    def numbers(self, values: Sequence[float], sign: str = "") -> list[str]:
        return _cells(values, lambda value: f"{value * self.scale:{sign}.{self.digits}f}")

    def spans(self, lows: Sequence[float], highs: Sequence[float], sign: str = "") -> list[str]:
        return _joined("{} to {}", self.numbers(lows, sign), self.numbers(highs, sign))


def _cells(values: Sequence[float], write: Callable[[Any], str]) -> list[str]:
    return [MISSING if math.isnan(value) else write(value) for value in values]


def _joined(form: str, firsts: list[str], seconds: list[str]) -> list[str]:
    pairs = zip(firsts, seconds, strict=True)
    return [first if second == MISSING else form.format(first, second) for first, second in pairs]


def _if_any(title: str, cells: list[str]) -> Columns:
    return {title: cells} if set(cells) != {MISSING} else {}


def _seeds(count: float) -> str:
    return f"{count:,.0f}" if count <= MOST_SEEDS else f">{MOST_SEEDS:,}"


def _count(count: float) -> str:
    rounded = float(f"{count:.3g}")  # first, so that 999,600 becomes 1.00 M
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= size:
            return f"{_three_digits(rounded / size)} {unit}"
    return f"{count:.0f}"


def _three_digits(value: float) -> str:
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"
