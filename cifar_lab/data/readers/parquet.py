"""The Parquet files of Hugging Face's uoft-cs/cifar10 and uoft-cs/cifar100."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cifar_lab.data.dataset import Contents, Split, check_size
from cifar_lab.data.readers.images import decode_all
from cifar_lab.data.readers.names import entries, plain_name
from cifar_lab.errors import CifarLabError, require_extra


def parquet_files(folder: Path, split: str) -> list[Path]:
    pattern = re.compile(rf"{split}(-.*)?\.parquet")
    return [path for path in entries(folder) if pattern.fullmatch(plain_name(path.name))]


def read_parquet(folder: Path) -> Contents:
    require_extra("parquet", f"Reading the Parquet files in {folder}", "pyarrow")
    shards = {name: _complete_shards(folder, name) for name in ("train", "test")}
    rows, names = {}, {}
    for path in (*shards["train"], *shards["test"]):
        with _opened(path) as file:
            rows[path], names[path] = file.metadata.num_rows, _class_names(file)
            if names[path] != names[shards["train"][0]]:
                raise ValueError(f"its classes differ from those of {shards['train'][0].name}")
    check_size(sum(rows.values()), folder)
    classes = names[shards["train"][0]]
    splits = []
    notices: tuple[str, ...] = ()
    for name, paths in shards.items():
        labels: list[int] = []
        count = sum(rows[path] for path in paths)
        sources = (row for path in paths for row in _rows(path, rows[path], len(classes), labels))
        images, resized = decode_all(sources, count, name)
        splits.append(Split(images, np.array(labels, np.int64)))
        notices += resized
    return Contents(splits[0], splits[1], classes, notices)


def _complete_shards(folder: Path, split: str) -> list[Path]:
    paths = parquet_files(folder, split)
    numbered = re.search(r"-of-(\d+)", paths[0].name.lower()) if paths else None
    expected = int(numbered[1]) if numbered else max(len(paths), 1)
    if len(paths) != expected:
        raise CifarLabError(
            f"{folder} has {len(paths)} {split} Parquet files, and should have {expected}. "
            "Get a complete copy."
        )
    return paths


def _rows(
    path: Path, expected: int, class_count: int, labels: list[int]
) -> Iterator[tuple[io.BytesIO, str]]:
    """Yield each row's encoded image, and append its label to `labels`."""
    with _opened(path) as file:
        columns = [_column(file, "img", "image"), _column(file, "fine_label", "label")]
        batches = file.iter_batches(1024, columns=columns)
        number = -1
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image, label = (row[column] for column in columns)
            if type(label) is not int or not 0 <= label < class_count:
                raise ValueError(f"row {number} has the label {label}, not 0 to {class_count - 1}")
            if number < expected:
                labels.append(label)
                yield io.BytesIO(image["bytes"]), f"row {number} of {path}"
        if number + 1 != expected:
            raise ValueError(f"it promises {expected} rows and holds {number + 1}")


def _column(file: Any, *names: str) -> str:
    for name in names:
        if name in file.schema_arrow.names:
            return name
    raise ValueError(f"it has no {names[-1]} column")


def _class_names(file: Any) -> tuple[str, ...]:
    column = _column(file, "fine_label", "label")
    metadata = (file.schema_arrow.metadata or {}).get(b"huggingface")
    if metadata is None:
        raise ValueError("it lacks Hugging Face's metadata, which names the classes")
    return tuple(map(plain_name, json.loads(metadata)["info"]["features"][column]["names"]))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        with path.open("rb") as stream:
            yield parquet.ParquetFile(stream, page_checksum_verification=True)
    except (ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CifarLabError(f"Cannot read {path}: {error}. Get a fresh copy.") from error
