"""Which images a run trains, validates and tests on, and with which labels.

`hold_out_test_set` divides data that has no test set, as it is loaded. `select` does the rest. A
held-out image takes its exact copies with it, and is one that the starting weights have not seen.
"""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.dataset import Dataset, Split
from cifar_lab.data.image_lists import read_new_labels, read_subset
from cifar_lab.data.seen import Seen, with_copies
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


def select(config: DataConfig, dataset: Dataset) -> Selection:
    """In this order: new labels, the subset, validation or folds, the long tail, and noise."""
    labels, notes, notices = dataset.train.labels, [], list(_on_the_test_set(config, dataset))
    if config.labels:
        labels, remark = read_new_labels(Path(config.labels), dataset, config)
        changed = (labels != dataset.train.labels).sum()
        notes.append(f"labels from {config.labels}, of which {changed:,} differ{remark}")
    rows = _without_test_copies(dataset, _in_turn(config, dataset))
    if copies := len(labels) - len(rows):
        notes.append(f"without {plural(copies, 'training image')} that the test set also has")
        notices.append(
            f"The test set has exact copies of {plural(copies, 'training image')}, so the "
            "run neither trains nor validates on those."
        )
    if config.subset is not None:
        rows, note = _subset(config, dataset, labels, rows)
        notes.append(note)

    is_seen = (seen := dataset.seen).among(dataset.train)
    allowed = ~is_seen[rows] | config.allow_seen
    digests = rows.astype(np.uint64) if dataset.keeps_copies else dataset.train.contents[rows]
    if config.folds:
        numbers = _folds(config, dataset, labels[rows], digests, allowed)
        folds, is_val = [rows[numbers == n] for n in range(config.folds)], numbers == config.fold
        notes.append(f"fold {config.fold} of folds 0 to {config.folds - 1} is for validation")
    else:
        folds, is_val = [], _validation(config, dataset, labels[rows], digests, allowed)
    train, val = rows[~is_val], rows[is_val]
    if not len(train):
        raise CifarLabError(
            "With their copies, the validation images leave none to train on. Lower data.val_size."
        )
    if not allowed.all():
        size = 0 if config.folds else validation_size(config, len(rows))
        if config.folds or not allowed[stratified(labels[rows], size)].all():
            notes.append(f"validation only on images that the {seen.whose} were not trained on")
        if len(val) < size:
            notices.append(
                f"The {seen.trained_on} {seen.in_words(dataset.train)} "
                f"outside the test set, so {len(val) or 'none'} of them can be held out for "
                f"validation, and not {size:,}. data.allow_seen=true validates on seen images."
            )
    if count := is_seen[val].sum():
        notices.append(f"The {seen.trained_on} {count:,} of the validation images.")
    if config.imbalance > 1:
        train = _long_tail(train, labels, len(dataset.classes), config.imbalance)
        counts = np.bincount(labels[train], minlength=len(dataset.classes))
        notes.append(f"a long tail, from {counts[0]:,} images of the first class to {counts[-1]:,}")
    noisy = labels
    if config.label_noise:  # fold by fold, so that an image has one noisy label in all runs
        noisy = _with_noise(config, labels, len(dataset.classes), folds or [train])
        notes.append(f"{(noisy != labels)[train].sum():,} training labels are changed at random")
    given = noisy.copy()
    given[val] = labels[val]
    if config.split_seed:
        notes.append(f"split seed {config.split_seed}")
    is_usual = dataset.keeps_copies and not notes
    return Selection(np.sort(train), np.sort(val), given, noisy, (*notes,), (*notices,), is_usual)


def hold_out_test_set(whole: Split, config: DataConfig, seen: Seen) -> tuple[list[Split], str]:
    """The training and test images, and a notice. They take over the memory of `whole`.

    The images take turns by checksum, which is as good as at random, and the same in every layout.
    """
    checksums = whole.checksums
    if checksums is None:
        checksums = np.array([zlib.crc32(image.tobytes()) for image in whole.images])
    order, is_seen = checksums.argsort(kind="stable"), seen.among(whole)
    wanted = min(max(1, round(config.test_fraction * len(whole))), len(whole) - 1)
    is_test = stratified(whole.labels[order], wanted, ~is_seen[order])
    if config.rules > 2:
        is_test = with_copies(is_test, whole.contents[order])
    if not (count := int(is_test.sum())):
        raise CifarLabError(
            f"No image is left to test on, as the {seen.trained_on} "
            f"{seen.in_words(whole)}. Add new images, or set data.allow_seen=true."
        )
    if count == len(whole):
        raise CifarLabError(
            "With their copies, the test images would be all that there are. Add other images, "
            "or lower data.test_fraction."
        )
    how = "the same for every seed, with each class in proportion."
    if is_seen.any():
        how = f"only unseen ones, as the {seen.trained_on} {seen.in_words(whole)}."
        if count < wanted:
            how += f" Too few are left for data.test_fraction, which asks for {wanted:,}."
    whole = whole.reordered(order[is_test.argsort(kind="stable")])
    return [whole[:-count], whole[-count:]], (
        f"The data has no test set, so {count:,} of its {len(whole):,} images are held out as "
        f"one: {how}"
    )


def data_record(dataset: Dataset, selection: Selection) -> dict[str, Any]:
    """Two equal records have the same images, on the same sides, with the same labels."""
    sizes = {"train_images": len(selection.train), "val_images": len(selection.val)}
    seen = {"seen_test_images": count} if (count := seen_test_images(dataset)) else {}
    return dataset.record() | selection.record() | sizes | seen


def seen_test_images(dataset: Dataset) -> int:
    """Published test sets stay as they are, with their few copies of training images."""
    is_seen = dataset.seen.among(dataset.test)
    if dataset.is_published and is_seen.any():
        is_seen &= ~np.isin(dataset.test.contents, dataset.train.contents)
    return int(is_seen.sum())


def validation_size(config: DataConfig, images: int) -> int:
    size = min(5000, images // 10) if config.val_size is None else config.val_size
    if size >= images:
        raise CifarLabError(
            f"data.val_size={size} leaves none of the {images:,} training images to train on. "
            "Make it smaller."
        )
    return size


def stratified(labels: Rows, count: int, allowed: Mask | None = None) -> Mask:
    """The first images of each class, in proportion. Too few `allowed` ones leave a class short."""
    quotas, remainders = np.divmod(np.bincount(labels) * count, len(labels))
    quotas[np.argsort(-remainders, kind="stable")[: count - quotas.sum()]] += 1
    chosen = np.ones(len(labels), bool) if allowed is None else allowed.copy()
    candidates = labels[chosen]
    chosen[chosen.nonzero()] = _rank_in_class(candidates) < quotas[candidates]
    return chosen


def _on_the_test_set(config: DataConfig, dataset: Dataset) -> Iterator[str]:
    if count := seen_test_images(dataset):
        if not config.allow_seen and count > _SHARED_BY_THE_CIFARS * dataset.is_published:
            raise CifarLabError(
                f"The {dataset.seen.trained_on} {dataset.seen.in_words(dataset.test)} of "
                "the test set, so its score would be too good. Use other weights, take "
                "those images out of the test set, or set data.allow_seen=true."
            )
        yield f"The {dataset.seen.trained_on} {count:,} of the test images."
    yield from dataset.seen.doubts("the validation and test images")


def _in_turn(config: DataConfig, dataset: Dataset) -> Rows:
    """The rows are already in a random order, which the split_seed of 0 keeps."""
    if not config.split_seed:
        return np.arange(len(dataset.train))
    if dataset.keeps_copies:
        return _stream(config, 0).permutation(len(dataset.train))
    odd = _stream(config, 0).randint(2**64, dtype=np.uint64) | np.uint64(1)
    return (dataset.train.contents * odd).argsort(kind="stable")  # each image's own turn


def _without_test_copies(dataset: Dataset, rows: Rows) -> Rows:
    if dataset.keeps_copies:
        return rows
    rows = rows[~np.isin(dataset.train.contents[rows], dataset.test.contents)]
    if not len(rows):
        raise CifarLabError("Every training image is also a test image. Add other images.")
    return rows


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


def _validation(
    config: DataConfig, dataset: Dataset, labels: Rows, digests: Digests, allowed: Mask
) -> Mask:
    size = validation_size(config, len(labels))
    chosen = stratified(labels, size, allowed)
    if config.val_size:  # the number counts for more than the classes' shares
        if size > allowed.sum():
            raise _too_few(f"data.val_size={size}", dataset, int(allowed.sum()))
        chosen[np.flatnonzero(allowed & ~chosen)[: size - chosen.sum()]] = True
    return with_copies(chosen, digests)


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
        numbers[allowed] = _dealt_folds(labels[allowed], folds)
    else:
        numbers[allowed] = _lasting_folds(labels[allowed], folds, digests[allowed])
    return numbers


def _dealt_folds(labels: Rows, folds: int) -> Rows:
    """Deal the images out in turn, class after class."""
    numbers = np.empty_like(labels)
    numbers[labels.argsort(kind="stable")] = np.arange(len(labels)) % folds
    return numbers


def _lasting_folds(labels: Rows, folds: int, digests: Digests) -> Rows:
    """Copies share a fold, and a fold is a stretch of each class, so a new image moves few."""
    firsts, group = np.unique(digests, return_index=True, return_inverse=True)[1:]
    leaders = np.sort(firsts)
    own, numbers = labels[leaders], np.empty_like(labels)
    dealt = _dealt_folds(own, folds)
    numbers[leaders[own.argsort(kind="stable")]] = dealt[np.lexsort((dealt, own))]
    return numbers[firsts[group]]


def _too_few(setting: str, dataset: Dataset, left: int) -> CifarLabError:
    return CifarLabError(
        f"{setting} needs images that the {dataset.seen.whose} were not trained on, and {left:,} "
        f"are left: they were trained on {dataset.seen.in_words(dataset.train)}. Hold out fewer or "
        "none, or set data.allow_seen=true to validate on seen images."
    )


def _long_tail(rows: Rows, labels: Rows, classes: int, ratio: float) -> Rows:
    """Cui and others' exponential profile (Class-Balanced Loss, 2019)."""
    largest = np.bincount(labels[rows]).max()
    quotas = (largest * (1 / ratio) ** (np.arange(classes) / (classes - 1)) + 1e-9).astype(int)
    return rows[_rank_in_class(labels[rows]) < np.maximum(quotas, 1)[labels[rows]]]


def _with_noise(config: DataConfig, labels: Rows, classes: int, parts: list[Rows]) -> Rows:
    """Each changed label becomes one of the other classes, all alike."""
    turn = _stream(config, 1).permutation(len(labels))
    shifts = _stream(config, 2).randint(1, classes, len(labels), np.int64)
    noisy = labels.copy()
    for rows in parts:
        chosen = rows[turn[rows].argsort()[: round(config.label_noise * len(rows))]]
        noisy[chosen] = (labels[chosen] + shifts[chosen]) % classes
    return noisy


def _rank_in_class(labels: Rows) -> Rows:
    counts, ranks = np.bincount(labels), np.empty_like(labels)
    starts = np.repeat(counts.cumsum() - counts, counts)
    ranks[labels.argsort(kind="stable")] = np.arange(len(labels)) - starts
    return ranks


def _stream(config: DataConfig, purpose: int) -> np.random.RandomState:
    return np.random.RandomState([config.split_seed, purpose])
