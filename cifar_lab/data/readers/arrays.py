"""Images and labels as NumPy arrays: in .npz files, or in a .npy file each."""

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from cifar_lab.data.dataset import Contents, check_bytes
from cifar_lab.data.file_names import entries, plain_name
from cifar_lab.data.readers import Options, Source
from cifar_lab.data.readers.class_names import (
    class_names,
    class_numbers,
    in_class_order,
    is_missing,
    label_name,
    listed_classes,
)
from cifar_lab.data.readers.decoding import as_bytes, channels_last, scale_of, white_of
from cifar_lab.data.readers.image_stack import ImageStack
from cifar_lab.errors import CifarLabError, reason_of

_PIECE_BYTES = 2**24
_DAMAGE = (
    OSError, ValueError, EOFError, KeyError, RuntimeError, SyntaxError, TypeError,
    zipfile.BadZipFile, zlib.error, tokenize.TokenError,
)  # fmt: skip


@dataclass(frozen=True)
class StoredArray:
    path: Path
    member: str | None = None
    """Within an .npz file."""

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return Path(self.member or self.path).stem

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._header[2]

    def pieces(self) -> Iterator[NDArray[Any]]:
        """Consecutive rows."""
        shape, is_fortran, dtype = self._header
        if dtype.hasobject:
            raise CifarLabError(
                f"{self} holds pickled objects, and loading those could run code. "
                "Save plain numbers or text."
            )
        check_bytes(math.prod(shape), self)
        row_bytes = dtype.itemsize * math.prod(shape[1:])
        rows = max(1, shape[0] if is_fortran else _PIECE_BYTES // max(row_bytes, 1))
        with _explaining(self), self._opened() as stream:
            _read_header(stream)
            for start in range(0, shape[0], rows):
                count = min(rows, shape[0] - start)
                if len(content := stream.read(count * row_bytes)) < count * row_bytes:
                    raise EOFError("it is cut short")
                piece = np.frombuffer(content, dtype)
                yield piece.reshape((count, *shape[1:]), order="F" if is_fortran else "C")
            if stream.read(1):  # a zip member's checksum is checked at its end
                raise ValueError("it is longer than its header says")

    def whole(self) -> NDArray[Any]:
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *self.pieces()])

    @cached_property
    def _header(self) -> Any:
        with _explaining(self), self._opened() as stream:
            return _read_header(stream)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            if self.member is None:
                yield stack.enter_context(self.path.open("rb"))
            else:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                yield stack.enter_context(archive.open(self.member))


Pair = tuple[StoredArray, StoredArray]
"""Images and their labels."""


def find(folder: Path, options: Options) -> list[Source]:
    files = array_files(folder)
    read = partial(_read, folder, files, options)
    return [Source("arrays", folder, read, is_loose=True)] if files else []


def find_file(file: Path, options: Options) -> list[Source]:
    """A .npy file stands for its folder, which has its other half."""
    if file.suffix.lower() == ".npy":
        return [Source("arrays", file.parent, partial(_read_beside, file, options), is_loose=True)]
    read = partial(_read, file, [file], options)
    return [Source("arrays", file, read)] if file.suffix.lower() == ".npz" else []


def array_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in (".npy", ".npz")]


def arrays_in(path: Path) -> list[StoredArray]:
    if path.suffix.lower() == ".npy":
        return [StoredArray(path)]
    with _explaining(path), zipfile.ZipFile(path) as archive:
        return [StoredArray(path, name) for name in archive.namelist()]


def read_pairs(
    origin: Path, pairs: dict[str, Pair], names: tuple[str, ...], options: Options
) -> Contents:
    """`names` are those of the classes, if known."""
    # Among listed classes, a label finds its own by any spelling.
    naming = replace(options, letter_case="keep") if names else options
    labels = {split: _named_labels(pair[1], naming) for split, pair in pairs.items()}
    every = {label for own in labels.values() for label in own}
    classes = names or in_class_order(every if options.test_only else next(iter(labels.values())))
    are_text = any(pair[1].dtype.kind in "US" for pair in pairs.values())
    are_positions = names and not are_text
    known = class_numbers(
        every, [*map(str, range(len(names)))] if are_positions else classes, options
    )
    no_class = r"-\d+" if are_text else r"-\d+|-?\d*\.\d+|nan"
    known = {name: number for name, number in known.items() if not re.fullmatch(no_class, name)}
    extremes = {images: _extremes(images) for images, _ in pairs.values()}
    white = _shared_white(extremes, options)
    count = sum(images.shape[0] for images, _ in pairs.values())
    stack = ImageStack(count, replace(options, white=white), origin)
    for split, (images, stored_labels) in pairs.items():
        if images.shape[0] != len(labels[split]):
            raise CifarLabError(
                f"{images} has {images.shape[0]:,} images, and {stored_labels} has "
                f"{len(labels[split]):,} labels. Give one for each."
            )
        for row, name in enumerate(labels[split]):
            if name not in known:
                raise CifarLabError(
                    f"Row {row} of {stored_labels} has the label {name}, which is not one of the "
                    "classes. Correct it, or remove that image."
                )
        stack.start_split(split, len(labels[split]))
        start = 0
        for pixels in _pixels(images, extremes[images], white):
            own = [known[name] for name in labels[split][start : start + len(pixels)]]
            stack.add_array(pixels, own, start)
            start += len(pixels)
    return stack.finish(classes)


def read_without_labels(file: Path, options: Options) -> Contents:
    found = [array for array in arrays_in(file) if _role(array, 1)[1] == "images"]
    if len(found) != 1:
        raise CifarLabError(f"{file} must hold one array of images, such as (count, 32, 32, 3).")
    images, start = found[0], 0
    white = _shared_white({images: (extremes := _extremes(images))}, options)
    stack = ImageStack(images.shape[0], replace(options, white=white), file)
    stack.start_split("test", images.shape[0])
    for pixels in _pixels(images, extremes, white):
        stack.add_array(pixels, [0] * len(pixels), start)
        start += len(pixels)
    return stack.finish(())


def read_labels(stored: StoredArray) -> list[str]:
    """Numbers, names as they are written, a column of either, or one-hot rows."""
    values = stored.whole()
    if values.ndim == 2 and values.shape[1] > 1:
        is_one_hot = values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
        if not (is_one_hot and (values.sum(1) == 1).all()):
            raise CifarLabError(f"{stored} has several values for an image. Give it one label.")
        values = values.argmax(1)
    values = values.astype(np.int64) if values.dtype == bool else values
    distinct, which = np.unique(values.ravel(), return_inverse=True)
    names = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in distinct]
    names = [*map(label_name, names)] if values.dtype.kind == "f" else names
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
    names = read_labels(listed) if listed else []
    if options.rules == 2:
        names = [class_names({name: listed}, options)[name] for name in names]
    contents = read_pairs(origin, pairs, listed_classes(names, options), options)
    return replace(contents, notices=(*notices, *contents.notices))


def _read_beside(file: Path, options: Options) -> Contents:
    """Of two sets in one folder, such as v4_data and v6_data, read the one that `file` is of."""

    def words(path: Path) -> set[str]:
        return set(re.findall(r"[a-z]+|\d+", plain_name(path.stem)))

    files = array_files(file.parent)
    arrays = [StoredArray(x) for x in {file, *files} if x.suffix.lower() == ".npy"]
    roles = {array.path: _role(array, 2) for array in arrays if array.shape or array.path == file}
    rivals = [x for x in roles if x != file and roles[x] == roles[file]]
    foreign = set().union(*map(words, rivals)) - words(file)
    files = [x for x in files if x not in rivals and not words(x) & foreign]
    if options.test_only:  # score the named images, whatever their split
        files = [x for x in files if x in roles and roles[x][0] in ("", roles[file][0])]
    shared = {x: len(words(x) & words(file)) for x in files if x in roles}
    beaten = {x for x in shared for y in shared if roles[x] == roles[y] and shared[x] < shared[y]}
    return _read(file.parent, [x for x in files if x not in beaten], options)


def _role(array: StoredArray, files: int) -> tuple[str, str]:
    """The split by the array's name or its file's, and the part by its shape."""
    name = plain_name(array.name)
    if re.fullmatch(r"(class|label)_?names|classes", name):
        return "", "names of the classes"
    file = plain_name(array.path.stem) if files > 1 else ""
    named = re.findall("train|test|val(?!ue)", f"{name} {file}")
    is_images = len(array.shape) > 2 or (len(array.shape) == 2 and array.shape[1] in (784, 3072))
    return next(iter(named), "train"), "images" if is_images else "labels"


def _named_labels(stored: StoredArray, options: Options) -> list[str]:
    labels = read_labels(stored)
    rows = {label: row for row, label in reversed([*enumerate(labels)])}  # each label's first
    places = {label: f"Row {rows[label]} of {stored}" for label in dict.fromkeys(labels)}
    for label, place in places.items():
        if is_missing(label) and options.rules > 2:
            raise CifarLabError(
                f"{place} has the label {label!r}, which stands for a missing one. Label it or "
                "remove that image, or if that is a class, spell it another way."
            )
    names = class_names(places, options)
    return [names[label] for label in labels]


def _extremes(images: StoredArray) -> tuple[float, float]:
    if images.dtype == np.uint8:
        return 0, 255
    if images.dtype.kind not in "biufO":
        raise CifarLabError(f"{images} holds {images.dtype}, and no pixels. Save numbers.")
    found = np.array([(piece.min(), piece.max()) for piece in images.pieces()], float)
    return found.min(initial=0), found.max(initial=0)


def _shared_white(extremes: dict[StoredArray, tuple[float, float]], options: Options) -> int | None:
    """The scale of the uint16 arrays. None if they merely hold values of 8 bits."""
    highest = max((top for x, (_, top) in extremes.items() if x.dtype.name == "uint16"), default=0)
    if highest > 255 or options.white not in (None, 65_535):  # on that scale they would be black
        return options.white or white_of(np.array(int(highest)))
    return None


def _pixels(
    images: StoredArray, extremes: tuple[float, float], white: int | None
) -> Iterator[NDArray[Any]]:
    pieces = (channels_last(piece, images) for piece in images.pieces())
    if white and images.dtype.name == "uint16":
        return pieces
    scale = scale_of(images.dtype, *extremes, images)
    return (as_bytes(piece, scale) for piece in pieces)


def _read_header(stream: IO[bytes]) -> Any:
    is_first = npy_format.read_magic(stream) == (1, 0)
    read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
    return read(stream)


@contextmanager
def _explaining(place: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = reason_of(error)
        raise CifarLabError(f"Cannot read {place}: {cause}. Get a fresh copy.") from error
