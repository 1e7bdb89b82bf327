"""Files of indices and of labels, which go by the order of the data's own files."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cifar_lab.data.dataset import Dataset
from cifar_lab.data.readers.arrays import read_labels
from cifar_lab.data.readers.npy import StoredArray, arrays_in
from cifar_lab.data.readers.tables import (
    LABEL_COLUMNS,
    label_name,
    numbering,
    read_table,
    whole_number,
)
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading

_INDEX_COLUMNS = ("index", "indices", "idx")
Entry = tuple[str, str]
"""A value, and the words for its place."""


def read_indices(path: Path, count: int) -> NDArray[np.int64]:
    """`count` is the number of images that they may name."""
    entries, _ = _columns(path, _INDEX_COLUMNS)
    return _indices(entries, count)


def read_new_labels(path: Path, dataset: Dataset) -> NDArray[np.int64]:
    """For the rows of `dataset.train`: a label for every image, or for those with an `index`."""
    entries, listed = _columns(path, LABEL_COLUMNS)
    count, classes = dataset.source_count, dataset.classes
    if listed is None and len(entries) != count:
        raise CifarLabError(
            f"{path} has {len(entries):,} labels, and the data has {count:,} training images. "
            "Give one for each, or add a column called index."
        )
    known = numbering(classes)
    if not all(map(str.isdecimal, classes)):
        known = {str(label): label for label in range(len(classes))} | known
    labels = np.zeros(count, np.int64)
    labels[dataset.train.index] = dataset.train.labels
    indices = range(count) if listed is None else _indices(listed, count)
    for index, (value, place) in zip(indices, entries, strict=True):
        if (label := known.get(label_name(value))) is None:
            raise CifarLabError(
                f"{place} has the label {value}, which is not one of the {len(classes)} classes. "
                f"Give a name, such as {classes[0]}, or a number from 0."
            )
        labels[index] = label
    return labels[dataset.train.index]


def _indices(entries: list[Entry], count: int) -> NDArray[np.int64]:
    seen: dict[int, None] = {}
    for value, place in entries:
        if (index := whole_number(value)) is None or not 0 <= index < count:
            raise CifarLabError(
                f"{place} has the index {value}. Give a whole number from 0 to {count - 1:,}."
            )
        if index in seen:
            raise CifarLabError(f"{place} has the index {value} again. List each once.")
        seen[index] = None
    return np.array(list(seen), np.int64)


def _columns(path: Path, names: tuple[str, ...]) -> tuple[list[Entry], list[Entry] | None]:
    """The column of one of these names, or the only one; and the column of indices, if any."""
    if path.suffix.lower() in (".npy", ".npz", ".json"):
        return [(value, f"Row {row} of {path}") for row, value in enumerate(_values(path))], None
    table = read_table(path)
    wanted, indices = table.column(names), table.column(_INDEX_COLUMNS)
    rows = table.rows if wanted is None else table.rows[1:]
    if wanted is None and (wide := next((row for row in rows if len(row.cells) > 1), None)):
        raise table.fault(wide, f"has several values. Give one a row, or head a column {names[0]}")

    if indices is None and len(table.rows[0].cells) > 1:
        raise CifarLabError(
            f"{path} has several columns. Give it one called index, with each image's position in "
            "the data's files from 0, or keep the labels alone."
        )

    def entries(column: int, what: str) -> Iterator[Entry]:
        return ((table.cell(row, column, what), f"Row {row.line} of {path}") for row in rows)

    listed = None if indices is None or wanted is None else list(entries(indices, "index"))
    return list(entries(wanted or 0, names[0])), listed


def _values(path: Path) -> list[str]:
    if path.suffix.lower() != ".json":
        arrays: list[StoredArray] = arrays_in(path)
        if len(arrays) != 1 or not arrays[0].shape or arrays[0].dtype == bool:
            raise CifarLabError(f"{path} must hold one array of numbers or names, and no mask.")
        return read_labels(arrays[0])
    try:
        with reading(path):
            values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CifarLabError(f"{path} is not JSON: {error}.") from None
    if not isinstance(values, list):
        raise CifarLabError(f"{path} must hold one list.")
    return list(map(str, values))
