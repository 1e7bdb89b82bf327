import io
import os
import pickle
import random
import tarfile

import numpy as np
import pytest

from cifar_lab.data.dataset import Contents, Split
from cifar_lab.errors import CifarLabError
from tests.data import layouts
from tests.data.layouts import CLEAN, WRITERS, load, sample
from tests.probes import MakesAFolder

WITHOUT_CHECKSUMS = ("python", "binary")


def damage(content, dice):
    """Mostly near the ends, where the structure is."""
    edge = dice.randrange(min(200, len(content)))
    place = dice.choice([edge, len(content) - 1 - edge, dice.randrange(len(content))])
    if dice.random() < 0.4:
        return content[:place]
    return content[:place] + bytes([content[place] ^ dice.randint(1, 255)]) + content[place + 1 :]


@pytest.mark.parametrize("layout", sorted(WRITERS.keys() - {"tables"}))
def test_damage_gives_a_clear_error_or_the_right_data(tmp_path, layout):
    root = WRITERS[layout](tmp_path / "copy", sample())
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    dice, refusals = random.Random(layout), 0
    for _ in range(120):
        victim = dice.choice(files)
        original = victim.read_bytes()
        victim.write_bytes(damage(original, dice))
        try:
            found = load(root)
        except CifarLabError as error:
            assert str(tmp_path) in str(error)
            refusals += 1
        else:
            assert (len(found.train), len(found.test)) == (20, 7)
            # Where nothing can tell a changed pixel, it is one image that changes and no more.
            known = {image.tobytes() for image in (*CLEAN.train.images, *CLEAN.test.images)}
            new = {image.tobytes() for image in (*found.train.images, *found.test.images)} - known
            assert len(new) <= 1
            assert layout in WITHOUT_CHECKSUMS or found.fingerprint == CLEAN.fingerprint
        victim.write_bytes(original)
    assert refusals > 20


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


def repickle(path, **changes):
    batch = pickle.loads(path.read_bytes()) | {key.encode(): v for key, v in changes.items()}
    path.write_bytes(pickle.dumps(batch))


@pytest.mark.parametrize(
    ("layout", "harm", "message"),
    [
        ("python", lambda r: cut(r / "data_batch_2"), "data_batch_2 is damaged or cut short"),
        ("binary", lambda r: cut(r / "test_batch.bin"), "test_batch.bin .* not whole records"),
        ("python", lambda r: (r / "data_batch_3").unlink(), "lacks data_batch_3"),
        ("python", lambda r: repickle(r / "test_batch", labels=None), "test_batch .* no labels"),
        ("python", lambda r: repickle(r / "test_batch", labels=[10] * 7), "label 10, outside"),
        ("python", lambda r: repickle(r / "test_batch", labels=[1]), "one for each image"),
        ("python archive", cut, "not a whole tar"),
        ("folders", lambda r: (r / "train/cat/x.png").write_text("?"), "x.png: it is not an image"),
        ("folders", lambda r: (r / "test/cat").rename(r / "test/lynx"), "lynx is a class that"),
        ("folders", lambda r: (r / "test/loose.png").touch(), "loose.png has no label"),
        (
            "folders",
            lambda r: (r / "train/Cat").mkdir(),
            "differ only in case. Set data.letter_case",
        ),
        ("folders", lambda r: (r / "train/empty").mkdir(), "empty holds no images"),
        ("parquet", lambda r: next(r.glob("test*")).rename(r / "test-0-of-2.parquet"), "have 2"),
    ],
)
def test_faults_are_named(tmp_path, layout, harm, message):
    root = WRITERS[layout](tmp_path / "copy", sample())
    harm(root)
    with pytest.raises(CifarLabError, match=message):
        load(root)


def test_unlabelled_parquet_rows_are_named(tmp_path):
    clean = sample()
    hidden = Contents(clean.train, Split(clean.test.images, np.arange(-1, 6)), clean.classes)
    with pytest.raises(CifarLabError, match=r"test-0.*row 0 has the label -1.*Label it"):
        load(layouts.parquet(tmp_path / "copy", hidden))


def test_a_batch_cut_between_records_gets_a_notice(tmp_path):
    root = layouts.binary(tmp_path / "copy", sample(train=100))
    os.truncate(root / "data_batch_4.bin", 3073 * 2)
    assert "data_batch_4.bin has 2 images" in load(root).notices[0]


def test_pickles_run_no_code(tmp_path):
    root = layouts.python(tmp_path / "copy", sample())
    for payload, message in (
        (MakesAFolder(tmp_path / "made"), "asks to run"),
        (np.array([None]), "not of integers"),
    ):
        (root / "test_batch").write_bytes(pickle.dumps({"data": payload}))
        with pytest.raises(CifarLabError, match=message):
            load(root)
    assert not (tmp_path / "made").exists()


def test_an_archive_writes_nothing(tmp_path):
    folder = layouts.binary(tmp_path / "deep" / "copy", sample())
    with tarfile.open(tmp_path / "deep" / "cifar.tar", "w") as archive:
        archive.add(folder, "copy")
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    before = sorted(tmp_path.rglob("*"))
    assert load(tmp_path / "deep" / "cifar.tar").fingerprint == CLEAN.fingerprint
    assert sorted(tmp_path.rglob("*")) == before


def test_too_much_data_is_refused_before_it_is_read(tmp_path):
    root = layouts.binary(tmp_path / "copy", sample())
    os.truncate(root / "data_batch_1.bin", 3073 * 100_000_000)  # sparse, and more than memory
    with pytest.raises(CifarLabError, match="would take .* GB, past the"):
        load(root)
    claim = tarfile.TarInfo("data_batch_1")
    claim.size = 10**12
    (tmp_path / "cifar.tar").write_bytes(claim.tobuf() + bytes(1024))
    with pytest.raises(CifarLabError, match="would take .* GB, past the"):
        load(tmp_path / "cifar.tar")
