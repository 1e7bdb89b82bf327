"""`evaluate --as`: what is stored, what is done again, and what is refused."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from cifar_lab.errors import CifarLabError
from cifar_lab.inference.scorers import ood
from cifar_lab.runs import load_run
from cifar_lab.runs.directory import update_summary
from cifar_lab.runs.migration import UNKNOWN
from tests import frozen
from tests.data import layouts
from tests.helpers import (
    CONVNET,
    MLP,
    ROOT,
    checkpoint_of,
    in_process,
    own,
    resume,
    snapshot,
    train,
)
from tests.project import NET, edit, enter, forget_modules

SCORERS = """
import torch


def noisy(model, images, labels, sigma=0.1):
    with open("calls.log", "a") as log:
        log.write("x")
    noise = sigma * torch.randn_like(images)
    hits = model(images + noise).argmax(1) == labels
    return {"accuracy": hits.double().mean(), "noise": noise.sum(), "brightest": images.max()}


def reading(model, images, labels, table):
    return {"named": float(open(table).read()), "beside": float(open("beside.txt").read())}


def giving(model, images, labels, what):
    return {
        "list": [0.5], "empty": {}, "text": {"a": "0.5"}, "none": {"a": None}, "key": {1: 0.5},
        "many": {"a": labels}, "nan": {"a": 0.5, "b": float("nan")}, "percent": {"accuracy": 93.5},
    }[what]


def short(model):
    return {"a": 1}
"""
NOISY = ("--as", "noisy", "--scorer", "idea.noisy")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train(folder / "a", *MLP, "evaluation.batch_size=8")
    train(folder / "seed=1", *CONVNET, "seed=1", "data.val_size=0")
    return folder


@pytest.fixture
def runs(original, tmp_path, monkeypatch):
    """The working folder has the sweep, and the user's scorers."""
    enter(tmp_path, monkeypatch)
    Path("idea.py").write_text(SCORERS)
    yield sorted(shutil.copytree(original, Path("sweep")).iterdir())
    forget_modules()


def ask(*arguments):
    in_process("cifar_lab.evaluate", *arguments)


def refusal(capsys, *arguments):
    """The message of a command that fails and leaves the sweep as it was."""
    before = snapshot("sweep")
    with pytest.raises(SystemExit, match="1"):
        ask(*arguments)
    assert snapshot("sweep") == before
    return capsys.readouterr().err


def stored(run, name):
    return load_run(run).evaluations[name]


def calls():
    count = len(Path("calls.log").read_text())
    Path("calls.log").write_text("")
    return count


def test_each_run_is_scored_alone_and_gains_one_file(runs):
    before = snapshot("sweep")
    ask("sweep", "--as", "again", "--csv", "table.csv")
    after = snapshot("sweep")
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {r / "evaluations/again/evaluation.json" for r in runs}
    rows = csv.DictReader(Path("table.csv").read_text().splitlines())
    for run, row in zip(map(load_run, runs), rows, strict=True):
        assert run.figure("again/accuracy") == run.summary["test_accuracy"]
        assert run.figure("again/loss") == pytest.approx(run.summary["test_loss"])
        assert (row["path"], float(row["loss"])) == (str(run.path), run.figure("again/loss"))
    assert stored(runs[0], "again").identity == stored(runs[1], "again").identity


def test_a_repeat_does_only_what_is_missing_or_stale(runs, capsys):
    ask(runs[0], *NOISY)
    ask("sweep", *NOISY)
    first, second = (stored(run, "noisy") for run in runs)
    assert (calls(), first.identity) == (2, second.identity)
    assert first.results["noise"] == second.results["noise"] != 0
    assert 0.5 < first.results["brightest"] <= 1

    edit("idea.py", "import torch", "import torch  # a comment")
    ask(shutil.copytree("sweep", "moved"), *NOISY)
    assert calls() == 0

    resume(runs[0], "trainer.max_epochs=3")
    assert (load_run(runs[0]).evaluations, load_run(runs[0]).stale_evaluations) == ({}, ["noisy"])
    ask("sweep", *NOISY)
    assert (calls(), stored(runs[0], "noisy").identity) == (1, first.identity)
    assert "its weights have changed" in capsys.readouterr().out

    edit("idea.py", "sigma=0.1", "sigma=0.2")
    ask(runs[1], *NOISY)
    assert stored(runs[1], "noisy").results["noise"] == pytest.approx(2 * first.results["noise"])
    assert stored(runs[1], "noisy").identity != first.identity


def test_other_weights_make_it_stale_and_deleted_ones_do_not(runs):
    ask("sweep", "--as", "x")
    shutil.copy(runs[1] / "checkpoints/last.ckpt", runs[0] / "checkpoints")
    shutil.rmtree(runs[1] / "checkpoints")
    assert [[*load_run(run).evaluations] for run in runs] == [[], ["x"]]


def test_the_files_that_a_scorer_reads_count_by_their_content(runs, capsys):
    arguments, identities = (runs[0], "--as", "x", "--scorer", "idea.reading"), set()
    for named, beside in ((1, 1), (2, 1), (2, 3), (2, 3)):
        Path("table.txt").write_text(str(named)), Path("beside.txt").write_text(str(beside))
        capsys.readouterr()
        ask(*arguments, "table=table.txt")
        assert stored(runs[0], "x").results == {"named": named, "beside": beside}
        identities.add(stored(runs[0], "x").identity)
    assert len(identities) == 3
    ask(*arguments, f"table={shutil.copy('table.txt', 'copy.txt')}")
    assert capsys.readouterr().out.count("stored before") == 2
    assert "taken by another" in refusal(capsys, *arguments, "table=beside.txt")


def test_a_name_stands_for_one_question(runs, capsys):
    attack = ("--as", "x", "--scorer", "pgd", "steps=1")
    ask(runs[1], *attack)
    ask(runs[1], *attack, "epsilon=8/255")
    assert "stored before" in capsys.readouterr().out
    for other in (("--as", "x"), (*attack, "epsilon=1/255"), (*attack, "--limit", "5")):
        message = refusal(capsys, "sweep", *other)
        assert "x is taken by another evaluation: pgd epsilon=8/255 steps=1 restarts=1" in message
    ask(runs[0], *attack, "epsilon=0")
    assert stored(runs[0], "x").identity != stored(runs[1], "x").identity
    ask("sweep", *attack, "epsilon=0", "--replace")
    for run in map(load_run, runs):
        assert run.figure("x/accuracy") == run.summary["test_accuracy"]

    (runs[0] / "evaluations/x/evaluation.json").write_text("{")
    assert "is damaged" in refusal(capsys, "sweep", "--as", "x")
    assert load_run(runs[0]).stale_evaluations == ["x"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--scorer pdg", "Did you mean pgd?"),
        ("--scorer nowhere.f", "Cannot import --scorer nowhere.f"),
        ("--scorer idea.nosy", "Did you mean noisy?"),
        ("--scorer idea.short", "cannot be called as scorer(model, images, labels"),
        ("--scorer idea.noisy sigm=1", "Did you mean sigma?"),
        ("--scorer idea.giving", "Add what=VALUE"),
        ("--scorer idea.giving what=list", "must return a dictionary of numbers"),
        ("--scorer idea.giving what=empty", "returned an empty one"),
        ("--scorer idea.giving what=text", "one number for a, and gave str"),
        ("--scorer idea.giving what=none", "one number for a, and gave NoneType"),
        ("--scorer idea.giving what=many", "one number for a, and gave shape (31,)"),
        ("--scorer idea.giving what=key", "by plain text"),
        ("--scorer idea.giving what=nan", "b is nan"),
        ("--scorer idea.giving what=percent", "gave 93.5 for accuracy"),
        ("--scorer idea.giving what=else", "idea.py, line 18: KeyError: 'else'"),
        ("--scorer pgd epsilon=8", "as in 8/255"),
        ("--scorer pgd steps=[", "Cannot read steps=["),
        ("--scorer pgd --tta mirror", "Leave out --tta"),
        ("--scorer ood", "Add outliers=PATH"),
        ("--scorer ood outliers=absent", "does not exist"),
        ("--data absent", "does not exist"),
        ("--limit 0", "1 or more"),
        ("steps=3", "another --scorer"),
    ],
)
def test_a_wrong_scorer_gets_a_short_message_and_replaces_nothing(runs, capsys, words, message):
    (runs[0] / "evaluations/x").mkdir(parents=True)
    (runs[0] / "evaluations/x/evaluation.json").write_text("earlier")
    found = refusal(capsys, runs[0], "--as", "x", "--replace", *words.split())
    assert message in found
    assert len(found) < 250


def test_a_name_cannot_leave_the_run(runs, capsys):
    names = ("../x", "..", ".", "", str(Path("x").absolute()), "a\\b", "a/b", "x\n", "x.", "a" * 61)
    for name in (*names, "=1+1", "<b>", "val", "NUL"):
        assert "--as" in refusal(capsys, "sweep", f"--as={name}")
    (elsewhere := Path("elsewhere").absolute()).mkdir()
    (runs[0] / "evaluations").symlink_to(elsewhere)
    assert "leads out of the run" in refusal(capsys, runs[0], "--as", "x")
    assert not any(elsewhere.iterdir())
    assert "add --as NAME" in refusal(capsys, "sweep")


def test_a_run_that_cannot_be_scored_does_not_stop_the_others(runs, capsys):
    unfinished = shutil.copytree(runs[0], Path("sweep/unfinished")) / "summary.json"
    unfinished.write_text(json.dumps(json.loads(unfinished.read_text()) | {"status": "failed"}))
    with pytest.raises(SystemExit, match="1"):
        ask(runs[1], "sweep", "--as", "t", "--scorer", "temperature")
    said = capsys.readouterr()
    assert "unfinished is left out" in said.out
    assert "nothing is fitted on the test set" in said.err
    run = load_run(runs[0])
    assert run.figure("t/unscaled_loss") == pytest.approx(run.summary["test_loss"])
    assert not (unfinished.parent / "evaluations").exists()


def test_a_scorer_may_ask_for_the_runs_own_validation_images(runs):
    Path("idea.py").write_text(
        "from torch.nn.functional import cross_entropy\n"
        "def f(model, images, labels, validation):\n"
        "    return {'loss': cross_entropy(model(validation[0]), validation[1])}"
    )
    ask(runs[0], "--as", "v", "--scorer", "idea.f")
    run = load_run(runs[0])
    assert run.figure("v/loss") == pytest.approx(run.summary["val_loss"], rel=1e-5)


def test_nothing_is_fitted_on_images_that_are_scored(runs, capsys):
    data = load_run(runs[0]).load_dataset()
    np.savez("own.npz", x=data.train.images, y=data.train.labels)
    asked = (runs[0], "--as", "t", "--scorer", "temperature", "--data", "own.npz")
    assert "among those to be scored" in refusal(capsys, *asked)
    ask(*asked, "--limit", "5")
    assert "Validating on 18 images" in capsys.readouterr().out


def test_validation_images_that_the_starting_weights_may_have_seen_are_named(runs, capsys):
    torch.save(load_run(runs[0]).load_model().network.state_dict(), "net.pt")
    train("foreign", *MLP, "init_from=net.pt", "trainer.max_steps=0")
    capsys.readouterr()
    ask("foreign", "--scorer", "temperature")
    assert "the validation images may be among them" in " ".join(capsys.readouterr().out.split())


def test_trusting_the_code_adds_the_runs_own_metrics(runs, capsys):
    top2 = own("metrics.top2", "torchmetrics.Accuracy", top_k=2)
    run = train("own", *MLP, "trainer.max_steps=0", *top2)
    ask("own", "--as", "x")
    assert "top2" not in stored("own", "x").results
    ask("own", "--as", "x", "--trust-code")
    ask("own", "--as", "x")
    assert stored("own", "x").results["top2"] == run.summary["test_top2"]
    assert capsys.readouterr().out.count("stored before") == 1


def test_outliers_come_from_files_arrays_or_a_data_set(runs):
    pixels = (contents := layouts.sample()).test.images
    np.save("plain.npy", pixels), np.savez("packed.npz", pixels), Path("flat").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"flat/{number}.png")
    run = load_run(runs[0])
    familiar, foreign = (torch.tensor(x) for x in (run.load_dataset().test.images, pixels))
    expected = ood(run.load_model().requires_grad_(False), familiar, None, foreign)
    for path in ("plain.npy", "packed.npz", "flat", layouts.python(Path("cifar"), contents)):
        ask(runs[0], "--as", "ood", "--replace", "--scorer", "ood", f"outliers={path}")
        assert stored(runs[0], "ood").results == pytest.approx(expected)


def test_other_data_counts_by_its_images_and_leaves_out_those_trained_on(runs, capsys):
    run = load_run(runs[0])
    data = run.load_dataset()
    images = np.concatenate([data.train.images, data.test.images])
    labels = np.concatenate([data.train.labels, data.test.labels])
    np.savez("all.npz", x=images, y=labels)
    np.savez("reversed.npz", x=images[::-1], y=labels[::-1])
    np.savez("dark.npz", x=images // 2, y=labels)
    ask(runs[0], "--as", "x", "--data", "all.npz")
    found, summary = stored(runs[0], "x"), run.summary
    assert found.images == 23 + 31
    right = 23 * summary["val_accuracy"] + 31 * summary["test_accuracy"]
    assert found.results["accuracy"] == pytest.approx(right / 54)
    ask(runs[0], "--as", "x", "--data", "reversed.npz")
    assert "stored before" in capsys.readouterr().out
    assert "taken" in refusal(capsys, runs[1], runs[0], "--as", "x", "--data", "dark.npz")
    shutil.copy("dark.npz", "all.npz")
    ask(runs[0], "--as", "x", "--data", "all.npz")
    assert stored(runs[0], "x").images == 181


def test_corruptions_are_stored_by_kind_and_severity(runs):
    run = load_run(runs[0])
    test, model, shares = run.load_dataset().test, run.load_model(), {}
    Path("C").mkdir(), np.save("C/labels.npy", np.tile(test.labels, 5))
    for name, harm in (("fog", lambda x, n: x // n), ("snow", lambda x, n: np.roll(x, n, 0))):
        np.save(
            f"C/{name}.npy", np.concatenate(levels := [harm(test.images, n + 1) for n in range(5)])
        )
        guesses = [model(torch.from_numpy(images)).argmax(1).numpy() for images in levels]
        shares[name] = [(guess == test.labels)[:20].mean() for guess in guesses]
    ask(runs[0], "--as", "c", "--data", "C", "--limit", "20")
    found = stored(runs[0], "c").results
    assert len(found) == 1 + 5 + 2 * 6
    assert found["accuracy"] == pytest.approx(np.mean([*shares.values()]))
    assert found["fog_accuracy"] == pytest.approx(np.mean(shares["fog"]))
    assert [found[f"snow_{n}_accuracy"] for n in range(1, 6)] == shares["snow"]
    assert found["severity_2_accuracy"] == pytest.approx((shares["fog"][1] + shares["snow"][1]) / 2)


def test_a_scorer_may_be_added_to_the_file_of_the_runs_network(project, capsys):
    run = train("sweep", NET)
    edit("gain.py", "0.25", "-1")
    Path("net.py").write_text(Path("net.py").read_text() + SCORERS)
    asked = ("sweep", "--as", "x", "--scorer", "net.noisy", "sigma=0")
    assert "--trust-code" in refusal(capsys, *asked)
    ask(*asked, "--trust-code")
    assert stored("sweep", "x").results["accuracy"] == run.summary["test_accuracy"]


def test_a_run_that_kept_no_code_is_not_scored_by_another_network(project, capsys):
    run, unknown = train("sweep", NET), {"identity": {"code": {"code": UNKNOWN}}}
    shutil.rmtree("sweep/code"), update_summary(run.path, **unknown)
    (checkpoint := checkpoint_of("sweep"))["cifar_lab"] |= unknown
    torch.save(checkpoint, "sweep/checkpoints/last.ckpt")
    asked = ("sweep", "--scorer", "temperature", "--trust-code", "--as")
    ask(*asked, "before")
    edit("gain.py", "0.25", "-1"), forget_modules()
    assert "kept no copy of its code" in refusal(capsys, *asked, "after")


@pytest.mark.parametrize("name", ["sweep_v1", "sweep_v2"])
def test_a_sweep_of_an_earlier_format_is_scored_and_stays_as_it_is(tmp_path, monkeypatch, name):
    monkeypatch.setenv("CIFAR_LAB_DATA", str(frozen.write_photos(tmp_path / "photos")))
    sweep = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / "sweep")
    before = snapshot(sweep)
    ask(sweep, "--as", "pgd", "--scorer", "pgd", "steps=1")
    ask(sweep, "--as", "t", "--scorer", "temperature")
    assert before.items() <= (after := snapshot(sweep)).items()
    assert len(after) == len(before) + 4
    for run in map(load_run, sweep.iterdir()):
        assert run.figure("pgd/clean_accuracy") == run.summary["test_accuracy"]
        assert run.figure("t/unscaled_loss") == pytest.approx(run.summary["test_loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["a", "seed=1"])
def test_the_unit_range_model_has_the_runs_logits_and_a_gradient(original, name):
    run = load_run(original / name)  # the second one shrinks its images, which rounds
    model, test = run.load_model(unit_range=True), run.load_dataset().test
    images = (torch.tensor(test.images).permute(0, 3, 1, 2) / 255).requires_grad_()
    logits, labels = model(images), torch.tensor(test.labels)
    torch.testing.assert_close(logits, torch.tensor(run.predictions.logits), atol=0.01, rtol=0)
    (loss := cross_entropy(logits, labels)).backward()
    assert cross_entropy(model(images + 0.03 * images.grad.sign()), labels) > loss + 0.01
    assert model.features(images).shape[0] == 31
    with pytest.raises(CifarLabError, match=r"\(count, 3, height, width\)"):
        model(images.permute(0, 2, 3, 1))
    with pytest.warns(UserWarning, match="Divide these by 255"):
        model(images * 255)
