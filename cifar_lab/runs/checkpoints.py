"""Checkpoint files: plain types only, replaced atomically, and verified when read."""

import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path, write_atomically
from cifar_lab.runs.directory import check_version, checkpoint_path
from cifar_lab.runs.migration import migrated_checkpoint

OWN_KEY = "cifar_lab"
"""Where a Lightning checkpoint holds the config, the data's record and the run's progress."""


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    packed = io.BytesIO()
    torch.save(checkpoint, packed)
    packed.seek(0)
    if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(packed):
        raise CifarLabError(
            f"The checkpoint would hold {', '.join(foreign)}, and could not be loaded safely. "
            "Keep only tensors and plain types in the state of models and callbacks."
        )
    backup = path.with_name("previous.ckpt") if path.name == "last.ckpt" else None
    write_atomically(path, packed.getbuffer(), backup)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            # torch.load ignores the checksums, and would hand back flipped bits as weights.
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("a checksum is wrong")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise CifarLabError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except MemoryError:
        raise
    except Exception as error:  # damage can surface as nearly anything
        raise DamagedCheckpointError(
            f"{path} is damaged, or holds more than tensors and plain types."
        ) from error
    own = checkpoint.get(OWN_KEY) if isinstance(checkpoint, dict) else None
    check_version(own.get("format_version") if isinstance(own, dict) else None, path)
    return migrated_checkpoint(checkpoint, checkpoint[OWN_KEY], path)


class DamagedCheckpointError(CifarLabError):
    pass


def resolve_checkpoint(source: str | os.PathLike[str], name: str = "last") -> Path:
    """The file that a user means by a run directory or a checkpoint's path."""
    path = user_path(source)
    if not path.is_dir():
        return path
    found = checkpoint_path(path, name)
    if not found.exists():
        reason = "best.ckpt needs a validation split" if name == "best" else "check the path"
        raise CifarLabError(f"{path} has no checkpoints/{name}.ckpt; {reason}.")
    return found


def network_weights(checkpoint: dict[str, Any], averaged: bool | None = None) -> dict[str, Any]:
    """The network's own state dict; by default the averaged one, if the recipe averages."""
    state = checkpoint["state_dict"]
    has_average = any(key.startswith("average.") for key in state)
    if averaged and not has_average:
        raise CifarLabError("This run kept no averaged weights; that needs average.decay above 0.")
    prefix = "average." if (has_average if averaged is None else averaged) else "network."
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
