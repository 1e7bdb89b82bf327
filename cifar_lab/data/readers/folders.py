"""Image files, labelled by the folders that they are in or by a table."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.images import ImageStack, gather
from cifar_lab.data.readers.label_tables import Labelled, is_metadata_name, is_table_name
from cifar_lab.data.readers.listing import (
    has_images,
    images_among,
    list_images,
    metadata_among,
    split_folders,
)
from cifar_lab.data.readers.names import entries, files_below, plain_name
from cifar_lab.data.readers.source import Options, Source
from cifar_lab.data.readers.tables import class_numbers, in_class_order
from cifar_lab.errors import CifarLabError


def find(folder: Path, options: Options) -> list[Source]:
    inside, parts = entries(folder), split_folders(folder, options)
    source = Source("folders", folder, partial(_read, folder, None, options), is_loose=True)
    if "train" in parts:
        return [replace(source, is_loose=plain_name(parts["train"].name) != "train")]
    with_images = sum(has_images(path, options) for path in inside if path.is_dir())
    fewest = 1 if options.test_only else 2  # training needs two classes
    has_table = any(map(is_table_name, inside)) and (with_images or has_images(folder, options))
    is_found = has_table or parts or with_images >= fewest or metadata_among(inside, options)
    return [source] if is_found else []


def find_table(file: Path, options: Options) -> list[Source]:
    """The metadata in a folder `train` stands for the whole data set, with its test images."""
    if plain_name(file.parent.name) == "train" and metadata_among([file], options):
        return find(file.parent.parent, options)
    read = partial(_read, file.parent, file, options)
    return [Source("folders", file, read)] if is_table_name(file) or is_metadata_name(file) else []


def _read(root: Path, table: Path | None, options: Options) -> Contents:
    listing = list_images(root, table, options)
    splits = {"train": listing.splits["train"]} if listing.splits.get("train") else {}
    if listing.held_out:
        splits["test"] = listing.splits[listing.held_out[0]]
    if not splits:
        raise CifarLabError(f"{root} holds no labelled images. Put each in its class's folder.")
    if "train" not in splits and not options.test_only:
        _check_nothing_else(root, splits["test"], options)
    notices = [f"The {name} images are not used." for name in listing.held_out[1:]]
    classes = listing.classes or in_class_order({x.label for x in next(iter(splits.values()))})
    if options.test_only and "test" in splits:  # each spelling is matched to the model's classes
        classes = in_class_order({*classes, *(image.label for image in splits["test"])})
        splits.pop("train", None)
    files = [image.path for images in splits.values() for image in images]
    decode = partial(decode_listing, root, splits, classes, options)
    contents = cached(table or root, [*files, *listing.tables], decode, (options, classes))
    return replace(contents, notices=(*listing.notices, *notices, *contents.notices))


def _check_nothing_else(root: Path, test: list[Labelled], options: Options) -> None:
    known = {image.path for image in test}
    if other := next((p for p in images_among(files_below(root), options) if p not in known), None):
        raise CifarLabError(
            f"{root} has test images, and others such as {other} that are in no split. "
            "Put the training images in a folder called train."
        )


def decode_listing(
    root: Path, splits: dict[str, list[Labelled]], classes: tuple[str, ...], options: Options
) -> Contents:
    label_of = class_numbers({x.label for own in splits.values() for x in own}, classes, options)
    for image in splits.get("test", ()):
        if image.label not in label_of:
            raise CifarLabError(
                f"{image.place} is a class that the training images lack: {image.label}. "
                "Rename or remove it."
            )

    def fill(stack: ImageStack) -> None:
        for name, images in splits.items():
            sources = ((image.path, str(image.path), label_of[image.label]) for image in images)
            stack.decode_split(sources, len(images), name)

    contents = gather(fill, sum(map(len, splits.values())), classes, options, root)
    for name, images in splits.items():
        split = getattr(contents, name)
        paths = np.array([os.fsencode(images[position].path) for position in split.index])
        contents = replace(contents, **{name: replace(split, paths=paths)})
    return contents
