"""A comparison as files: a CSV table, one self-contained page, and plots for a paper."""

import io
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically, writing_csv
from cifar_lab.runs import cells, error_analysis, markup
from cifar_lab.runs.comparison import Comparison
from cifar_lab.runs.groups import behind_names
from cifar_lab.runs.paper import write_latex, write_markdown
from cifar_lab.runs.terminal import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["as_text", "write_csv", "write_figures", "write_html", "write_latex", "write_markdown"]
_Plot = Callable[[], "Figure"]


def write_csv(comparison: Comparison, path: Path) -> None:
    table = comparison.table
    with writing_csv(path) as write_row:
        write_row(table.columns)
        for row in table.itertuples(index=False):
            write_row("" if _is_missing(cell) else cell for cell in row)


def write_html(comparison: Comparison, path: Path) -> None:
    from cifar_lab.runs import plots

    labels = cells.labels(comparison)
    pictures = {name: _picture(name, plot) for name, plot in _plots_of(comparison).items()}
    results = labels | cells.scores(comparison) | cells.differences(comparison)
    parts = [
        markup.tag("p", cells.heading(comparison)),
        markup.table(cells.as_rows(results)),
        *(markup.tag("p", f"Note: {note}") for note in comparison.notes),
        pictures["metric"],
        *_behind_names(comparison),
        "<h2>Cost</h2>",
        markup.table(cells.as_rows(labels | cells.costs(comparison))),
        pictures["costs"],
        pictures["accuracy_against_time"],
        "<h2>Training</h2>",
        pictures["curves"],
        pictures["rates"],
        pictures.get("metric_curves", ""),
        "<h2>Error analysis</h2>",
        pictures["calibrations"],
        *error_analysis.sections(comparison),
        "<h2>The baseline's augmentation</h2>",
        _picture("augmentation", partial(plots.augmentation, comparison.baseline.runs[0])),
    ]
    write_atomically(path, markup.document("cifar_lab report", parts))


def write_figures(comparison: Comparison, folder: Path) -> None:
    """A PDF file for each plot of the comparison, and for the first run of each leading group."""
    import matplotlib

    from cifar_lab.runs import plots
    from cifar_lab.runs.plots.groups import MOST_COLOURED

    wanted = _plots_of(comparison)
    places = {id(group): place for place, group in enumerate(comparison.groups, 1)}
    for group in comparison.leading(MOST_COLOURED):
        name = re.sub(r"[^A-Za-z0-9._]+", "-", " ".join(group.settings.values()) or group.name)
        prefix = f"{places[id(group)]}-{name[:60].strip('-')}".rstrip("-")
        for plot in (plots.confusion, plots.per_class, plots.calibration, plots.mistakes):
            wanted[f"{prefix}_{plot.__name__}"] = partial(plot, group.runs[0])
    for name, draw in wanted.items():
        try:
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
                content = _rendered(draw, "pdf")
        except CifarLabError as error:
            console.notice(f"No {name}.pdf: {error}")
        else:
            write_atomically(folder / f"{name}.pdf", content)


def _plots_of(comparison: Comparison) -> dict[str, _Plot]:
    from cifar_lab.runs import plots

    usual = (
        plots.metric, plots.costs, plots.accuracy_against_time, plots.curves, plots.rates,
        plots.calibrations,
    )  # fmt: skip
    found: dict[str, _Plot] = {plot.__name__: partial(plot, comparison) for plot in usual}
    column = comparison.metric.replace("val_", "val/", 1)
    if any(column in group.runs[0].metrics for group in comparison.groups):
        found["metric_curves"] = partial(plots.curves, comparison, column)
    return found


def _behind_names(comparison: Comparison) -> Iterator[str]:
    if not (settings := behind_names(comparison.groups)).empty:
        yield "<h2>What the names stand for</h2>"
        yield markup.table([["setting", *settings.columns], *settings.itertuples()])


def _picture(name: str, plot: _Plot) -> str:
    description = name.removeprefix("metric_").replace("_", " ")
    try:
        return markup.image(_rendered(plot, "png"), description)
    except CifarLabError as error:
        return markup.tag("p", f"No plot of {description}: {error}")


def _rendered(plot: _Plot, kind: str) -> bytes:
    content = io.BytesIO()
    plot().savefig(content, format=kind)
    return content.getvalue()


def _is_missing(cell: object) -> bool:
    return isinstance(cell, float) and math.isnan(cell)
