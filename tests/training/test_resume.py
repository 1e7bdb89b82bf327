import json
import os
import resource
import shutil
import signal

import pytest
import torch

from benchmarks.differences import differences
from cifar_lab.config.loading.compose import compose
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.runs import load_run
from cifar_lab.runs.directory import locked
from cifar_lab.training.run import run
from tests.data import layouts
from tests.helpers import (
    CONVNET,
    MLP,
    TRUST,
    checkpoint_of,
    interrupt,
    largest_gap,
    probe,
    resume,
    snapshot,
    train,
    weights_of,
)
from tests.probes import MakesAFolder, watched

SGD = ("optimizer=sgd", "optimizer.lr=0.01")
RECIPES = {
    "one device": (*CONVNET, "trainer.accumulate_grad_batches=2", "trainer.log_every_n_steps=3"),
    "dp": (*CONVNET, "trainer.strategy=dp", "trainer.devices=2", "trainer.val_check_interval=3"),
    "three ranks": (*CONVNET, "trainer.devices=3", "trainer.accumulate_grad_batches=2"),
    "fp16": (*MLP, *SGD, "trainer.precision=16-mixed", "trainer.emulate_precision=true"),
    "every ingredient": (
        *("model=speednet", "model.widths=[16,16,16]", "optimizer=muon", "average.decay=0.9"),
        *("data.augment.resolutions=[20,32]", "data.augment.flip=alternating"),
        *("data.augment.mixup=1", "data.augment.cutmix=1", "data.augment.policy=trivial"),
    ),
}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    train(folder / "finished", *MLP, *SGD)
    interrupt(folder / "stopped", *MLP, *SGD, steps="[7]")
    return folder


@pytest.fixture
def finished(templates, tmp_path):
    return shutil.copytree(templates / "finished", tmp_path / "finished")


@pytest.fixture
def stopped(templates, tmp_path):
    return shutil.copytree(templates / "stopped", tmp_path / "moved, é=1")


@pytest.mark.parametrize("recipe", RECIPES)
def test_resuming_is_exact_within_an_epoch_at_its_end_and_at_the_last_step(tmp_path, recipe):
    calm = train(tmp_path / "calm", *RECIPES[recipe])
    directory = interrupt(tmp_path / "struck", *RECIPES[recipe], steps="[2,5,10]")
    for step in (2, 5):
        summary = load_run(directory).summary
        assert (summary["status"], summary["steps"]) == ("interrupted", step)
        with pytest.raises(Interrupted):
            resume(directory, TRUST)
    assert resume(directory, TRUST).summary["test_loss"] == calm.summary["test_loss"]
    assert differences(directory, calm.path) == []


def test_hardware_may_change(finished, tmp_path):
    watch = probe("Watch", folder=tmp_path)
    directory = interrupt(tmp_path / "run", *MLP, *SGD, "trainer.devices=2", *watch)
    changes = (
        "trainer.devices=1",
        "trainer.accumulate_grad_batches=3",
        "trainer.channels_last=false",
    )
    done = resume(directory, TRUST, *changes, "trainer.fused_optimizer=false")
    assert largest_gap(weights_of(directory), weights_of(finished)) < 1e-6
    assert done.metrics["lr"].equals(load_run(finished).metrics["lr"])
    assert max(line["global_step"] for line in watched(tmp_path)) == 10
    assert done.summary["devices"] == 1


def test_hogwild_continues_at_the_right_step_and_rate(finished, tmp_path):
    hogwild = ("trainer.strategy=cpu-multiprocess", "trainer.devices=2")
    directory = interrupt(tmp_path / "run", *MLP, *SGD, *hogwild, *probe("Watch", folder=tmp_path))
    assert checkpoint_of(directory)["global_step"] == 5
    resume(directory, TRUST)
    used = sorted((line["step"], line["lr"]) for line in watched(tmp_path))
    assert used == list(load_run(finished).metrics[["step", "lr"]].itertuples(False, None))


def test_a_finished_run_is_left_alone(finished, capsys):
    before = snapshot(finished)
    assert resume(finished).status == "finished"
    assert "nothing to do" in capsys.readouterr().out
    assert snapshot(finished) == before


def test_a_longer_budget_replans(finished, tmp_path, capsys):
    done = resume(finished, "trainer.max_epochs=3")
    assert "grows from 10 to 15 steps" in capsys.readouterr().out
    assert done.metrics["step"].tolist() == list(range(1, 16))
    longer = train(tmp_path / "longer", *MLP, *SGD, "trainer.max_epochs=3")
    assert done.metrics["lr"][10:].equals(longer.metrics["lr"][10:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lr=0.5 seed=3", r"optimizer.lr: 0.01 -> 0.5\n  seed: 0 -> 3"),
        ("optimizer.lr=0.003", "optimizer.lr"),
        ("optimizer=adam", "optimizer.name: sgd -> adam"),
        ("model=simple_cnn", r"model._target_: \S+ResMLP -> \S+SimpleCNN"),
        ("trainer.limit_train_batches=1", "limit_train_batches: 1.0 -> 1"),
        ("trainer.max_epochs=1", "can only grow"),
    ],
)
def test_another_recipe_is_refused(stopped, overrides, message):
    before = snapshot(stopped)
    with pytest.raises(CifarLabError, match=message):
        resume(stopped, TRUST, *overrides.split())
    assert snapshot(stopped) == before


def test_other_data_is_refused_and_another_layout_is_not(tmp_path):
    same, other = layouts.sample(train=150), layouts.sample(train=150, seed=1)
    recipe = (*MLP, "data=folder", f"data.root={layouts.python(tmp_path / 'python', same)}")
    directory = interrupt(tmp_path / "run", *recipe)
    with pytest.raises(CifarLabError, match="trained on other data"):
        resume(directory, TRUST, f"data.root={layouts.python(tmp_path / 'other', other)}")
    resume(directory, TRUST, f"data.root={layouts.folders(tmp_path / 'folders', same)}")
    assert differences(directory, train(tmp_path / "calm", *recipe).path) == []


def test_auto_resumes_or_starts(stopped, finished, tmp_path):
    for directory in (stopped, tmp_path / "new"):
        train(directory, *MLP, *SGD, "resume=auto")
        assert differences(directory, finished) == []


def test_resuming_refuses_a_directory_that_cannot_be_the_runs(stopped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CifarLabError, match="resume=auto needs a fixed directory"):
        train(None, "resume=auto")
    with pytest.raises(CifarLabError, match="A resumed run stays in"):
        run(compose(f"resume={stopped}", TRUST), tmp_path / "elsewhere")
    assert not (tmp_path / "outputs").exists() and not (tmp_path / "elsewhere").exists()


def test_a_new_recipe_starts_from_old_weights(finished, tmp_path):
    train(tmp_path / "new", *MLP, f"init_from={finished}", "optimizer.lr=1e-9", "seed=5")
    assert largest_gap(weights_of(tmp_path / "new"), weights_of(finished)) < 1e-6
    with pytest.raises(CifarLabError, match="do not fit this model"):
        train(tmp_path / "unfit", *MLP, "model.width=8", f"init_from={finished}")


def test_another_run_is_never_overwritten(stopped):
    before = snapshot(stopped)
    with pytest.raises(CifarLabError, match="already holds a run"):
        train(stopped, *MLP)
    with locked(stopped), pytest.raises(CifarLabError, match="Another process is running"):
        resume(stopped, TRUST)
    assert snapshot(stopped) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: os.truncate(path, 999)])
def test_a_damaged_checkpoint_falls_back(stopped, finished, harm, capsys):
    harm(stopped / "checkpoints" / "last.ckpt")
    with (stopped / "metrics.csv").open("a") as file:
        file.write("1")  # the start of a row
    train(stopped, *MLP, *SGD, "resume=auto")
    assert "last.ckpt is damaged, so" in capsys.readouterr().out
    assert differences(stopped, finished) == []


def test_a_run_whose_checkpoints_are_lost_is_not_restarted_in_silence(stopped):
    for path in (stopped / "checkpoints").iterdir():
        flip_a_bit(path)
    with pytest.raises(CifarLabError, match="Every checkpoint"):
        resume(stopped, TRUST)
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(CifarLabError, match="checkpoints are gone"):
        resume(stopped, TRUST)


def test_a_full_disk_is_loud_and_leaves_the_checkpoint_whole(stopped, finished):
    before, limits = snapshot(stopped / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(CifarLabError, match=r"Cannot write .*ckpt"):
            resume(stopped, TRUST)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(stopped / "checkpoints") == before
    assert load_run(stopped).status == "failed"
    assert differences(resume(stopped, TRUST).path, finished) == []


def test_an_impossible_folder_is_loud(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CifarLabError, match="Cannot write"):
        train(tmp_path / "file" / "run", *MLP)


@pytest.mark.parametrize(
    ("what", "step", "message"),
    [("loss", 7, r"loss .* at step 7"), ("gradient", 10, r"weights .* at step 10")],
)
def test_divergence_fails_the_run_and_keeps_the_good_checkpoint(tmp_path, what, step, message):
    with pytest.raises(CifarLabError, match=message):
        train(
            tmp_path, *MLP, "trainer.log_every_n_steps=50", *probe("Poison", step=step, what=what)
        )
    assert load_run(tmp_path).status == "failed"
    assert checkpoint_of(tmp_path)["global_step"] == 5


def test_a_second_ctrl_c_stops_at_once_and_handlers_are_restored(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(Interrupted):
        train(tmp_path, *MLP, *probe("Signal", steps="[7]", name="SIGINT", times=2))
    assert checkpoint_of(tmp_path)["global_step"] == 5
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def test_saved_files_run_no_code_unasked(stopped, tmp_path):
    with pytest.raises(CifarLabError, match=r"tests.probes.Signal. If you trust the run"):
        resume(stopped)
    torch.save({"state_dict": MakesAFolder(tmp_path / "made")}, tmp_path / "foreign.ckpt")
    with pytest.raises(CifarLabError, match=r"holds a pickled \w+\.makedirs"):
        train(tmp_path / "new", *MLP, f"init_from={tmp_path / 'foreign.ckpt'}")
    assert not (tmp_path / "made").exists()
    with pytest.raises(CifarLabError, match="could not be loaded safely"):
        train(tmp_path / "unsafe", *MLP, *probe("KeepsAPath"))


def test_a_newer_format_is_refused(stopped):
    (stopped / "summary.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CifarLabError, match="Upgrade cifar_lab"):
        resume(stopped, TRUST)


def test_another_precision_on_resume_is_said(tmp_path):
    interrupt(tmp_path, *MLP)
    assert resume(tmp_path, TRUST, "trainer.precision=64").summary["status"] == "finished"
    assert "precision changes from 32-true to 64-true" in (tmp_path / "train.log").read_text()
