"""Tables as scripts and spreadsheets save them, and the one rule for the names of classes."""

import csv
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from cifar_lab.data.dataset import official_name
from cifar_lab.data.readers.names import is_image_name, plain_name
from cifar_lab.data.readers.source import Options
from cifar_lab.errors import CifarLabError
from cifar_lab.files import as_cell, reading

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "choice")
INDEX_COLUMNS = ("index", "indices", "idx")
FILE_COLUMNS = (
    "path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path",
    "image_name", "image_id", "img", "id", "name",
)  # fmt: skip
MISSING = frozenset((
    "", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N", "#N/A", "#NA",
    "#NULL!", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#DIV/0!",
))  # fmt: skip
"""What R, pandas, databases and spreadsheets write where they have no value."""
_HEADINGS = {*LABEL_COLUMNS, *INDEX_COLUMNS, *FILE_COLUMNS}
_NUMBER = re.compile(r"[+-]?\d{1,99}(\.\d*)?([eE][+-]\d\d?)?", re.ASCII)  # 1E3 is a name
_MAX_BYTES = 500_000_000
_TOP = 30  # lines, among which the heading is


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


def read_table(path: Path) -> Table:
    """Text with commas, semicolons or tabs, or a `.jsonl` file with a record on each line."""
    try:
        with reading(path):
            if path.stat().st_size > _MAX_BYTES:
                raise CifarLabError(f"{path} is over the limit of 500 MB for a table.")
            text = path.read_text("utf-8-sig")
        if "\0" in text:  # UTF-16 without its mark
            raise UnicodeError
    except UnicodeError:
        raise CifarLabError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    parse = _json_rows if path.suffix.lower() == ".jsonl" else _csv_rows
    if not (rows := [row for row in parse(text.split("\n"), path) if any(row.cells)]):
        raise CifarLabError(f"{path} is empty. Check the path.")
    for row in rows:
        while not row.cells[-1]:
            row.cells.pop()
    return Table(path, rows[_count_titles(rows) :])


def _csv_rows(lines: list[str], path: Path) -> list[Row]:
    top = list(itertools.islice(filter(None, map(str.strip, lines)), _TOP)) or [""]
    separator = max(",;\t", key=lambda mark: (sum(mark in x for x in top), top[0].count(mark)))
    if hint := re.fullmatch(r'"?sep=([^"])"?[,;\s]*', lines[0], re.IGNORECASE):  # for Excel
        separator, lines[0] = hint[1], ""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise CifarLabError(f"Row {reader.line_num} of {path} is not CSV: {error}.") from None


def _json_rows(lines: list[str], path: Path) -> Iterator[Row]:
    records = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError):
            raise CifarLabError(f"Row {number} of {path} is not a JSON object. Mend it.") from None
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    yield Row(0, keys)
    for number, record in records.items():
        yield Row(
            number, ["" if (x := record.get(key)) is None else str(x).strip() for key in keys]
        )


def _count_titles(rows: list[Row]) -> int:
    """The rows above the heading. One that starts with a number or names an image is data."""

    def is_text(row: Row) -> bool:
        return _number(row.cells[0]) is None and not any(map(is_image_name, row.cells))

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


def _number(text: str) -> Decimal | None:
    """A float would round 20240101000000001."""
    return Decimal(text) if _NUMBER.fullmatch(text := text.strip()) else None


def whole_number(cell: str) -> int | None:
    """Also as a column of floats has it: 3.0, or NumPy's 3.000e+00."""
    number = _number(cell)
    return None if number is None or number != int(number) else int(number)


def label_name(cell: str) -> str:
    """What is left of a name without its letter case and the spelling of its number."""
    number = whole_number(cell)
    return plain_name(cell) if number is None else str(number)


def class_names(
    places: Mapping[str, object], options: Options, are_folders: bool = False
) -> dict[str, str]:
    """The class's name for each label of one table, array or folder, given with its place.

    Names are in lower case, and a column of floats has whole numbers. Two labels become one class
    only by `data.letter_case=ignore`.
    """
    if options.rules == 2:
        return {x: plain_name(x) if are_folders else _former_name(x) for x in places}
    keeps_case = options.letter_case == "keep" or options.test_only  # the model's classes decide
    are_whole = all(whole_number(label) is not None for label in places)
    names, firsts = {}, dict[str, str]()
    for label, place in places.items():
        text = _as_written(label)
        first = firsts.setdefault(label_name(text if keeps_case else _look(text)), label)
        if plain_name(first) != plain_name(text):
            raise CifarLabError(
                f"{places[first]} has the label {first}, and {place} has {label}, which "
                "looks alike or is the same number. Spell them alike, or give one another name."
            )
        if _as_written(first) != text and not (keeps_case or options.letter_case):
            raise CifarLabError(
                f"The labels {first} ({places[first]}) and {label} ({place}) differ only in case. "
                "Set data.letter_case=keep for two classes, or data.letter_case=ignore for one."
            )
        text = label_name(text) if are_whole and not text.isdecimal() else text
        names[label] = text if keeps_case else plain_name(text)
    return names


def listed_classes(names: Sequence[str], options: Options) -> tuple[str, ...]:
    """For data that lists its classes. Each entry is one, so `A` and `a` keep their case."""
    plain = tuple(map(plain_name, names))
    keeps_case = options.letter_case == "keep" or options.test_only or len({*plain}) < len(plain)
    return tuple(map(_as_written, names)) if keeps_case and options.rules > 2 else plain


def _as_written(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _look(name: str) -> str:
    """Without what tells a slip of the hand from its name: wide letters, a stop, unseen marks."""
    seen = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return " ".join(seen.rstrip(".").split()) or name


def _former_name(label: str) -> str:
    """Stored runs read a label as a float where they could."""
    try:
        number = float(label)
    except ValueError:
        return plain_name(label)
    return str(int(number)) if number.is_integer() and "_" not in label else plain_name(label)


def are_numbers(names: Collection[str]) -> bool:
    return all(name.removeprefix("-").isdecimal() for name in names)


def in_class_order(names: Collection[str]) -> tuple[str, ...]:
    """Names by their text, and numbers by their value."""
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if are_numbers(ordered) else ordered)


def numbering(classes: Sequence[str]) -> dict[str, int]:
    """Each class's number by its name, and by its `label_name` where no other class shares that."""
    plain = [label_name(name) for name in classes]
    counts = Counter(plain)
    loose = {name: number for number, name in enumerate(plain) if counts[name] == 1}
    return loose | {name: number for number, name in enumerate(classes)}


def class_numbers(
    labels: Collection[str], classes: Sequence[str], options: Options
) -> dict[str, int]:
    """For those of a data set's labels that are among its classes, in any spelling."""
    distinct = list(set(labels))
    is_strict = options.letter_case == "keep" and not options.test_only
    return {
        label: number
        for label, number in zip(distinct, match_classes(distinct, classes), strict=True)
        if number is not None
        and not (is_strict and classes[number] != label and whole_number(label) is None)
    }


def match_classes(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """The place of each name among `classes`, or None.

    A name finds itself, or else the only class that differs from it in letter case or in how a
    number is spelled: `Cat` finds `cat`, and `7` finds `007`.
    """
    if tuple(names) == tuple(classes):  # a list of classes may have a name twice
        return list(range(len(names)))
    classes = [official_name(name) for name in classes]
    counts, known = Counter(map(label_name, classes)), numbering(classes)
    found = {}
    for name in set(names):
        own = official_name(_as_written(name))
        is_alone = counts[plain := label_name(own)] == 1
        found[name] = known.get(plain if is_alone else own)
    return [found[name] for name in names]
