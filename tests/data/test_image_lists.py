"""The files of data.subset and data.labels, on data that grows and moves."""

import json
import shutil

import numpy as np
import pytest
import torch

from cifar_lab import ImageDataModule, compose
from cifar_lab.errors import CifarLabError
from tests.data.photos import PLAIN, SMALL, chosen, on, photos, save, sides
from tests.helpers import TINY, in_process, train


def colours(count):
    """Each class has a colour, and three images have the next class's label."""
    labels = np.arange(count) % 3
    noise = np.random.RandomState(0).randint(0, 20, (count, 32, 32, 3))
    images = (noise + 200 * np.eye(3)[labels, None, None]).astype(np.uint8)
    labels[[4, 30, 47]] += 1
    return images, labels % 3


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("given")
    photos(root / "train", 4)
    save(root / "train" / "b" / "=é, x.png", np.ones((32, 32, 3), np.uint8))
    save(root / "test" / "a" / "0.png", np.zeros((32, 32, 3), np.uint8))
    return root


@pytest.mark.parametrize("layout", ["shapes", "folders", "arrays"])
def test_positions_in_a_runs_dataset_are_the_indices_of_settings_and_batches(tmp_path, layout):
    np.savez(tmp_path / "data.npz", **dict(zip("xy", colours(60), strict=True)))
    roots = {"folders": photos(tmp_path / "photos", 20), "arrays": tmp_path / "data.npz"}
    recipe = (*(on(roots[layout]) if layout in roots else SMALL), *PLAIN, "data.val_size=0")
    images = train(tmp_path / "run", *recipe).load_dataset().train.images
    darkest = images.sum((1, 2, 3)).argsort()[:24]
    np.save(tmp_path / "darkest.npy", darkest)
    (tmp_path / "labels.csv").write_text("index,label\n" + "".join(f"{n},2\n" for n in darkest))
    files = (f"data.subset={tmp_path}/darkest.npy", f"data.labels={tmp_path}/labels.csv")
    batch = ImageDataModule.from_config(compose(*TINY, *recipe, *files)).sample(100)
    assert sorted(batch.indices.tolist()) == sorted(darkest)
    assert np.array_equal((batch.images * 255).round().permute(0, 2, 3, 1), images[batch.indices])
    assert batch.labels.tolist() == [2] * 24


def test_labels_for_every_row_of_data_without_a_split(tmp_path):
    images, labels = colours(60)
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    np.save(tmp_path / "true.npy", np.arange(60) % 3)
    dataset, selection = chosen(*on(tmp_path / "data.npz", f"data.labels={tmp_path}/true.npy"))
    assert np.array_equal(selection.labels, dataset.train.images[:, 0, 0].argmax(1))
    np.save(tmp_path / "rows.npy", [3, 59])
    with pytest.raises(CifarLabError, match=r"48 images of load_dataset\(\).train, and not the 60"):
        chosen(*on(tmp_path / "data.npz", f"data.subset={tmp_path}/rows.npy"))


@pytest.mark.parametrize("layout", ["folders", "arrays"])
def test_an_audits_lists_outlast_an_image_that_sorts_first(tmp_path, layout):
    def write(place, images, labels):
        if layout == "arrays":
            np.savez(place.with_suffix(".npz"), x=images, y=labels)
            return place.with_suffix(".npz")
        for number, (image, label) in enumerate(zip(images[::-1], labels[::-1], strict=True)):
            save(place / str(label) / f"{999 - number}.png", image)
        return place

    images, labels = colours(90)
    recipe = (
        "model.width=16",
        "trainer.max_epochs=3",
        "optimizer=sgd",
        "optimizer.lr=0.01",
        *PLAIN,
    )
    recipe = on(write(tmp_path / "old", images, labels), *recipe, "data.normalize=true")
    for fold in range(2):
        train(tmp_path / "runs" / str(fold), *recipe, "data.folds=2", f"data.fold={fold}")
    table, keep = tmp_path / "suspects.csv", tmp_path / "keep.txt"
    in_process("cifar_lab.audit", tmp_path / "runs", "--csv", table, "--keep", keep)
    assert len(table.read_text().splitlines()) > 1
    with pytest.raises(CifarLabError, match="rename suggested_label"):
        chosen(*recipe, f"data.labels={table}")
    table.write_text(table.read_text().replace("suggested_label", "label"))

    first = np.full((1, 32, 32, 3), (200, 0, 0), np.uint8)
    grown = write(tmp_path / "new", np.concatenate([first, images]), np.r_[0, labels])
    dataset, selection = chosen(*on(grown, f"data.labels={table}"))
    true = dataset.train.images[:, 0, 0].argmax(1)
    assert (dataset.train.labels != true).any()
    assert np.array_equal(selection.labels, true)
    kept = chosen(*on(grown, f"data.subset={keep}", "data.val_size=0"))[1].train
    assert len(kept) > 60
    assert np.array_equal(dataset.train.labels[kept], true[kept])

    with pytest.raises(CifarLabError, match=r"means another image now|does not hold"):
        chosen(*on(write(tmp_path / "fewer", images[50:], labels[50:]), f"data.subset={keep}"))


def test_an_index_whose_given_label_no_longer_fits_is_refused(given, tmp_path):
    (file := tmp_path / "old.csv").write_text("index,given_label,label\n0,a,b\n3,b,c\n")
    with pytest.raises(CifarLabError, match=r"Row 3 .* means another image now"):
        chosen(*on(given, f"data.labels={file}"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("below.txt", 'train/a/0.png\n"train/b/=é, x.png"\ntest/a/0.png\n'),
        ("tails.csv", 'File\na/0.png\n"\'=e\u0301, x.png"\n'),
        ("moved.csv", "index;path\n5;C:\\old\\train\\A\\0.PNG\n6;/old/train/b/=é, x.png\n"),
        ("list.json", json.dumps(["./train/a/0.png", "b/=é, x.png"])),
    ],
)
def test_paths_may_start_above_or_below_the_root(given, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    training = sides(*on(given, f"data.subset={tmp_path / name}"))[0]
    assert training == {"train/a/0.png", "train/b/=é, x.png"}


def test_labels_by_path_need_no_heading_and_may_be_guarded_numbers(tmp_path):
    for name in ("-1", "1"):
        shutil.copytree(
            photos(tmp_path / "all", 3) / "ab"[name == "1"], tmp_path / "d/train" / name
        )
    shutil.copytree(tmp_path / "all" / "c", tmp_path / "d" / "test" / "1")
    (file := tmp_path / "labels.csv").write_text("1/2.png,'-1\n")
    dataset, selection = chosen(*on(tmp_path / "d", f"data.labels={file}"))
    assert dataset.train.names[selection.labels != dataset.train.labels] == [b"train/1/2.png"]


@pytest.mark.parametrize(
    ("setting", "text", "message"),
    [
        ("subset", "a/0.png\na/9.png", "Row 2 .* names a/9.png"),
        ("subset", "0.png", "may mean train/./0.png or train/./0.png"),
        ("subset", "a/0.png\ntrain/a/0.png", "Row 2 .* again"),
        ("subset", "path\n", "only a heading"),
        ("labels", "index,label\n", "only a heading"),
        ("labels", "path,label\na/0.png,NA", "Row 2 .* has the label NA"),
        ("labels", "0.1,0.2,0.7\n0.2,0.3,0.5", "no soft labels"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(given, tmp_path, setting, text, message):
    (tmp_path / "file.csv").write_text(text)
    with pytest.raises(CifarLabError, match=message):
        chosen(*on(given, f"data.{setting}={tmp_path}/file.csv"))


def test_tensors_and_soft_labels_get_a_message_that_names_what_is_taken(given, tmp_path):
    torch.save(torch.zeros(13), tmp_path / "labels.pt")
    np.save(tmp_path / "soft.npy", np.full((13, 3), 1 / 3))
    for name in ("labels.pt", "soft.npy"):
        with pytest.raises(CifarLabError, match=r"one class for each image.* \.npy array"):
            chosen(*on(given, f"data.labels={tmp_path / name}"))
