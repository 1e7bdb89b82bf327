"""Small copies of one set of images, in each layout that users have."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from cifar_lab.config.schema.data import DataConfig, DownloadConfig
from cifar_lab.data.dataset import CIFAR10_CLASSES, Contents, Split
from cifar_lab.data.load import load_dataset, make_dataset

HUNDRED = ("aquarium_fish", *(f"thing_{number:02}" for number in range(99)))


def sample(classes=CIFAR10_CLASSES, train=20, test=7, seed=0):
    random = np.random.RandomState(seed)

    def split(count):
        images = random.randint(0, 256, (count, 32, 32, 3), np.uint8)
        return Split(images, random.permutation(count) % len(classes))

    return Contents(split(train), split(test), classes)


CLEAN = make_dataset(sample(), "memory")


def assert_same(found, expected=CLEAN):
    assert (found.fingerprint, found.classes) == (expected.fingerprint, expected.classes)
    for split in ("train", "test"):
        for part in ("images", "labels"):
            values = getattr(getattr(found, split), part)
            assert np.array_equal(values, getattr(getattr(expected, split), part))
            assert values.flags.c_contiguous


def load(root, name="cifar10"):
    download = DownloadConfig(enabled=False)
    return load_dataset(DataConfig(name=name, root=root and str(root), download=download))


def _batches(contents):
    def planar(images):
        return images.transpose(0, 3, 1, 2).reshape(len(images), -1)

    train, test = ((planar(s.images), s.labels) for s in (contents.train, contents.test))
    if len(contents.classes) == 100:
        return {"train": train, "test": test}
    parts = zip(np.array_split(train[0], 5), np.array_split(train[1], 5), strict=True)
    return {f"data_batch_{n}": part for n, part in enumerate(parts, 1)} | {"test_batch": test}


def python(folder, contents, protocol=2):
    folder.mkdir(parents=True)
    fine = "fine_" if len(contents.classes) == 100 else ""
    files = {
        name: {b"data": rows, f"{fine}labels".encode(): labels.tolist()}
        for name, (rows, labels) in _batches(contents).items()
    }
    files["meta" if fine else "batches.meta"] = {f"{fine}label_names": list(contents.classes)}
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol))
    return folder


def binary(folder, contents):
    folder.mkdir(parents=True)
    hundred = len(contents.classes) == 100
    for name, (rows, labels) in _batches(contents).items():
        columns = [labels // 5, labels, rows] if hundred else [labels, rows]
        (folder / f"{name}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
    names = folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")
    names.write_text("\n".join(contents.classes) + "\n\n")
    return folder


def folders(folder, contents):
    for name, split in (("train", contents.train), ("test", contents.test)):
        for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            path = folder / name / contents.classes[label] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return folder


def _tables(contents):
    import pyarrow

    def png(image):
        encoded = io.BytesIO()
        Image.fromarray(image).save(encoded, "PNG")
        return {"bytes": encoded.getvalue(), "path": None}

    label = "fine_label" if len(contents.classes) == 100 else "label"
    info = {"info": {"features": {label: {"names": contents.classes, "_type": "ClassLabel"}}}}
    for name, split in (("train", contents.train), ("test", contents.test)):
        columns = {"img": [png(image) for image in split.images], label: split.labels}
        yield name, pyarrow.table(columns, metadata={"huggingface": json.dumps(info)})


def parquet(folder, contents):
    from pyarrow.parquet import write_table

    folder.mkdir(parents=True)
    for name, table in _tables(contents):
        write_table(table, folder / f"{name}-00000-of-00001.parquet", write_page_checksum=True)
    return folder


def arrow(folder, contents):
    from pyarrow import ipc

    for name, table in _tables(contents):
        (folder / name).mkdir(parents=True)
        with ipc.new_stream(folder / name / "data-00000-of-00001.arrow", table.schema) as stream:
            stream.write_table(table, max_chunksize=8)
    (folder / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    return folder


def tables(folder, contents):
    """As Kaggle has them, but with labels for the test images too."""
    for name, split in (("train", contents.train), ("test", contents.test)):
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(split.images, 1):
            Image.fromarray(image).save(folder / name / f"{number}.png")
        rows = [f"{n},{contents.classes[label]}\n" for n, label in enumerate(split.labels, 1)]
        (folder / f"{name}Labels.csv").write_text("".join(["id,label\n", *rows]))
    return folder


def arrays(contents):
    train, test = contents.train, contents.test
    return {
        **{"x_train": train.images, "y_train": train.labels, "x_test": test.images},
        **{"y_test": test.labels, "classes": np.array(contents.classes)},
    }


def npz(folder, contents):
    folder.mkdir(parents=True)
    np.savez(folder / "data.npz", **arrays(contents))
    return folder


def archive_of(write, kind="gztar"):
    def write_archive(folder, contents):
        inner = write(folder.with_name("staging") / "cifar-batches", contents)
        name = folder / f"cifar-{len(contents.classes)}"
        path = shutil.make_archive(str(name), kind, inner.parent)
        shutil.rmtree(inner.parent)
        return Path(path)

    return write_archive


WRITERS = {
    "python": python,
    "binary": binary,
    "folders": folders,
    "parquet": parquet,
    "arrow": arrow,
    "tables": tables,
    "python archive": archive_of(python),
    "binary archive": archive_of(binary),
    "zip": archive_of(binary, "zip"),
}
