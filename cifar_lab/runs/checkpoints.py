"""Checkpoints and other files of weights: replaced atomically, and verified when they are read.

They hold tensors and plain types alone, so reading one runs no code.
"""

import argparse
import io
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cifar_lab.config.loading.stages import STEP, source_path
from cifar_lab.errors import CifarLabError
from cifar_lab.files import load_torch_file, reading, user_path, write_atomically
from cifar_lab.runs.directory import check_version, checkpoint_path
from cifar_lab.runs.migration import migrated_checkpoint

OWN_KEY = "cifar_lab"
"""Where a Lightning checkpoint holds the config, the data's record and the run's progress."""
_DEEPEST_WRAPPER = 3
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# What training scripts keep beside the weights. None of it runs code of the file's choosing.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bhilBHILefd"),
    *((_NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]


class DamagedCheckpointError(CifarLabError):
    """The file is there and cannot be used, so a resume may fall back on an earlier one."""


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    state_dicts: dict[str, dict[str, Tensor]]
    """By their place in the file, such as `model_ema`; the whole file's is the empty string."""
    record: dict[str, Any] = field(default_factory=dict)
    """Of one of our runs: what its checkpoint says about it."""
    computed: dict[str, Tensor] = field(default_factory=dict)
    """Of one of our runs: the results of the network's parametrizations."""


def write_checkpoint(path: Path, checkpoint: dict[str, Any], *copies: Path) -> None:
    packed = io.BytesIO()
    torch.save(checkpoint, packed)
    packed.seek(0)
    if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(packed):
        raise CifarLabError(
            f"The checkpoint would hold {', '.join(foreign)}, and could not be loaded safely. "
            "Keep only tensors and plain types in the state of models and callbacks."
        )
    for file in (path, *copies):
        backup = file.with_name("previous.ckpt") if file.name == "last.ckpt" else None
        write_atomically(file, packed.getbuffer(), backup)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """One of ours, in today's format."""
    return _as_checkpoint(_read(path), path)


def read_weights(source: str) -> WeightsFile:
    """Those of a run or a checkpoint, or those in a torch or .safetensors file from elsewhere."""
    content = _read(path := resolve_checkpoint(source))
    if isinstance(content, Mapping) and OWN_KEY in content:
        checkpoint = _as_checkpoint(content, path)
        weights, computed = network_weights(checkpoint), network_weights(checkpoint, computed=True)
        return WeightsFile(path, {"": weights}, checkpoint[OWN_KEY], computed)
    if not (found := dict(_state_dicts(content, ()))):
        raise CifarLabError(f"{path} holds no named tensors. Save the model's state_dict().")
    return WeightsFile(path, found)


def resolve_checkpoint(source: str | os.PathLike[str], name: str = "last") -> Path:
    """The file that a user means by a run directory, `RUN@STEP` or a checkpoint's path."""
    path = source_path(source)
    if path != user_path(source) and path.name.startswith(STEP) and not path.exists():
        kept = [file.stem[len(STEP) :] for file in path.parent.glob(f"{STEP}*.ckpt")]
        kept.sort(key=lambda step: (len(step), step))
        raise CifarLabError(
            f"There is no {source}. The steps kept there are: {', '.join(kept) or 'none'}. Check "
            f"the path, or train that run with trainer.save_at_steps=[{path.stem[len(STEP) :]}]."
        )
    if not path.is_dir():
        return path
    found = checkpoint_path(path, name)
    if not found.exists():
        reason = "best.ckpt needs a validation split" if name == "best" else "check the path"
        raise CifarLabError(f"{path} has no checkpoints/{name}.ckpt; {reason}.")
    return found


def network_weights(
    checkpoint: dict[str, Any], averaged: bool | None = None, computed: bool = False
) -> dict[str, Any]:
    """The network's state dict, or its `computed` weights; by default the average's, if any."""
    state = checkpoint["state_dict"]
    has_average = any(key.startswith("average.") for key in state)
    if averaged and not has_average:
        raise CifarLabError("This run kept no averaged weights; that needs average.decay above 0.")
    prefix = "average." if (has_average if averaged is None else averaged) else "network."
    state = checkpoint[OWN_KEY].get("computed", {}) if computed else state
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def _read(path: Path) -> Any:
    with reading(path):
        path.open("rb").close()  # a file that is missing or forbidden is not damaged
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            return load_torch_file(path)
    except MemoryError:
        raise
    except Exception as error:  # damage can surface as nearly anything
        wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise DamagedCheckpointError(
                f"{path} holds a pickled {wanted[1]}, and loading that could run code. Where you "
                "trust it, load it yourself and save the model's state_dict() alone."
            ) from None
        raise DamagedCheckpointError(
            f"{path} is damaged, or is not a torch or .safetensors file of weights. "
            "Get a fresh copy."
        ) from error


def _as_checkpoint(content: Any, path: Path) -> dict[str, Any]:
    record: Any = content.get(OWN_KEY) if isinstance(content, dict) else None
    check_version(record.get("format_version") if isinstance(record, dict) else None, path)
    return migrated_checkpoint(content, record, path)


def _state_dicts(content: Any, place: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if isinstance(content, list | tuple):
        content = dict(enumerate(content[:10]))
    if not isinstance(content, Mapping) or len(place) > _DEEPEST_WRAPPER:
        return
    if tensors := {k: v for k, v in content.items() if isinstance(k, str) and torch.is_tensor(v)}:
        yield ".".join(place), tensors
    for key, value in content.items():
        yield from _state_dicts(value, (*place, str(key)))
