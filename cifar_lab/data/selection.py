"""Which of the training images a run trains and validates on, and with which labels."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.readers.lists import read_indices, read_new_labels
from cifar_lab.data.strata import fold_numbers, rank_in_class, stratified
from cifar_lab.errors import CifarLabError

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    train: Rows
    val: Rows
    """Rows of `Dataset.train`."""
    labels: Rows
    """For all its rows, as the run sees them."""
    noisy_labels: Rows
    """The same, but with the noise that validation images have where their fold trains."""
    notes: tuple[str, ...] = ()
    """What was done to the data, if anything but holding out validation images."""

    def record(self) -> dict[str, Any]:
        """A resume checks this, since the files that settings name can change."""
        parts = (self.train, [-1], self.val, self.labels)
        digest = hashlib.sha256(np.concatenate(parts).astype("<i8").data).hexdigest()
        return {"selection": digest} if self.notes else {}


def validation_size(config: DataConfig, images: int) -> int:
    size = min(5000, images // 10) if config.val_size is None else config.val_size
    if size >= images:
        raise CifarLabError(
            f"data.val_size={size} leaves none of the {images:,} training images to train on. "
            "Make it smaller."
        )
    return size


def select(config: DataConfig, dataset: Dataset) -> Selection:
    """In this order: new labels, the subset, validation or folds, the long tail, and noise."""
    labels, notes = dataset.train.labels, []
    if config.labels:
        labels = read_new_labels(Path(config.labels), dataset)
        changed = (labels != dataset.train.labels).sum()
        notes.append(f"labels from {config.labels}, of which {changed:,} differ")
    # The rows are already in a random order, which the split_seed of 0 keeps.
    rows = np.arange(len(labels))
    rows = _stream(config, 0).permutation(rows) if config.split_seed else rows
    if config.subset is not None:
        rows, note = _subset(config.subset, dataset, labels, rows)
        notes.append(note)
    if config.folds:
        if config.folds > len(rows):
            raise CifarLabError(f"data.folds={config.folds} is more than the {len(rows)} images.")
        groups, held_out = fold_numbers(labels[rows], config.folds), config.fold
        notes.append(f"fold {config.fold} of folds 0 to {config.folds - 1} is for validation")
    else:
        size = validation_size(config, len(rows))
        groups, held_out = stratified(labels[rows], size).astype(np.int64), 1
    parts = [rows[groups == number] for number in range(config.folds or 2)]
    val = parts[held_out]
    train = rows[groups != held_out]
    if config.imbalance > 1:
        train = _long_tail(train, labels, len(dataset.classes), config.imbalance)
        counts = np.bincount(labels[train], minlength=len(dataset.classes))
        notes.append(f"a long tail, from {counts[0]:,} images of the first class to {counts[-1]:,}")
    noisy = labels
    if config.label_noise:  # fold by fold, so that an image has one noisy label in all runs
        noisy = _with_noise(
            config, labels, len(dataset.classes), parts if config.folds else [train]
        )
        notes.append(f"{(noisy != labels)[train].sum():,} training labels are changed at random")
    seen = noisy.copy()
    seen[val] = labels[val]
    if config.split_seed:
        notes.append(f"split seed {config.split_seed}")
    return Selection(np.sort(train), np.sort(val), seen, noisy, tuple(notes))


def _subset(subset: float | str, dataset: Dataset, labels: Rows, rows: Rows) -> tuple[Rows, str]:
    whole = len(rows)
    if not isinstance(subset, str):
        count = round(subset * whole) if subset <= 1 else int(subset)
        if not 1 <= count <= whole:
            raise CifarLabError(
                f"data.subset={subset} asks for {count:,} of the {whole:,} training images. "
                "Give a fraction, or a count within that."
            )
        return rows[stratified(labels[rows], count)], f"a subset of {count:,} of {whole:,} images"
    listed = read_indices(Path(subset), dataset.source_count)
    rows = rows[np.isin(dataset.train.index[rows], listed)]
    if not len(rows):
        raise CifarLabError(f"{subset} lists no training image. Check the file.")
    note = f"the {len(rows):,} images that {subset} lists"
    if others := len(listed) - len(rows):
        note += f" ({others:,} more are test images or unreadable)"
    return rows, note


def _long_tail(rows: Rows, labels: Rows, classes: int, ratio: float) -> Rows:
    """Cui and others' exponential profile (Class-Balanced Loss, 2019)."""
    largest = np.bincount(labels[rows]).max()
    quotas = (largest * (1 / ratio) ** (np.arange(classes) / (classes - 1)) + 1e-9).astype(int)
    return rows[rank_in_class(labels[rows]) < np.maximum(quotas, 1)[labels[rows]]]


def _with_noise(config: DataConfig, labels: Rows, classes: int, parts: list[Rows]) -> Rows:
    """Each changed label becomes one of the other classes, all alike."""
    turn = _stream(config, 1).permutation(len(labels))
    shifts = _stream(config, 2).randint(1, classes, len(labels), np.int64)
    noisy = labels.copy()
    for rows in parts:
        chosen = rows[turn[rows].argsort()[: round(config.label_noise * len(rows))]]
        noisy[chosen] = (labels[chosen] + shifts[chosen]) % classes
    return noisy


def _stream(config: DataConfig, purpose: int) -> np.random.RandomState:
    return np.random.RandomState([config.split_seed, purpose])
