"""Finding wrong labels."""

import csv

import numpy as np
import pytest
from PIL import Image

from cifar_lab.data.dataset import Contents, Split
from cifar_lab.runs import plots
from cifar_lab.runs.analysis.audit import audit_labels, suspects
from tests.data import layouts
from tests.helpers import MLP, in_process, train

CLASSES = ("<b>", "=green", "red")
WRONG = {"train": (4, 30, 77), "test": (2, 3, 4)}


def test_a_suspect_is_as_sure_of_another_class_as_that_classs_own_images_are():
    probabilities = np.array(
        [[0.9, 0.1], [0.9, 0.1], [0.45, 0.55], [0.25, 0.75], [0.1, 0.9], [0.2, 0.8], [0.4, 0.6]]
    )
    rows, suggested, scores = suspects(probabilities, np.array([0, 0, 0, 0, 0, 1, 1]))
    assert (rows.tolist(), suggested.tolist()) == ([4, 3], [1, 1])  # class 1's threshold is 0.7
    assert scores == pytest.approx([0.9, 0.75])


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    """Each class has a colour, and a few images are in the next class's folder."""
    folder, random = tmp_path_factory.mktemp("folds"), np.random.RandomState(0)

    def split(name, count):
        labels = np.arange(count) % 3
        images = random.randint(0, 20, (count, 32, 32, 3)) + 200 * np.eye(3)[labels, None, None]
        labels[[*WRONG[name]]] += 1
        return Split(images.astype(np.uint8), labels % 3)

    root = layouts.folders(
        folder / "data", Contents(split("train", 90), split("test", 30), CLASSES)
    )
    recipe = (*MLP, "data=folder", f"data.root={root}", "data.folds=3", "data.batch_size=20")
    recipe += ("optimizer=sgd", "optimizer.lr=0.01", "data.augment.crop_padding=0")
    for fold in range(3):
        train(folder / "runs" / str(fold), *recipe, f"data.fold={fold}")
    return folder / "runs", recipe


def audited(folder, *arguments):
    in_process("cifar_lab.audit", *arguments, "--csv", folder / "audit.csv")
    return list(csv.DictReader((folder / "audit.csv").read_text().splitlines()))


@pytest.mark.parametrize(("split", "flags"), [("train", ()), ("test", ("--split", "test"))])
def test_the_misfiled_images_are_found_and_shown(folds, tmp_path, split, flags):
    rows = audited(tmp_path, folds[0], *flags, "--html", tmp_path / "audit.html")
    assert sorted(int(row["path"].rpartition("/")[2][:-4]) for row in rows) == [*WRONG[split]]
    files = sorted((folds[0].parent / "data" / split).glob("*/*"))
    for row in rows:
        colour = np.asarray(Image.open(row["path"]))[0, 0].argmax()
        assert row["suggested_label"].lstrip("'") == CLASSES[colour]
        assert row["given_label"].lstrip("'") == CLASSES[(colour + 1) % 3]
        assert str(files[int(row["index"])]) == row["path"]
    page = (tmp_path / "audit.html").read_text()
    assert (page.count("<img"), "<b>" in page, "model-labelled" in page) == (len(rows), False, True)


def test_a_page_says_when_it_leaves_suspects_out(folds, tmp_path, monkeypatch):
    for pictures, remark in ((3, False), (2, True)):
        monkeypatch.setattr("cifar_lab.runs.reports.suspects._PICTURES", pictures)
        audited(tmp_path, folds[0], "--html", tmp_path / "audit.html")
        page = (tmp_path / "audit.html").read_text()
        assert (page.count("<img"), f"the first {pictures}" in page) == (pictures, remark)


def test_python_gets_the_table_the_pixels_and_a_plot(folds):
    audit = audit_labels(folds[0])
    assert audit.heading == "3 suspects among 90 training images, by 3 runs."
    assert " among 30 of the 90 training images" in audit_labels(folds[0] / "0").heading
    for path, pixels in zip(audit.table["path"], audit.images, strict=True):
        assert (np.asarray(Image.open(path)) == pixels).all()
    shown = plots.suspects(audit, count=2).axes
    assert [axes.get_title().split()[0] for axes in shown] == list(audit.table["given_label"][:2])


def test_an_output_may_be_in_a_new_folder_of_the_home(folds, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    in_process("cifar_lab.audit", folds[0], "--csv=~/a/audit.csv")
    in_process("cifar_lab.report", folds[0], "--csv=~/b/report.csv")
    in_process("cifar_lab.evaluate", folds[0] / "0", "--csv=~/c/evaluate.csv")
    images = folds[0].parent / "data" / "test"
    in_process("cifar_lab.predict", folds[0] / "0", images, "--csv=~/d/predict.csv")
    assert [file.parent.name for file in sorted(tmp_path.glob("*/*.csv"))] == list("abcd")


def test_the_other_images_make_a_subset(folds, tmp_path):
    audited(tmp_path, folds[0], "--keep", tmp_path / "keep.txt")
    recipe = (*folds[1], "data.folds=null", "data.val_size=0", "trainer.max_steps=1")
    done = train(tmp_path / "run", *recipe, f"data.subset={tmp_path}/keep.txt")
    assert done.summary["data"]["train_images"] == 87


def test_what_cannot_be_audited_together_is_refused(folds, tmp_path, capsys):
    noisy = train(tmp_path / "noisy", *folds[1], "data.label_noise=0.5", "trainer.max_steps=1")
    plain = train(tmp_path / "plain", *MLP, "trainer.max_steps=1")
    refusals = {
        "has other labels": (folds[0], noisy.path),
        "has other data": (folds[0], plain.path, "--split", "test"),
        "data.fold=0,1,2": (plain.path, "--split", "train"),
        "--keep is for training images": (plain.path, "--keep", tmp_path / "keep.txt"),
    }
    for message, arguments in refusals.items():
        with pytest.raises(SystemExit):
            audited(tmp_path, *arguments)
        assert message in capsys.readouterr().err
