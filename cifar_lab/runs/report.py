"""A comparison as text, as a CSV file, and as one self-contained page."""

import base64
import io
import math
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from cifar_lab.console import format_bytes, format_table
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically, writing_csv
from cifar_lab.runs.comparison import Comparison
from cifar_lab.runs.summary import is_share

_Rows = list[list[str]]
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
div { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
img { max-width: 100%; margin: .5em 0; vertical-align: top }
"""


def as_text(comparison: Comparison) -> str:
    tables = [format_table(rows) for rows in (_results(comparison), _costs(comparison))]
    notes = "\n".join(f"Note: {note}" for note in comparison.notes)
    return "\n\n".join(filter(None, [_heading(comparison), *tables, notes]))


def write_csv(comparison: Comparison, path: Path) -> None:
    table = comparison.table
    with writing_csv(path) as write_row:
        write_row(table.columns)
        for row in table.itertuples(index=False):
            write_row("" if _is_missing(cell) else cell for cell in row)


def write_html(comparison: Comparison, path: Path) -> None:
    from cifar_lab.runs import plots

    parts = [
        "<!doctype html><html lang=en><meta charset=utf-8><title>cifar_lab report</title>",
        f"<meta name=viewport content='width=device-width'><style>{_STYLE}</style>",
        f"<h1>cifar_lab report</h1><p>{escape(_heading(comparison))}</p>",
        _html_table(_results(comparison)),
        *(f"<p>Note: {escape(note)}</p>" for note in comparison.notes),
        _picture(plots.metric, comparison),
        "<h2>Cost</h2>",
        _html_table(_costs(comparison)),
        _picture(plots.costs, comparison),
        _picture(plots.accuracy_against_time, comparison),
        "<h2>Training</h2>",
        _picture(plots.curves, comparison),
        _picture(plots.rates, comparison),
    ]
    column = comparison.metric.replace("val_", "val/", 1)
    if any(column in run.metrics for group in comparison.groups for run in group.runs[:1]):
        parts.append(_picture(plots.curves, comparison, column))
    run = comparison.baseline.runs[0]
    parts.append(f"<h2>One run of the baseline</h2><p>{escape(str(run.path))}</p>")
    of_one_run = (plots.confusion, plots.per_class, plots.calibration, plots.mistakes)
    parts += [_picture(plot, run) for plot in (*of_one_run, plots.augmentation)]
    write_atomically(path, "\n".join([*parts, "</html>"]).encode(errors="replace"))


def _heading(comparison: Comparison) -> str:
    data = dict.fromkeys(group.rows["data"].iloc[0] for group in comparison.groups)
    unit = " in %" if is_share(comparison.metric) else ""
    return (
        f"{comparison.metric}{unit} on {' and on '.join(data)}: means over seeds, with 95% "
        "intervals from Student's t."
    )


def _results(comparison: Comparison) -> _Rows:
    scale, digits = (100, 2) if is_share(comparison.metric) else (1, _digits(comparison))

    def number(value: float, sign: str = "") -> str:
        return "-" if math.isnan(value) else f"{value * scale:{sign}.{digits}f}"

    def span(low: float, high: float, sign: str = "") -> str:
        return "-" if math.isnan(low) else f"{number(low, sign)} to {number(high, sign)}"

    def verdict(row: Any) -> str:
        method = f"{row['pairs']} pairs" if row["pairs"] else "unpaired"
        return row["verdict"] + ("" if math.isnan(row["difference_low"]) else f" ({method})")

    columns: dict[str, Callable[[Any], str]] = {
        "n": lambda row: str(row["n"]),
        "mean": lambda row: number(row["mean"]),
        "deviation": lambda row: number(row["deviation"]),
        "interval": lambda row: span(row["low"], row["high"]),
    }
    if comparison.metric == "test_accuracy" and comparison.table["test_accuracy_tta"].notna().any():
        columns["with TTA"] = lambda row: number(row["test_accuracy_tta"])
    if len(comparison.groups) > 1:
        columns["difference"] = lambda row: number(row["difference"], "+")
        columns["its interval"] = lambda row: span(
            row["difference_low"], row["difference_high"], "+"
        )
        columns["verdict"] = verdict
    return _rows(comparison, columns)


def _digits(comparison: Comparison) -> int:
    """Three decimals, or as many as give a small figure three digits."""
    largest = comparison.table["mean"].abs().max()
    return min(max(3, 2 - math.floor(math.log10(largest))), 12) if 0 < largest < math.inf else 3


def _costs(comparison: Comparison) -> _Rows:
    columns: dict[str, Callable[[Any], str]] = {
        "precision": lambda row: row["precision"],
        "total s": lambda row: f"{row['total_seconds']:.1f}",
        "epoch s": lambda row: f"{row['epoch_seconds']:.1f}",
        "images/s": lambda row: f"{row['images_per_second']:,.0f}",
        "speed-up": lambda row: f"{row['speed_up']:.2f}",
        "peak memory": lambda row: format_bytes(row["peak_memory_bytes"]),
        "activations": lambda row: format_bytes(row["activation_bytes"]),
    }
    return _rows(comparison, {k: v for k, v in columns.items() if k not in comparison.settings})


def _rows(comparison: Comparison, columns: dict[str, Callable[[Any], str]]) -> _Rows:
    keys = comparison.settings
    return [[*keys, *columns]] + [
        [*(row[key] for key in keys), *(write(row) for write in columns.values())]
        for row in comparison.table.to_dict("records")
    ]


def _html_table(rows: _Rows) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * (len(rows) - 1), rows, strict=True)
    ]
    return f"<div><table>{''.join(lines)}</table></div>"


def _picture(plot: Callable[..., Any], *arguments: object) -> str:
    name = plot.__name__.replace("_", " ")
    picture = io.BytesIO()
    try:
        plot(*arguments).savefig(picture, format="png")
    except CifarLabError as error:
        return f"<p>No plot of {name}: {escape(str(error))}</p>"
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="{name}" src="data:image/png;base64,{encoded}">'


def _is_missing(cell: object) -> bool:
    return isinstance(cell, float) and math.isnan(cell)
