"""A comparison's plots, for the page and as PDF files."""

import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically
from cifar_lab.runs.comparison import Comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Plot = Callable[[], "Figure"]


def write_figures(comparison: Comparison, folder: Path) -> None:
    """A PDF file for each plot of the comparison, and for the first run of each leading group."""
    import matplotlib

    from cifar_lab.runs import plots
    from cifar_lab.runs.plots.groups import MOST_COLOURED

    wanted = plots_of(comparison)
    places = {id(group): place for place, group in enumerate(comparison.groups, 1)}
    for group in comparison.leading(MOST_COLOURED):
        name = re.sub(r"[^A-Za-z0-9._]+", "-", " ".join(group.settings.values()) or group.name)
        prefix = f"{places[id(group)]}-{name[:60].strip('-')}".rstrip("-")
        for plot in (plots.confusion, plots.per_class, plots.calibration, plots.mistakes):
            wanted[f"{prefix}_{plot.__name__}"] = partial(plot, group.runs[0])
    for name, draw in wanted.items():
        try:
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
                content = rendered(draw, "pdf")
        except CifarLabError as error:
            console.notice(f"No {name}.pdf: {error}")
        else:
            write_atomically(folder / f"{name}.pdf", content)


def plots_of(comparison: Comparison) -> dict[str, Plot]:
    from cifar_lab.runs import plots

    usual = (
        plots.metric, plots.costs, plots.accuracy_against_time, plots.curves, plots.rates,
        plots.calibrations,
    )  # fmt: skip
    found: dict[str, Plot] = {plot.__name__: partial(plot, comparison) for plot in usual}
    column = comparison.metric.replace("val_", "val/", 1)
    if any(column in group.runs[0].metrics for group in comparison.groups):
        found["metric_curves"] = partial(plots.curves, comparison, column)
    return found


def rendered(plot: Plot, kind: str) -> bytes:
    content = io.BytesIO()
    plot().savefig(content, format=kind)
    return content.getvalue()
