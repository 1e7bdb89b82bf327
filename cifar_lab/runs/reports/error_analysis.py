"""Where each group errs, as sections of the page.

They are tables rather than plots: hundreds are written in seconds, and a browser has the fonts
for the names of classes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cifar_lab.errors import CifarLabError
from cifar_lab.runs.comparison import Comparison
from cifar_lab.runs.groups import Group
from cifar_lab.runs.mistakes import surest_mistakes
from cifar_lab.runs.predictions import Predictions, read_predictions
from cifar_lab.runs.reports import cells, markup
from cifar_lab.runs.run import Run
from cifar_lab.text import plural

_LARGEST_MATRIX, _WORST_CLASSES, _MISTAKES = 25, 10, 8
_MOST_OPEN = 4
_SHADED = '<td style="background:#3b8ed0{:02x}">{:.1f}</td>'


def sections(comparison: Comparison) -> Iterator[str]:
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
