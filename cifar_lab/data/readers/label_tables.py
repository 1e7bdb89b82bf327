"""The images that a table names, each with its label."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cifar_lab.data.readers.names import is_image_name, plain_name
from cifar_lab.data.readers.source import HELD_OUT_NAMES, Options
from cifar_lab.data.readers.tables import (
    FILE_COLUMNS,
    LABEL_COLUMNS,
    MISSING,
    Row,
    Table,
    class_names,
    label_name,
    read_table,
    whole_number,
)

TINY_IMAGENET_TABLE = "val_annotations.txt"
_ROBOFLOW_TABLE = "_classes.csv"
_ELSEWHERE = re.compile(r"/|\w+:/")  # a whole path or an address, from another machine
_UPLOADED = re.compile("^[0-9a-f]{8}-")  # what Label Studio puts before a file's name


class Labelled(NamedTuple):
    path: Path
    label: str
    place: str
    """What gave it the label, for messages."""


def is_table_name(path: Path) -> bool:
    name = plain_name(path.name)
    is_table = name.endswith((".csv", ".tsv")) or name == TINY_IMAGENET_TABLE
    return is_table and "submission" not in name  # Kaggle's sample, whose labels mean nothing


def is_metadata_name(path: Path) -> bool:
    """Hugging Face's name for the table of an image folder."""
    return plain_name(path.name) in ("metadata.csv", "metadata.jsonl")


def has_labels(path: Path) -> bool:
    """A competition's table of test images has one column."""
    return any(len(row.cells) > 1 for row in read_table(path).rows)


def heads_labels(path: Path) -> bool:
    """Whether headings name the files and the labels, and any label is filled in."""
    table = read_table(path)
    if (column := table.column(LABEL_COLUMNS)) is None or table.column(FILE_COLUMNS) is None:
        return False
    return any(not _is_missing(x) for row in table.rows[1:] for x in row.cells[column:][:1])


def labelled_by(
    path: Path, images: Sequence[Path], split_of: Callable[[Path], str], options: Options
) -> dict[str, list[Labelled]]:
    """By split: `split_of` the image, unless the table has a `split` column."""
    table = read_table(path)
    file_column, label_column, rows = _columns(table, options)
    split_column, find = table.column(["split"]), _finder(path.parent, images)
    found: list[tuple[str, Labelled]] = []
    seen: dict[Path, Row] = {}
    for row in rows:
        if not (matches := find(named := table.cell(row, file_column, "file"))):
            raise table.fault(row, f"names {named}, which is missing. Add it, or remove the row")
        if len(matches) > 1:
            raise table.fault(row, f"may mean {matches[0]} or {matches[1]}. Give the whole path")
        if (first := seen.setdefault(image := matches[0], row)) is not row:
            raise table.fault(row, f"names {named}, as row {first.line} does. Keep one of them")
        own = split_of(image)
        if split_column is not None:
            own = plain_name(table.cell(row, split_column, "split"))
        if own not in ("train", *HELD_OUT_NAMES):
            raise table.fault(row, f"has the split {own}. Use train, val or test")
        label = _label(table, row, label_column, options)
        found.append((own, Labelled(image, label, f"Row {row.line} of {path}")))
    places: dict[str, str] = {}
    for _, labelled in found:
        places.setdefault(labelled.label, labelled.place)
    names, by_split = class_names(places, options), defaultdict(list)
    for own, (image, label, place) in found:
        by_split[own].append(Labelled(image, names[label], place))
    return by_split


def _columns(table: Table, options: Options) -> tuple[int, int | None, list[Row]]:
    """The column of the labels is None where each class has a column of 0 and 1."""
    first, name = table.rows[0].cells, plain_name(table.path.name)
    files, labels = table.column(FILE_COLUMNS), table.column(LABEL_COLUMNS)
    may_be_one_hot = labels is None or (name == _ROBOFLOW_TABLE and options.rules > 2)
    if files is not None and may_be_one_hot and len(first) > 2:
        marks = {x for row in table.rows[1:] for x in (*row.cells[:files], *row.cells[files + 1 :])}
        if set(map(whole_number, marks)) == {0, 1}:
            return files, None, table.rows[1:]
    if files is not None and labels is not None:
        return files, labels, table.rows[1:]
    lacks_labels = table.column(["split"]) is not None and options.rules > 2
    if lacks_labels or (len(first) != 2 and name != TINY_IMAGENET_TABLE):
        raise table.fault(
            table.rows[0],
            "needs a heading called file and one called label, or two columns alone. Separate "
            "them by commas, semicolons or tabs, and remove any rows above the headings",
        )
    files = 1 if files == 1 or labels == 0 or is_image_name(first[-1]) else 0
    has_heading = not (is_image_name(first[files]) or any(map(str.isdigit, first[files])))
    return files, 1 - files, table.rows[has_heading:]


def _label(table: Table, row: Row, column: int | None, options: Options) -> str:
    heading = table.rows[0].cells
    if column is None:
        cells = enumerate(zip(heading, row.cells, strict=False))
        files = table.column(FILE_COLUMNS)
        marked = [name for at, (name, mark) in cells if at != files and whole_number(mark)]
        if len(marked) != 1 or marked == ["Unlabeled"]:  # Roboflow's word for none
            what = ", ".join(marked) or "no class"
            raise table.fault(row, f"marks {what}. Mark one class, or remove the row")
        return marked[0]
    label = table.cell(row, column, "label")
    if options.rules == 2:
        return row.cells[column]
    if _is_missing(label):
        raise table.fault(
            row,
            f"has the label {label}, which stands for a missing one. Label it or remove the row, "
            "or if that is a class, spell it another way",
        )
    if re.fullmatch(r"\[.*\]|\{.+\}", label):
        raise table.fault(row, f"has the list {label} as its label. Give it one label")
    if column == len(heading) - 1 and len(row.cells) > len(heading):
        raise table.fault(row, "has more cells than the first row. Put its label in quotes")
    return label


def _is_missing(label: str) -> bool:
    return label in MISSING or (label.startswith("-") and (whole_number(label) or 0) < 0)


def _finder(folder: Path, images: Sequence[Path]) -> Callable[[str], list[Path]]:
    """A table may give a file's name with or without its ending, and with some of its folders."""
    exact = {str(path): path for path in images}
    by_name: dict[str, list[Path]] = defaultdict(list)
    for path in images:
        folders = [plain_name(part) for part in path.parts[-3:-1]]
        for start in range(len(folders) + 1):
            for name in (path.name, path.stem):
                by_name["/".join([*folders[start:], plain_name(name)])].append(path)

    def find(named: str) -> list[Path]:
        named = named.replace("\\", "/").removeprefix("./")
        if path := exact.get(f"{folder}{os.sep}{named}"):
            return [path]
        parts = plain_name(named).split("/")
        names = ["/".join(parts[-3:]), label_name(named)]
        if _ELSEWHERE.match(named):
            decoded = plain_name(unquote(named.split("?d=")[-1])).split("/")
            names += ["/".join(x[-count:]) for count in (3, 2, 1) for x in (parts, decoded)]
            names.append(_UPLOADED.sub("", names[-1]))
        return next(filter(None, map(by_name.get, names)), [])

    return find
