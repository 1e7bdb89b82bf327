"""Which image files a folder holds, in which split, and with which label."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from cifar_lab.data.readers.images import is_image_name
from cifar_lab.data.readers.label_tables import Labelled, has_labels, is_table_name, labelled_by
from cifar_lab.data.readers.names import by_plain_name, entries, files_below, plain_name
from cifar_lab.data.readers.source import HELD_OUT_NAMES
from cifar_lab.errors import CifarLabError
from cifar_lab.text import plural

_SPLITS = ("train", *HELD_OUT_NAMES)


@dataclass
class Listing:
    splits: dict[str, list[Labelled]] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    classes: tuple[str, ...] = ()
    """Those of the class folders, if the training images are in such."""

    @property
    def held_out(self) -> list[str]:
        return [name for name in HELD_OUT_NAMES if self.splits.get(name)]


def list_images(root: Path, table: Path | None = None) -> Listing:
    """With a `table`, that alone gives the labels."""
    listing, parts = Listing(), split_folders(root)
    beside = [table] if table else [path for path in entries(root) if is_table_name(path)]
    for name, folder in (parts or {"train": root}).items():
        tables = [
            path for path in beside if not parts or (split_named(path.stem) or "train") == name
        ]
        tables += filter(is_table_name, entries(folder)) if parts else ()
        tables = [path for path in tables if name == "train" or has_labels(path)]
        if name != "train" and listing.held_out:
            listing.notices.append(f"{folder} is not used: {listing.held_out[0]} is the test set.")
        elif not table and _has_class_folders(folder, listing, bool(tables) and not parts):
            _list_class_folders(folder, name, listing)
            listing.notices += [
                f"The folders give the labels, and not {path}. To use it, point data.root at it."
                for path in tables
            ]
        elif tables:
            _list_by_tables(folder, name, tables, listing)
        elif name == "train" and (loose := next(filter(is_image_name, entries(folder)), None)):
            raise _unlabelled(loose)
        else:
            listing.notices.append(f"{folder} has no labels, so it is not used.")
    return listing


def split_folders(root: Path) -> dict[str, Path]:
    """Training first. There are none where folders such as `train` and `bus` are classes."""
    inside = entries(root)
    folders = {plain_name(path.name): path for path in inside if path.is_dir()}
    named = {name: path for name, path in folders.items() if name in _SPLITS}
    if "train" not in named:  # such as Training, or seg_train
        named = {split: p for name, p in folders.items() if (split := split_named(name))} | named
    others = [path for path in folders.values() if path not in named.values()]
    look_like_classes = any(map(has_images, others)) and all(map(has_images, named.values()))
    if look_like_classes and not any(map(is_table_name, inside)):
        return {}
    return {name: named[name] for name in _SPLITS if name in named}


def split_named(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("labels?", " ", plain_name(name)))
    return next((split for w in words if (split := w.removesuffix("ing")) in _SPLITS), None)


def has_images(folder: Path) -> bool:
    """In the folder itself."""
    return os.access(folder, os.R_OK) and any(map(is_image_name, folder.iterdir()))


def _has_class_folders(folder: Path, listing: Listing, needs_two: bool) -> bool:
    """One folder that is no class, such as Tiny ImageNet's test/images, merely holds the images."""
    inside = [path for path in entries(folder) if path.is_dir()]
    if needs_two:
        return sum(map(has_images, inside)) > 1
    names = [plain_name(path.name) for path in inside]
    is_wrapping = len(names) == 1 and names[0] in ("images", "unknown", *_SPLITS)
    return bool(names) and (not is_wrapping or names[0] in listing.classes)


def _unlabelled(image: Path) -> CifarLabError:
    return CifarLabError(
        f"{image} has no label. Put each image in its class's folder, or add a labels.csv."
    )


def _list_class_folders(folder: Path, split: str, listing: Listing) -> None:
    inside = entries(folder)
    if loose := [path for path in inside if is_image_name(path) and not path.is_dir()]:
        raise _unlabelled(loose[0])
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
            f"Skipped {plural(len(skipped), 'file')} of other kinds, such as {skipped[0]}."
        )


def _list_by_tables(folder: Path, split: str, tables: list[Path], listing: Listing) -> None:
    images = [path for path in files_below(folder) if is_image_name(path)]
    by_split: dict[str, Path] = {}
    for table in tables:
        own = split if split != "train" else split_named(table.stem) or "train"
        if own != "train" and not has_labels(table):
            continue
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
