"""A comparison as one self-contained page."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically
from cifar_lab.runs.comparison import Comparison
from cifar_lab.runs.groups import behind_names
from cifar_lab.runs.reports import cells, error_analysis, markup
from cifar_lab.runs.reports.figures import Plot, plots_of, rendered


def write_html(comparison: Comparison, path: Path) -> None:
    from cifar_lab.runs import plots

    labels = cells.labels_under_heading(comparison)
    pictures = {name: _picture(name, plot) for name, plot in plots_of(comparison).items()}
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


def _behind_names(comparison: Comparison) -> Iterator[str]:
    if not (settings := behind_names(comparison.groups)).empty:
        yield "<h2>What the names stand for</h2>"
        yield markup.table([["setting", *settings.columns], *settings.itertuples()])


def _picture(name: str, plot: Plot) -> str:
    description = name.removeprefix("metric_").replace("_", " ")
    try:
        return markup.image(rendered(plot, "png"), description)
    except CifarLabError as error:
        return markup.tag("p", f"No plot of {description}: {error}")
