import hashlib
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.load import load_dataset, make_dataset
from cifar_lab.data.normalization import measure_normalization
from cifar_lab.data.readers import folders
from cifar_lab.data.readers.decoding import as_rgb, as_square, decode
from cifar_lab.errors import CifarLabError
from tests.data import layouts
from tests.data.layouts import CLEAN, HUNDRED, WRITERS, assert_same, load, sample


@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_same_images_in_the_same_order(tmp_path, layout):
    root = tmp_path / "mes données"
    path = WRITERS[layout](root / "wrapped" / "copy", sample())
    (root / ".DS_Store").write_text("litter")
    (root / "__MACOSX" / "train").mkdir(parents=True)
    for place in {path, root / "wrapped", root}:
        assert_same(load(place))
    assert "not the whole CIFAR-10" in load(root).description


@pytest.mark.parametrize("layout", WRITERS)
def test_cifar100_is_read_and_never_taken_for_cifar10(tmp_path, layout):
    contents = sample(HUNDRED, train=100)
    WRITERS[layout](tmp_path / "copy", contents)
    found = load(tmp_path, "cifar100")
    assert_same(found, make_dataset(contents, "memory"))
    assert found.description == "a part of CIFAR-100"
    with pytest.raises(CifarLabError, match="Use data=cifar100"):
        load(tmp_path, "cifar10")


def test_the_fingerprint_is_that_of_the_sorted_records():
    split = sample().train
    pairs = zip(split.labels, split.images, strict=True)
    records = sorted(bytes([label]) + image.transpose(2, 0, 1).tobytes() for label, image in pairs)
    assert CLEAN.fingerprint["train"] == hashlib.sha256(b"".join(records)).hexdigest()
    assert np.array_equal(sample().test.images[CLEAN.test.index], CLEAN.test.images)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_batches_that_python_3_pickled(tmp_path, protocol):
    assert_same(load(layouts.python(tmp_path / "copy", sample(), protocol)))


def test_the_default_folder_may_hold_both_cifars(tmp_path, monkeypatch):
    layouts.python(tmp_path / "ten", sample())
    layouts.binary(tmp_path / "hundred", sample(HUNDRED, train=100))
    monkeypatch.setenv("CIFAR_LAB_DATA", str(tmp_path))
    assert [len(load(None, name).classes) for name in ("cifar10", "cifar100")] == [10, 100]


def test_two_copies_are_ambiguous(tmp_path):
    layouts.python(tmp_path / "one", sample())
    layouts.python(tmp_path / "other", sample(seed=1))
    with pytest.raises(CifarLabError, match=r"Both .*one and .*other"):
        load(tmp_path)


def test_untidy_batches(tmp_path):
    folder = layouts.binary(tmp_path / "copy", sample())
    names = folder / "batches.meta.txt"
    names.write_bytes(names.read_text().title().replace("\n", " \r\n").encode("utf-8-sig"))
    for path in list(folder.iterdir()):
        path.with_name(f"._{path.name}").write_text("litter")
        path.rename(path.with_name(path.name.upper()))
    assert_same(load(folder))
    names.with_name(names.name.upper()).write_text("\n".join(CLEAN.classes), "utf-16")
    with pytest.raises(CifarLabError, match="META.TXT is not UTF-8"):
        load(folder)


def test_untidy_class_folders_are_left_untouched(tmp_path):
    root = layouts.folders(tmp_path / "copy", sample())
    for number, path in enumerate(sorted(root.rglob("*.png"))):
        Image.open(path).convert("RGBA" if number % 2 else "RGB").save(path)
        path.with_name(f"._{path.name}").write_text("litter")
        path.with_name("Thumbs.db").write_text("litter")
        path.rename(path.with_name(f"é {number}.PNG"))
    shutil.copytree(root / "train" / "cat", root / "train" / ".ipynb_checkpoints")
    (root / "train" / "cat" / "notes.txt").write_text("not an image")
    (root / "train" / "truck").rename(root / "train" / "Truck")
    (root / "test").rename(root / "Val")
    before = sorted(tmp_path.rglob("*"))
    found = load(root)
    assert_same(found)
    assert "notes.txt" in found.notices[0]
    assert sorted(tmp_path.rglob("*")) == before


def test_classes_follow_the_data_and_other_sizes_get_a_notice(tmp_path):
    root = layouts.folders(tmp_path / "copy", sample(("a", "b", "c")))
    Image.new("RGB", (64, 48), (9, 8, 7)).save(root / "train" / "a" / "large.png")
    found = load(root, "folder")
    assert found.description == "images of 3 classes (not CIFAR-10)"
    assert found.notices[0].startswith("1 of the 28 images were resized to 32 px.")
    assert (found.train.images == (9, 8, 7)).all((1, 2, 3)).sum() == 1


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (32, 32), 77), (77, 77, 77)),
        (Image.new("LA", (32, 32), (77, 255)), (77, 77, 77)),
        (Image.new("I;16", (32, 32), 77 * 257), (77, 77, 77)),
        (Image.new("1", (5, 90), 1), (255, 255, 255)),
        (Image.new("RGB", (32, 32), (10, 20, 30)).quantize(), (10, 20, 30)),
        (Image.new("RGBA", (32, 32), (1, 2, 3, 0)), (255, 255, 255)),
    ],
)
def test_image_modes(tmp_path, image, colour):
    image.save(tmp_path / "image.png")
    pixels = as_square(as_rgb(decode(tmp_path / "image.png", ""), 65_535), 32, "crop")
    assert pixels.shape == (32, 32, 3)
    assert (pixels == colour).all()


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("CIFAR_LAB_CACHE", str(tmp_path / "cache"))
    decodings, real = [], folders.decode_listing
    monkeypatch.setattr(folders, "decode_listing", lambda *x: decodings.append(x) or real(*x))
    root = layouts.folders(tmp_path / "copy", sample())
    assert_same(load(root), load(root))
    assert len(decodings) == 1
    (entry,) = (tmp_path / "cache" / "decoded").iterdir()
    entry.write_bytes(entry.read_bytes()[:5000])
    assert_same(load(root))
    Image.new("RGB", (32, 32)).save(next(root.glob("train/cat/*")))
    assert load(root).fingerprint != CLEAN.fingerprint


def test_an_unwritable_cache_is_only_a_notice(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CIFAR_LAB_CACHE", str(tmp_path / "file"))
    assert "not cached" in load(layouts.folders(tmp_path / "copy", sample())).notices[0]


def test_memory_grows_linearly(tmp_path):
    peaks = []
    for count in (500, 5000):
        folder = layouts.python(tmp_path / str(count), sample(train=count, test=count // 5))
        tracemalloc.start()
        load(folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 10.5 * peaks[0]


def test_shapes_are_called_synthetic_and_never_stand_in(tmp_path):
    assert "synthetic" in load_dataset(DataConfig(name="shapes", train_size=10)).description
    with pytest.raises(CifarLabError, match="would ignore data.root"):
        load(tmp_path, "shapes")
    with pytest.raises(CifarLabError, match="missing or empty"):
        load(tmp_path)


def test_the_real_cifar10_is_recognised(real_data):
    dataset = load(real_data)
    assert (dataset.description, len(dataset.train)) == ("CIFAR-10", 50_000)
    statistics = measure_normalization(DataConfig(), dataset.train.images)
    assert statistics.mean == pytest.approx([0.4914, 0.4822, 0.4465], abs=1e-4)
    assert statistics.std == pytest.approx([0.2470, 0.2435, 0.2616], abs=1e-4)
