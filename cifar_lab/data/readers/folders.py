"""Image files, labelled by the folders that they are in or by a table."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from cifar_lab.console import plural
from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.images import ImageStack, is_image_name
from cifar_lab.data.readers.label_tables import Labelled, is_table_name, labelled_by
from cifar_lab.data.readers.names import by_plain_name, entries, files_below, plain_name
from cifar_lab.data.readers.source import HELD_OUT_NAMES, Options, Source
from cifar_lab.data.readers.tables import in_class_order
from cifar_lab.errors import CifarLabError

_SPLITS = ("train", *HELD_OUT_NAMES)


@dataclass
class Listing:
    splits: dict[str, list[Labelled]] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    """Those of the class folders, if the training images are in such."""


def find(folder: Path, options: Options) -> list[Source]:
    inside = entries(folder)
    folders = {plain_name(path.name): path for path in inside if path.is_dir()}
    source = Source("folders", folder, partial(_read, folder, None, options), is_loose=True)
    if "train" in folders:
        return [replace(source, is_loose=False)]
    with_images = [name for name, path in folders.items() if _has_images(path)]
    has_images = with_images or any(map(is_image_name, inside))
    has_table = has_images and any(map(is_table_name, inside))
    has_test = any(name in folders for name in HELD_OUT_NAMES)
    return [source] if has_table or has_test or len(with_images) > 1 - options.test_only else []


def find_table(file: Path, options: Options) -> list[Source]:
    read = partial(_read, file.parent, file, options)
    return [Source("folders", file, read)] if is_table_name(file) else []


def _has_images(folder: Path) -> bool:
    return os.access(folder, os.R_OK) and any(map(is_image_name, folder.iterdir()))


def _read(root: Path, table: Path | None, options: Options) -> Contents:
    listing = list_images(root, table)
    held_out = [name for name in HELD_OUT_NAMES if listing.splits.get(name)]
    listing.notices += [
        f"The {name} images are not used: {held_out[0]} is the test set." for name in held_out[1:]
    ]
    splits = {
        "train": listing.splits.get("train"),
        "test": held_out and listing.splits[held_out[0]],
    }
    chosen = {name: images for name, images in splits.items() if images}
    if not chosen:
        raise CifarLabError(f"{root} holds no labelled images. Put each in its class's folder.")
    classes = listing.classes or in_class_order({x.label for x in next(iter(chosen.values()))})
    if options.test_only and "test" in chosen:
        chosen.pop("train", None)
    files = [image.path for images in chosen.values() for image in images]
    decode = partial(decode_listing, root, chosen, classes, options)
    contents = cached(table or root, [*files, *listing.tables], decode, (options, classes))
    return replace(contents, notices=(*listing.notices, *contents.notices))


def decode_listing(
    root: Path, splits: dict[str, list[Labelled]], classes: tuple[str, ...], options: Options
) -> Contents:
    label_of = {name: label for label, name in enumerate(classes)}
    for image in splits.get("test", ()):
        if image.label not in label_of:
            raise CifarLabError(
                f"{image.place} is a class that the training images lack: {image.label}. "
                "Rename or remove it."
            )
    stack = ImageStack(sum(map(len, splits.values())), options, root)
    for name, images in splits.items():
        sources = ((image.path, str(image.path), label_of[image.label]) for image in images)
        stack.decode_split(sources, len(images), name)
    decoded, notices = stack.finish()
    named = {
        name: replace(split, paths=np.array([os.fsencode(images[i].path) for i in split.index]))
        for (name, images), split in zip(splits.items(), decoded, strict=True)
    }
    return Contents(named.get("train"), named.get("test"), classes, notices)


def list_images(root: Path, table: Path | None = None) -> Listing:
    inside, listing = entries(root), Listing()
    folders = by_plain_name([path for path in inside if path.is_dir()])
    parts = {name: folders[name] for name in _SPLITS if name in folders}
    beside = [table] if table else [path for path in inside if is_table_name(path)]
    for name, folder in (parts or {"train": root}).items():
        tables = [path for path in beside if _split_of(path) == name or not parts]
        tables += filter(is_table_name, entries(folder)) if parts else ()
        # Class folders come before a table beside them, which may be about anything.
        if _has_class_folders(folder, listing) and not table and (parts or not tables):
            _list_class_folders(folder, name, listing)
        elif tables:
            _list_by_tables(folder, name, tables, listing)
        elif name == "train" and (loose := next(filter(is_image_name, entries(folder)), None)):
            raise CifarLabError(
                f"{loose} has no label. Put each image in its class's folder, or add a labels.csv."
            )
        else:
            listing.notices.append(f"{folder} has no labels, so it is not used.")
    return listing


def _split_of(table: Path) -> str:
    words = re.findall("[a-z]+", re.sub("labels?", " ", plain_name(table.stem)))
    return next((word for word in words if word in _SPLITS), "train")


def _has_class_folders(folder: Path, listing: Listing) -> bool:
    """One folder that is no class, such as Tiny ImageNet's test/images, merely holds the images."""
    names = [plain_name(path.name) for path in entries(folder) if path.is_dir()]
    is_wrapping = names[0] in ("images", "unknown", *_SPLITS) if len(names) == 1 else False
    return bool(names) and (not is_wrapping or names[0] in listing.classes)


def _list_class_folders(folder: Path, split: str, listing: Listing) -> None:
    inside = entries(folder)
    if loose := [path for path in inside if is_image_name(path) and not path.is_dir()]:
        raise CifarLabError(f"{loose[0]} has no label. Put each image in its class's folder.")
    classes = by_plain_name([path for path in inside if path.is_dir()])
    images, skipped = listing.splits.setdefault(split, []), []
    for name, class_folder in classes.items():
        files, place = list(files_below(class_folder)), str(class_folder)
        own = [Labelled(path, name, place) for path in files if is_image_name(path)]
        if split == "train" and not own:
            raise CifarLabError(f"{class_folder} holds no images. Fill or remove it.")
        images += own
        skipped += [path for path in files if not is_image_name(path)]
    if split == "train":
        listing.classes = tuple(classes)
    if skipped:
        listing.notices.append(
            f"Skipped {plural(len(skipped), 'file')} that hold no image, such as {skipped[0]}."
        )


def _list_by_tables(folder: Path, split: str, tables: list[Path], listing: Listing) -> None:
    images = [path for path in files_below(folder) if is_image_name(path)]
    by_split: dict[str, Path] = {}
    for table in tables:
        own = split if split != "train" else _split_of(table)
        if (other := by_split.setdefault(own, table)) != table:
            raise CifarLabError(
                f"Both {other} and {table} may hold the labels. Point data.root at one of them."
            )
    named: set[Path] = set()
    for own, table in by_split.items():
        listing.tables.append(table)
        for name, labelled in labelled_by(table, images, own).items():
            listing.splits.setdefault(name, []).extend(labelled)
            named.update(image.path for image in labelled)
    if others := [path for path in images if path not in named]:
        listing.notices.append(
            f"Skipped {plural(len(others), 'image')} that no table names, such as {others[0]}."
        )
