"""Hugging Face's data sets: the hub's Parquet files, and the Arrow folders of `save_to_disk`."""

import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cifar_lab.data.dataset import Contents
from cifar_lab.data.file_names import HELD_OUT_NAMES, entries, plain_name
from cifar_lab.data.readers import Options, Source
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.class_names import (
    class_names,
    in_class_order,
    is_missing,
    listed_classes,
)
from cifar_lab.data.readers.image_stack import Encoded, ImageStack, gather
from cifar_lab.errors import CifarLabError, require_extra

_LABELS = ("fine_label", "labels", "label")
Shards = dict[str, list[Path]]


def find(folder: Path, options: Options) -> list[Source]:
    inside = {plain_name(path.name): path for path in entries(folder)}
    by_split = {name: _shards(inside, name) for name in ("train", *HELD_OUT_NAMES)}
    if not any(by_split.values()):
        by_split["train"] = _matching(inside, r"data-\d+-of-\d+\.arrow")
    if not (files := [path for paths in by_split.values() for path in paths]):
        return []
    linked: list[Path] = []
    decode = partial(_read, folder, by_split, options, linked)
    read = partial(cached, folder, files, decode, options, linked)
    is_loose = not by_split["train"] or (options.test_only and files != by_split["train"])
    return [Source(files[0].suffix[1:].lower(), folder, read, is_loose=is_loose)]


def _shards(inside: dict[str, Path], split: str) -> list[Path]:
    if "dataset_dict.json" in inside and split in inside and inside[split].is_dir():
        saved = {plain_name(path.name): path for path in entries(inside[split])}
        return _matching(saved, r"(data-\d+-of-\d+|dataset)\.arrow")
    in_its_cache = rf"(?!cache-).+-{split}(-\d+-of-\d+)?\.arrow"
    return _matching(inside, rf"{split}(-.*)?\.parquet") or _matching(inside, in_its_cache)


def _matching(inside: dict[str, Path], pattern: str) -> list[Path]:
    return [path for name, path in inside.items() if re.fullmatch(pattern, name)]


def _read(folder: Path, by_split: Shards, options: Options, linked: list[Path]) -> Contents:
    """The image files that rows name, in place of holding their bytes, are added to `linked`."""
    require_extra("parquet", f"Reading the files in {folder}", "pyarrow")
    shards, notices = {"train": by_split["train"]}, []
    for name in HELD_OUT_NAMES:
        if by_split[name] and "test" not in shards:
            if any(label not in (None, -1) for x in by_split[name] for label in _labels(x)[0]):
                shards = ({} if options.test_only else shards) | {"test": by_split[name]}
            else:
                notices.append(f"The {name} split of {folder} has no labels, so it is not used.")
    if not (shards := {split: paths for split, paths in shards.items() if paths}):
        raise CifarLabError(f"{folder} holds no labelled images. Add the train split's files.")
    for split, paths in shards.items():
        _check_complete(folder, split, paths)
    labels, classes = _numbered([path for paths in shards.values() for path in paths], options)

    def fill(stack: ImageStack) -> None:
        for split, paths in shards.items():
            sources = (row for path in paths for row in _rows(path, labels[path], linked, options))
            stack.decode_split(sources, sum(len(labels[path]) for path in paths), split)

    contents = gather(fill, sum(map(len, labels.values())), classes, options, folder)
    return replace(contents, notices=(*notices, *contents.notices))


def _check_complete(folder: Path, split: str, paths: list[Path]) -> None:
    numbered = re.search(r"-of-(\d+)", paths[0].name.lower())
    if numbered and int(numbered[1]) != len(paths):
        raise CifarLabError(
            f"{folder} has {len(paths)} {split} files, and should have {int(numbered[1])}. "
            "Get a complete copy."
        )


def _labels(path: Path) -> tuple[list[Any], list[str]]:
    """With the names of the classes, if the column is a ClassLabel."""
    with _opened(path) as (schema, batches):
        if not set(_LABELS) & set(schema.names):
            return [], []
        column, metadata = _column(schema, *_LABELS), (schema.metadata or {}).get(b"huggingface")
        feature = json.loads(metadata)["info"]["features"][column] if metadata else {}
        names = feature["names"] if feature.get("_type") == "ClassLabel" else feature.get("names")
        labels = [label for batch in batches([column]) for label in batch[column].to_pylist()]
        return labels, [*map(str, names or ())]


def _numbered(paths: list[Path], options: Options) -> tuple[dict[Path, list[int]], tuple[str, ...]]:
    """Each file's labels, and the classes."""
    read = {path: _labels(path) for path in paths}
    listed, places = read[paths[0]][1], dict[str, str]()
    for path, (labels, names) in read.items():
        if names != listed:
            raise CifarLabError(f"The classes of {path} differ from those of {paths[0].name}.")
        for row, label in enumerate(labels):
            is_number = type(label) is int and 0 <= label < (len(listed) or math.inf)
            if not is_number and (listed or type(label) is not str or is_missing(label)):
                raise CifarLabError(
                    f"In {path}, row {row} has the label {label}, which is not one of the classes. "
                    "Label it, or remove the row."
                )
            if str(label) not in places:
                places[str(label)] = f"Row {row} of {path}"
    if listed:
        return {path: labels for path, (labels, _) in read.items()}, listed_classes(listed, options)
    named = class_names(places, options)
    number = {name: at for at, name in enumerate(in_class_order(named.values()))}
    return {x: [number[named[str(label)]] for label in read[x][0]] for x in paths}, tuple(number)


def _rows(path: Path, labels: list[int], linked: list[Path], options: Options) -> Iterator[Encoded]:
    with _opened(path) as (schema, batches):
        column = _column(schema, "img", "image")
        _column(schema, *_LABELS)
        images = (image for batch in batches([column]) for image in batch[column].to_pylist())
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            place = f"row {number} of {path}"
            content = (image["bytes"] or image["path"]) if isinstance(image, dict) else image
            if not isinstance(content, str) or options.rules == 2:
                yield io.BytesIO(content if isinstance(content, bytes) else b""), place, label
                continue
            file = next((x for up in path.parents[:3] if (x := up / content).is_file()), None)
            if file is None:
                raise CifarLabError(
                    f"In {path}, row {number} names the image {content}, which is missing. "
                    "Put it there, or save the data set with its images embedded."
                )
            linked.append(file)
            yield file, f"{file} ({place})", label


def _column(schema: Any, *names: str) -> str:
    for name in names:
        if name in schema.names:
            return name
    raise ValueError(f"it has no {names[-1]} column")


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
