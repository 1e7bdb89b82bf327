"""Which images a run's weights were trained on, through any chain of `init_from` and teachers."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cifar_lab.config.loading.stages import source_path
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import is_under, parse_config
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.load import load_again, load_dataset
from cifar_lab.data.seen import NOTHING, Seen
from cifar_lab.data.splits import Rows, Selection, data_record, select
from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading, write_atomically
from cifar_lab.runs.directory import has_progress
from cifar_lab.runs.identity import paths_in, run_of

INHERITED_FILE = "seen.json"
_CHOOSING = {
    "batch_size", "val_size", "normalize", "mean", "std", "subset", "labels", "label_noise",
    "imbalance", "folds", "fold", "split_seed", "augment", "views", "hard_examples",
    "record_examples",
}  # fmt: skip
"""Settings that have no bearing on what is read."""


def inherited(config: Config, run: Path | None = None) -> Seen:
    """What the weights that it learns from were trained on. A `run` keeps its own record."""
    if config.data.rules == 2:  # its splits stay as they were, whatever the weights have seen
        return Seen(NOTHING.keys, (config.init_from,)) if config.init_from else NOTHING
    sources, seen = _earlier_weights(config), NOTHING
    # A run with no checkpoint yet starts anew, from the weights as they are now.
    are_at_hand = all(source_path(source).exists() for source in sources.values())
    if run and (run / INHERITED_FILE).exists() and (has_progress(run) or not are_at_hand):
        seen = _read_inherited(run / INHERITED_FILE)
    else:
        for source in dict.fromkeys(sources.values()):
            seen |= trained_on(source, _record_of(source), config.data.root, config.trust_code)
    return credited(seen, config)


def credited(seen: Seen, config: Config) -> Seen:
    """So that messages name a teacher by its setting."""
    if (sources := _earlier_weights(config)).keys() - {"init_from"}:
        return replace(seen, whose=f"weights of {' and '.join(sources)}")
    return seen


def write_inherited(run: Path, dataset: Dataset) -> None:
    if dataset.seen is not NOTHING:
        write_atomically(run / INHERITED_FILE, json.dumps(dataset.seen.record()).encode())


def seen_record(config: Config, dataset: Dataset, selection: Selection) -> dict[str, Any]:
    """For a checkpoint. A stored run has none, as its ancestors' images were never looked up."""
    if config.data.rules == 2:
        return {}
    rows = selection.train[:0] if config.trainer.max_steps == 0 else selection.train
    # In Python, the data may have been made without the config's `init_from`.
    earlier = inherited(config) if dataset.seen is NOTHING else dataset.seen
    return _record(dataset.seen, earlier, dataset, rows)


def note_further_training(record: dict[str, Any], dataset: Dataset, selection: Selection) -> int:
    """Add the data that a stock Trainer gives to a module's record, as it may be other data.

    Return how many of its held-out images the weights have seen unbeknown to its split.
    """
    if "seen" not in record:
        return 0
    known = trained_on("this model", record, None, False)
    record |= _record(inherited_in(record), known, dataset, selection.train)
    unheeded = known - dataset.seen.with_images(dataset.train, selection.train)
    in_val = unheeded.among(dataset.train)[selection.val]
    return int(in_val.sum() + unheeded.among(dataset.test).sum())


def inherited_in(record: dict[str, Any]) -> Seen:
    """From a checkpoint's record."""
    return Seen.from_record(record["seen"]["inherited"]) if "seen" in record else NOTHING


def trained_on(
    source: str,
    record: dict[str, Any],
    root: str | None,
    trust_code: bool,
    heirs: tuple[str, ...] = (),
) -> Seen:
    """By a checkpoint's record. For a stored run, it is worked out from that run's data.

    That is sought where the run found it, and at `root`.
    """
    if "seen" in record:
        return inherited_in(record) | Seen.from_record(record["seen"]["added"])
    seen = Seen(NOTHING.keys, (source,))
    if "config" not in record or source in heirs:
        return seen
    config = parse_config(record["config"])
    for place in dict.fromkeys((None, root)):
        with suppress(CifarLabError):
            dataset = load_again(config.data, record["data"]["fingerprint"], place, trust_code)
            seen = NOTHING.with_images(dataset.train, _training_rows(config, dataset, record))
            break
    for earlier in _earlier_weights(config).values():
        seen |= trained_on(earlier, _record_of(earlier), root, trust_code, (*heirs, source))
    return seen


class DataRecords:
    """The `data_record` of many configs, for which the same files are read once."""

    def __init__(self) -> None:
        self._read: dict[tuple[str, bytes], Dataset] = {}

    def __call__(self, config: Config, run: Path | None = None) -> dict[str, Any]:
        seen, settings = inherited(config, run), repr(config.data.model_dump(exclude=_CHOOSING))
        given, divided = (settings, b"given"), (settings, seen.keys.tobytes())
        if (dataset := self._read.get(given) or self._read.get(divided)) is None:
            dataset = load_dataset(config.data, seen)
            train, test = (  # the pixels are not needed again
                replace(part, images=part.images[:0].copy())
                for part in (dataset.train, dataset.test)
            )
            dataset = replace(dataset, train=train, test=test)
            self._read[divided if dataset.is_divided else given] = dataset
        dataset = replace(dataset, seen=seen)
        return data_record(dataset, select(config.data, dataset))


def _earlier_weights(config: Config) -> dict[str, str]:
    """By setting: `init_from`, and any run that a user's part names, such as a teacher.

    A student learns much of what its teacher has seen. A metric teaches nothing.
    """

    def is_trained(text: str) -> bool:
        with suppress(OSError, ValueError):  # the text is no path
            path = source_path(text)
            return bool(run_of(path)) or (path.suffix == ".ckpt" and path.is_file())
        return False

    return {
        key: text
        for key, text in paths_in(config).items()
        if key == "init_from" or (not is_under(key, "metrics") and is_trained(text))
    }


def _read_inherited(file: Path) -> Seen:
    try:
        with reading(file):
            return Seen.from_record(json.loads(file.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise CifarLabError(f"{file} is damaged. Restore it from a copy.") from error


def _record(first: Seen, earlier: Seen, dataset: Dataset, rows: Rows) -> dict[str, Any]:
    """`first` is what the run's own split went by, which `evaluate` needs to repeat it."""
    whole = earlier.with_images(dataset.train, rows).with_images(dataset.test, rows[:0])
    return {"seen": {"inherited": first.record(), "added": (whole - first).record()}}


def _training_rows(config: Config, dataset: Dataset, record: dict[str, Any]) -> Rows:
    """All of them, if the files of its subset or labels are gone or have changed."""
    with suppress(CifarLabError):
        selection = select(config.data, dataset)
        if selection.record().get("selection") == record["data"].get("selection"):
            return selection.train
    return np.arange(len(dataset.train))


def _record_of(source: str) -> dict[str, Any]:
    """Nothing for a file from elsewhere. Loading the weights will say what is wrong with one."""
    # Late, as it needs torch.
    from cifar_lab.runs.checkpoints import OWN_KEY, read_checkpoint, resolve_checkpoint

    with suppress(CifarLabError):
        return dict(read_checkpoint(resolve_checkpoint(source))[OWN_KEY])
    return {}
