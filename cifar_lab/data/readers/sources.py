"""Finding out what `data.root` holds, and reading it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.archives import ARCHIVE_ENDINGS, read_archive, read_batch_folder
from cifar_lab.data.readers.batches import Layout, layout_of
from cifar_lab.data.readers.cache import cached
from cifar_lab.data.readers.folders import HELD_OUT_NAMES, list_class_folders, read_class_folders
from cifar_lab.data.readers.names import entries, plain_name
from cifar_lab.data.readers.parquet import parquet_files, read_parquet
from cifar_lab.errors import CifarLabError

_LEVELS = 3  # the folder itself, its parent, and one more wrapping
_QUICKEST_FIRST = ("python", "binary", "archive", "parquet", "folders")


@dataclass(frozen=True)
class Source:
    kind: str
    path: Path
    family: str | None = None
    """cifar10 or cifar100, where that shows before reading."""
    layout: Layout | None = None


def find_sources(root: Path) -> list[Source]:
    if root.is_file():
        is_parquet = root.suffix.lower() == ".parquet"
        return [Source("parquet", root.parent) if is_parquet else Source("archive", root)]
    if not root.is_dir():
        return []
    return _search(root, _LEVELS)


def choose_source(sources: list[Source], name: str) -> Source:
    """Prefer the family asked for, then the layout that is quickest to read."""

    def rank(source: Source) -> tuple[int, bool, int]:
        fit = 0 if source.family == name or name == "folder" else 1 if not source.family else 2
        if name == "folder" and source.kind == "folders":
            fit = -1
        return fit, source.kind == "archive", _QUICKEST_FIRST.index(source.kind)

    best = min(sources, key=rank)
    rivals = [s for s in sources if s != best and rank(s) == rank(best)]
    if best.kind == "archive":  # the python and the binary archive hold the same images
        rivals = [s for s in rivals if s.path.parent != best.path.parent or s.family != best.family]
    if rivals:
        raise CifarLabError(
            f"Both {best.path} and {rivals[0].path} hold data. Point data.root at one of them."
        )
    return best


def read_source(source: Source) -> Contents:
    path = source.path
    if source.layout is not None:
        return read_batch_folder(path, source.layout)
    if source.kind == "archive":
        return cached(path, [path], lambda: read_archive(path))
    if source.kind == "parquet":
        files = parquet_files(path, "train") + parquet_files(path, "test")
        return cached(path, files, lambda: read_parquet(path))
    listing = list_class_folders(path)
    contents = cached(path, listing.files, lambda: read_class_folders(listing))
    return replace(contents, notices=listing.notices + contents.notices)


def _search(folder: Path, levels: int) -> list[Source]:
    inside = entries(folder)
    files = {plain_name(path.name): path for path in inside if path.is_file()}
    folders = {plain_name(path.name): path for path in inside if path.is_dir()}
    if layout := layout_of(files):
        return [Source("binary" if layout.binary else "python", folder, layout.family, layout)]
    if parquet_files(folder, "train"):
        return [Source("parquet", folder)]
    found = [
        Source("archive", path, "cifar100" if "100" in name else "cifar10")
        for name, path in files.items()
        if "cifar" in name and name.endswith(ARCHIVE_ENDINGS)
    ]
    if "train" in folders:
        found.append(Source("folders", folder))
    if levels > 1:
        for child in inside:
            if child.is_dir() and plain_name(child.name) not in ("train", *HELD_OUT_NAMES):
                with suppress(CifarLabError, PermissionError):  # a closed neighbour is no obstacle
                    found += _search(child, levels - 1)
    return found
