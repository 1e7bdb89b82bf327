"""No name is merged and no pixel is lost in silence, and people's exports are read as they are."""

import json
import shutil
import signal
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow.parquet import read_table, write_table

from cifar_lab.config.schema.data import DataConfig, OwnDataConfig
from cifar_lab.data.dataset import Contents, Split
from cifar_lab.data.load import load_dataset, make_dataset, read_for_testing
from cifar_lab.data.readers.class_names import match_classes
from cifar_lab.errors import CifarLabError
from tests.data import layouts
from tests.data.layouts import CLEAN, assert_same, sample

NOISE = np.random.RandomState(0).randint(0, 256, (24, 32, 32), np.uint8)


def load(root, **settings):
    return load_dataset(DataConfig(name="folder", root=str(root), **settings))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


def as_folders(root, labels, images=NOISE, ending="png"):
    for number, image in enumerate(images):
        save(image, root / labels[number % len(labels)] / f"{number:02}.{ending}")
    return root


def as_table(root, labels):
    for number, image in enumerate(NOISE):
        save(image, root / f"{number}.png")
    rows = (f"{number}.png,{labels[number % len(labels)]}\n" for number in range(len(NOISE)))
    (root / "labels.csv").write_text("".join(["file,label\n", *rows]))
    return root


def as_arrays(root, labels):
    root.mkdir(exist_ok=True)
    np.savez(root / "data", x=NOISE, y=np.resize(labels, len(NOISE)))
    return root


def as_parquet(root, labels):
    as_table(root, labels)
    files = [f"{number}.png" for number in range(len(NOISE))]
    columns = {"image": files, "label": np.resize(labels, len(NOISE)).tolist()}
    write_table(pyarrow.table(columns), root / "train.parquet")
    return root


def by_file(found):
    splits = (found.train, found.test)
    pairs = [pair for split in splits for pair in zip(split.paths, split.images, strict=True)]
    return np.stack([image for _, image in sorted(pairs, key=lambda x: x[0].split(b"/")[-1])])


LAYOUTS = [as_folders, as_table, as_arrays, as_parquet]


@pytest.mark.parametrize("write", LAYOUTS)
def test_letter_case_is_the_users_choice(tmp_path, write):
    write(tmp_path, ["A", "B", "a", "b"])
    with pytest.raises(CifarLabError, match="differ only in case. Set data.letter_case"):
        load(tmp_path)
    assert load(tmp_path, letter_case="keep").classes == ("A", "B", "a", "b")
    assert load(tmp_path, letter_case="ignore").classes == ("a", "b")
    assert read_for_testing(tmp_path, DataConfig()).classes == ("A", "B", "a", "b")


def test_names_are_not_merged_across_tables_or_across_the_lines_of_a_cell(tmp_path):
    for part, labels in (("part0", "AB"), ("part1", "ab")):
        (as_table(tmp_path / "parts" / part, labels) / "labels.csv").rename(
            tmp_path / "parts" / part / "metadata.csv"
        )
    with pytest.raises(CifarLabError, match="part0/metadata.csv.*part1/metadata.csv.* in case"):
        load(tmp_path / "parts")
    root = as_table(tmp_path / "lines", ["ab", '"a\nb"', "c"])
    with pytest.raises(CifarLabError, match="looks alike"):
        load(root)
    assert load(root, rules=2).classes == ("ab", "c")


def test_a_kept_case_holds_for_the_test_images_too(tmp_path):
    as_folders(tmp_path / "train", "ab", NOISE[:20])
    as_folders(tmp_path / "test", "Ab", NOISE[20:])
    with pytest.raises(CifarLabError, match="training images lack: A"):
        load(tmp_path, letter_case="keep")


class Letters(list):
    classes = ("A", "B", "a", "b")

    def __init__(self):
        super().__init__((image, number % 4) for number, image in enumerate(NOISE))


def test_listed_classes_are_never_merged(tmp_path):
    own = OwnDataConfig.model_validate({"_target_": f"{__name__}.Letters", "name": "Letters"})
    assert load_dataset(own).classes == Letters.classes
    for write in (layouts.parquet, layouts.npz):
        root = write(tmp_path / write.__name__, sample(Letters.classes))
        assert_same(load(root), make_dataset(sample(Letters.classes), "memory"))


@pytest.mark.parametrize(
    ("names", "classes", "places"),
    [
        ("a A", "A a", [1, 0]),
        ("Cat 7 cra lynx", "007 cat crab", [1, 0, 2, None]),
        ("AB", "Ab ab", [None]),
        ("a b a", "a b a", [0, 1, 2]),
    ],
)
def test_a_name_finds_itself_or_its_only_other_spelling(names, classes, places):
    assert match_classes(names.split(), classes.split()) == places


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("20240101000000001 20240101000000002", None),
        ("1000 1e3", None),
        ("007 010", None),
        ("1.0 1.1 1.10", None),
        ("2.0 1.000e+01", "2 10"),
        (" ".join(map(str, range(12))), None),
    ],
)
def test_numbers_give_the_same_classes_in_every_layout(tmp_path, labels, classes):
    first, *others = (load(write(tmp_path / write.__name__, labels.split())) for write in LAYOUTS)
    assert first.classes == tuple((classes or labels).split())
    for other in others:
        assert_same(other, first)


def test_listed_numbers_are_put_in_that_order_too(tmp_path):
    contents = sample(tuple(sorted(map(str, range(12)))), train=24)
    found = load(layouts.parquet(tmp_path / "listed", contents))
    assert found.classes == tuple(map(str, range(12)))
    assert_same(found, load(layouts.folders(tmp_path / "folders", contents)))


@pytest.mark.parametrize("write", LAYOUTS)
@pytest.mark.parametrize("labels", ["7 007", "3 3.0"])
def test_two_spellings_of_a_number_are_refused(tmp_path, write, labels):
    with pytest.raises(CifarLabError, match="the same number"):
        load(write(tmp_path, labels.split()))


@pytest.mark.parametrize("write", [as_arrays, as_parquet])
def test_a_missing_label_is_no_class(tmp_path, write):
    with pytest.raises(CifarLabError, match="[Rr]ow 2 .*has the label '?NA"):
        load(write(tmp_path, ["a", "b", "NA"]))


def test_a_stored_run_reads_as_its_release_did(tmp_path):
    table = as_table(tmp_path / "table", ["A", "a", "007", "1E3", "NA"])
    assert load(table, rules=2).classes == ("1000", "7", "a", "na")
    root = as_folders(tmp_path / "folders", ["10", "9"], NOISE.astype(np.uint16) * 4)
    save(NOISE[0], root / "9" / "new.avif")
    (root / "metadata.jsonl").write_text('{"file_name": "10/00.png", "label": "x"}')
    found = load(root, rules=2)
    assert found.classes == ("10", "9")
    assert np.array_equal(by_file(found)[..., 0], NOISE >> 6)


@pytest.mark.parametrize(
    ("dtype", "factor", "white"),
    [
        ("u2", 1, 255), ("u2", 4, 1023), ("u2", 257, 65_535), ("i4", 16, 4095),
        ("f4", 4, 1023), ("f4", 1 / 64, 3), ("f4", 1 / 255, 1),
    ],
)  # fmt: skip
def test_deep_images_share_one_scale(tmp_path, dtype, factor, white):
    expected = np.concatenate([NOISE[:2] // 8, NOISE[2:]])  # the first ones do not show the range
    as_folders(tmp_path, "ab", expected.astype(dtype) * factor, "png" if dtype == "u2" else "tif")
    for _ in ("decoded", "cached"):
        found = load(tmp_path)
        assert found.white == white
        assert np.array_equal(by_file(found)[..., 1], expected)
        assert f"on which {white:,} is white" in found.notices[0]


def test_16_bit_colour_keeps_its_low_bits(tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    expected = np.stack([NOISE, NOISE[::-1], 255 - NOISE], axis=3)
    for number, image in enumerate(expected.astype("u2") * 4):
        header = chunk(b"IHDR" + struct.pack(">2I5B", 32, 32, 16, 2, 0, 0, 0))
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        content = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + rows) + chunk(b"IEND")
        (folder / f"{number:02}.png").write_bytes(content)
    assert np.array_equal(by_file(load(tmp_path)), expected)


def test_a_models_scale_holds_for_other_images_and_changes_no_digest(tmp_path):
    as_folders(tmp_path, "ab", NOISE.astype("u2") * 4)
    own, wider, narrower = (
        read_for_testing(tmp_path, DataConfig(), white=white) for white in (None, 4095, 255)
    )
    assert np.array_equal(wider.train.images, own.train.images // 4)
    assert np.array_equal(wider.train.digests, own.train.digests)
    assert "clipped in 24 images" in narrower.notices[1]


def test_images_of_which_the_scale_leaves_a_few_greys_are_named_or_refused(tmp_path):
    images = NOISE.astype("u2") * 4
    images[5, 0, 0] = 65_535  # a hot pixel
    with pytest.raises(CifarLabError, match=r"23 of the 24 .* a few levels .* such as .*05\.png"):
        load(as_folders(tmp_path / "most", "ab", images))
    images[1:] *= 64
    found = load(as_folders(tmp_path / "one", "ab", images))
    assert found.notices[1].endswith(f"brightness in 1 image.\n  {tmp_path}/one/a/00.png")


def test_negative_pixels_are_refused(tmp_path):
    with pytest.raises(CifarLabError, match="values run from -1000"):
        load(as_folders(tmp_path, "ab", NOISE.astype("i4") - 1000, "tif"))


def test_blank_images_are_named_and_a_data_set_of_them_is_refused(tmp_path):
    shapes = np.stack([np.full_like(NOISE, 255), NOISE], axis=3)  # white, on transparency
    with pytest.raises(CifarLabError, match=r"(?s)24 of the 24 .* blank.*Transparency.*00\.png"):
        load(as_folders(tmp_path / "all", "ab", shapes))
    found = load(as_folders(tmp_path / "one", "ab", [shapes[0], *NOISE]))
    assert found.notices[0].endswith(f"one colour in 1 image.\n  {tmp_path}/one/a/00.png")


def test_the_crop_is_measured_and_the_other_ways_keep_the_sides(tmp_path):
    wide = np.tile(NOISE // 4, (2, 4))
    wide[..., :16] = 255
    as_folders(tmp_path, "ab", wide)
    cropped, squashed, padded = (load(tmp_path, resize=way) for way in ("crop", "squash", "pad"))
    assert "cut off 50% on average" in cropped.notices[0]
    assert "data.resize" in cropped.notices[0]
    assert cropped.train.images.max() < 100
    assert (squashed.train.images[:, :, 0] == 255).all()
    assert (padded.train.images[:, 8:24, 0] == 255).all()
    assert not padded.train.images[:, [*range(8), *range(24, 32)]].any()
    assert np.array_equal(padded.train.digests, cropped.train.digests)


def test_avif_is_read_and_heic_is_refused_by_name(tmp_path):
    assert load(as_folders(tmp_path, "ab", NOISE[:6], "avif")).source_count == 6
    (tmp_path / "a" / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(CifarLabError, match="phone.heic: its format is not read"):
        load(tmp_path)


def in_parts(root):
    """Each split's images in folders that are not their classes, with (file, label) for them."""
    rows = {"train": [], "test": []}
    for name, own in rows.items():
        split = getattr(sample(), name)
        for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            save(image, root / name / (file := f"part{number % 2}/{number // 2} é.png"))
            own.append((file, CLEAN.classes[label]))
    return rows


def write_metadata(path, rows, column="label"):
    records = [{"file_name": file, column: label} for file, label in rows]
    if path.suffix == ".parquet":
        write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        path.write_text("\n".join([f"file_name,{column}", *map(",".join, rows), ""]))
    else:
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_hugging_faces_metadata_comes_before_the_folders(tmp_path, name, depth):
    by_folder = {}
    for split, rows in in_parts(tmp_path).items():
        for file, label in rows:
            parts = [split, *file.split("/")]
            own = by_folder.setdefault(tmp_path.joinpath(*parts[:depth]), [])
            own.append(("/".join(parts[depth:]), label))
    for folder, rows in by_folder.items():
        write_metadata(folder / name, rows)
    assert_same(load(tmp_path))
    if depth < 2:
        assert_same(load(next(iter(by_folder)) / name))


def test_metadata_without_labels_gives_none(tmp_path):
    rows = in_parts(root := tmp_path / "parts")
    write_metadata(root / "train/metadata.jsonl", rows["train"])
    write_metadata(root / "test/metadata.jsonl", [(file, None) for file, _ in rows["test"]])
    assert "test has no labels" in load(root).notices[0]
    write_metadata(root / "train/metadata.jsonl", [*rows["train"][:5], ("part1/2 é.png", None)])
    with pytest.raises(CifarLabError, match="Row 6 of .*jsonl has no label"):
        load(root)
    captioned = layouts.folders(tmp_path / "captioned", sample())
    (captioned / "train/metadata.jsonl").write_text('{"file_name": "cat/1.png", "text": "A cat"}')
    assert_same(found := load(captioned))
    assert "The folders give the labels, and not" in found.notices[0]


@pytest.mark.parametrize(
    ("name", "column", "remedy"),
    [
        ("labels.csv", "label", "rename it metadata.csv"),
        ("labels.jsonl", "label", "rename it metadata.jsonl"),
        ("metadata.jsonl", "breed", "such as breed, to label"),
    ],
)
def test_another_table_that_cuts_across_the_folders_is_ambiguous(tmp_path, name, column, remedy):
    write_metadata(tmp_path / "train" / name, in_parts(tmp_path)["train"], column)
    with pytest.raises(CifarLabError, match=f"Both .*{name} and the folders' names.*{remedy}"):
        load(tmp_path)


def test_metadata_in_a_folder_that_is_no_split_is_named(tmp_path):
    for split, rows in in_parts(tmp_path).items():
        write_metadata(tmp_path / split / "metadata.csv", rows)
    shutil.copytree(tmp_path / "test", tmp_path / "dev")
    assert_same(found := load(tmp_path))
    assert "dev/metadata.csv is not used" in found.notices[0]


@pytest.mark.parametrize(
    "address",
    ["/data/upload/3/0a1b2c3d-{}.png", "/data/local-files/?d=my%20files/{}.png", "s3://b/{}.png"],
)
def test_label_studios_table(tmp_path, address):
    expected = load(as_table(tmp_path, "ab"))
    rows = (f'{n},1,{"ab"[n % 2]},{23 - n},"{address.format(n)}",2.5\n' for n in range(24))
    heading = "annotation_id,annotator,choice,id,image,lead_time\n"
    (tmp_path / "labels.csv").write_text("".join([heading, *rows]))
    assert_same(load(tmp_path), expected)


def test_roboflows_one_hot_table(tmp_path):
    classes = ("cat", "dog", "target")
    root = layouts.tables(tmp_path / "export", sample(classes))
    expected = load(root)
    for split in ("train", "test"):
        lines = ["filename, Unlabeled, " + ", ".join(classes)]
        for row in (table := root / f"{split}Labels.csv").read_text().split()[1:]:
            number, label = row.split(",")
            lines.append(f"{number}.png, 0, " + ", ".join(str(int(label == x)) for x in classes))
        table.unlink()
        (root / split / "_classes.csv").write_text("\n".join(lines))
    assert_same(load(root), expected)
    for marks, message in (("0,1,1,0", "cat, dog"), ("0,0,0,0", "no class"), ("1,0,0,0", "Unlab")):
        (root / "test/_classes.csv").write_text("\n".join([*lines[:-1], f"7.png,{marks}"]))
        with pytest.raises(CifarLabError, match=f"Row 8 of .* marks {message}"):
            load(root)


def test_hugging_faces_rows_may_name_files_which_the_cache_watches(tmp_path):
    root = layouts.parquet(tmp_path / "data", sample())
    table = read_table(path := next(root.glob("train*")))
    images = [{"bytes": None, "path": f"images/{number}.png"} for number in range(20)]
    write_table(table.set_column(0, "img", pyarrow.array(images)), path)
    with pytest.raises(CifarLabError, match="row 0 names the image images/0.png, which is missing"):
        load(root)
    for number, image in enumerate(sample().train.images):
        save(image, tmp_path / f"images/{number}.png")
    assert_same(load(root))
    save(NOISE[0], tmp_path / "images/3.png")
    assert load(root).fingerprint != CLEAN.fingerprint


def test_where_the_test_labels_are_hidden_validation_is_the_test_set(tmp_path):
    root, clean = layouts.parquet(tmp_path / "data", sample()), sample()
    next(root.glob("test*")).rename(root / "validation.parquet")
    hidden = Contents(clean.train, Split(clean.train.images, np.full(20, -1)), clean.classes)
    shutil.copy(next(layouts.parquet(tmp_path / "hidden", hidden).glob("test*")), root)
    assert_same(found := load(root))
    assert "test split" in found.notices[0]


def test_a_named_array_is_read_with_the_labels_of_its_prefix(tmp_path):
    for version, rows in (("v4", slice(10)), ("v6", slice(10, 20))):
        np.save(tmp_path / f"cifar10.1_{version}_data", NOISE[rows])
        np.save(tmp_path / f"cifar10.1_{version}_labels", np.arange(24)[rows] // 4)
    found = read_for_testing(named := tmp_path / "cifar10.1_v6_data.npy", DataConfig())
    assert np.array_equal(found.train.images[..., 0], NOISE[10:20])
    assert found.classes == ("2", "3", "4")
    (tmp_path / "cifar10.1_v6_labels.npy").unlink()
    with pytest.raises(CifarLabError, match="one of their labels"):
        read_for_testing(named, DataConfig())


def test_a_format_that_is_not_read_names_the_way_in(tmp_path):
    (tmp_path / "train_32x32.mat").touch()
    for root in (tmp_path, tmp_path / "train_32x32.mat"):
        with pytest.raises(CifarLabError, match=r"data\._target_"):
            load(root)


def test_the_cache_follows_a_folder_that_is_copied_or_moved(tmp_path):
    expected = load(as_folders(tmp_path / "first", "ab"))
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    (tmp_path / "first").rename(tmp_path / "moved")
    for root in (tmp_path / "copy", tmp_path / "moved"):
        assert_same(found := load(root), expected)
        assert all(path.startswith(bytes(root)) for path in found.train.paths)
    as_folders(tmp_path / "first", "ba")
    assert load(tmp_path / "first").fingerprint != expected.fingerprint


STALLS = """
import sys, numpy
from pathlib import Path
from cifar_lab.data.dataset import Contents
from cifar_lab.data.readers.cache import cached
numpy.savez = lambda *_, **__: (print(flush=True), sys.stdin.read())
cached(Path(), [], lambda: Contents(None, None, ()), None)
"""


def test_what_a_killed_writer_left_is_removed_and_a_live_one_is_spared(tmp_path, monkeypatch):
    monkeypatch.setenv("CIFAR_LAB_CACHE", str(tmp_path / "cache"))
    load(root := as_folders(tmp_path / "data", "ab"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLS], **pipes) as writer:
        writer.stdout.readline()
        (staged,) = (tmp_path / "cache" / "decoded").glob(".*.staged")
        load(root)
        writer.send_signal(signal.SIGKILL)
    assert staged.exists()
    load(root)
    assert not staged.exists()
