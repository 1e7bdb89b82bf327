"""Tables of text, as scripts and spreadsheets save them."""

import csv
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cifar_lab.data.readers.names import plain_name
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")
_MAX_BYTES = 500_000_000


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]
    """Without the empty ones, and with the heading if there is one."""

    def column(self, names: Sequence[str]) -> int | None:
        """The first of these that the first row has."""
        heading = [plain_name(cell).replace(" ", "_") for cell in self.rows[0].cells]
        return next((heading.index(name) for name in names if name in heading), None)

    def cell(self, row: Row, column: int, what: str) -> str:
        if column >= len(row.cells) or not row.cells[column]:
            raise self.fault(row, f"has no {what}. Fill it in, or remove the row")
        return row.cells[column]

    def fault(self, row: Row, text: str) -> CifarLabError:
        return CifarLabError(f"Row {row.line} of {self.path} {text}.")


def read_table(path: Path) -> Table:
    try:
        with reading(path):
            if path.stat().st_size > _MAX_BYTES:
                raise CifarLabError(f"{path} is over the limit of 500 MB for a table.")
            lines = path.read_text("utf-8-sig").split("\n")
        first = next((line.strip() for line in lines if line.strip()), "")
        separator = max(",;\t", key=first.count)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except UnicodeError:
        raise CifarLabError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise CifarLabError(f"Row {reader.line_num} of {path} is not CSV: {error}.") from None
    if not (rows := [row for row in rows if any(row.cells)]):
        raise CifarLabError(f"{path} is empty. Check the path.")
    for row in rows:
        while not row.cells[-1]:
            row.cells.pop()
    return Table(path, rows)


def whole_number(cell: str) -> int | None:
    """Also as a column of floats has it: 3.0, or NumPy's 3.000e+00."""
    try:
        number = float(cell)
    except ValueError:
        return None
    return int(number) if number.is_integer() and "_" not in cell else None


def label_name(cell: str) -> str:
    number = whole_number(cell)
    return plain_name(cell) if number is None else str(number)


def in_class_order(names: Collection[str]) -> tuple[str, ...]:
    """Names as class folders would have them, and numbers by value."""
    are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return tuple(sorted(set(names), key=int if are_numbers else str))


def numbering(classes: Sequence[str]) -> dict[str, int]:
    """Each class's number by its name, and by `label_name` of that: 7 finds a folder 007."""
    plain = {label_name(name): number for number, name in enumerate(classes)}
    return plain | {name: number for number, name in enumerate(classes)}
