"""NumPy's files, read a piece at a time and never unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from cifar_lab.data.dataset import check_bytes
from cifar_lab.errors import CifarLabError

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


def arrays_in(path: Path) -> list[StoredArray]:
    if path.suffix.lower() == ".npy":
        return [StoredArray(path)]
    with _explaining(path), zipfile.ZipFile(path) as archive:
        return [StoredArray(path, name) for name in archive.namelist()]


def _read_header(stream: IO[bytes]) -> Any:
    is_first = npy_format.read_magic(stream) == (1, 0)
    read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
    return read(stream)


@contextmanager
def _explaining(place: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = (str(error) or repr(error)).splitlines()[0]
        raise CifarLabError(f"Cannot read {place}: {cause}. Get a fresh copy.") from error
