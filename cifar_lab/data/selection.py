"""Which of the training images a run trains and validates on, and with which labels."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.lists import read_new_labels, read_subset
from cifar_lab.data.ordering import (
    fold_numbers,
    lasting_fold_numbers,
    rank_in_class,
    stratified,
    with_copies,
)
from cifar_lab.errors import CifarLabError
from cifar_lab.text import plural

Rows = NDArray[np.int64]
Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]
_SHARED_BY_THE_CIFARS = 1  # each one's test set has one of the other's training images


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
    notices: tuple[str, ...] = ()
    is_usual: bool = False
    """Whether it is the released split, which the fingerprint and `data.val_size` alone decide."""

    def record(self) -> dict[str, Any]:
        """A resume checks this, since the files that settings name can change."""
        if self.is_usual:
            return {}
        parts = (self.train, [-1], self.val, self.labels)
        return {"selection": hashlib.sha256(np.concatenate(parts).astype("<i8").data).hexdigest()}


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
    labels, notes, notices = dataset.train.labels, [], list(_on_the_test_set(config, dataset))
    if config.labels:
        labels, remark = read_new_labels(Path(config.labels), dataset, config)
        changed = (labels != dataset.train.labels).sum()
        notes.append(f"labels from {config.labels}, of which {changed:,} differ{remark}")
    rows = _in_turn(config, dataset)
    if not dataset.keeps_copies:
        rows = rows[~np.isin(dataset.train.contents[rows], dataset.test.contents)]
        if not len(rows):
            raise CifarLabError("Every training image is also a test image. Add other images.")
        if copies := len(labels) - len(rows):
            notes.append(f"without {plural(copies, 'training image')} that the test set also has")
            notices.append(
                f"The test set has exact copies of {plural(copies, 'training image')}, so the "
                "run neither trains nor validates on those."
            )
    if config.subset is not None:
        rows, note = _subset(config, dataset, labels, rows)
        notes.append(note)

    is_seen = dataset.seen.among(dataset.train)
    allowed = ~is_seen[rows] | config.allow_seen
    digests = rows.astype(np.uint64) if dataset.keeps_copies else dataset.train.contents[rows]
    if config.folds:
        groups, held_out = _folds(config, dataset, labels[rows], digests, allowed), config.fold
        notes.append(f"fold {config.fold} of folds 0 to {config.folds - 1} is for validation")
    else:
        groups, held_out = _validation(config, dataset, labels[rows], digests, allowed), 1
    parts = [rows[groups == number] for number in range(config.folds or 2)]
    val = parts[held_out]
    train = rows[groups != held_out]
    if not len(train):
        raise CifarLabError(
            "With their copies, the validation images leave none to train on. Lower data.val_size."
        )
    if not allowed.all():
        size = 0 if config.folds else validation_size(config, len(rows))
        if config.folds or not allowed[stratified(labels[rows], size)].all():
            notes.append("validation only on images that the starting weights were not trained on")
        if len(val) < size:
            notices.append(
                f"The starting weights were trained on {dataset.seen.in_words(dataset.train)} "
                f"outside the test set, so {len(val) or 'none'} of them can be held out for "
                f"validation, and not {size:,}. data.allow_seen=true validates on seen images."
            )
    if count := is_seen[val].sum():
        notices.append(f"The starting weights were trained on {count:,} of the validation images.")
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
    given = noisy.copy()
    given[val] = labels[val]
    if config.split_seed:
        notes.append(f"split seed {config.split_seed}")
    is_usual = dataset.keeps_copies and not notes
    return Selection(np.sort(train), np.sort(val), given, noisy, (*notes,), (*notices,), is_usual)


def seen_test_images(dataset: Dataset) -> int:
    """Published test sets stay as they are, with their few copies of training images."""
    is_seen = dataset.seen.among(dataset.test)
    if dataset.is_published and is_seen.any():
        is_seen &= ~np.isin(dataset.test.contents, dataset.train.contents)
    return int(is_seen.sum())


def _on_the_test_set(config: DataConfig, dataset: Dataset) -> Iterator[str]:
    if count := seen_test_images(dataset):
        if not config.allow_seen and count > _SHARED_BY_THE_CIFARS * dataset.is_published:
            raise CifarLabError(
                f"The starting weights were trained on {dataset.seen.in_words(dataset.test)} of "
                "the test set, so its score would be too good. Start from other weights, take "
                "those images out of the test set, or set data.allow_seen=true."
            )
        yield f"The starting weights were trained on {count:,} of the test images."
    yield from dataset.seen.doubts("the validation and test images")


def _in_turn(config: DataConfig, dataset: Dataset) -> Rows:
    """The rows are already in a random order, which the split_seed of 0 keeps."""
    if not config.split_seed:
        return np.arange(len(dataset.train))
    if dataset.keeps_copies:
        return _stream(config, 0).permutation(len(dataset.train))
    odd = _stream(config, 0).randint(2**64, dtype=np.uint64) | np.uint64(1)
    return (dataset.train.contents * odd).argsort(kind="stable")  # each image's own turn


def _validation(
    config: DataConfig, dataset: Dataset, labels: Rows, digests: Digests, allowed: Mask
) -> Rows:
    """1 for the validation images, and 0 for the others."""
    size = validation_size(config, len(labels))
    chosen = stratified(labels, size, allowed)
    if config.val_size:  # the number counts for more than the classes' shares
        if size > allowed.sum():
            raise _too_few(f"data.val_size={size}", dataset, int(allowed.sum()))
        chosen[np.flatnonzero(allowed & ~chosen)[: size - chosen.sum()]] = True
    return with_copies(chosen, digests).astype(np.int64)


def _folds(
    config: DataConfig, dataset: Dataset, labels: Rows, digests: Digests, allowed: Mask
) -> Rows:
    """Each image's fold. Images that are not allowed are in none, and always train."""
    folds, numbers = config.folds or 0, np.full(len(labels), -1)
    if folds > (distinct := len(np.unique(digests[allowed]))):
        if not allowed.all():
            raise _too_few(f"data.folds={folds}", dataset, distinct)
        raise CifarLabError(f"data.folds={folds} is more than the {distinct} images.")
    if dataset.keeps_copies:
        numbers[allowed] = fold_numbers(labels[allowed], folds)
    else:
        numbers[allowed] = lasting_fold_numbers(labels[allowed], folds, digests[allowed])
    return numbers


def _too_few(setting: str, dataset: Dataset, left: int) -> CifarLabError:
    return CifarLabError(
        f"{setting} needs images that the starting weights were not trained on, and {left:,} are "
        f"left: they were trained on {dataset.seen.in_words(dataset.train)}. Hold out fewer or "
        "none, or set data.allow_seen=true to validate on seen images."
    )


def _subset(config: DataConfig, dataset: Dataset, labels: Rows, rows: Rows) -> tuple[Rows, str]:
    subset, whole = config.subset or 0, len(rows)
    if not isinstance(subset, str):
        count = round(subset * whole) if subset <= 1 else int(subset)
        if not 1 <= count <= whole:
            raise CifarLabError(
                f"data.subset={subset} asks for {count:,} of the {whole:,} training images. "
                "Give a fraction, or a count within that."
            )
        return rows[stratified(labels[rows], count)], f"a subset of {count:,} of {whole:,} images"
    listed, remark = read_subset(Path(subset), dataset, config)
    rows = rows[np.isin(rows, listed)]
    if not len(rows):
        raise CifarLabError(f"{subset} lists no training image. Check the file.")
    return rows, f"the {len(rows):,} images that {subset} lists{remark}"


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
