"""Tables as scripts and spreadsheets save them, and the labelled images that a table names."""

import csv
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from cifar_lab.data.file_names import HELD_OUT_NAMES, is_image_name, plain_name
from cifar_lab.data.readers import Options
from cifar_lab.data.readers.class_names import exact_number, is_missing, label_name, whole_number
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.files import as_cell, reading

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "choice")
INDEX_COLUMNS = ("index", "indices", "idx")
FILE_COLUMNS = (
    "path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path",
    "image_name", "image_file_name", "image_id", "img", "id", "name",
)  # fmt: skip
_HEADINGS = {*LABEL_COLUMNS, *INDEX_COLUMNS, *FILE_COLUMNS}
_MAX_BYTES = 500_000_000
_TOP = 30  # lines, among which the heading is
_TINY_IMAGENET_TABLE = "val_annotations.txt"
_ROBOFLOW_TABLE = "_classes.csv"
_ELSEWHERE = re.compile(r"/|\w+:/")  # a whole path or an address, from another machine
_UPLOADED = re.compile("^[0-9a-f]{8}-")  # what Label Studio puts before a file's name


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]
    """Without the empty ones and the titles, and with the heading if there is one."""

    def column(self, names: Sequence[str]) -> int | None:
        """The first of these that the first row has."""
        heading = _headings(self.rows[0])
        return next((heading.index(name) for name in names if name in heading), None)

    def cell(self, row: Row, column: int, what: str) -> str:
        """Without the apostrophe by which our own tables guard text such as `-1`."""
        if column >= len(row.cells) or not (text := row.cells[column]):
            raise self.fault(row, f"has no {what}. Fill it in, or remove the row")
        return text[1:] if as_cell(text[1:]) == text else text

    def fault(self, row: Row, text: str) -> CifarLabError:
        return CifarLabError(f"Row {row.line} of {self.path} {text}.")


class Labelled(NamedTuple):
    path: Path
    label: str
    place: str
    """What gave it the label, for messages."""


def read_table(path: Path) -> Table:
    """Text with commas, semicolons or tabs, or the records of a `.jsonl` or `.parquet` file."""
    with reading(path):
        if path.stat().st_size > _MAX_BYTES:
            raise CifarLabError(f"{path} is over the limit of 500 MB for a table.")
    parse = {".jsonl": _json_rows, ".parquet": _parquet_rows}.get(path.suffix.lower(), _csv_rows)
    if not (rows := [row for row in parse(path) if any(row.cells)]):
        raise CifarLabError(f"{path} is empty. Check the path.")
    for row in rows:
        while not row.cells[-1]:
            row.cells.pop()
    return Table(path, rows[_count_titles(rows) :])


def labelled_by(
    path: Path, images: Sequence[Path], split_of: Callable[[Path], str], options: Options
) -> dict[str, list[Labelled]]:
    """By split: `split_of` the image, or what a `split` column says. Labels are as written."""
    table = read_table(path)
    file_column, label_column, rows = _columns(table, options)
    if not rows and options.rules > 2:
        raise CifarLabError(f"{path} has only a heading. Add a row for each image, or remove it.")
    split_column, find = table.column(["split"]), _finder(path.parent, images)
    by_split = defaultdict(list)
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
        by_split[own].append(Labelled(image, label, f"Row {row.line} of {path}"))
    return by_split


def is_table_name(path: Path) -> bool:
    name = plain_name(path.name)
    is_table = name.endswith((".csv", ".tsv")) or name == _TINY_IMAGENET_TABLE
    return is_table and "submission" not in name  # Kaggle's sample, whose labels mean nothing


def is_metadata_name(path: Path) -> bool:
    """Hugging Face's name for the table of an image folder."""
    return plain_name(path.name) in ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def has_several_columns(path: Path) -> bool:
    """A competition's table of test images has only one, and so no labels."""
    return any(len(row.cells) > 1 for row in read_table(path).rows)


def heads_labels(path: Path) -> bool:
    """Whether headings name the files and the labels, and any label is filled in."""
    table = read_table(path)
    if (column := table.column(LABEL_COLUMNS)) is None or table.column(FILE_COLUMNS) is None:
        return False
    return any(not _is_no_label(x) for row in table.rows[1:] for x in row.cells[column:][:1])


def possible_labels(path: Path, classes: Collection[str]) -> str | None:
    """The heading of a column with few values, unless some column names one of these classes."""
    heading, *rows = (row.cells for row in read_table(path).rows)
    columns = [set(map(label_name, cells)) for cells in itertools.zip_longest(*rows, fillvalue="")]
    if any(values.intersection(classes) for values in columns):
        return None
    few = (name for name, x in zip(heading, columns, strict=False) if 1 < len(x) <= len(rows) / 2)
    return next((name for name in few if plain_name(name) != "split"), None)


def _lines(path: Path) -> list[str]:
    try:
        with reading(path), path.open(encoding="utf-8-sig") as file:
            lines = file.readlines() or [""]
        if any("\0" in line for line in lines):  # UTF-16 without its mark
            raise UnicodeError
    except UnicodeError:
        raise CifarLabError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    return lines


def _csv_rows(path: Path) -> list[Row]:
    lines = _lines(path)
    top = list(itertools.islice(filter(None, map(str.strip, lines)), _TOP)) or [""]
    separator = max(",;\t", key=lambda mark: (sum(mark in x for x in top), top[0].count(mark)))
    if hint := re.fullmatch(r'"?sep=([^"])"?[,;\s]*', lines[0], re.IGNORECASE):  # for Excel
        separator, lines[0] = hint[1], ""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise CifarLabError(f"Row {reader.line_num} of {path} is not CSV: {error}.") from None


def _json_rows(path: Path) -> list[Row]:
    records = {}
    for number, line in enumerate(_lines(path), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise CifarLabError(f"Row {number} of {path} is not a JSON object. Mend it.") from None
    return _as_rows(records)


def _parquet_rows(path: Path) -> list[Row]:
    require_extra("parquet", f"Reading {path}", "pyarrow")
    from pyarrow import ArrowException, parquet

    try:
        return _as_rows(dict(enumerate(parquet.read_table(path).to_pylist(), 1)))
    except (ArrowException, OSError) as error:
        raise CifarLabError(f"Cannot read {path}: {error}. Get a fresh copy.") from error


def _as_rows(records: dict[int, dict[str, Any]]) -> list[Row]:
    """The keys become the heading."""
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    return [Row(0, keys)] + [
        Row(number, ["" if (x := record.get(key)) is None else str(x).strip() for key in keys])
        for number, record in records.items()
    ]


def _count_titles(rows: list[Row]) -> int:
    """The rows above the heading. One that starts with a number or names an image is data."""

    def is_text(row: Row) -> bool:
        return exact_number(row.cells[0]) is None and not any(map(is_image_name, row.cells))

    top = list(itertools.takewhile(is_text, rows[:_TOP]))
    is_wide = any(len(row.cells) > 1 for row in rows[len(top) :] or rows[-1:])
    for count, names in enumerate(map(_headings, top)):
        is_lone_heading = not is_wide and names[0] in ("label", "file", "path", *INDEX_COLUMNS)
        if is_lone_heading or len(_HEADINGS.intersection(names)) > 1:
            return count
    narrow = itertools.takewhile(lambda row: len(row.cells) == 1, top)
    return len(list(narrow)) if is_wide else 0


def _headings(row: Row) -> list[str]:
    return [plain_name(cell.removeprefix("#")).replace(" ", "_") for cell in row.cells]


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
    if lacks_labels or (len(first) != 2 and name != _TINY_IMAGENET_TABLE):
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
    if _is_no_label(label):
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


def _is_no_label(label: str) -> bool:
    return is_missing(label) or (label.startswith("-") and (whole_number(label) or 0) < 0)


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
