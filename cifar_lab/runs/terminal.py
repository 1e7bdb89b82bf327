"""A comparison as text within 80 columns."""

from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size

from cifar_lab.runs import cells
from cifar_lab.runs.cells import Columns
from cifar_lab.runs.comparison import Comparison
from cifar_lab.runs.text import printable

WIDTH = 80
_GAP = "  "
_LONGEST_LIST = 70


def as_text(comparison: Comparison) -> str:
    results = [cells.scores(comparison), cells.differences(comparison)]
    room = WIDTH - max(map(_width, results)) - len(_GAP)
    labels, key = _labels_within(cells.labels(comparison), room)
    parts = [_wrapped(cells.heading(comparison)), key]
    for columns in (*results, cells.costs(comparison)):
        parts += map(_table, _blocks(labels, columns))
    parts.append("\n".join(_wrapped(f"Note: {note}", _GAP) for note in comparison.notes))
    return "\n\n".join(filter(None, parts))


def _labels_within(labels: Columns, room: int) -> tuple[Columns, str]:
    """The settings' columns, or else their values alone, or else numbers; and what these mean."""
    if len(labels) > 1 and len(set(labels.get("name", ()))) == 1:  # the heading has it
        labels = {key: column for key, column in labels.items() if key != "name"}
    if _width(labels) <= room:
        return labels, ""
    keys, *rows = cells.as_rows(labels)
    if _width(values := {"group": list(map(", ".join, rows))}) <= room:
        return values, _wrapped(f"The groups are by {', '.join(keys)}.")
    numbers = [str(number) for number, _ in enumerate(rows, 1)]
    return {"group": numbers}, "\n".join(
        _wrapped(f"Group {number}: {' '.join(map('{}={}'.format, keys, row))}", _GAP)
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


def _widths(columns: Columns) -> list[int]:
    """In the terminal's cells, of which a Chinese character takes two."""
    return [max(map(cell_len, [title, *column])) for title, column in columns.items()]


def _width(columns: Columns) -> int:
    return sum(_widths(columns)) + len(_GAP) * (len(columns) - 1)


def _table(columns: Columns) -> str:
    widths = _widths(columns)
    rows = cells.as_rows(columns)
    return "\n".join(_GAP.join(map(set_cell_size, row, widths)).rstrip() for row in rows)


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
