"""A comparison as text within 80 columns."""

from collections.abc import Iterator

from rich.cells import cell_len

from cifar_lab.runs.analysis.comparison import Comparison
from cifar_lab.runs.reports import cells
from cifar_lab.runs.reports.cells import Columns
from cifar_lab.text import COLUMN_GAP, format_table, printable

WIDTH = 80
_INDENT = "  "
_LONGEST_LIST = 70


def as_text(comparison: Comparison) -> str:
    results = [cells.scores(comparison), cells.differences(comparison)]
    room = WIDTH - max(map(_width, results)) - len(COLUMN_GAP)
    labels, key = _labels_within(cells.labels_under_heading(comparison), room)
    parts = [_wrapped(cells.heading(comparison)), key]
    for columns in (*results, cells.costs(comparison)):
        parts += (format_table(cells.as_rows(block)) for block in _blocks(labels, columns))
    if comparison.x:
        arms, means = cells.curves(comparison, comparison.x)
        labels, key = _labels_within(arms, WIDTH // 2, "arm")
        parts += [_wrapped(f"Each arm's mean, by {comparison.x}:"), key]
        parts += (format_table(cells.as_rows(block)) for block in _blocks(labels, means))
    parts.append("\n".join(_wrapped(f"Note: {note}", _INDENT) for note in comparison.notes))
    return "\n\n".join(filter(None, parts))


def _labels_within(labels: Columns, room: int, noun: str = "group") -> tuple[Columns, str]:
    """The settings' columns, or else their values alone, or else numbers; and what these mean."""
    if _width(labels) <= room:
        return labels, ""
    keys, *rows = cells.as_rows(labels)
    if _width(values := {noun: list(map(", ".join, rows))}) <= room:
        return values, _wrapped(f"The {noun}s are by {', '.join(keys)}.")
    numbers = [str(number) for number, _ in enumerate(rows, 1)]
    return {noun: numbers}, "\n".join(
        _wrapped(f"{noun.title()} {number}: {' '.join(map('{}={}'.format, keys, row))}", _INDENT)
        for number, row in zip(numbers, rows, strict=True)
    )


def _blocks(labels: Columns, columns: Columns) -> Iterator[Columns]:
    """Columns that do not fit go on in a further table, which repeats the labels."""
    block: Columns = {}
    for title, column in columns.items():
        if block and _width(labels | block | {title: column}) > WIDTH:
            yield labels | block
            block = {}
        block[title] = column
    if block:
        yield labels | block


def _width(columns: Columns) -> int:
    widths = (max(map(cell_len, [title, *column])) for title, column in columns.items())
    return sum(widths) + len(COLUMN_GAP) * (len(columns) - 1)


def _wrapped(text: str, indent: str = "") -> str:
    """Only a long list is broken within a word, so that a number or a path can be copied."""
    words = printable(text).split(" ")
    spaced = (w.replace(",", ", ") if len(w) > _LONGEST_LIST and "[" in w else w for w in words)
    first, *rest = " ".join(spaced).split(" ")
    lines = [first]
    for word in rest:  # textwrap would count characters, not cells
        if cell_len(longer := f"{lines[-1]} {word}") <= WIDTH:
            lines[-1] = longer
        else:
            lines.append(indent + word)
    return "\n".join(lines)
