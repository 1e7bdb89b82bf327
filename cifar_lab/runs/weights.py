"""Reading the weights of one of our runs, or of a file from elsewhere, without running anything."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading
from cifar_lab.runs.checkpoints import OWN_KEY, network_weights, read_checkpoint, resolve_checkpoint

_DEEPEST_WRAPPER = 3
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# What training scripts keep beside the weights. None of it runs code of the file's choosing.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bhilBHILefd"),
    *((_NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    state_dicts: dict[str, dict[str, Tensor]]
    """By their place in the file, such as `model_ema`; the whole file's is the empty string."""
    record: dict[str, Any] = field(default_factory=dict)
    """Of one of our runs: what its checkpoint says about it."""


def read_weights(source: str) -> WeightsFile:
    path = resolve_checkpoint(source)
    with reading(path), path.open("rb"):
        content = _safetensors(path) if path.suffix.lower() == ".safetensors" else _torch_file(path)
    if isinstance(content, Mapping) and OWN_KEY in content:
        checkpoint = read_checkpoint(path)
        return WeightsFile(path, {"": network_weights(checkpoint)}, checkpoint[OWN_KEY])
    if not (found := dict(_state_dicts(content, ()))):
        raise CifarLabError(f"{path} holds no named tensors. Save the model's state_dict().")
    return WeightsFile(path, found)


def _safetensors(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise CifarLabError(f"{path} is damaged: {error}. Get a fresh copy.") from error


def _torch_file(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch.load ignores the checksums. Some files are saved without them.
                if any(info.CRC for info in archive.infolist()) and archive.testzip():
                    raise ValueError("a checksum is wrong")
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # damage can surface as nearly anything
        wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise CifarLabError(
                f"{path} holds a pickled {wanted[1]}, and loading that could run code. Where you "
                "trust it, load it yourself and save the model's state_dict() alone."
            ) from None
        raise CifarLabError(
            f"{path} is damaged, or is not a torch or .safetensors file of weights. "
            "Get a fresh copy."
        ) from error


def _state_dicts(content: Any, place: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content[:10]))
    if not isinstance(content, Mapping) or len(place) > _DEEPEST_WRAPPER:
        return
    if tensors := {k: v for k, v in content.items() if isinstance(k, str) and torch.is_tensor(v)}:
        yield ".".join(place), tensors
    for key, value in content.items():
        yield from _state_dicts(value, (*place, str(key)))
