"""A set of images that weights were trained on, each known by its content and by its path."""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from cifar_lab.data.file_names import HELD_OUT_NAMES, plain_name

if TYPE_CHECKING:
    from cifar_lab.data.dataset import Split

_KEY_BYTES = 6  # among a million images, a new one is taken for seen once in 100 million


@dataclass(frozen=True, eq=False)
class Seen:
    keys: NDArray[np.uint64]
    """Short digests of contents and of paths, sorted."""
    unknown: tuple[str, ...] = ()
    """Earlier weights that do not say what they were trained on."""
    whose: str = "starting weights"
    """What messages call the weights."""

    @property
    def trained_on(self) -> str:
        return f"{self.whose} were trained on"

    def among(self, split: "Split") -> NDArray[np.bool_]:
        """Which images are known by content or by path, or are copies of such."""
        if not len(self.keys):
            return np.zeros(len(split), bool)
        is_known = np.logical_or.reduce(np.isin(_keys(split), self.keys))
        return with_copies(is_known, split.contents)

    def in_words(self, split: "Split") -> str:
        """How many of them it has. Another photo can have the same path, so that is said."""
        count = self.among(split).sum()
        by_path = count - np.isin(_keys(split)[0], self.keys).sum()
        doubt = f" ({by_path:,} have other pixels now, and are known by their paths)"
        return f"{count:,} of the {len(split):,} images{doubt if by_path else ''}"

    def doubts(self, images: str) -> Iterator[str]:
        for source in self.unknown:
            yield f"It is unknown which images {source} was trained on; {images} may be among them."

    def with_images(self, split: "Split", rows: NDArray[np.int64]) -> "Seen":
        """Seen images are noted again too, as they may have a new name or a new size by now."""
        chosen = self.among(split)
        chosen[rows] = True
        return self | Seen(_keys(split)[:, with_copies(chosen, split.contents)].ravel())

    def __or__(self, other: "Seen") -> "Seen":
        unknown = tuple(dict.fromkeys(self.unknown + other.unknown))
        return Seen(np.union1d(self.keys, other.keys), unknown)

    def __sub__(self, other: "Seen") -> "Seen":
        unknown = tuple(source for source in self.unknown if source not in other.unknown)
        return Seen(np.setdiff1d(self.keys, other.keys), unknown)

    def record(self) -> dict[str, Any]:
        packed = self.keys.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_KEY_BYTES]
        return {"keys": base64.b64encode(packed.tobytes()).decode(), "unknown": list(self.unknown)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        packed = np.frombuffer(base64.b64decode(record["keys"]), np.uint8).reshape(-1, _KEY_BYTES)
        keys = np.pad(packed, ((0, 0), (0, 8 - _KEY_BYTES))).view("<u8").ravel()
        return cls(keys, tuple(record["unknown"]))


NOTHING = Seen(np.empty(0, np.uint64))


def with_copies(chosen: NDArray[np.bool_], digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """The chosen images, and those with the same content."""
    return np.isin(digests, digests[chosen])


def _keys(split: "Split") -> NDArray[np.uint64]:
    """A row for the contents, and one for the paths if there are any."""
    rows = [split.contents]
    if split.names is not None:
        start = f"{split.root_name}/" if split.root_name in ("train", *HELD_OUT_NAMES) else ""
        digests = (_digest_of_name(name, start) for name in split.names.tolist())
        rows.append(np.fromiter(digests, np.uint64))
    return np.stack(rows) >> np.uint64(64 - 8 * _KEY_BYTES)


def _digest_of_name(name: bytes, start: str) -> int:
    """A photo that is saved again may get another ending, or another letter case.

    The root may be a split's folder or the one above, so `train/` never counts and `test/` always.
    """
    stem = plain_name(name.rsplit(b".", 1)[0].decode(errors="surrogateescape")).replace("\\", "/")
    path = (start + stem).removeprefix("train/")
    return int.from_bytes(hashlib.sha256(path.encode(errors="surrogateescape")).digest()[:8])
