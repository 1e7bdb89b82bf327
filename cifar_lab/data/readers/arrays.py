"""Images and labels as NumPy arrays: in .npz files, or in a .npy file each."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.images import ImageStack
from cifar_lab.data.readers.names import entries, plain_name
from cifar_lab.data.readers.npy import StoredArray, arrays_in
from cifar_lab.data.readers.pixels import as_bytes, channels_last, scale_of
from cifar_lab.data.readers.source import Options, Source
from cifar_lab.data.readers.tables import in_class_order, label_name, numbering
from cifar_lab.errors import CifarLabError

Pair = tuple[StoredArray, StoredArray]
"""Images and their labels."""


def find(folder: Path, options: Options) -> list[Source]:
    files = array_files(folder)
    read = partial(_read, folder, files, options)
    return [Source("arrays", folder, read, is_loose=True)] if files else []


def find_file(file: Path, options: Options) -> list[Source]:
    """A .npy file stands for its folder, which has its other half."""
    if file.suffix.lower() == ".npy":
        return find(file.parent, options)
    read = partial(_read, file, [file], options)
    return [Source("arrays", file, read)] if file.suffix.lower() == ".npz" else []


def array_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in (".npy", ".npz")]


def read_pairs(
    origin: Path, pairs: dict[str, Pair], names: tuple[str, ...], options: Options
) -> Contents:
    """`names` are those of the classes, if known."""
    labels = {split: read_labels(pair[1]) for split, pair in pairs.items()}
    classes = names or in_class_order(next(iter(labels.values())))
    are_positions = names and all(pair[1].dtype.kind not in "US" for pair in pairs.values())
    known = numbering([*map(str, range(len(names)))] if are_positions else classes)
    stack = ImageStack(sum(images.shape[0] for images, _ in pairs.values()), options, origin)
    for split, (images, stored_labels) in pairs.items():
        if images.shape[0] != len(labels[split]):
            raise CifarLabError(
                f"{images} has {images.shape[0]:,} images, and {stored_labels} has "
                f"{len(labels[split]):,} labels. Give one for each."
            )
        for row, name in enumerate(labels[split]):
            if name not in known or re.fullmatch(r"-\d+|-?\d*\.\d+|nan", name):
                raise CifarLabError(
                    f"Row {row} of {stored_labels} has the label {name}, which is not one of the "
                    "classes. Correct it, or remove that image."
                )
        stack.start_split(split, len(labels[split]))
        start = 0
        for pixels in _pixels(images):
            own = [known[name] for name in labels[split][start : start + len(pixels)]]
            stack.add_array(pixels, own, start)
            start += len(pixels)
    return stack.finish(classes)


def read_labels(stored: StoredArray) -> list[str]:
    """Numbers, names, a column of either, or one-hot rows."""
    values = stored.whole()
    if values.ndim == 2 and values.shape[1] > 1:
        is_one_hot = values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
        if not (is_one_hot and (values.sum(1) == 1).all()):
            raise CifarLabError(f"{stored} has several values for an image. Give it one label.")
        values = values.argmax(1)
    values = values.astype(np.int64) if values.dtype == bool else values
    distinct, which = np.unique(values.ravel(), return_inverse=True)
    names = [
        label_name(x.decode(errors="replace") if isinstance(x, bytes) else str(x)) for x in distinct
    ]
    return [names[index] for index in which]


def _read(origin: Path, files: list[Path], options: Options) -> Contents:
    roles: dict[tuple[str, str], StoredArray] = {}
    for array in (array for path in files for array in arrays_in(path) if array.shape):
        if (other := roles.setdefault(role := _role(array, len(files)), array)) is not array:
            raise CifarLabError(
                f"Both {other} and {array} may be the {role[1]}. Keep one of them, or put train "
                "and test in their names."
            )
    pairs, notices = {}, []
    for split in ("train", "test", "val"):
        images, labels = roles.get((split, "images")), roles.get((split, "labels"))
        if images and labels and (split != "val" or "test" not in pairs):
            pairs["train" if split == "train" else "test"] = (images, labels)
        elif images:
            notices.append(
                f"{images} is not used"
                + (": there is a test set." if labels else ", as it has no labels.")
            )
    if not pairs or (("train", "images") in roles and "train" not in pairs):
        raise CifarLabError(
            f"{origin} needs an array of images, such as x_train of shape (count, 32, 32, 3), "
            "and one of their labels, such as y_train."
        )
    listed = roles.get(("", "names of the classes"))
    contents = read_pairs(origin, pairs, tuple(read_labels(listed)) if listed else (), options)
    return replace(contents, notices=(*notices, *contents.notices))


def _role(array: StoredArray, files: int) -> tuple[str, str]:
    """The split by the array's name or its file's, and the part by its shape."""
    name = plain_name(array.name)
    if re.fullmatch(r"(class|label)_?names|classes", name):
        return "", "names of the classes"
    file = plain_name(array.path.stem) if files > 1 else ""
    named = re.findall("train|test|val(?!ue)", f"{name} {file}")
    is_images = len(array.shape) > 2 or (len(array.shape) == 2 and array.shape[1] in (784, 3072))
    return next(iter(named), "train"), "images" if is_images else "labels"


def _pixels(images: StoredArray) -> Iterator[NDArray[np.uint8]]:
    scale = 1
    if images.dtype != np.uint8:
        if images.dtype.kind not in "biufO":
            raise CifarLabError(f"{images} holds {images.dtype}, and no pixels. Save numbers.")
        extremes: Any = np.array([(piece.min(), piece.max()) for piece in images.pieces()], float)
        scale = scale_of(images.dtype, extremes.min(initial=0), extremes.max(initial=0), images)
    for piece in images.pieces():
        yield as_bytes(channels_last(piece, images), scale)
