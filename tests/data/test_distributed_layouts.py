"""Data as others distribute it: without a split, with tables, as arrays, and as torch Datasets."""

import shutil
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from cifar_lab import compose
from cifar_lab.data.dataset import Contents
from cifar_lab.data.load import load_again, load_dataset, make_dataset
from cifar_lab.data.readers import arrays
from cifar_lab.data.readers.decoding import decode
from cifar_lab.errors import CifarLabError
from tests.data import layouts
from tests.data.layouts import CLEAN, assert_same, load, sample

UNSPLIT = make_dataset(Contents(sample().train, None, sample().classes), "memory")


def load_with(root, *overrides):
    return load_dataset(compose("data=folder", f"data.root='{root}'", *overrides).data)


def test_class_folders_without_a_split_get_a_stratified_one(tmp_path):
    root = layouts.folders(tmp_path / "copy", sample(("a", "b"), train=50))
    shutil.rmtree(root / "test")
    photos = shutil.copytree(root / "train", tmp_path / "elsewhere" / "photos")
    found = load(photos)
    assert np.bincount(found.test.labels).tolist() == [5, 5]
    assert sorted([*found.file_rows, *found.test.index]) == list(range(50))
    assert "10 of its 50 images are held out" in found.notices[0]
    for place in (root, root / "train", photos.parent):
        assert_same(load(place, "folder"), found)
    assert len(load_with(photos, "data.test_fraction=0.5").test) == 25
    for path, image in zip(found.train.paths, found.train.images, strict=True):
        assert np.array_equal(Image.open(path), image)


def test_stray_files_are_not_taken_for_cifar10(tmp_path, monkeypatch):
    layouts.npz(tmp_path / "decoded", sample())
    layouts.folders(tmp_path / "staging", sample()).joinpath("train").rename(tmp_path / "photos")
    monkeypatch.setenv("CIFAR_LAB_DATA", str(tmp_path))
    for root in (tmp_path, None):
        with pytest.raises(CifarLabError, match="holds no data"):
            load(root)


@pytest.fixture
def kaggle(tmp_path):
    root = layouts.tables(tmp_path / "kaggle", sample())
    (root / "testLabels.csv").rename(root / "sampleSubmission.csv")
    return root


def test_kaggles_test_images_have_no_labels_and_indices_follow_its_table(kaggle):
    found = load(kaggle)
    assert_same(found, UNSPLIT)
    assert "test has no labels" in found.notices[0]
    assert np.array_equal(
        sample().train.images[found.file_rows[found.train.index]], found.train.images
    )


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs and capitals": lambda text: text.replace(",", "\t").upper(),
    "Excel": lambda text: "\ufeff" + text.replace("\n", ",,\r\n") + ",,,\r\n\r\n",
    "quotes and spaces": lambda text: (
        '"' + text.strip().replace(",", '", "').replace("\n", '"\n"') + '"'
    ),
    "no heading": lambda text: "\n" + text.partition("\n")[2],
    "other names": lambda text: text.replace("id,label", "Picture,Species"),
    "file names": lambda text: text.replace(",", ".png,").replace("id.png", "File name"),
    "paths": lambda text: text.strip().replace("\n", "\n.\\train\\"),
    "Excel's hint": lambda text: "sep=|\r\n" + text.replace(",", "|"),
    "a title": lambda text: "Labels\nof May, checked\n\n" + text.replace(",", ";"),
    "a padded title": lambda text: "My labels,\n,\n" + text.replace("id,label", "Photo,Species"),
    "NumPy's heading": lambda text: "# " + text,
    "swapped": lambda text: "\n".join(",".join(x.split(",")[::-1]) for x in text.splitlines()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_as_people_save_it(kaggle, form):
    table = kaggle / "trainLabels.csv"
    table.write_bytes(SAVED_AS[form](table.read_text()).encode())
    assert_same(load(kaggle), UNSPLIT)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"99,cat", r"Row 22 of .*trainLabels.csv names 99, which is missing"),
        (b"3,cat", "Row 22 .* as row 4 does"),
        (b"21,", "Row 22 .* has no label"),
        (b"21,-1", "Row 22 .* has the label -1"),
        (b"21,NA", "Row 22 .* has the label NA, which stands for a missing one"),
        (b"21,#N/A", "Row 22 .* missing one"),
        (b"21,nan", "Row 22 .* missing one"),
        (b"21,#NV", "Row 22 .* missing one"),
        (b"21,#SPILL!", "Row 22 .* missing one"),
        (b"21,Null", "Row 22 .* missing one"),
        (b"21,'-1", "Row 22 .* has the label -1,"),
        (b"21,cat, black", "Row 22 .* more cells"),
        (b"21,['cat']", "Row 22 .* Give it one label"),
        (b"21,Cat", r"cat \(Row .* and Cat \(Row 22 .*data.letter_case=keep"),
        (b"21,cat.", "Row 22 .* looks alike"),
        ("21,cat\u200b".encode(), "Row 22 .* looks alike"),
        (b"21,caf\xe9", "not UTF-8"),
        (b'21,"cat', "is not CSV"),
    ],
)
def test_a_wrong_row_is_named(kaggle, row, message):
    shutil.copy(kaggle / "train" / "1.png", kaggle / "train" / "21.png")
    with (kaggle / "trainLabels.csv").open("ab") as file:
        file.write(row)
    with pytest.raises(CifarLabError, match=message):
        load(kaggle)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,label\n", "trainLabels.csv has only a heading"),
        (b"id;label\n1;7\n2;1 200", "Row 3 .* a mark for thousands"),
        ("id,label\n1,cat".encode("utf-16"), "not UTF-8 text. Save it as CSV UTF-8"),
        ("id,label\n1,cat".encode("utf-16-le"), "not UTF-8 text. Save it as CSV UTF-8"),
    ],
)
def test_a_wrong_table_is_named(kaggle, content, message):
    (kaggle / "trainLabels.csv").write_bytes(content)
    with pytest.raises(CifarLabError, match=message):
        load(kaggle)


def test_one_folder_and_one_table_with_a_split_column(tmp_path):
    root = layouts.tables(tmp_path / "copy", sample())
    (flat := tmp_path / "flat" / "images").mkdir(parents=True)
    rows = ["split,file,label"]
    for split in ("train", "test"):
        for line in (root / f"{split}Labels.csv").read_text().splitlines()[1:]:
            number, label = line.split(",")
            shutil.copy(root / split / f"{number}.png", flat / f"{split}{number}.png")
            rows.append(f"{split},images/{split}{number}.png,{label}")
    (table := flat.parent / "labels.csv").write_text("\n".join(rows))
    assert_same(load(flat.parent))
    assert_same(load(table))
    table.write_text("\n".join(row.rpartition(",")[0] for row in rows))
    with pytest.raises(CifarLabError, match="Row 1 of .* one called label"):
        load(table)
    table.write_text("\n".join([*rows[:-1], "test,images/test7.png,lynx"]))
    with pytest.raises(CifarLabError, match=r"Row 28 of .*labels.csv is a class that"):
        load(table)


def test_tiny_imagenet_is_tested_on_its_validation_images(tmp_path):
    root, rows = layouts.folders(tmp_path / "tiny", sample()), []
    (images := root / "val" / "images").mkdir(parents=True)
    for path in root.glob("test/*/*.png"):
        rows.append(f"val_{path.name}\t{path.parent.name}\t0\t0\t31\t31\n")
        path.rename(images / f"val_{path.name}")
    (root / "val" / "val_annotations.txt").write_text("".join(rows))
    shutil.rmtree(root / "test")
    shutil.copytree(images, root / "test" / "images")
    assert_same(load(root))


def test_kerass_cache(tmp_path):
    archive = layouts.WRITERS["python archive"](tmp_path / "datasets", sample())
    archive.rename(archive.with_name("cifar-10-batches-py-target_archive"))
    assert_same(load(tmp_path))


ARRANGED = {
    "as they are": lambda x, y: (x, y),
    "channels first, and a column of labels": lambda x, y: (x.transpose(0, 3, 1, 2), y[:, None]),
    "floats, and one-hot": lambda x, y: (x.astype(np.float32) / 255, np.eye(10)[y]),
    "Fortran's order, and names": lambda x, y: (np.asfortranarray(x), np.array(CLEAN.classes)[y]),
    "wide integers": lambda x, y: (x.astype(">i4"), y.astype(float)),
}


@pytest.mark.parametrize("form", ARRANGED)
@pytest.mark.parametrize("container", ["npz", "npy", "an npz a split"])
def test_arrays_in_any_arrangement(tmp_path, monkeypatch, form, container):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 10_000)
    contents, named = sample(), {}
    for split in ("train", "test"):
        x, y = ARRANGED[form](getattr(contents, split).images, getattr(contents, split).labels)
        named |= {f"X_{split}": x, f"{split}_labels": y}
        if container == "an npz a split":
            np.savez_compressed(tmp_path / f"{split}.npz", x, y)
    for name, array in named.items() if container == "npy" else ():
        np.save(tmp_path / name, array)
    if container == "npz":
        np.savez(tmp_path / "data", **named)
    assert load(tmp_path).fingerprint == CLEAN.fingerprint


def test_arrays_take_the_names_of_their_classes(tmp_path):
    assert_same(load(layouts.npz(tmp_path / "copy", sample()) / "data.npz"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": np.array([{}] * 20)}, "y_train in .* holds pickled objects"),
        ({"y_test": np.array([0, 1, 10, 3, 4, 5, 6])}, "Row 2 of y_test in .* has the label 10"),
        ({"y_test": np.arange(6)}, "7 images, and y_test .* 6 labels"),
        ({"x_test": np.full((7, 32, 32, 3), -1.5)}, "not normalised"),
        ({"x_test": np.zeros((7, 3072), np.uint8)}, r"shape \(3072,\)"),
        ({"coarse_train": np.arange(20)}, "Both y_train .* and coarse_train"),
    ],
)
def test_wrong_arrays_are_named(tmp_path, changes, message):
    np.savez(tmp_path / "data", **layouts.arrays(sample()) | changes)
    with pytest.raises(CifarLabError, match=message):
        load(tmp_path)


def test_an_array_past_the_limit_is_refused_by_its_header(tmp_path):
    np.save(tmp_path / "y.npy", np.arange(2))
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**8, 32, 32, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(CifarLabError, match=r"would take 307\.20 GB"):
        load(tmp_path)


def test_mnist_through_torchvision_is_what_its_arrays_and_files_are(tmp_path):
    random, named = np.random.RandomState(0), {}
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split, stem, count in (("train", "train", 20), ("test", "t10k", 10)):
        x, y = random.randint(0, 256, (count, 28, 28), np.uint8), np.arange(count, dtype="u1") % 10
        named |= {f"x_{split}": x, f"y_{split}": y}
        for name, array in (("images-idx3", x), ("labels-idx1", y)):
            header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
            (raw / f"{stem}-{name}-ubyte").write_bytes(header + array.tobytes())
        for number, image in enumerate(x):
            (folder := tmp_path / "files" / split / str(y[number])).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image).save(folder / f"{number}.png")
    np.savez(tmp_path / "mnist.npz", **named)
    overrides = ("data._target_=torchvision.datasets.MNIST", "data.download.enabled=false")
    config = compose(*overrides, f"data.root={tmp_path}").data
    found = load_dataset(config)
    assert (config.name, found.classes[0], found.train.images.shape[1]) == ("MNIST", "0 - zero", 32)
    assert found.fingerprint == load(tmp_path / "mnist.npz").fingerprint
    assert found.fingerprint == load(tmp_path / "files").fingerprint
    with pytest.raises(CifarLabError, match="--trust-code"):
        load_again(config, found.fingerprint)
    assert_same(load_again(config, found.fingerprint, trust_code=True), found)


def tensors(split, shift=0):
    part = getattr(sample(), split)
    images = torch.from_numpy(part.images).permute(0, 3, 1, 2) / 255
    return torch.utils.data.TensorDataset(images, torch.from_numpy(part.labels) + shift)


def test_a_dataset_of_the_users_own():
    target = f"data._target_={__name__}.tensors"
    assert load_dataset(compose(target).data).fingerprint == CLEAN.fingerprint
    assert load_dataset(compose(target, "data.split=train").data).fingerprint == UNSPLIT.fingerprint
    with pytest.raises(CifarLabError, match=r"Item \d+ of tensors's train images has the label -1"):
        load_dataset(compose(target, "data.shift=-1").data)


def test_every_unreadable_image_is_named_and_a_setting_skips_them(tmp_path):
    root = layouts.folders(tmp_path / "copy", sample())
    for name in ("airplane/!first.jpg", "dog/second.jpg"):
        Image.fromarray(sample().train.images[0]).save(path := root / "train" / name)
        path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(CifarLabError, match=r"(?s)skip_unreadable=true.*first.jpg.*second.jpg"):
        load(root)
    for _ in ("decoded", "cached"):
        found = load_with(root, "data.skip_unreadable=true")
        assert_same(found)
        assert "second.jpg" in found.notices[0]
        assert (found.file_rows.min(), found.file_rows.max()) == (1, 21)


def test_a_photograph_of_102_megapixels(tmp_path):
    Image.new("L", (11_648, 8736), 90).save(tmp_path / "large.jpg")
    assert decode(tmp_path / "large.jpg", "").getpixel((0, 0)) == 90


def test_small_images_keep_their_size_and_fingerprint_unless_another_differs(tmp_path):
    root = layouts.folders(tmp_path / "copy", sample())
    assert_same(load_with(root, "data.image_size=64"))
    Image.new("RGB", (100, 80)).save(root / "test" / "cat" / "large.png")
    found = load_with(root, "data.image_size=64")
    assert found.train.images.shape == (20, 64, 64, 3)
    assert np.array_equal(Image.open(found.train.paths[0]).resize((64, 64)), found.train.images[0])


@pytest.mark.parametrize("write", [layouts.binary, layouts.npz])
def test_loading_takes_less_than_twice_the_pixels(tmp_path, monkeypatch, write):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 10**6)
    root = write(tmp_path / "copy", sample(train=10_000, test=2000))
    tracemalloc.start()
    pixels = load(root).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * pixels


def files(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.new("RGB", (32, 32), (number, 0, 0)).save(root / name)
        else:
            (root / name).write_text(TABLES.get(name, ""))
    return root


TABLES = {
    "guesses.csv": "path,label\na/1.png,b\nb/3.png,b",
    "train.csv": "id,label\n1.0,a\n2,b\n3,b",
    "test.csv": "id\n4",
    "testLabels.csv": "id,label\n3,1",
}


@pytest.mark.parametrize(
    ("names", "classes", "sizes"),
    [
        ("Training/a/1.png Training/b/2.png validation/a/3.png", "a b", (2, 1)),
        ("seg_train/a/1.png seg_train/b/2.png seg_test/a/3.png", "a b", (2, 1)),
        ("bus/1.png car/2.png train/3.png", "bus car train", (2, 1)),
        ("valid/1.png valid/2.png invalid/3.png", "invalid valid", (2, 1)),
        ("a/1.png a/2.png b/3.png b/4.png guesses.csv", "a b", (3, 1)),
        ("train/1.png train/2.png train/3.png test/4.png train.csv test.csv", "a b", (2, 1)),
        ("train/a/1.png train/b/2.png test/a/3.png val/a/4.png val/5.png", "a b", (2, 1)),
        ("train/00/1.png train/01/2.png test/3.png testLabels.csv", "00 01", (2, 1)),
        ("data/train/a/1.png data/train/b/2.png data/test/a/3.png test.parquet", "a b", (2, 1)),
    ],
)
def test_folders_as_people_name_them(tmp_path, names, classes, sizes):
    found = load(files(tmp_path, *names.split()), "folder")
    assert (found.classes, len(found.train), len(found.test)) == (tuple(classes.split()), *sizes)


def test_images_beside_a_test_folder_are_not_dropped(tmp_path):
    files(tmp_path, "cat/1.png", "dog/2.png", "test/cat/3.png", "test/dog/4.png")
    with pytest.raises(CifarLabError, match=r"cat/1.png that are in no split"):
        load(tmp_path, "folder")


def test_the_held_out_images_are_the_same_at_any_size(tmp_path):
    images = np.random.RandomState(0).randint(0, 256, (30, 80, 80, 3), np.uint8)
    np.savez(tmp_path / "data", pixel_values=images, labels=np.arange(30) % 2)
    small, large = (load_with(tmp_path, f"data.image_size={side}") for side in (32, 64))
    assert sorted(small.test.index) == sorted(large.test.index)


def test_floats_that_overshoot_and_classes_whose_names_are_numbers(tmp_path):
    arrays = layouts.arrays(sample()) | {"classes": np.arange(1, 11).astype(str)}
    arrays["x_test"] = np.where(arrays["x_test"] == 255, 1.1, arrays["x_test"] / 255)
    np.savez(tmp_path / "data", **arrays)
    assert load(tmp_path).fingerprint == CLEAN.fingerprint


def test_an_unreadable_last_image_keeps_its_index(tmp_path):
    files(tmp_path, "a/1.png", "a/2.png", "b/3.png", "b/4.jpg")
    for _ in ("decoded", "cached"):
        assert load_with(tmp_path, "data.skip_unreadable=true").source_count == 4
