"""An audit of labels as a table, as a page with the pictures, and as a list for `data.subset`."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from cifar_lab.files import write_atomically, writing_csv
from cifar_lab.runs import markup
from cifar_lab.runs.suspects import Audit

PICTURES = 200
CAVEAT = (
    "The suggestions are model-labelled. Many suspects are merely hard, so look before you act."
)


def table_rows(audit: Audit) -> Iterator[list[object]]:
    paths = audit.split.paths
    yield ["index", *["path"] * (paths is not None), "given_label", "suggested_label", "score"]
    indices = audit.split.index[audit.rows].tolist()
    for place, row in enumerate(audit.rows):
        path = [] if paths is None else [os.fsdecode(paths[row])]
        names = (audit.classes[each[place]] for each in (audit.given, audit.suggested))
        yield [indices[place], *path, *names, round(float(audit.scores[place]), 4)]


def write_csv(audit: Audit, path: Path) -> None:
    with writing_csv(path) as write_row:
        for row in table_rows(audit):
            write_row(row)


def write_kept(audit: Audit, path: Path) -> None:
    kept = np.sort(audit.split.index[np.setdiff1d(audit.checked, audit.rows)])
    write_atomically(path, "".join(f"{index}\n" for index in kept).encode())


def write_html(audit: Audit, path: Path, heading: str) -> None:
    _, *rows = table_rows(audit)
    figures = []
    for row, (index, *_, given, suggested, score) in zip(audit.rows[:PICTURES], rows, strict=False):
        Image.fromarray(audit.split.images[row]).save(png := io.BytesIO(), "PNG")
        caption = markup.tag("figcaption", f"{index}: labelled {given}; {suggested}? {score:.2f}")
        figures.append(
            f"<figure>{markup.image(png.getvalue(), f'image {index}')}{caption}</figure>"
        )
    legend = f"The first {len(figures)} follow, each with its index, label, suggestion and score."
    texts = (markup.tag("p", text) for text in (heading, CAVEAT, legend))
    write_atomically(path, markup.document("cifar_lab audit", [*texts, "".join(figures)]))
