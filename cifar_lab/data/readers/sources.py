"""Finding out what `data.root` holds."""

from contextlib import suppress
from pathlib import Path

from cifar_lab.data.readers import archives, arrays, folders, huggingface
from cifar_lab.data.readers.names import entries, plain_name
from cifar_lab.data.readers.source import HELD_OUT_NAMES, Finder, Options, Source
from cifar_lab.errors import CifarLabError

_LEVELS = 3  # the folder itself, its parent, and one more wrapping
_WHOLE_FOLDERS: tuple[Finder, ...] = (archives.find_batches, huggingface.find)
"""Where one of these finds data, there is nothing else to look for."""
_AMONG_OTHERS: tuple[Finder, ...] = (archives.find_archives, folders.find, arrays.find)
_QUICKEST_FIRST = ("python", "binary", "parquet", "folders", "arrow", "arrays", "archive")
_NOT_READ = (".mat", ".h5", ".hdf5", ".pt", ".pth", ".pkl", ".json", ".xlsx", ".xls", ".tfrecord")


def find_sources(root: Path, options: Options) -> list[Source]:
    if root.is_dir():
        return _search(root, options, _LEVELS)
    if not root.is_file():
        return []
    if root.suffix.lower() in (".parquet", ".arrow"):
        return huggingface.find(root.parent, options)
    if root.suffix.lower() in _NOT_READ:
        raise CifarLabError(
            f"{root} is of a kind that is not read. Save its images and labels with numpy.savez, "
            "or name a torch Dataset that reads it: data._target_=torchvision.datasets.SVHN."
        )
    by_file = arrays.find_file(root, options) or folders.find_table(root, options)
    return by_file or [archives.archive_source(root, options)]


def choose_source(sources: list[Source], name: str) -> Source:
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
