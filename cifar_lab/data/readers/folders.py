"""Image files, labelled by the folders that they are in or by a table."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from cifar_lab.data.dataset import Contents
from cifar_lab.data.file_names import (
    HELD_OUT_NAMES,
    entries,
    files_below,
    is_image_name,
    plain_name,
)
from cifar_lab.data.readers import Options, Source
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.class_names import (
    class_names,
    class_numbers,
    in_class_order,
    label_name,
)
from cifar_lab.data.readers.image_stack import ImageStack, gather
from cifar_lab.data.readers.tables import (
    Labelled,
    has_several_columns,
    heads_labels,
    is_metadata_name,
    is_table_name,
    labelled_by,
    possible_labels,
)
from cifar_lab.errors import CifarLabError
from cifar_lab.text import plural

_SPLITS = ("train", *HELD_OUT_NAMES)
_OTHER_TABLES = (".jsonl", ".json", ".parquet", ".xlsx", ".xls", ".ods")


@dataclass
class Listing:
    """The files and labels that were found, before any is decoded."""

    options: Options
    splits: dict[str, list[Labelled]] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    """Those of the class folders, if the training images are in such."""

    @property
    def held_out(self) -> list[str]:
        return [name for name in HELD_OUT_NAMES if self.splits.get(name)]


def find(folder: Path, options: Options) -> list[Source]:
    inside, parts = entries(folder), _split_folders(folder, options)
    source = Source("folders", folder, partial(_read, folder, None, options), is_loose=True)
    if "train" in parts:
        return [replace(source, is_loose=plain_name(parts["train"].name) != "train")]
    with_images = sum(_has_images(path, options) for path in inside if path.is_dir())
    fewest = 1 if options.test_only else 2  # training needs two classes
    has_table = any(map(is_table_name, inside)) and (with_images or _has_images(folder, options))
    is_found = has_table or parts or with_images >= fewest or _metadata_among(inside, options)
    return [source] if is_found else []


def find_table(file: Path, options: Options) -> list[Source]:
    """The metadata in a folder `train` stands for the whole data set, with its test images."""
    if plain_name(file.parent.name) == "train" and _metadata_among([file], options):
        return find(file.parent.parent, options)
    read = partial(_read, file.parent, file, options)
    return [Source("folders", file, read)] if is_table_name(file) or is_metadata_name(file) else []


def _read(root: Path, table: Path | None, options: Options) -> Contents:
    listing = _list_images(root, table, options)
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
    if others := [path for path in _images_among(files_below(root), options) if path not in known]:
        raise CifarLabError(
            f"{root} has test images, and others such as {others[0]} that are in no split. "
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


def _list_images(root: Path, table: Path | None, options: Options) -> Listing:
    """With a `table`, that alone gives the labels."""
    listing, parts = Listing(options), _split_folders(root, options)
    _list_by_metadata(root, parts, table, listing)
    by_metadata = set(listing.splits)
    beside = [table] if table else [path for path in entries(root) if is_table_name(path)]
    for name, folder in (parts or {"train": root}).items():
        if name in by_metadata or (by_metadata and not parts):
            continue
        tables = [
            path for path in beside if not parts or (_split_named(path.stem) or "train") == name
        ]
        tables += filter(is_table_name, entries(folder)) if parts else ()
        tables = [path for path in tables if name == "train" or has_several_columns(path)]
        if by_metadata:  # so what other such files hold is not labels
            tables = [path for path in tables if not is_metadata_name(path)]
        if name != "train" and listing.held_out:
            listing.notices.append(f"{folder} is not used: {listing.held_out[0]} is the test set.")
        elif "train" in by_metadata and not tables and not _are_classes(folder, listing):
            listing.notices.append(f"{folder} has no labels, so it is not used.")
        elif not table and _has_class_folders(folder, listing, bool(tables) and not parts):
            _list_class_folders(folder, name, listing)
            nearby = {*entries(folder), *(entries(root) if name == "train" else ())}
            for path in [*tables, *sorted(x for x in nearby if x.suffix.lower() in _OTHER_TABLES)]:
                _pass_over(path, name, listing)
        elif tables:
            _list_by_tables(folder, name, tables, listing)
        elif name == "train" and (loose := _images_among(entries(folder), options)):
            raise _unlabelled(loose[0])
        else:
            listing.notices.append(f"{folder} has no labels, so it is not used.")
    return listing


def _split_folders(root: Path, options: Options) -> dict[str, Path]:
    """Training first. There are none where folders such as `train` and `bus` are classes."""
    inside = entries(root)
    folders = {plain_name(path.name): path for path in inside if path.is_dir()}
    named = {name: path for name, path in folders.items() if name in _SPLITS}
    if "train" not in named:  # such as Training, or seg_train
        named = {split: p for name, p in folders.items() if (split := _split_named(name))} | named
    others = [path for path in folders.values() if path not in named.values()]
    look_like_classes = any(_has_images(path, options) for path in others) and all(
        _has_images(path, options) for path in named.values()
    )
    if look_like_classes and not any(map(is_table_name, inside)):
        return {}
    return {name: named[name] for name in _SPLITS if name in named}


def _split_named(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("labels?", " ", plain_name(name)))
    return next((split for w in words if (split := w.removesuffix("ing")) in _SPLITS), None)


def _list_by_metadata(
    root: Path, parts: dict[str, Path], table: Path | None, listing: Listing
) -> None:
    """Such a table comes before the folders' names. It may be in any folder, for those below."""

    def split_of(image: Path) -> str:
        return next((name for name, part in parts.items() if image.is_relative_to(part)), "train")

    near = (path for depth in range(3) for path in root.glob("*/" * depth + "[mM]etadata.*"))
    tables = _metadata_among([table] if table else sorted(near), listing.options)
    if tables := [x for x in tables if "/." not in f"/{x.relative_to(root)}"]:
        used = [root] if not parts or root in (x.parent for x in tables) else parts.values()
        folders = [folder for folder in used if any(x.is_relative_to(folder) for x in tables)]
        strays = [x for x in tables if not any(map(x.is_relative_to, folders))]
        listing.notices += [f"{x} is not used, as it is not in train, val or test." for x in strays]
        tables = [x for x in tables if x not in strays]
        files = (path for folder in folders for path in files_below(folder))
        _label_by(dict.fromkeys(tables, split_of), _images_among(files, listing.options), listing)


def _are_classes(folder: Path, listing: Listing) -> bool:
    labels = {label_name(label) for label in {image.label for image in listing.splits["train"]}}
    return any(path.is_dir() and label_name(path.name) in labels for path in entries(folder))


def _has_class_folders(folder: Path, listing: Listing, needs_two: bool) -> bool:
    """One folder that is no class, such as Tiny ImageNet's test/images, merely holds the images."""
    inside = [path for path in entries(folder) if path.is_dir()]
    if needs_two:
        return sum(_has_images(path, listing.options) for path in inside) > 1
    names = [plain_name(path.name) for path in inside]
    is_wrapping = len(names) == 1 and names[0] in ("images", "unknown", *_SPLITS)
    return bool(names) and (not is_wrapping or names[0] in map(plain_name, listing.classes))


def _list_class_folders(folder: Path, split: str, listing: Listing) -> None:
    inside, options = entries(folder), listing.options
    if loose := [path for path in _images_among(inside, options) if not path.is_dir()]:
        raise _unlabelled(loose[0])
    folders = {path.name: path for path in inside if path.is_dir()}
    names = class_names(folders, options, are_folders=True)
    images, skipped = listing.splits.setdefault(split, []), []
    for name, class_folder in folders.items():
        files, place = list(files_below(class_folder)), str(class_folder)
        own = [Labelled(path, names[name], place) for path in _images_among(files, options)]
        if split == "train" and not own:
            raise CifarLabError(f"{class_folder} holds no images. Fill or remove it.")
        images += own
        skipped += [path for path in files if not is_image_name(path, options.rules)]
    if split == "train":
        listing.classes = tuple(sorted(set(names.values())))
    if skipped:
        listing.notices.append(
            f"Skipped {plural(len(skipped), 'file')} of other kinds, such as {skipped[0]}."
        )


def _pass_over(table: Path, split: str, listing: Listing) -> None:
    """Class folders come before a table, unless it shows that they may be mere parts."""
    folder_of = {image.path: label_name(image.label) for image in listing.splits[split]}
    remedy = None
    is_read = is_table_name(table) or is_metadata_name(table) or table.suffix.lower() == ".jsonl"
    if is_read and listing.options.rules > 2:
        with suppress(CifarLabError):  # it may be a table of anything
            remedy = _how_to_use(table, folder_of, listing.options)
    if remedy:
        raise CifarLabError(
            f"Both {table} and the folders' names, such as {min(folder_of.values())}, may be the "
            f"labels. To use the table, {remedy}. To use the folders, move it elsewhere."
        )
    how = " To use it, point data.root at it." if is_table_name(table) else ""
    listing.notices.append(f"The folders give the labels, and not {table}.{how}")


def _how_to_use(table: Path, folder_of: dict[Path, str], options: Options) -> str | None:
    """None unless the table may hold labels that have nothing to do with the folders' names."""
    folders = set(folder_of.values())
    if not heads_labels(table):
        column = is_metadata_name(table) and possible_labels(table, folders)
        return f"rename its column of labels, such as {column}, to label" if column else None
    found = labelled_by(table, [*folder_of], partial(_always, "train"), options)
    pairs = {(folder_of[x.path], label_name(x.label)) for own in found.values() for x in own}
    cuts_across = len(pairs) > len(dict(pairs))
    if cuts_across and folders.isdisjoint(label for _, label in pairs):
        return f"rename it metadata{table.suffix.lower().replace('tsv', 'csv')}"
    return None


def _list_by_tables(folder: Path, split: str, tables: list[Path], listing: Listing) -> None:
    by_split: dict[str, Path] = {}
    for table in tables:
        own = split if split != "train" else _split_named(table.stem) or "train"
        if own != "train" and not has_several_columns(table):
            continue
        if (other := by_split.setdefault(own, table)) != table:
            raise _rivals(other, table)
    splits = {table: partial(_always, own) for own, table in by_split.items()}
    _label_by(splits, _images_among(files_below(folder), listing.options), listing)


def _label_by(
    tables: Mapping[Path, Callable[[Path], str]], images: list[Path], listing: Listing
) -> None:
    """Each table comes with the split of an image that it names."""
    named: dict[Path, Path] = {}
    found: list[tuple[str, Labelled]] = []
    for table, split_of in tables.items():
        listing.tables.append(table)
        is_metadata = is_metadata_name(table) and listing.options.rules > 2
        prefix = f"{table.parent}{os.sep}" if is_metadata else ""
        own = [path for path in images if str(path).startswith(prefix)]
        for name, labelled in labelled_by(table, own, split_of, listing.options).items():
            for image in labelled:
                found.append((name, image))
                if (other := named.setdefault(image.path, table)) != table and is_metadata:
                    raise _rivals(other, table)
    places: dict[str, str] = {}
    for _, image in found:
        places.setdefault(image.label, image.place)
    names = class_names(places, listing.options)  # of all tables at once, so that none are merged
    for name, image in found:
        listing.splits.setdefault(name, []).append(image._replace(label=names[image.label]))
    if others := [path for path in images if path not in named]:
        listing.notices.append(
            f"Skipped {plural(len(others), 'image')} that no table names, such as {others[0]}."
        )


def _has_images(folder: Path, options: Options) -> bool:
    """In the folder itself."""
    inside = folder.iterdir() if os.access(folder, os.R_OK) else ()
    return any(is_image_name(path, options.rules) for path in inside)


def _images_among(paths: Iterable[Path], options: Options) -> list[Path]:
    return [path for path in paths if is_image_name(path, options.rules)]


def _metadata_among(paths: Iterable[Path], options: Options) -> list[Path]:
    """Hugging Face's tables that have labels, and not only captions or the like."""
    return [x for x in paths if options.rules > 2 and is_metadata_name(x) and heads_labels(x)]


def _always(split: str, _image: Path) -> str:
    return split


def _unlabelled(image: Path) -> CifarLabError:
    return CifarLabError(
        f"{image} has no label. Put each image in its class's folder, or add a labels.csv."
    )


def _rivals(one: Path, other: Path) -> CifarLabError:
    return CifarLabError(
        f"Both {one} and {other} may hold the labels. Point data.root at one of them."
    )
