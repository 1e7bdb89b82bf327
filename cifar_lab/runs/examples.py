"""What `data.record_examples` keeps: each training image's loss and correctness in each epoch."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically

if TYPE_CHECKING:
    import pandas

EXAMPLES_FILE = "examples.npz"


def write_examples(directory: Path, arrays: Mapping[str, Any]) -> None:
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    write_atomically(directory / EXAMPLES_FILE, packed.getbuffer())


def read_examples(directory: Path) -> "pandas.DataFrame":
    path = directory / EXAMPLES_FILE
    try:
        with path.open("rb") as stream, np.load(stream) as saved:
            return examples_table(saved)
    except FileNotFoundError:
        raise CifarLabError(
            f"{directory} has no {EXAMPLES_FILE}. Use a run that has trained with "
            "data.record_examples=true, and whose training step gave its logits."
        ) from None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise CifarLabError(f"{path} is damaged: {error}. Restore it from a copy.") from error


def examples_table(arrays: Mapping[str, np.ndarray]) -> "pandas.DataFrame":
    """A row for each `index`. `loss` and `correct` each have a column for each epoch, from 1."""
    import pandas

    index, was_seen = pandas.Index(arrays["index"], name="index"), arrays["correct"] >= 0
    epochs = range(1, was_seen.shape[1] + 1)
    parts = {
        name: pandas.DataFrame(arrays[name], index, epochs, float).where(was_seen)
        for name in ("loss", "correct")
    }
    return pandas.concat(parts, axis=1, names=[None, "epoch"]).sort_index()
