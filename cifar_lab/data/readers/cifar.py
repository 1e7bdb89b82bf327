"""CIFAR's own layouts: batches as pickles or as binary records, in a folder or an archive.

Pickles are read with stand-ins for NumPy's classes, so that nothing in a file can run.
"""

import io
import lzma
import pickle
import pickletools
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from cifar_lab.config.schema.data import SIDE
from cifar_lab.data.dataset import CIFAR10_CLASSES, Contents, Split, check_bytes
from cifar_lab.data.file_names import by_plain_name, entries, is_litter, plain_name
from cifar_lab.data.readers import Options, Source
from cifar_lab.data.readers.cache import cached
from cifar_lab.errors import CifarLabError, reason_of
from cifar_lab.files import reading

_IMAGE_BYTES = SIDE * SIDE * 3
_ENDINGS = (".tar.gz", ".tgz", ".tar", ".zip", "_archive")  # the last is Keras's
_Member = tuple[str, int, Callable[[], bytes]]
_DAMAGE = (
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
    EOFError, OSError, ValueError, RuntimeError,
)  # fmt: skip


class File(NamedTuple):
    place: str
    size: int
    read: Callable[[], bytes]
    """It is called once, so that no more than one batch is in memory twice."""


@dataclass(frozen=True)
class Layout:
    family: str
    binary: bool
    train: tuple[str, ...]
    test: str
    names: str

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test, self.names)


_FIVE = tuple(f"data_batch_{number}" for number in range(1, 6))
_LAYOUTS = (
    Layout("cifar10", False, _FIVE, "test_batch", "batches.meta"),
    Layout("cifar10", True, tuple(f"{n}.bin" for n in _FIVE), "test_batch.bin", "batches.meta.txt"),
    Layout("cifar100", False, ("train",), "test", "meta"),
    Layout("cifar100", True, ("train.bin",), "test.bin", "fine_label_names.txt"),
)
_BATCH_FILES = {name for layout in _LAYOUTS for name in layout.files}


def find_batches(folder: Path, options: Options) -> list[Source]:
    names = [plain_name(path.name) for path in entries(folder) if path.is_file()]
    if (layout := _layout_of(names, options.test_only)) is None:
        return []
    read = partial(_read_folder, folder, layout, options.test_only)
    return [Source("binary" if layout.binary else "python", folder, read, layout.family)]


def find_archives(folder: Path, options: Options) -> list[Source]:
    named = ((plain_name(path.name), path) for path in entries(folder))
    return [
        archive_source(path, options, "cifar100" if "100" in name else "cifar10")
        for name, path in named
        if "cifar" in name and name.endswith(_ENDINGS) and path.is_file()
    ]


def archive_source(path: Path, options: Options, family: str | None = None) -> Source:
    decode = partial(_read_archive, path, options.test_only)
    return Source("archive", path, partial(cached, path, [path], decode, options.test_only), family)


def _layout_of(file_names: Collection[str], test_only: bool = False) -> Layout | None:
    """The layout of which these files are at least a part; a complete one if there is one."""
    present = {
        layout: [name in file_names for name in (*layout.train, layout.test)] for layout in _LAYOUTS
    }
    begun = [x for x in _LAYOUTS if any(present[x] if test_only else present[x][:-1])]
    return max(begun, key=lambda layout: all(present[layout]), default=None)


def _read_folder(folder: Path, layout: Layout, test_only: bool) -> Contents:
    paths = by_plain_name([p for p in entries(folder) if plain_name(p.name) in layout.files])
    files = {}
    for name, path in paths.items():
        with reading(path):
            files[name] = File(str(path), path.stat().st_size, partial(_content, path))
    check_bytes(sum(file.size for file in files.values()), folder)
    return _read_batches(layout, files, folder, test_only)


def _content(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _read_archive(path: Path, test_only: bool) -> Contents:
    files: dict[str, File] = {}
    total = 0
    try:
        for member, size, read in _zipped(path) if _is_zip(path) else _tarred(path):
            parts = [part for part in PurePosixPath(member).parts if part != ".."]
            if not parts or any(map(is_litter, parts)):
                continue
            name = plain_name(parts[-1])
            if name in files:
                raise CifarLabError(f"{path} holds {name} twice. Extract the copy that you want.")
            if name in _BATCH_FILES:
                total += size
                check_bytes(total, path)
                files[name] = File(f"{member} in {path}", size, [read()].pop)
    except _DAMAGE as error:
        cause = reason_of(error)
        raise CifarLabError(
            f"{path} is not a whole tar or zip archive: {cause}. Delete it and get a fresh copy."
        ) from error
    layout = _layout_of(files, test_only)
    if layout is None:
        raise CifarLabError(f"{path} holds no CIFAR batches. If it holds images, extract it first.")
    return _read_batches(layout, files, path, test_only)


def _is_zip(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(2) == b"PK"


def _zipped(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            if not info.is_dir():
                yield info.filename, info.file_size, partial(archive.read, info)


def _tarred(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            if info.isfile() and (stream := archive.extractfile(info)):
                yield info.name, info.size, stream.read
        # gzip checks its checksum only at the very end, which tarfile does not read up to.
        while archive.fileobj and archive.fileobj.read(1 << 20):
            pass


def _read_batches(
    layout: Layout, files: Mapping[str, File], where: object, test_only: bool = False
) -> Contents:
    train = () if test_only else layout.train
    if missing := [name for name in (*train, layout.test) if name not in files]:
        raise CifarLabError(f"{where} lacks {', '.join(missing)}. Get a complete copy.")
    classes = _class_names(layout, files.get(layout.names), where)
    test, _ = _joined(layout, [files[layout.test]], len(classes))
    if test_only:
        return Contents(None, test, classes)
    joined, sizes = _joined(layout, [files[name] for name in train], len(classes))
    notices: tuple[str, ...] = ()
    if max(sizes) - min(sizes) > len(sizes):  # a binary batch may be cut between two records
        short = files[train[sizes.index(min(sizes))]].place
        notices = (f"{short} has {min(sizes):,} images, and another batch has {max(sizes):,}.",)
    return Contents(joined, test, classes, notices)


def _joined(layout: Layout, files: list[File], class_count: int) -> tuple[Split, list[int]]:
    # The files' sizes give an upper bound, and pages that stay untouched cost nothing.
    images = np.empty((sum(file.size for file in files) // _IMAGE_BYTES, SIDE, SIDE, 3), np.uint8)
    labels: list[Any] = []
    for file in files:
        batch, filled = _batch(layout, file, class_count), sum(map(len, labels))
        for channel in range(3):  # NumPy is several times quicker this way
            images[filled : filled + len(batch), ..., channel] = batch.images[..., channel]
        labels.append(batch.labels)
        del batch
    whole = np.concatenate(labels)
    return Split(images[: len(whole)], whole), list(map(len, labels))


def _batch(layout: Layout, file: File, class_count: int) -> Split:
    try:
        rows, labels = (_binary_rows if layout.binary else _pickled_rows)(layout, file.read())
        wrong = np.flatnonzero((labels < 0) | (labels >= class_count))
        if len(wrong):
            raise ValueError(
                f"image {wrong[0]} has the label {labels[wrong[0]]}, outside 0 to {class_count - 1}"
            )
    except ValueError as error:
        raise _damaged(file, error) from error
    return Split(rows.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1), labels.astype(np.int64))


def _binary_rows(layout: Layout, content: bytes) -> tuple[Any, Any]:
    label_bytes = 2 if layout.family == "cifar100" else 1  # the coarse label, then the fine one
    size = label_bytes + _IMAGE_BYTES
    if not content or len(content) % size:
        raise ValueError(f"its {len(content):,} bytes are not whole records of {size:,} bytes")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _pickled_rows(layout: Layout, content: bytes) -> tuple[Any, Any]:
    batch = _load_dictionary(content)
    rows, labels = batch.get("data"), batch.get("fine_labels", batch.get("labels"))
    if not isinstance(rows, np.ndarray) or (rows.dtype, rows.shape[1:]) != ("u1", (_IMAGE_BYTES,)):
        raise ValueError(f"its data is not rows of {_IMAGE_BYTES:,} bytes")
    if isinstance(labels, np.ndarray):
        labels = labels.tolist()
    if not isinstance(labels, list):
        raise ValueError("it has no labels")
    if len(labels) != len(rows) or any(type(n) is not int or abs(n) >= 2**63 for n in labels):
        raise ValueError(f"its labels are not {len(rows):,} whole numbers, one for each image")
    return rows, np.array(labels, np.int64)


def _class_names(layout: Layout, file: File | None, where: object) -> tuple[str, ...]:
    if file is None:
        if layout.family == "cifar10":
            return CIFAR10_CLASSES
        raise CifarLabError(f"{where} lacks {layout.names}, the class names. Get a complete copy.")
    content = file.read()
    try:
        if layout.binary:
            lines = content.decode("utf-8-sig").splitlines()
            listed: Any = [line for line in lines if line.strip()]
        else:
            meta = _load_dictionary(content)
            listed = meta.get("fine_label_names", meta.get("label_names"))
        if not isinstance(listed, list) or not all(isinstance(n, str | bytes) for n in listed):
            raise ValueError("it lists no class names")
        names = tuple(plain_name(_text(n)) for n in listed)
        if not names or len(set(names)) < len(names):
            raise ValueError("its class names are missing or repeated")
    except UnicodeError:
        raise CifarLabError(f"{file.place} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise _damaged(file, error) from error
    return names


def _damaged(file: File, error: Exception) -> CifarLabError:
    return CifarLabError(f"{file.place} is damaged or cut short: {error}. Get a fresh copy.")


def _load_dictionary(content: bytes) -> dict[str, Any]:
    """Return a pickled dictionary with text keys. Raise ValueError for anything else."""
    try:
        # The unpickler allocates whatever a length or an index says, so walk the stream first.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise pickle.UnpicklingError("it has an impossible index")
        loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {
            _text(key): value.values if isinstance(value, _Array) else value
            for key, value in loaded.items()
        }
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(str(error)[:200] or type(error).__name__) from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which data never needs")
        stand_in = _STAND_INS[key]
        # A fresh function each time, so that a pickle cannot set attributes on what is shared.
        return stand_in and (lambda *arguments: stand_in(*arguments))


class _Dtype:
    def __init__(self, code: str | bytes, *_flags: object) -> None:
        self.code = _text(code)
        self.byte_order = "|"
        if not re.fullmatch("[iu][1248]", self.code):
            raise pickle.UnpicklingError(f"it holds an array of type {self.code}, not of integers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = ">" if _text(state[1]) == ">" else "<"


class _Array:
    def __init__(self, *_placeholder: object) -> None:
        self.values = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(content, dtype.byte_order + dtype.code).reshape(shape, order=order)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


_STAND_INS = {
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, raw: int(_from_buffer(raw, dtype, (), "C")),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _encoding: text.encode("latin-1"),  # protocol 2's bytes
}
