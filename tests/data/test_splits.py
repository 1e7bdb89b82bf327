"""Subsets, other labels, noise, long tails, folds, class weights and other image sizes."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.data.augment.transforms import rescale
from cifar_lab.data.load import load_dataset
from cifar_lab.data.splits import select
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.predictions import HELD_OUT_FILE, read_predictions
from tests.helpers import MLP, TINY, TRUST, interrupt, largest_gap, resume, train, weights_of

SHAPES = ("data=shapes", "data.train_size=1000", "data.test_size=10", "data.val_size=0")
DATASET = load_dataset(compose(*SHAPES).data)
TRUE, INDEX = DATASET.train.labels, DATASET.train.index


def selected(*overrides):
    return select(compose(*SHAPES, *overrides).data, DATASET)


def counts(rows):
    return np.bincount(TRUE[rows], minlength=10).tolist()


def test_a_subset_is_stratified_and_larger_ones_hold_the_smaller():
    tenth, half = selected("data.subset=0.1"), selected("data.subset=500", "seed=3")
    assert (counts(tenth.train), counts(half.train)) == ([10] * 10, [50] * 10)
    assert set(tenth.train) < set(half.train)
    assert set(selected("data.subset=0.1", "data.split_seed=1").train) != set(tenth.train)
    held = selected("data.subset=0.1", "data.val_size=20")
    assert sorted([*held.train, *held.val]) == list(tenth.train)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("list.txt", lambda path: path.write_text("7\n3\n\n999\n")),
        (
            "table.csv",
            lambda path: path.write_text("\ufeffscore;Index\r\n0,5;7\r\n1;3\r\n;999\r\n;\r\n"),
        ),
        ("floats.txt", lambda path: np.savetxt(path, [7, 3, 999])),
        ("array.npy", lambda path: np.save(path, [7, 3, 999])),
        ("list.json", lambda path: path.write_text(json.dumps([7, 3, 999]))),
    ],
)
def test_a_file_of_indices_goes_by_the_datas_own_files(tmp_path, name, write):
    write(tmp_path / name)
    assert sorted(INDEX[selected(f"data.subset={tmp_path / name}").train]) == [3, 7, 999]


def test_labels_from_a_file_for_all_images_or_for_some(tmp_path):
    np.save(tmp_path / "all.npy", np.arange(1000) // 100)
    assert np.array_equal(selected(f"data.labels={tmp_path}/all.npy").labels, INDEX // 100)
    (tmp_path / "some.csv").write_text("label,index\nRing,0\n2,11\n")
    labels = selected(f"data.labels={tmp_path}/some.csv").labels
    changed = labels != TRUE
    assert dict(zip(INDEX[changed], labels[changed], strict=True)) == {0: 6, 11: 2}


@pytest.mark.parametrize(
    ("setting", "text", "message"),
    [
        ("subset", "1\n1000", r"Row 2 of .*file.csv has the index 1000"),
        ("subset", "index\n1\n\n-1", "Row 4 .* has the index -1"),
        ("subset", "1\n2.5", "Row 2 .* has the index 2.5"),
        ("subset", "4\n4", "Row 2 .* again"),
        ("subset", "1,2,3", "Row 1 .* several values"),
        ("subset", "", "is empty"),
        ("labels", "index,label\n1,2\n2,10", r"Row 3 of .*file.csv has the label 10"),
        ("labels", "id,label\n2,1\n1,3", "Give it one called index"),
        ("labels", "1\n2", "has 2 labels, and the data has 1,000"),
    ],
)
def test_a_wrong_row_is_refused_with_its_file(tmp_path, setting, text, message):
    (tmp_path / "file.csv").write_text(text)
    with pytest.raises(CifarLabError, match=message):
        selected(f"data.{setting}={tmp_path}/file.csv")


def test_noise_changes_its_share_of_the_training_labels_alone():
    noisy = selected("data.label_noise=0.5", "data.val_size=100")
    assert (noisy.labels != TRUE)[noisy.train].sum() == 450
    assert np.array_equal(noisy.labels[noisy.val], TRUE[noisy.val])
    assert set((noisy.labels - TRUE) % 10) == set(range(10))
    assert np.array_equal(DATASET.train.labels, INDEX % 10)


def test_a_long_tail_leaves_validation_balanced():
    tail = selected("data.imbalance=10", "data.val_size=100")
    assert counts(tail.train) == [int(90 * 0.1 ** (c / 9) + 1e-9) for c in range(10)]
    assert counts(tail.val) == [10] * 10


def test_folds_cover_the_subset_once_and_share_their_noise():
    recipe = ("data.subset=0.3", "data.folds=3", "data.label_noise=0.1")
    folds = [selected(*recipe, f"data.fold={fold}") for fold in range(3)]
    pool = selected("data.subset=0.3").train
    assert sorted(row for fold in folds for row in fold.val) == list(pool)
    for fold in folds:
        assert sorted([*fold.train, *fold.val]) == list(pool)
        assert counts(fold.val) == [10] * 10
        assert np.array_equal(fold.labels[fold.val], TRUE[fold.val])
        assert np.array_equal(fold.labels[fold.train], folds[0].noisy_labels[fold.train])


def test_a_fold_keeps_its_held_out_predictions_and_the_plan_says_what_was_done(tmp_path, capsys):
    done = train(tmp_path, *MLP, "data.folds=5", "data.fold=4", "data.label_noise=0.25")
    held_out = read_predictions(tmp_path, HELD_OUT_FILE)
    assert held_out.correct.mean() == done.summary["val_accuracy"]
    assert np.array_equal(held_out.labels, held_out.source_index % 10)
    printed = capsys.readouterr().out
    assert "fold 4 of folds 0 to 4" in printed
    assert "120 training, 30 validation and 31 test" in printed
    with pytest.raises(CifarLabError, match="count from 0"):
        train(tmp_path / "past", "data.folds=5", "data.fold=5")


@pytest.mark.slow
def test_a_subset_with_noise_at_64_px_resumes_exactly_and_is_the_same_on_two_ranks(tmp_path):
    (file := tmp_path / "subset.txt").write_text("\n".join(map(str, range(5, 125))))
    recipe = (*MLP, f"data.subset={file}", "data.label_noise=0.2", "data.image_size=64")
    recipe += ("loss.class_weights=balanced", "data.imbalance=2", "trainer.precision=64")
    recipe += ("data.augment.cutout=40", "data.augment.cutmix=1")
    whole = train(tmp_path / "whole", *recipe)
    assert weights_of(whole.path)["network.embed.weight"].shape == (16, 3 * 64 * 64)
    ranks = train(tmp_path / "ranks", *recipe, "trainer.devices=2")
    assert largest_gap(weights_of(whole.path), weights_of(ranks.path)) < 1e-10
    interrupt(tmp_path / "cut", *recipe)
    listed = file.read_text()
    file.write_text(listed.replace("124", "4"))
    with pytest.raises(CifarLabError, match="other images or labels"):
        resume(tmp_path / "cut", TRUST)
    file.write_text(listed)
    cut = resume(tmp_path / "cut", TRUST)
    assert largest_gap(weights_of(whole.path), weights_of(cut.path)) == 0


def test_balanced_class_weights_give_each_class_the_same_say():
    config = compose(*SHAPES, *MLP, "data.imbalance=10", "loss.class_weights=balanced")
    data = ImageDataModule.from_config(config)
    loss, labels = Classifier.from_config(config, data).loss, data.sample(1000).labels
    logits = torch.randn(len(labels), 10)
    by_class = [
        functional.cross_entropy(logits[labels == c], labels[labels == c]) for c in range(10)
    ]
    torch.testing.assert_close(loss(logits, labels), torch.stack(by_class).mean())
    with pytest.raises(CifarLabError, match="each of 10 classes"):
        Classifier.from_config(compose(*SHAPES, "loss.class_weights=[1,2]"), data)


@pytest.mark.parametrize("side", [16, 48, 224])
def test_batches_are_resized_as_pillow_resizes_files(side):
    images = DATASET.train.images[:3]
    expected = np.stack([Image.fromarray(image).resize((side, side)) for image in images])
    for pixels in (torch.from_numpy(images), torch.from_numpy(images).float()):  # a GPU's way
        assert np.abs(rescale(pixels, side).numpy().astype(int) - expected).max() <= 2


def test_augmentation_works_in_the_pixels_of_the_larger_image():
    plain = ("data.image_size=64", "data.augment.flip=none", "data.augment.crop_padding=0")

    def first(*overrides):
        return (
            ImageDataModule.from_config(compose(*TINY, *plain, *overrides)).first_batch(24).images
        )

    cut = (first("data.augment.cutout=40") != first()).any(1)
    assert (cut.sum((1, 2)).max(), cut[:, 48:, 48:].any()) == (40 * 40, True)
    padded = first("data.augment.crop_padding=20", "data.normalize=false")
    assert 16 < (padded == 0).all(1).all(2).sum(1).max() <= 20
    assert first("data.augment.resolutions=[16,32]").shape[2:] == (32, 32)
    assert first("data.augment.resolutions=[24,64]").shape[2:] == (24, 24)
    with pytest.raises(CifarLabError, match="crop_padding can be 32 at the most"):
        first("data.augment.crop_padding=33")
