"""Class folders of images: train/cat/..., with test/ or val/ beside it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cifar_lab.data.dataset import Contents, Split, check_size
from cifar_lab.data.readers.images import decode_all, is_image_name
from cifar_lab.data.readers.names import by_plain_name, entries, files_below
from cifar_lab.errors import CifarLabError

HELD_OUT_NAMES = ("test", "val", "valid", "validation")
_Classes = dict[str, list[Path]]


@dataclass(frozen=True)
class Listing:
    train: _Classes
    test: _Classes
    notices: tuple[str, ...]

    @property
    def files(self) -> list[Path]:
        groups = (*self.train.values(), *self.test.values())
        return [path for paths in groups for path in paths]


def list_class_folders(root: Path) -> Listing:
    folders = by_plain_name([path for path in entries(root) if path.is_dir()])
    held_out = [folders[name] for name in HELD_OUT_NAMES if name in folders]
    if not held_out:
        raise CifarLabError(f"{root} has train/ but neither test/ nor val/. Add one of them.")
    train, skipped = _list_split(folders["train"])
    test, skipped_too = _list_split(held_out[0])
    for name, paths in train.items():
        if not paths:
            raise CifarLabError(f"{folders['train'] / name} holds no images. Fill or remove it.")
    for name, paths in test.items():
        if paths and name not in train:
            raise CifarLabError(
                f"{paths[0].parent} is a class that {folders['train']} lacks. Rename or remove it."
            )
    notices = [f"{path} is not used: {held_out[0].name}/ is the test set." for path in held_out[1:]]
    if skipped := skipped + skipped_too:
        notices.append(f"Skipped {len(skipped):,} files that are not images, such as {skipped[0]}.")
    listing = Listing(train, test, tuple(notices))
    check_size(len(listing.files), root)
    return listing


def read_class_folders(listing: Listing) -> Contents:
    classes = tuple(listing.train)
    label_of = {name: label for label, name in enumerate(classes)}
    splits = []
    notices: tuple[str, ...] = ()
    for split_name, members in (("training", listing.train), ("test", listing.test)):
        pairs = [(path, label_of[name]) for name, paths in members.items() for path in paths]
        images, resized = decode_all(((path, path) for path, _ in pairs), len(pairs), split_name)
        splits.append(Split(images, np.array([label for _, label in pairs], np.int64)))
        notices += resized
    return Contents(splits[0], splits[1], classes, notices)


def _list_split(folder: Path) -> tuple[_Classes, list[Path]]:
    inside = entries(folder)
    loose = [path for path in inside if not path.is_dir() and is_image_name(path)]
    if loose:
        raise CifarLabError(f"{loose[0]} has no label. Put each image in its class's folder.")
    classes, skipped = {}, []
    for name, class_folder in by_plain_name([path for path in inside if path.is_dir()]).items():
        files = list(files_below(class_folder))
        classes[name] = [path for path in files if is_image_name(path)]
        skipped += [path for path in files if not is_image_name(path)]
    return classes, skipped
