"""The files of `data.subset` and `data.labels`, which name images by path or by index."""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.file_names import HELD_OUT_NAMES, is_image_name, plain_name
from cifar_lab.data.readers.arrays import arrays_in, read_labels
from cifar_lab.data.readers.class_names import are_numbers, match_classes, whole_number
from cifar_lab.data.readers.tables import FILE_COLUMNS, INDEX_COLUMNS, LABEL_COLUMNS, read_table
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading
from cifar_lab.text import plural

_COLUMNS = {
    "path": tuple(name for name in FILE_COLUMNS if name not in ("id", "image_id", "name")),
    "index": INDEX_COLUMNS,
    "content": ("content",),
    "given_label": ("given_label",),
    "label": LABEL_COLUMNS,
}
_OTHER_FORMATS = (
    ".pt", ".pth", ".pkl", ".pickle", ".safetensors", ".mat", ".h5", ".parquet", ".xlsx", ".xls",
    ".ods",
)  # fmt: skip
_ACCEPTED = {
    "index": "data.subset takes paths or indices",
    "label": "data.labels takes one class for each image, and no soft labels",
}
_FORMATS = "as a CSV or text file, a JSON list, or a .npy array"
_ELSEWHERE = -1
"""The row of an image that the data has, but not for training."""


class Entry(NamedTuple):
    place: str
    cells: dict[str, str]
    """By the keys of `_COLUMNS`."""


def content_mark(digest: int) -> str:
    """For a column `content`. With its letter, no spreadsheet takes it for a number."""
    return f"c{digest >> 16:012x}"


def read_subset(path: Path, dataset: Dataset, config: DataConfig) -> tuple[NDArray[np.int64], str]:
    """Rows of `dataset.train`, and a remark for the plan."""
    rows, remark = _rows(_entries(path, "index", dataset, config), dataset, config)
    return rows[rows != _ELSEWHERE], remark


def read_new_labels(
    path: Path, dataset: Dataset, config: DataConfig
) -> tuple[NDArray[np.int64], str]:
    """For the rows of `dataset.train`, and a remark for the plan."""
    entries = _entries(path, "label", dataset, config)
    classes, train = dataset.classes, dataset.train
    values, given = [entry.cells["label"] for entry in entries], np.empty(len(entries), np.int64)
    numbers = range(0 if are_numbers(classes) else len(classes))
    for number, label in enumerate(match_classes(values, classes)):
        place, value = entries[number].place, values[number]
        if label is None and ((label := whole_number(value)) is None or label not in numbers):
            raise CifarLabError(
                f"{place} has the label {value}, which is not one of the {len(classes)} classes. "
                f"Give a name, such as {classes[0]}, or a number from 0; {_ACCEPTED['label']}."
            )
        given[number] = label
    if entries[0].cells.keys() & {"path", "index"}:
        (rows, remark), labels = _rows(entries, dataset, config), train.labels.copy()
        labels[rows[rows != _ELSEWHERE]] = given[rows != _ELSEWHERE]
        return labels, remark
    if len(given) == dataset.source_count and dataset.file_rows is not None:
        return given[dataset.file_rows[train.index]], ""
    if len(given) != (count := _count(dataset, config)):
        raise CifarLabError(
            f"{path} has {len(given):,} labels, and the data has {count:,} training images. "
            "Give one for each, or add a column called path or index."
        )
    return given[train.index], ""


def _count(dataset: Dataset, config: DataConfig) -> int:
    """How many indices there are. For a stored run, they count all images of the files."""
    return dataset.source_count if config.rules == 2 else len(dataset.train)


def _rows(
    entries: list[Entry], dataset: Dataset, config: DataConfig
) -> tuple[NDArray[np.int64], str]:
    """Each entry's row of `dataset.train`."""
    by_path, remarks = "path" in entries[0].cells, []
    found = _by_path(entries, dataset) if by_path else _by_index(entries, dataset, config)
    rows, earlier = [], dict[int, Entry]()
    for entry, row in zip(entries, found, strict=True):
        if row != _ELSEWHERE and earlier.setdefault(row, entry) is not entry:
            what = "path" if by_path else "index"
            raise CifarLabError(
                f"{entry.place} has the {what} {entry.cells[what]} again. List each image once."
            )
        rows.append(row)
    if others := rows.count(_ELSEWHERE):
        remarks.append(f"{plural(others, 'more image')} in the test set or unreadable")
    if not by_path and dataset.file_rows is not None:
        remarks.append(_how_indices_count(dataset))
    return np.array(rows, np.int64), f" ({'; '.join(remarks)})" if remarks else ""


def _how_indices_count(dataset: Dataset) -> str:
    return (
        f"indices count the {len(dataset.train):,} images of load_dataset().train, and not the "
        f"{dataset.source_count:,} of the files"
    )


def _by_index(entries: list[Entry], dataset: Dataset, config: DataConfig) -> Iterator[int]:
    """The columns that an audit adds tell whether an index still means the same image."""
    train, count = dataset.train, _count(dataset, config)
    row_of = dict(zip(train.index.tolist(), range(len(train)), strict=True))
    unlisted = defaultdict(list)
    if "content" in entries[0].cells:
        for row, digest in enumerate([*train.contents.tolist(), *dataset.test.contents.tolist()]):
            unlisted[content_mark(digest)].append(row if row < len(train) else _ELSEWHERE)
    given = [cells["given_label"] for _, cells in entries if "given_label" in cells]
    labels = dict(enumerate(match_classes(given, dataset.classes)))
    for number, (place, cells) in enumerate(entries):
        index = whole_number(cells["index"])
        row = row_of.get(-1 if index is None else index, _ELSEWHERE)
        if "content" in cells:
            if not (copies := unlisted[cells["content"]]):
                raise CifarLabError(
                    f"{place} has the index {index}, which means another image now, and its own "
                    "is gone or listed already. Remove the row, or audit the data again."
                )
            copies.remove(row := row if row in copies else copies[0])
        elif index is None or not 0 <= index < count:
            why = "" if dataset.file_rows is None else f": {_how_indices_count(dataset)}"
            raise CifarLabError(
                f"{place} has the index {cells['index']}. Give a whole number from 0 to "
                f"{count - 1:,}{why}."
            )
        elif number in labels and labels[number] != train.labels[row]:
            raise CifarLabError(
                f"{place} has the given_label {given[number]}, and training image {index} has the "
                f"label {dataset.classes[train.labels[row]]}, so the index means another image "
                "now. Audit the data again, or remove that column if the indices are right."
            )
        yield row


def _by_path(entries: list[Entry], dataset: Dataset) -> Iterator[int]:
    """A path may start above the data's root, where the data lay before, or below it."""
    files = [
        name
        for part in (dataset.train, dataset.test)
        for name in (() if part.names is None else part.names.tolist())
    ]
    names, whole, tails = [*map(os.fsdecode, files)], defaultdict(list), defaultdict(list)
    for row, file in enumerate(files):
        # A list is UTF-8 in any locale, and an audit writes a name as its locale reads it.
        for parts in map(_parts, {names[row], file.decode(errors="surrogateescape")}):
            whole[parts].append(row)
            if row < len(dataset.train) or dataset.is_divided:
                for start in range(1, len(parts)):
                    tails[parts[start:]].append(row)
    # The folders beside `train` have other images under the same names.
    others = HELD_OUT_NAMES if dataset.train.root_name == "train" else ()
    for place, cells in entries:
        parts = _parts(path := cells["path"])
        ends = (parts[n + 1 :] for n, above in enumerate(parts) if above not in others)
        rows = whole.get(parts) or tails.get(parts) or next(filter(None, map(whole.get, ends)), [])
        if not rows:
            raise CifarLabError(
                f"{place} names {path}, which {dataset.origin} does not hold, or not as a readable "
                "image. Mend the path, or remove the row."
            )
        if len(rows) > 1:  # perhaps they differ in letter case
            exact = [
                row for row in rows if _written(f"/{path}").endswith(_written(f"/{names[row]}"))
            ]
            if len(exact) != 1:
                raise CifarLabError(
                    f"{place} may mean {names[rows[0]]} or {names[rows[1]]}. Give the whole path."
                )
            rows = exact
        yield rows[0] if rows[0] < len(dataset.train) else _ELSEWHERE


def _written(path: str) -> str:
    """As `write_csv` spells a name that is not UTF-8, and with Windows's slashes turned."""
    text = path.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", text).replace("\\", "/")


def _parts(path: str) -> tuple[str, ...]:
    return tuple(plain_name(part) for part in _written(path).split("/") if part not in ("", "."))


def _entries(path: Path, what: str, dataset: Dataset, config: DataConfig) -> list[Entry]:
    """`what` is `index` or `label`, which a file with one column and no heading lists."""
    accepted = f"{_ACCEPTED[what]}, {_FORMATS}"
    if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
        raise CifarLabError(f"{path} is a {suffix} file, and {accepted}. Save it as one of those.")
    if suffix in (".npy", ".npz", ".json"):
        values = _values(path, accepted)
        key = "path" if what == "index" and values and is_image_name(values[0]) else what
        entries = [Entry(f"Row {n} of {path}", {key: value}) for n, value in enumerate(values)]
    else:
        entries = _table_entries(path, what, accepted, dataset, config)
    if not entries:
        raise CifarLabError(f"{path} has no rows, or only a heading. Fill it in, or leave it out.")
    if "path" in entries[0].cells and dataset.train.names is None:
        raise CifarLabError(f"{path} has paths, and this data has no image files. Give indices.")
    return entries


def _table_entries(
    path: Path, what: str, accepted: str, dataset: Dataset, config: DataConfig
) -> list[Entry]:
    table = read_table(path)
    first, rows = table.rows[0], table.rows[1:]
    columns = {key: n for key, names in _COLUMNS.items() if (n := table.column(names)) is not None}
    if "index" in columns and (dataset.train.names is None or config.rules == 2):
        columns.pop("path", None)
    if "path" in columns or config.rules == 2:
        columns = {k: n for k, n in columns.items() if k not in ("content", "given_label")}
    if "path" in columns:
        columns.pop("index", None)
    if what == "index":
        columns.pop("label", None)
    if not columns:
        keys = ["path", "label"] if is_image_name(first.cells[0]) else [what]
        columns, rows = {key: n for n, key in enumerate(keys[: 2 - (what == "index")])}, table.rows
        if wide := next((row for row in rows if len(row.cells) > len(columns)), None):
            raise table.fault(
                wide, f"has several values. Give one a row, or head a column {what}; {accepted}"
            )
    elif what == "label" and "label" not in columns:
        raise CifarLabError(
            f"{path} has no column called label. To take an audit's suggestions, rename "
            "suggested_label to label."
        )
    elif len(first.cells) > 1 and not columns.keys() & {"path", "index"}:
        raise CifarLabError(
            f"{path} has several columns. Give it one called index or path, or keep the "
            f"{what} column alone."
        )
    elif wide := next((row for row in rows if len(row.cells) > len(first.cells) == 1), None):
        raise table.fault(wide, "has more values than the heading. Quote a name with a comma")
    return [
        Entry(f"Row {row.line} of {path}", {k: table.cell(row, n, k) for k, n in columns.items()})
        for row in rows
    ]


def _values(path: Path, accepted: str) -> list[str]:
    if path.suffix.lower() != ".json":
        arrays = arrays_in(path)
        if len(arrays) != 1 or not arrays[0].shape or arrays[0].dtype == bool:
            raise CifarLabError(f"{path} must hold one array of numbers or names, and no mask.")
        try:
            return read_labels(arrays[0])
        except CifarLabError as error:
            raise CifarLabError(f"{error} {accepted}.") from None
    try:
        with reading(path):
            values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CifarLabError(f"{path} is not JSON: {error}.") from None
    if not isinstance(values, list):
        raise CifarLabError(f"{path} must hold one list.")
    return list(map(str, values))
