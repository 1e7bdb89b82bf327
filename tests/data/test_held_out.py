"""Held out means never trained on: copies, growing folders, and chains of init_from."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image, ImageOps

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.data.load import load_dataset
from cifar_lab.data.seen import NOTHING
from cifar_lab.data.splits import data_record, select
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.runs import ancestry, load_run
from cifar_lab.runs.analysis.audit import audit_labels
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.ancestry import DataRecords
from tests import frozen
from tests.data.photos import PLAIN, SMALL, as_text, chosen, on, photos, save, sides
from tests.helpers import (
    ROOT,
    TINY,
    TRUST,
    checkpoint_of,
    in_process,
    interrupt,
    largest_gap,
    own,
    resume,
    train,
    weights_of,
)

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return train(folder / "run", *on(photos(folder / "photos", 40)))


@pytest.fixture(scope="module")
def trained(source):
    return sides(*on(source.path.parent / "photos"))[0]


@pytest.mark.parametrize("seed", range(2))
def test_no_held_out_picture_was_trained_on_by_an_ancestor(tmp_path, seed):
    random, root = np.random.RandomState(seed), tmp_path / "photos"
    picture_of, learned, start = {}, set(), ()

    def some(share):
        return [path for path in list(picture_of) if random.rand() < share]

    def new_path(folder):
        return root / folder / f"{random.randint(10**9)}.png"

    def grow(count):
        for number in range(count):
            path = save(new_path("abc"[number % 3]), random.randint(0, 256, (36, 36, 3), np.uint8))
            picture_of[path] = path.stem

    def rename():
        for path in some(0.6):
            picture_of[path.rename(new_path(random.choice([*"abc"])))] = picture_of.pop(path)

    def copy():
        for path in some(0.3):
            picture_of[Path(shutil.copy(path, new_path(path.parent.name)))] = picture_of[path]

    def resize():
        side = random.randint(33, 60)
        for path in some(1):
            Image.open(path).resize((side, side)).save(path, compress_level=0)

    grow(45)
    changes = [copy, *random.permutation([rename, copy, resize]), resize, rename]
    for generation, change in enumerate(changes):
        change()
        grow(12)
        varied = (
            f"data.test_fraction={random.choice([0.1, 0.3])}",
            f"data.split_seed={random.randint(3)}",
            f"data.subset={random.choice([0.5, 1.0])}",  # some ancestors' images sit a run out
        )
        witness = own("trainer.callbacks.witness", "tests.data.watchers.Witness", folder=tmp_path)
        done = train(tmp_path / str(generation), *on(root, *PLAIN, *varied, *witness, *start))
        by_pixels = {
            ImageOps.fit(Image.open(p), (32, 32)).tobytes(): n for p, n in picture_of.items()
        }
        shown = {}
        for file in list(tmp_path.glob("*.pixels")):
            images = np.fromfile(file, np.uint8).reshape(-1, 32 * 32 * 3)
            shown[file.stem] = {by_pixels[image.tobytes()] for image in images}
            file.unlink()
        learned |= shown["train"]
        assert shown["test"]
        assert not learned & (shown["test"] | shown.get("val", set())), change.__name__
        file = shutil.copy(done.path / "checkpoints" / "last.ckpt", tmp_path / f"{generation}.ckpt")
        shutil.rmtree(done.path)
        start = (f"init_from={file}",)


@pytest.mark.parametrize(
    ("count", "side", "overrides"),
    [
        (52, 40, ()),
        (40, 40, ("data.test_fraction=0.1",)),
        (40, 64, ()),
        (60, 48, ("data.folds=2",)),
    ],
)
def test_only_unseen_photos_are_held_out(source, trained, tmp_path, count, side, overrides):
    recipe = on(photos(tmp_path, count, side), *overrides, "data.split_seed=1")
    _, val, test = sides(*recipe, f"init_from={source.path}")
    assert (bool(val), bool(test), (val | test) & trained) == (True, True, set())
    allowed = sides(*recipe, f"init_from={source.path}", "data.allow_seen=true")
    assert allowed == sides(*recipe)
    assert (allowed[1] | allowed[2]) & trained


def test_the_same_photos_keep_their_split_and_a_larger_share_takes_what_is_left(source, trained):
    recipe = on(source.path.parent / "photos")
    assert sides(*recipe, f"init_from={source.path}") == sides(*recipe)
    dataset, selection = chosen(*recipe, f"init_from={source.path}", "data.test_fraction=0.5")
    assert (len(dataset.test), len(selection.val)) == (120 - len(trained), 0)
    assert "Too few are left for data.test_fraction" in dataset.notices[-1]


def test_weights_that_saw_every_training_image_get_no_validation(tmp_path, capsys):
    whole = train(tmp_path / "whole", *SMALL, "data.val_size=0")
    start = (*SMALL, f"init_from={whole.path}")
    done = train(tmp_path / "tuned", *start, "data.val_size=null")
    assert (done.summary["val_accuracy"], done.summary["data"]["train_images"]) == (None, 150)
    printed = capsys.readouterr()
    assert "none of them can be held out" in " ".join((printed.out + printed.err).split())
    for asked in ("data.val_size=20", "data.folds=3"):
        with pytest.raises(CifarLabError, match=f"{asked} needs .* data.allow_seen=true"):
            chosen(*start, asked)
        selection = chosen(*start, asked, "data.allow_seen=true")[1]
        assert f"trained on {len(selection.val)} of the validation" in selection.notices[0]


def test_a_test_set_that_the_weights_saw_is_refused(source, trained, tmp_path):
    old, start = source.path.parent / "photos", f"init_from={source.path}"
    for name in trained:
        save(tmp_path / "seen" / name, np.asarray(Image.open(old / name)))
    with pytest.raises(CifarLabError, match="No image is left to test on"):
        chosen(*on(tmp_path / "seen", start))
    for split in ("train", "test"):
        shutil.copytree(old if split == "train" else tmp_path / "seen", tmp_path / "given" / split)
    with pytest.raises(
        CifarLabError, match=f"{len(trained)} of the {len(trained)} images of the t"
    ):
        chosen(*on(tmp_path / "given", start))
    record = data_record(*chosen(*on(tmp_path / "given", start, "data.allow_seen=true")))
    assert record["seen_test_images"] == len(trained)


def test_copies_of_test_images_leave_the_training_set(tmp_path):
    photos(tmp_path / "train", 20), photos(tmp_path / "test", 5)
    training, val, test = sides(*on(tmp_path))
    assert len(test) == 15
    assert training | val == {f"train/{c}/{n}.png" for c in "abc" for n in range(5, 20)}
    assert "copies of 15 training images" in chosen(*on(tmp_path))[1].notices[0]


@pytest.mark.parametrize(
    "setting", ["data.val_size=null", "data.val_size=7", "data.split_seed=5", "data.folds=4"]
)
def test_copies_stay_on_one_side(tmp_path, setting):
    for path in sorted(photos(tmp_path, 17).glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
        shutil.copy(path, tmp_path / "c" / f"{path.stem} {path.parent.name}.png")

    def picture(name):
        return (tmp_path / name).read_bytes()

    pictures = [set(map(picture, side)) for side in sides(*on(tmp_path, setting))]
    assert all(pictures)
    assert sum(map(len, pictures)) == 51


@pytest.mark.parametrize("setting", ["data.split_seed=0", "data.split_seed=3", "data.folds=3"])
def test_a_few_more_photos_move_few_others(tmp_path, setting):
    before = sides(*on(photos(tmp_path, 60), setting))
    after = sides(*on(photos(tmp_path, 62), setting))
    assert len(before[1] - after[1]) + len(before[2] - after[2]) <= 2 * 6


def test_another_size_has_the_same_images_on_the_same_sides_with_the_same_labels(source):
    recipe = on(source.path.parent / "photos", "data.label_noise=0.3", "data.subset=0.8")
    small, large = (chosen(*recipe, f"data.image_size={side}") for side in (32, 64))
    assert small[0].fingerprint != large[0].fingerprint
    assert np.array_equal(small[0].train.names, large[0].train.names)
    assert np.array_equal(small[0].test.names, large[0].test.names)
    assert small[1].record() == large[1].record()
    assert small[0].test_set == large[0].test_set == source.summary["data"]["test_set"]
    assert chosen(*recipe, "data.test_fraction=0.3")[0].test_set != small[0].test_set


def test_a_report_compares_runs_at_two_sizes(source, tmp_path):
    larger = train(tmp_path, *on(source.path.parent / "photos", "data.image_size=36"))
    rows = compare(load_runs(source.path, larger.path), baseline="data.image_size=32").table
    gap = larger.summary["test_accuracy"] - source.summary["test_accuracy"]
    assert rows["difference"].dropna().tolist() == [pytest.approx(gap)]


def test_evaluate_scores_the_seen_images_apart(source, trained, tmp_path, capsys):
    model, folder = source.load_model(), photos(tmp_path / "photos", 40)
    files = sorted(folder.glob("*/*"))
    images = np.stack([Image.open(file).resize((32, 32)) for file in files])
    correct = model(torch.from_numpy(images)).argmax(1).numpy() == np.arange(120) // 40
    seen = np.array([str(file.relative_to(folder)) in trained for file in files])
    in_process("cifar_lab.evaluate", source.path, "--data", folder, "--csv", tmp_path / "t.csv")
    rows = csv.reader((tmp_path / "t.csv").read_text().splitlines())
    figures = {name: float(value) for name, kind, value in rows if not kind}
    assert figures["accuracy"] == correct[~seen].mean()
    assert (figures["seen_images"], figures["seen_accuracy"]) == (seen.sum(), correct[seen].mean())
    printed = capsys.readouterr().out
    assert printed.index(f"of {(~seen).sum()})") < printed.index(f"On the {seen.sum()} images")
    assert np.array_equal(evaluate(model, str(photos(tmp_path / "larger", 40, 50))).seen, seen)


def test_a_run_keeps_its_split_when_its_source_is_gone(source, tmp_path):
    start = shutil.copytree(source.path, tmp_path / "source")
    recipe = on(photos(tmp_path / "photos", 50, 48), f"init_from={start}", "data.folds=2")
    whole = train(tmp_path / "whole", *recipe)
    interrupt(tmp_path / "cut", *recipe)
    test = sides(*recipe)[2]
    assert test != sides(*recipe, "init_from=null")[2]
    shutil.rmtree(start)
    cut = resume(tmp_path / "cut", TRUST)
    assert largest_gap(weights_of(cut.path), weights_of(whole.path)) == 0
    assert as_text(cut.load_dataset().test.names) == test
    assert evaluate(cut.load_model()).loss == pytest.approx(cut.summary["test_loss"], abs=1e-5)
    assert len(audit_labels(whole.path).checked) == whole.summary["data"]["val_images"]


@pytest.mark.parametrize("ending", ["", "@last", "/checkpoints/last.ckpt"])
def test_no_photo_that_a_teacher_saw_is_held_out(source, trained, tmp_path, ending):
    recipe = on(photos(tmp_path, 52), "data.split_seed=1", "data.test_fraction=0.1")
    taught = own("module", "Taught", teacher=f"{source.path}{ending}")
    _, val, test = sides(*recipe, *taught)
    assert (bool(val), bool(test), (val | test) & trained) == (True, True, set())
    assert sides(*recipe)[1] & trained
    assert sides(*recipe, *taught, "data.allow_seen=true") == sides(*recipe)
    with pytest.raises(CifarLabError, match=r"weights of module\.teacher were not trained on"):
        chosen(*recipe, *taught, "data.val_size=100")


def test_a_student_passes_its_teachers_images_on_and_keeps_its_split(source, trained, tmp_path):
    teacher = shutil.copytree(source.path, tmp_path / "teacher")
    recipe = on(photos(tmp_path / "photos", 70), "data.split_seed=1")
    taught = (*recipe, "data.subset=0.3", *own("module", "Taught", teacher=teacher))
    student, (learned, _, test) = train(tmp_path / "student", *taught), sides(*taught)
    assert trained - learned
    shutil.rmtree(teacher)
    assert as_text(student.load_dataset().test.names) == test
    _, val, test = sides(*recipe, "data.split_seed=2", f"init_from={student.path}", TRUST)
    assert (bool(val), (val | test) & (trained | learned)) == (True, set())


def test_evaluate_names_the_teacher_that_saw_the_test_images(source, tmp_path, capsys):
    recipe = on(photos(tmp_path / "photos", 52), "data.test_fraction=0.5", "data.allow_seen=true")
    student = train(tmp_path / "student", *recipe, *own("module", "Taught", teacher=source.path))
    capsys.readouterr()
    in_process("cifar_lab.evaluate", student.path, "--trust-code")
    count = student.summary["data"]["seen_test_images"]
    assert f"weights of module.teacher were trained on {count} of" in capsys.readouterr().out


def test_a_run_that_only_a_metric_names_changes_no_split(source, tmp_path):
    recipe = on(photos(tmp_path, 52), "data.split_seed=1")
    assert sides(*recipe, *own("metrics.m", "mean_margin", run=source.path)) == sides(*recipe)


def test_a_stock_trainers_checkpoint_knows_its_images_and_its_ancestors(source, trained, tmp_path):
    recipe = on(photos(tmp_path / "photos", 50, 48), f"init_from={source.path}", "data.subset=20")
    data = ImageDataModule.from_config(config := compose(*TINY, *recipe))
    assert not trained & as_text(data.dataset.test.names)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(Classifier.from_config(config, data), datamodule=data)
    trainer.save_checkpoint(file := tmp_path / "stock.ckpt")
    _, _, test = sides(*recipe, f"init_from={file}", "data.test_fraction=0.9", "data.subset=null")
    assert test
    assert not test & (trained | sides(*recipe)[0])


def test_the_record_takes_a_few_bytes_an_image(source, trained):
    assert len(checkpoint_of(source.path)["cifar_lab"]["seen"]["added"]["keys"]) == 16 * len(
        trained
    )


def test_weights_from_elsewhere_are_said_to_be_unknown_for_ever(source, tmp_path):
    torch.save(weights_of(source.path), file := tmp_path / "other.pt")
    done = train(tmp_path / "run", *on(source.path.parent / "photos", f"init_from={file}"))
    notices = chosen(*on(source.path.parent / "photos", f"init_from={done.path}"))[1].notices
    assert f"It is unknown which images {file} was trained on" in notices[0]


def test_many_configs_are_checked_with_one_reading(source, monkeypatch):
    reads, records = [], DataRecords()
    monkeypatch.setattr(ancestry, "load_dataset", lambda *a: reads.append(a) or load_dataset(*a))
    recipe = (*TINY, *on(source.path.parent / "photos"))
    assert records(compose(*recipe, "seed=1")) == source.summary["data"]
    others = [records(compose(*recipe, each)) for each in ("data.subset=50", "data.val_size=5")]
    assert len({record["selection"] for record in (*others, source.summary["data"])}) == 3
    assert len(reads) == 1


def test_the_cifars_stay_as_published_with_their_few_copies(real_data):
    if not any(real_data.glob("*cifar-100*")):
        pytest.skip("put a copy of CIFAR-100 beside that of CIFAR-10 to run this")
    place = (f"data.root={real_data}", "data.download.enabled=false")
    configs = [compose(f"data=cifar{n}", *place).data for n in (10, 100)]
    ten, hundred = map(load_dataset, configs)
    usual = select(configs[1], hundred)
    assert (len(usual.train), len(usual.val), usual.record()) == (45_000, 5_000, {})
    for seen in (NOTHING.with_images(part.train, usual.train) for part in (ten, hundred)):
        selection = select(configs[1], replace(hundred, seen=seen))
        assert len(selection.val) > 4_990
        assert set(selection.val) <= set(usual.val)


@pytest.fixture(scope="module")
def frozen_photos(tmp_path_factory):
    return frozen.write_photos(tmp_path_factory.mktemp("frozen") / "photos")


def test_a_frozen_run_resumes_with_its_split_and_its_class_order(
    frozen_photos, tmp_path, monkeypatch
):
    (tmp_path / "idea.py").write_text(frozen.LOSS)
    monkeypatch.syspath_prepend(tmp_path)
    run = shutil.copytree(FIXTURES / "photos_run_v2", tmp_path / "run")
    before = load_run(run).summary["data"]
    done = resume(run, TRUST, f"data.root={frozen_photos}")
    expected = torch.load(FIXTURES / "photos_run_v2.pt", weights_only=True)
    assert largest_gap(weights_of(run), expected) < 1e-5
    assert before["classes"][:3] == ["0", "1", "10"]
    for key in ("classes", "fingerprint", "selection", "val_images"):
        assert done.summary["data"].get(key) == before.get(key)


def test_a_frozen_sweep_is_audited_and_its_list_serves_a_new_run(frozen_photos, tmp_path):
    sweep, keep = FIXTURES / "sweep_v2", tmp_path / "keep.txt"
    audit = audit_labels(sweep, data_root=str(frozen_photos))
    assert len(audit.checked) == 96
    for path, label in zip(audit.table["path"], audit.table["given_label"], strict=True):
        assert Path(path).parent.name == label
    in_process("cifar_lab.audit", sweep, "--data", frozen_photos, "--keep", keep)
    training, val, test = sides(*on(frozen_photos, f"data.subset={keep}"))
    assert training | val == set(keep.read_text().split()[1:]) - test


def test_a_stored_runs_images_are_worked_out_where_its_data_is_at_hand(frozen_photos, tmp_path):
    job = next((FIXTURES / "sweep_v2").glob("fold-0*"))
    with np.load(job / "val_predictions.npz") as val, np.load(job / "predictions.npz") as test:
        held_out = {*val["source_index"], *test["source_index"]}
    files = sorted(frozen_photos.glob("*/*"))
    learned = {file.read_bytes() for n, file in enumerate(files) if n not in held_out}
    checkpoint = checkpoint_of(job)
    checkpoint["cifar_lab"]["config"]["data"]["root"] = str(tmp_path / "gone")
    torch.save(checkpoint, moved := tmp_path / "moved.ckpt")
    _, val, test = sides(*on(frozen_photos, f"init_from={moved}", "data.split_seed=1"))
    assert (bool(val), bool(test)) == (True, True)
    assert not learned & {(frozen_photos / name).read_bytes() for name in val | test}
    notices = chosen(*on(photos(tmp_path / "other", 10), f"init_from={moved}"))[1].notices
    assert "It is unknown which images" in notices[0]


def test_a_stored_head_is_matched_by_name(frozen_photos):
    job = next((FIXTURES / "sweep_v2").glob("fold-0*"))
    config = compose(*TINY, *on(frozen_photos, f"init_from={job}"))
    head = Classifier.from_config(config, data := ImageDataModule.from_config(config)).network.head
    assert data.classes == tuple(map(str, range(12)))
    order = [load_run(job).summary["data"]["classes"].index(name) for name in data.classes]
    assert torch.equal(head.weight, weights_of(job)["network.head.weight"][order])
    assert torch.equal(head.bias, weights_of(job)["network.head.bias"][order])
