"""Reading CIFAR's pickles without running anything from them.

Not even NumPy is called on a file's behalf: given a forged object dtype, it would follow pointers
from the file. Stand-ins collect each array's shape and bytes, and only plain numbers come of them.
"""

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np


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


_STAND_INS = {
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, raw: int(_from_buffer(raw, dtype, (), "C")),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _encoding: text.encode("latin-1"),  # protocol 2's bytes
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which data never needs")
        stand_in = _STAND_INS[key]
        # A fresh function each time, so that a pickle cannot set attributes on what is shared.
        return stand_in and (lambda *arguments: stand_in(*arguments))


def load_dictionary(content: bytes) -> dict[str, Any]:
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


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
