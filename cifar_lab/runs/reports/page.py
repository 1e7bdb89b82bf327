"""A comparison with its plots: as one self-contained page, or as a folder of PDF files."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically
from cifar_lab.runs.analysis.comparison import Comparison
from cifar_lab.runs.analysis.groups import Group, behind_names
from cifar_lab.runs.predictions import Predictions, read_predictions, surest_mistakes
from cifar_lab.runs.reports import cells, markup
from cifar_lab.runs.run import Run
from cifar_lab.text import plural

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Plot = Callable[[], "Figure"]
_LARGEST_MATRIX, _WORST_CLASSES, _MISTAKES = 25, 10, 8
_MOST_OPEN = 4
_SHADED = '<td style="background:#3b8ed0{:02x}">{:.1f}</td>'


def write_html(comparison: Comparison, path: Path) -> None:
    from cifar_lab.runs import plots

    labels = cells.labels_under_heading(comparison)
    pictures = {name: _picture(name, plot) for name, plot in _plots_of(comparison).items()}
    results = labels | cells.scores(comparison) | cells.differences(comparison)
    parts = [
        markup.tag("p", cells.heading(comparison)),
        markup.table(cells.as_rows(results)),
        *(markup.tag("p", f"Note: {note}") for note in comparison.notes),
        pictures.get("metric_over", ""),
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
        *_error_analysis(comparison),
        "<h2>The baseline's augmentation</h2>",
        _picture("augmentation", partial(plots.augmentation, comparison.baseline.runs[0])),
    ]
    write_atomically(path, markup.document("cifar_lab report", parts))


def write_figures(comparison: Comparison, folder: Path) -> None:
    """A PDF file for each plot of the comparison, and for the first run of each leading group."""
    import matplotlib

    from cifar_lab.runs import plots
    from cifar_lab.runs.plots.compared import MOST_COLOURED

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


def _plots_of(comparison: Comparison) -> dict[str, Plot]:
    from cifar_lab.runs import plots

    usual = (
        plots.metric, plots.costs, plots.accuracy_against_time, plots.curves, plots.rates,
        plots.calibrations,
    )  # fmt: skip
    found: dict[str, Plot] = {plot.__name__: partial(plot, comparison) for plot in usual}
    if comparison.x:
        found["metric_over"] = partial(plots.metric_over, comparison, comparison.x)
    column = comparison.metric.replace("val_", "val/", 1)
    if any(column in group.runs[0].metrics for group in comparison.groups):
        found["metric_curves"] = partial(plots.curves, comparison, column)
    return found


def _rendered(plot: Plot, kind: str) -> bytes:
    content = io.BytesIO()
    plot().savefig(content, format=kind)
    return content.getvalue()


def _behind_names(comparison: Comparison) -> Iterator[str]:
    if not (settings := behind_names(comparison.groups)).empty:
        yield "<h2>What the names stand for</h2>"
        yield markup.table([["setting", *settings.columns], *settings.itertuples()])


def _picture(name: str, plot: Plot) -> str:
    description = name.replace("metric_curves", "curves").replace("_", " ")
    try:
        return markup.image(_rendered(plot, "png"), description)
    except CifarLabError as error:
        return markup.tag("p", f"No plot of {description}: {error}")


def _error_analysis(comparison: Comparison) -> Iterator[str]:
    images, (keys, *rows) = _TestImages(), cells.as_rows(cells.labels_under_heading(comparison))
    for group, row in zip(comparison.groups, rows, strict=True):
        try:
            body = _analysis(group, images)
        except CifarLabError as error:
            body = markup.tag("p", f"No error analysis: {error}")
        title = ", ".join(v if k == "name" else f"{k}={v}" for k, v in zip(keys, row, strict=True))
        is_open = group is comparison.baseline or len(rows) <= _MOST_OPEN
        start = "<details open>" if is_open else "<details>"
        yield f"{start}{markup.tag('summary', title)}{body}</details>"


class _TestImages:
    """Reads each test set once, or fails to once."""

    def __init__(self) -> None:
        self._found: dict[str, NDArray[np.uint8] | CifarLabError] = {}

    def of(self, run: Run) -> NDArray[np.uint8] | CifarLabError:
        key = run.summary["data"]["fingerprint"]["test"]
        if key not in self._found:
            try:
                self._found[key] = run.load_dataset().test.images
            except CifarLabError as error:
                self._found[key] = error
        return self._found[key]


def _analysis(group: Group, images: _TestImages) -> str:
    ensemble = group.ensemble()
    if not np.isfinite(ensemble.logits).all():
        raise CifarLabError("a run diverged, so its predictions are not numbers.")
    classes, errors = ensemble.classes, []
    counts = np.zeros((len(classes), len(classes)), np.int64)
    for predictions in map(read_predictions, group.rows["path"]):
        counts += predictions.confusion()
        errors.append(predictions.calibration().expected_error)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    matrix = _matrix(shares, classes) if len(classes) <= _LARGEST_MATRIX else ""
    facts = f"Over {plural(len(errors), 'seed')}. Calibration error: {np.mean(errors):.2%}."
    return (
        f"{markup.tag('p', facts)}<div class=row>{_worst_classes(shares, classes)}{matrix}</div>"
        + _mistakes(ensemble, images.of(group.runs[0]))
    )


def _worst_classes(shares: NDArray[np.float64], classes: Sequence[str]) -> str:
    right = shares.diagonal()
    wrong = shares - np.diag(right)
    rows = [["worst classes", "accuracy", "most often taken for"]]
    worst_first = sorted(np.flatnonzero(shares.any(1)).tolist(), key=right.__getitem__)
    for true in worst_first[:_WORST_CLASSES]:
        said = int(wrong[true].argmax())
        taken_for = f"{classes[said]} ({wrong[true, said]:.1%})" if right[true] < 1 else "-"
        rows.append([classes[true], f"{right[true]:.1%}", taken_for])
    return markup.table(rows)


def _matrix(shares: NDArray[np.float64], classes: Sequence[str]) -> str:
    names = [markup.tag("th", name) for name in classes]
    lines = [f"<tr><th>true class, % taken for</th>{''.join(names)}</tr>"]
    for name, row in zip(names, shares, strict=True):
        # The root makes a few percent visible.
        shaded = (_SHADED.format(int(200 * share**0.5), 100 * share) for share in row)
        lines.append(f"<tr>{name}{''.join(shaded)}</tr>")
    return f"<div><table class=matrix>{''.join(lines)}</table></div>"


def _mistakes(predictions: Predictions, images: NDArray[np.uint8] | CifarLabError) -> str:
    if isinstance(images, CifarLabError):
        return markup.tag("p", f"No pictures of mistakes: {images}")
    figures = [
        markup.figure(images[m.index], "mistake", f"{m.true} as {m.predicted}, {m.confidence:.0%}")
        for m in surest_mistakes(predictions, _MISTAKES)
    ]
    title = "The surest mistakes of the seeds' averaged predictions:"
    return markup.tag("p", title if figures else "No test image was mistaken.") + "".join(figures)
