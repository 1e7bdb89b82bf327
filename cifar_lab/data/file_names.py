"""The names of files and folders, seen without the untidiness that copies pick up."""

import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading

HELD_OUT_NAMES = ("test", "val", "valid", "validation")
_LITTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin"}
_IMAGE_ENDINGS = (
    ".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
)  # fmt: skip
UNREAD_ENDINGS = (".heic", ".heif", ".jxl", ".jp2")
"""They count as images, so that they are refused by name and not passed over."""
_NEWER_ENDINGS = (".avif", ".jpe", ".pbm", ".pnm", *UNREAD_ENDINGS)


def is_image_name(path: Path | str, rules: int = 3) -> bool:
    return str(path).lower().endswith(_IMAGE_ENDINGS + (_NEWER_ENDINGS if rules > 2 else ()))


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def is_litter(name: str) -> bool:
    """Whether an operating system or an editor left this."""
    name = plain_name(name)
    endings = ("~", ".bak", ".tmp", ".swp", ":zone.identifier")
    return name in _LITTER or name.startswith((".", "~$")) or name.endswith(endings)


def entries(folder: Path) -> list[Path]:
    with reading(folder):
        found = [path for path in folder.iterdir() if not is_litter(path.name)]
    return sorted(found, key=lambda path: (plain_name(path.name), path.name))


def by_plain_name(paths: list[Path]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in paths:
        other = named.setdefault(plain_name(path.name), path)
        if other != path:
            raise CifarLabError(f"{other} and {path} differ only in case. Merge or rename them.")
    return named


def files_below(
    folder: Path,
    on_error: Callable[[CifarLabError], None] | None = None,
    above: frozenset[Path] = frozenset(),
) -> Iterator[Path]:
    """Every file at any depth, in a fixed order, following links but not their loops."""
    real = folder.resolve()
    try:
        with reading(folder):
            inside = [(path, path.is_dir()) for path in entries(folder) if real not in above]
    except CifarLabError as error:
        if on_error is None:
            raise
        on_error(error)
        return
    for path, is_folder in inside:
        yield from files_below(path, on_error, above | {real}) if is_folder else [path]
