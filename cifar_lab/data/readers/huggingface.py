"""Hugging Face's data sets: the hub's Parquet files, and the Arrow folders of `save_to_disk`."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.images import Encoded, ImageStack
from cifar_lab.data.readers.names import entries, plain_name
from cifar_lab.data.readers.source import HELD_OUT_NAMES, Options, Source
from cifar_lab.errors import CifarLabError, require_extra

_LABELS = ("fine_label", "labels", "label")
Shards = dict[str, list[Path]]


def find(folder: Path, options: Options) -> list[Source]:
    inside = {plain_name(path.name): path for path in entries(folder)}
    by_split = {name: _shards(inside, name) for name in ("train", *HELD_OUT_NAMES)}
    if not any(by_split.values()):
        by_split["train"] = _matching(inside, r"data-\d+-of-\d+\.arrow")
    held_out = next(filter(None, map(by_split.get, HELD_OUT_NAMES)), [])
    train = [] if options.test_only and held_out else by_split["train"]
    shards = {name: paths for name, paths in (("train", train), ("test", held_out)) if paths}
    files = [*train, *held_out]
    read = partial(cached, folder, files, partial(_read, folder, shards, options), options)
    return [Source(files[0].suffix[1:].lower(), folder, read, is_loose=not train)] if files else []


def _shards(inside: dict[str, Path], split: str) -> list[Path]:
    if "dataset_dict.json" in inside and split in inside and inside[split].is_dir():
        saved = {plain_name(path.name): path for path in entries(inside[split])}
        return _matching(saved, r"(data-\d+-of-\d+|dataset)\.arrow")
    in_its_cache = rf"(?!cache-).+-{split}(-\d+-of-\d+)?\.arrow"
    return _matching(inside, rf"{split}(-.*)?\.parquet") or _matching(inside, in_its_cache)


def _matching(inside: dict[str, Path], pattern: str) -> list[Path]:
    return [path for name, path in inside.items() if re.fullmatch(pattern, name)]


def _read(folder: Path, shards: Shards, options: Options) -> Contents:
    require_extra("parquet", f"Reading the files in {folder}", "pyarrow")
    rows: dict[Path, int] = {}
    classes: tuple[str, ...] = ()
    for split, paths in shards.items():
        _check_complete(folder, split, paths)
        for path in paths:
            with _opened(path) as (schema, batches):
                classes = classes or _class_names(schema)
                if _class_names(schema) != classes:
                    raise ValueError(f"its classes differ from those of {next(iter(rows)).name}")
                rows[path] = sum(map(len, batches([_column(schema, *_LABELS)])))
    stack = ImageStack(sum(rows.values()), options, folder)
    for split, paths in shards.items():
        sources = (row for path in paths for row in _rows(path, rows[path], len(classes)))
        stack.decode_split(sources, sum(rows[path] for path in paths), split)
    return stack.finish(classes)


def _check_complete(folder: Path, split: str, paths: list[Path]) -> None:
    numbered = re.search(r"-of-(\d+)", paths[0].name.lower())
    if numbered and int(numbered[1]) != len(paths):
        raise CifarLabError(
            f"{folder} has {len(paths)} {split} files, and should have {int(numbered[1])}. "
            "Get a complete copy."
        )


def _rows(path: Path, expected: int, class_count: int) -> Iterator[Encoded]:
    with _opened(path) as (schema, batches):
        columns = [_column(schema, "img", "image"), _column(schema, *_LABELS)]
        number = -1
        for number, row in enumerate(
            row for batch in batches(columns) for row in batch.to_pylist()
        ):
            image, label = (row[column] for column in columns)
            if type(label) is not int or not 0 <= label < class_count:
                raise ValueError(f"row {number} has the label {label}, not 0 to {class_count - 1}")
            if number < expected:
                yield io.BytesIO(image["bytes"]), f"row {number} of {path}", label
        if number + 1 != expected:
            raise ValueError(f"it has {expected} labels and {number + 1} images")


def _column(schema: Any, *names: str) -> str:
    for name in names:
        if name in schema.names:
            return name
    raise ValueError(f"it has no {names[-1]} column")


def _class_names(schema: Any) -> tuple[str, ...]:
    column = _column(schema, *_LABELS)
    metadata = (schema.metadata or {}).get(b"huggingface")
    feature = json.loads(metadata)["info"]["features"][column] if metadata else {}
    if "names" not in feature:
        raise ValueError(f"it lacks the names of the classes, as {column} is no ClassLabel")
    return tuple(map(plain_name, feature["names"]))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The schema, and a function that gives the batches of some columns."""
    from pyarrow import ArrowException, ipc, parquet

    try:
        with path.open("rb") as stream:
            if path.suffix.lower() == ".parquet":
                file = parquet.ParquetFile(stream, page_checksum_verification=True)
                promised = file.metadata.num_rows
                yield file.schema_arrow, partial(_parquet_batches, file, promised)
            else:
                reader = ipc.open_stream(stream)
                yield reader.schema, partial(_arrow_batches, reader)
    except (ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CifarLabError(f"Cannot read {path}: {error}. Get a fresh copy.") from error


def _parquet_batches(file: Any, promised: int, columns: list[str]) -> Iterator[Any]:
    count = 0
    for batch in file.iter_batches(1024, columns=columns):
        count += len(batch)
        yield batch
    if count != promised:
        raise ValueError(f"it promises {promised} rows and holds {count}")


def _arrow_batches(reader: Any, columns: list[str]) -> Iterator[Any]:
    for batch in reader:
        batch.validate(full=True)  # the format has no checksums, and a wrong offset would crash
        yield batch.select(columns)
