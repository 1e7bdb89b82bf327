"""From the data settings to a Dataset: find the files, choose a reader, and order the images."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cifar_lab.config.schema.data import DataConfig, OwnDataConfig
from cifar_lab.config.targets.trust import require_own_code
from cifar_lab.console import notice
from cifar_lab.data.dataset import (
    CIFAR10_CLASSES,
    MAX_CLASSES,
    WHOLE_CIFAR10,
    WHOLE_CIFAR100,
    Contents,
    Dataset,
    content_order,
    family_of,
)
from cifar_lab.data.file_names import HELD_OUT_NAMES, entries, plain_name
from cifar_lab.data.readers import Options, Source, arrays, cifar, folders, huggingface, options_of
from cifar_lab.data.readers.download import download
from cifar_lab.data.seen import NOTHING, Seen
from cifar_lab.data.shapes import generate_shapes
from cifar_lab.data.splits import hold_out_test_set
from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, reading, user_path

_TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
_FILE_ENDINGS = (".gz", ".tgz", ".tar", ".zip", ".parquet", ".arrow", ".npz", ".npy", ".csv")
_LEVELS = 3  # the folder itself, its parent, and one more wrapping
# A layout's `find` is in one of the next two lists, and its kind is in the third.
_WHOLE_FOLDERS = (cifar.find_batches, huggingface.find)
"""Where one of these finds data, there is nothing else to look for."""
_AMONG_OTHERS = (cifar.find_archives, folders.find, arrays.find)
_QUICKEST_FIRST = ("python", "binary", "parquet", "folders", "arrow", "arrays", "archive")
_NOT_READ = (".mat", ".h5", ".hdf5", ".pt", ".pth", ".pkl", ".json", ".xlsx", ".xls", ".tfrecord")
_REUSED: list[dict[str, Dataset]] = []


@contextmanager
def reusing_data() -> Iterator[None]:
    """Within the block, the same settings give the same Dataset without reading it again."""
    _REUSED.append({})
    try:
        yield
    finally:
        _REUSED.pop()


def load_dataset(config: DataConfig, seen: Seen = NOTHING) -> Dataset:
    """`seen` is what the starting weights and teachers were trained on, which is not held out."""
    if not _REUSED or isinstance(config, OwnDataConfig):
        return _read_dataset(config, seen)
    kept, key = _REUSED[-1], repr((config, seen.record(), seen.whose))
    if key not in kept:
        kept.clear()
        kept[key] = _read_dataset(config, seen)
    return kept[key]


def _read_dataset(config: DataConfig, seen: Seen) -> Dataset:
    if isinstance(config, OwnDataConfig):
        from cifar_lab.data.readers.torch_datasets import read_torch_datasets

        contents = read_torch_datasets(config, root := _data_root(config), options_of(config))
        return make_dataset(contents, str(root), config, seen)
    if config.name == "shapes":
        if config.root is not None:
            raise CifarLabError(
                "data=shapes is generated, so it would ignore data.root. "
                "To read that copy, add data=cifar10 or data=folder."
            )
        shapes = generate_shapes(config.train_size, config.test_size)
        return make_dataset(shapes, None, config, seen)

    source = _find_or_download(config)
    contents = source.read()
    found = source.family if source.kind in ("python", "binary") else family_of(contents.classes)
    if config.name in _TITLES and found not in (None, config.name):
        raise CifarLabError(
            f"data={config.name}, but {source.path} holds {_TITLES[str(found)]}. "
            f"Use data={found}, or another data.root."
        )
    return make_dataset(contents, str(source.path), config, seen)


def load_again(
    config: DataConfig,
    fingerprint: dict[str, str],
    root: str | None = None,
    trust_code: bool = False,
    seen: Seen = NOTHING,
) -> Dataset:
    """A run's own data: at `root`, or where the run found it, or in the usual place."""
    if isinstance(config, OwnDataConfig) and not trust_code:
        remedy = "add --trust-code (in Python, trust_code=True)"
        require_own_code(config.node, "The run's data", remedy)
    if root is None and config.root is not None and Path(config.root).exists():
        root = config.root
    offline = config.download.model_copy(update={"enabled": False})
    try:
        dataset = load_dataset(config.model_copy(update={"root": root, "download": offline}), seen)
        if dataset.fingerprint != fingerprint:
            raise CifarLabError(f"{dataset.origin} holds other images.")
    except CifarLabError as error:
        raise CifarLabError(
            f"Cannot find the run's data; $CIFAR_LAB_DATA can point at a copy. {error}"
        ) from error
    return dataset


def read_for_testing(root: Path, config: DataConfig, white: int | None = None) -> Contents:
    """Any labelled images, at the size that the settings ask for."""
    with reading(root):
        sources = _find_sources(root, options_of(config, test_only=True, white=white))
    if not sources:
        raise _no_data(root, "--data")
    contents = (source := _choose_source(sources, "folder")).read()
    train, test = (
        part and part.identified(source.path) for part in (contents.train, contents.test)
    )
    return replace(contents, train=train, test=test)


def make_dataset(
    contents: Contents, origin: str | None, config: DataConfig | None = None, seen: Seen = NOTHING
) -> Dataset:
    """It takes over the memory of the contents. Without a test set, it holds a part out as one."""
    classes, notices, config = contents.classes, contents.notices, config or DataConfig()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise CifarLabError(
            f"{origin} has {len(classes):,} classes; from 2 to {MAX_CLASSES:,} are needed."
        )
    splits = [split for split in (contents.train, contents.test) if split is not None]
    if not all(splits):
        raise CifarLabError(f"{origin} has a split with no images. Get a complete copy.")
    splits = [split.identified(origin) for split in splits]
    source_count = contents.source_count or len(splits[0])
    if is_divided := len(splits) == 1:
        splits, how = hold_out_test_set(splits[0], config, NOTHING if config.allow_seen else seen)
        notices += (how,)

    orders, fingerprint = [], {}
    for name, split in zip(("train", "test"), splits, strict=True):
        order, fingerprint[name] = content_order(split.images, split.labels, len(classes))
        orders.append(order)
    if fingerprint == WHOLE_CIFAR10 and classes == tuple("0123456789"):
        classes = CIFAR10_CLASSES
    is_cifar100 = (family_of(classes), *map(len, splits)) == ("cifar100", 50_000, 10_000)
    is_published = origin is None or is_cifar100 or fingerprint in (WHOLE_CIFAR10, WHOLE_CIFAR100)
    if not (keeps_copies := is_published or config.rules == 2):
        # As good as random, and no image's place depends on the size or on the other images.
        orders = [np.lexsort((split.labels, split.contents)) for split in splits]
    train, test = (split.reordered(order) for split, order in zip(splits, orders, strict=True))
    file_rows = None
    if len(train) < source_count and config.rules > 2:
        file_rows, indices = np.unique(train.index, return_inverse=True)
        train = replace(train, positions=indices)
    return Dataset(
        train, test, classes, fingerprint, origin, notices, source_count, contents.white,
        file_rows, is_divided, is_published, keeps_copies, seen,
    )  # fmt: skip


def _data_root(config: DataConfig) -> Path:
    root = config.root or os.environ.get("CIFAR_LAB_DATA") or cache_folder()
    return user_path(root).absolute()


def _find_or_download(config: DataConfig) -> Source:
    root, options = _data_root(config), options_of(config)
    with reading(root):
        sources = _find_sources(root, options)
    if config.root is None and config.name in _TITLES:
        # The default folder is shared, so the other CIFAR there does not stand in the way.
        sources = [source for source in sources if source.family in (None, config.name)]
    if config.name in _TITLES or root == cache_folder().absolute():
        # Nor do stray pictures and arrays, in a folder that was named as the place for a download.
        named = (root, root.parent) if config.root else ()
        sources = [source for source in sources if not source.is_loose or source.path in named]
    fetch, names_a_file = config.download, root.name.lower().endswith(_FILE_ENDINGS)
    may_download = config.name in _TITLES and fetch.enabled and fetch.mirrors and not names_a_file
    if sources:
        source = _choose_source(sources, config.name)
        if not (source.is_loose and may_download):
            return source
        if contents := _if_it_is_cifar(source, config.name):
            return replace(source, read=lambda: contents)
        notice(f"What {root} holds is not {_TITLES[config.name]}. To train on it, add data=folder.")
    if not may_download:
        raise _no_data(root, "data.root")
    if fetch.md5 is None:
        raise CifarLabError("A download needs its checksum. Set data.download.md5.")
    download(archive := root / fetch.file, fetch)
    return cifar.archive_source(archive, options)


def _if_it_is_cifar(source: Source, name: str) -> Contents | None:
    with suppress(CifarLabError):
        contents = source.read()
        numbers = tuple(map(str, range(int(name.removeprefix("cifar")))))
        if family_of(contents.classes) or contents.classes == numbers:
            return contents
    return None


def _no_data(root: Path, setting: str) -> CifarLabError:
    state = "holds no data" if root.is_dir() and entries(root) else "is missing or empty"
    return CifarLabError(
        f"{root} {state}. Point {setting} at CIFAR's batches or archive, at a folder for each "
        "class, at images with a table of labels, or at NumPy, Parquet or Arrow files. For another "
        "format, such as SVHN's .mat files, name a torch Dataset with data._target_."
    )


def _find_sources(root: Path, options: Options) -> list[Source]:
    if root.is_dir():
        return _search(root, options, _LEVELS)
    if not root.is_file():
        return []
    if table := folders.find_table(root, options):
        return table
    if root.suffix.lower() in (".parquet", ".arrow"):
        return huggingface.find(root.parent, options)
    if root.suffix.lower() in _NOT_READ:
        raise CifarLabError(
            f"{root} is of a kind that is not read. Save its images and labels with numpy.savez, "
            "or name a torch Dataset that reads it: data._target_=torchvision.datasets.SVHN."
        )
    return arrays.find_file(root, options) or [cifar.archive_source(root, options)]


def _search(folder: Path, options: Options, levels: int) -> list[Source]:
    found: list[Source] = []
    for find in _WHOLE_FOLDERS:
        found += find(folder, options)
        if found and not found[-1].is_loose:
            return found
    found += [source for find in _AMONG_OTHERS for source in find(folder, options)]
    for child in entries(folder) if levels > 1 else ():
        if plain_name(child.name) not in ("train", *HELD_OUT_NAMES):
            with suppress(CifarLabError, PermissionError):  # a closed neighbour is no obstacle
                found += _search(child, options, levels - 1) if child.is_dir() else []
    return found


def _choose_source(sources: list[Source], name: str) -> Source:
    """Prefer the family asked for, then the layout that is quickest to read."""

    def rank(source: Source) -> tuple[bool, int, int, int]:
        fit = 0 if source.family == name or name == "folder" else 1 if not source.family else 2
        if name == "folder" and source.kind == "folders":
            fit = -1
        depth = len(source.path.parts) if source.is_loose else 0
        return source.is_loose, depth, fit, _QUICKEST_FIRST.index(source.kind)

    best = min(sources, key=rank)
    rivals = [s for s in sources if s is not best and rank(s) == rank(best)]
    if best.kind == "archive":  # the python and the binary archive hold the same images
        rivals = [s for s in rivals if s.path.parent != best.path.parent or s.family != best.family]
    if rivals:
        raise CifarLabError(
            f"Both {best.path} and {rivals[0].path} hold data. Point data.root at one of them."
        )
    return best
