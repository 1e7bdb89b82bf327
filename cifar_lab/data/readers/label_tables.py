"""The images that a table names, each with its label."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cifar_lab.data.readers.images import is_image_name
from cifar_lab.data.readers.names import plain_name
from cifar_lab.data.readers.source import HELD_OUT_NAMES
from cifar_lab.data.readers.tables import LABEL_COLUMNS, Row, Table, label_name, read_table
from cifar_lab.errors import CifarLabError

TINY_IMAGENET_TABLE = "val_annotations.txt"
_FILE_COLUMNS = (
    "path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path",
    "image_name", "image_id", "img", "id", "name",
)  # fmt: skip


class Labelled(NamedTuple):
    path: Path
    label: str
    place: str
    """What gave it the label, for messages."""


def is_table_name(path: Path) -> bool:
    name = plain_name(path.name)
    is_table = name.endswith((".csv", ".tsv")) or name == TINY_IMAGENET_TABLE
    return is_table and "submission" not in name  # Kaggle's sample, whose labels mean nothing


def has_labels(path: Path) -> bool:
    """A competition's table of test images has one column."""
    return any(len(row.cells) > 1 for row in read_table(path).rows)


def labelled_by(path: Path, images: Iterable[Path], split: str) -> dict[str, list[Labelled]]:
    """By split: this one, unless the table has a `split` column."""
    table, by_name = read_table(path), _by_any_name(images)
    file_column, label_column, rows = _columns(table)
    split_column = table.column(["split"])
    found: dict[str, list[Labelled]] = defaultdict(list)
    seen: dict[Path, Row] = {}
    for row in rows:
        named = table.cell(row, file_column, "file")
        parts = plain_name(named).replace("\\", "/").removeprefix("./").split("/")
        matches = by_name.get("/".join(parts[-3:])) or by_name.get(label_name(named))
        if not matches:
            raise table.fault(row, f"names {named}, which is missing. Add it, or remove the row")
        if len(matches) > 1:
            raise table.fault(row, f"may mean {matches[0]} or {matches[1]}. Give the whole path")
        if (first := seen.setdefault(matches[0], row)) is not row:
            raise table.fault(row, f"names {named}, as row {first.line} does. Keep one of them")
        label = label_name(table.cell(row, label_column, "label"))
        if label.startswith("-") and label[1:].isdecimal():
            raise table.fault(row, f"has the label {label}. Label it, or remove the row")
        own = split if split_column is None else plain_name(table.cell(row, split_column, "split"))
        if own not in ("train", *HELD_OUT_NAMES):
            raise table.fault(row, f"has the split {own}. Use train, val or test")
        found[own].append(Labelled(matches[0], label, f"Row {row.line} of {path}"))
    return found


def _columns(table: Table) -> tuple[int, int, list[Row]]:
    first = table.rows[0].cells
    files, labels = table.column(_FILE_COLUMNS), table.column(LABEL_COLUMNS)
    if files is not None and labels is not None:
        return files, labels, table.rows[1:]
    if len(first) != 2 and plain_name(table.path.name) != TINY_IMAGENET_TABLE:
        raise CifarLabError(
            f"{table.path} needs a column called file and one called label, or two columns alone. "
            "Separate them by commas, semicolons or tabs."
        )
    files = 1 if files == 1 or labels == 0 or is_image_name(Path(first[-1])) else 0
    has_heading = not (is_image_name(Path(first[files])) or any(map(str.isdigit, first[files])))
    return files, 1 - files, table.rows[has_heading:]


def _by_any_name(images: Iterable[Path]) -> dict[str, list[Path]]:
    """A table may give a file's name with or without its ending, and with some of its folders."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in images:
        folders = [plain_name(part) for part in path.parent.parts[-2:]]
        for start in range(len(folders) + 1):
            for name in (path.name, path.stem):
                found["/".join([*folders[start:], plain_name(name)])].append(path)
    return found
