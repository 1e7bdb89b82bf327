"""An image is the same by whichever root, layout, locale or Trainer it is reached."""

import os
import shutil

import numpy as np
import pytest
from lightning.pytorch import Trainer
from PIL import Image

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.data.load import load_dataset, read_for_testing
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from tests.data.photos import SMALL, chosen, on, photos, save, sides
from tests.helpers import TINY, train


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return train(folder / "run", *on(photos(folder / "train", 10), "trainer.max_steps=1"))


@pytest.fixture(scope="module")
def trained(source):
    return sides(*on(source.path.parent / "train"))[0]


def test_the_root_may_be_a_splits_folder_or_the_one_above(source, trained, tmp_path):
    photos(tmp_path / "train", 20, side=34)
    for number, name in enumerate(sorted(trained)[:4]):  # other photos under the same names
        save(tmp_path / "test" / name, np.full((32, 32, 3), number, np.uint8))
    _, val, _ = sides(*on(tmp_path, f"init_from={source.path}", "data.val_size=30"))
    assert len(val) == 30
    assert not val & {f"train/{name}" for name in trained}
    model = source.load_model()
    assert evaluate(model, str(tmp_path / "train")).seen.sum() == len(trained)
    assert not evaluate(model, str(tmp_path / "test")).seen.any()


def test_a_listed_test_image_is_not_taken_for_its_namesake_in_train(source, tmp_path):
    root, file = source.path.parent / "train", tmp_path / "labels.csv"
    name = min(sides(*on(root))[0])
    file.write_text(f"path,label\n/data/train/{name},c\n")
    assert "1 differ" in chosen(*on(root, f"data.labels={file}"))[1].notes[0]
    file.write_text(f"path,label\n/data/test/{name},c\n")
    with pytest.raises(CifarLabError, match="does not hold"):
        chosen(*on(root, f"data.labels={file}"))


def test_a_list_names_the_same_file_under_an_ascii_locale(tmp_path, monkeypatch):
    root = photos(tmp_path / "photos" / "train", 3)
    (root / "a" / "0.png").rename(root / "a" / "é.png")
    save(root.parent / "test" / "a" / "0.png", np.zeros((32, 32, 3), np.uint8))
    (file := tmp_path / "list.txt").write_text("a/é.png\nb/1.png\n", "utf-8")
    monkeypatch.setattr(os, "fsdecode", lambda name: name.decode("ascii", "surrogateescape"))
    assert sides(*on(root.parent, f"data.subset={file}"))[0] == {"train/a/é.png", "train/b/1.png"}


def test_the_earlier_rules_say_that_they_ignore_what_the_weights_saw(source):
    recipe = on(source.path.parent / "train", "data.rules=2", "data.split_seed=1")
    assert sides(*recipe, f"init_from={source.path}") == sides(*recipe)
    assert "may be among them" in chosen(*recipe, f"init_from={source.path}")[1].notices[0]


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_stock_trainer_records_data_that_the_module_was_not_made_with(
    source, trained, tmp_path, capsys, is_loaded
):
    recipe = on(photos(tmp_path / "photos", 14), "data.split_seed=1", "data.val_size=12")
    data = ImageDataModule.from_config(compose(*TINY, *recipe))
    if is_loaded:
        module = Classifier.load_from_checkpoint(source.path)
    else:
        module = Classifier.from_config(compose(*TINY, *recipe, f"init_from={source.path}"), data)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint(file := tmp_path / "stock.ckpt")
    learned, val, test = sides(*recipe)
    printed = " ".join("".join(capsys.readouterr()).split())
    assert f"trained on {len(trained & (val | test))} of the validation and test" in printed
    dataset, _ = chosen(*recipe, f"init_from={file}", "data.allow_seen=true")
    seen = sum(dataset.seen.among(split).sum() for split in (dataset.train, dataset.test))
    assert seen == len(trained | learned)


def test_arrays_of_16_bits_are_the_images_that_their_files_are(tmp_path):
    values = np.random.RandomState(0).randint(0, 1000, (12, 36, 40)).astype(">u2")
    values[:6] //= 4
    for number, image in enumerate(values.astype(np.uint16)):
        save(tmp_path / "files" / "ab"[number % 2] / f"{number}.png", image)
    np.savez(tmp_path / "all.npz", x=values, y=[*"ab"] * 6)
    files, arrays = (chosen(*on(tmp_path / name))[0] for name in ("files", "all.npz"))
    assert arrays.white == 1023
    assert (arrays.fingerprint, arrays.test_set) == (files.fingerprint, files.test_set)
    dim = np.stack([values[:6, :32, :32]] * 3, 1)
    np.savez(tmp_path / "dim.npz", x=dim, y=[*"ab"] * 3)
    for white, expected in {1023: dim // 4, None: dim}.items():  # a model keeps its scale
        found = read_for_testing(tmp_path / "dim.npz", compose(*TINY).data, white).train.images
        assert np.array_equal(found, expected.transpose(0, 2, 3, 1))


def test_a_datasets_photos_are_turned_upright_as_their_files_are(source, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    for file in shutil.copytree(source.path.parent / "train", tmp_path / "turned").glob("*/*"):
        Image.open(file).save(file, exif=exif)
    target = ("data._target_=torchvision.datasets.ImageFolder", f"data.root={tmp_path}/turned")
    dataset = load_dataset(compose(*SMALL, *target).data)
    assert dataset.fingerprint == chosen(*on(tmp_path / "turned"))[0].fingerprint
    assert dataset.fingerprint != source.summary["data"]["fingerprint"]
