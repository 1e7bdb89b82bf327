"""An audit of labels as text, as a table, as a page with pictures, and as a `data.subset` file."""

import os
from pathlib import Path

import numpy as np

from cifar_lab.data.image_lists import content_mark
from cifar_lab.data.splits import Rows
from cifar_lab.files import write_atomically, write_csv
from cifar_lab.runs.analysis.audit import Audit
from cifar_lab.runs.reports import markup
from cifar_lab.text import format_table, printable

_ROWS_PRINTED, _PICTURES = 10, 200
_CAVEAT = (
    "The suggestions are model-labelled. Many suspects are merely hard, so look before you act."
)


def as_text(audit: Audit) -> str:
    rows = [[printable(str(cell)) for cell in row] for row in _rows(audit)[: _ROWS_PRINTED + 1]]
    return f"{audit.heading}\n{_CAVEAT}\n\n{format_table(rows)}"


def write_suspects(audit: Audit, path: Path) -> None:
    rows = _rows(audit)
    if marks := _marks(audit, audit.rows):
        rows = [[*row, mark] for row, mark in zip(rows, marks, strict=True)]
    write_csv(path, rows)


def write_kept(audit: Audit, path: Path) -> None:
    data, kept = audit.data, np.setdiff1d(audit.checked, audit.rows)
    kept = kept[data.index[kept].argsort()]
    if data.names is not None:
        write_csv(path, [["path"], *([os.fsdecode(name)] for name in data.names[kept])])
    elif marks := _marks(audit, kept):
        write_csv(path, zip(["index", *data.index[kept]], marks, strict=True))
    else:
        write_atomically(path, "".join(f"{index}\n" for index in data.index[kept]).encode())


def _marks(audit: Audit, rows: Rows) -> list[str]:
    """For data that may change and has no paths: a column that shows if an index still fits."""
    if audit.data.names is not None or audit.dataset.is_published:
        return []
    return ["content", *map(content_mark, audit.data.contents[rows].tolist())]


def write_page(audit: Audit, path: Path) -> None:
    figures = [
        markup.figure(
            audit.data.images[row],
            f"image {cells['index']}",
            "{index}: labelled {given_label}; {suggested_label}? {score:.2f}".format_map(cells),
        )
        for row, cells in zip(audit.rows[:_PICTURES], audit.table.to_dict("records"), strict=False)
    ]
    legend = "Each picture has its index, label, suggestion and score."
    if len(figures) < len(audit.rows):
        legend += f" These are the first {len(figures)}, and --csv writes them all."
    texts = (markup.tag("p", text) for text in (audit.heading, _CAVEAT, legend))
    write_atomically(path, markup.document("cifar_lab audit", [*texts, "".join(figures)]))


def _rows(audit: Audit) -> list[list[object]]:
    return [list(audit.table), *map(list, audit.table.round(4).itertuples(index=False))]
