import shutil

import pytest

from benchmarks.differences import differences
from cifar_lab import compose, sweep
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import compare, load_runs
from cifar_lab.runs.model import load_model
from tests.helpers import (
    MLP,
    TINY,
    TRUST,
    checkpoint_of,
    interrupt,
    largest_gap,
    resume,
    train,
    weights_of,
)

KEEP = "trainer.save_at_steps=[0,3]"
CONSTANT = (*MLP, "scheduler=constant")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A sweep of first stages, in which no run has the default seed."""
    folder = tmp_path_factory.mktemp("first")
    return sweep(*TINY, *CONSTANT, KEEP, "seed=1,2", f"hydra.sweep.dir={folder}")


def run_of(folder, seed):
    (path,) = folder.glob(f"seed-{seed}_*")
    return path


def test_kept_steps_are_those_of_shorter_runs_and_change_nothing(tmp_path, first):
    kept = run_of(first, 1)
    for step in (0, 3):
        short = train(tmp_path / str(step), *CONSTANT, "seed=1", f"trainer.max_steps={step}")
        state = checkpoint_of(kept, f"step-{step}")["state_dict"]
        assert largest_gap(state, weights_of(short.path)) == 0
        assert load_model(f"{kept}@{step}").steps == step
    assert differences(kept, train(tmp_path / "plain", *CONSTANT, "seed=1").path) == []


def test_a_second_stage_takes_the_steps_network_weights_and_images(tmp_path, first):
    kept = run_of(first, 1)
    start = (f"init_from={kept}@3", "trainer.max_steps=0", "data.split_seed=5")
    second = train(tmp_path / "second", *start)
    state = checkpoint_of(kept, "step-3")["state_dict"]
    assert largest_gap(weights_of(second.path), state) == 0
    # Under another split's seed, the first stage's validation images are still the only unseen.
    assert second.summary["val_loss"] == pytest.approx(
        train(tmp_path / "same", *start[:2]).summary["val_loss"]
    )
    with pytest.raises(CifarLabError, match="allow_seen"):
        train(tmp_path / "more", *start, "data.val_size=40")


def test_a_sweep_finds_each_seeds_own_stage_and_they_are_repeats(tmp_path, first, capsys):
    shutil.copytree(first, first := tmp_path / "first")
    starts = f"init_from={first}@0,{first}@3,{first}"
    line = (*TINY, starts, "trainer.max_steps=1", "seed=1,2", f"hydra.sweep.dir={tmp_path / 'b'}")
    runs = load_runs(sweep(*line))
    expected = {(s, f"{run_of(first, s)}{at}") for s in (1, 2) for at in ("@0", "@3", "")}
    assert set(zip(runs["seed"], runs["init_from"], strict=True)) == expected
    assert len({run.digest for run in runs["identity"]}) == 6
    assert list(compare(runs).table["n"]) == [2, 2, 2]

    capsys.readouterr()
    shutil.rmtree(changed := run_of(first, 2))
    train(changed, *CONSTANT, KEEP, "seed=2", "optimizer.lr=0.01")
    runs = load_runs(sweep(*line))
    said = "".join(capsys.readouterr())
    assert "Skipping 3 finished jobs" in said
    assert f"{changed}@3 has changed" in said
    assert sorted(compare(runs).table["n"]) == [1, 1, 1, 2, 2, 2]


def test_a_missing_or_doubtful_stage_is_refused(tmp_path, first):
    with pytest.raises(CifarLabError, match="no finished run with seed=3"):
        sweep(*TINY, f"init_from={first}@3", "seed=1,3", f"hydra.sweep.dir={tmp_path / 'b'}")
    assert not (tmp_path / "b").exists()
    with pytest.raises(CifarLabError, match=r"kept there are: 0, 3\. .*save_at_steps=\[4\]"):
        train(tmp_path / "run", f"init_from={first}@4", "seed=1")
    train(tmp_path / "arms" / "a_1", *CONSTANT, "seed=1")
    shutil.copytree(run_of(first, 1), tmp_path / "arms" / "b_1")
    assert compose(f"init_from={tmp_path}/arms@3", "seed=1").init_from.endswith("b_1@3")
    train(tmp_path / "arms" / "c@3", *CONSTANT, "seed=1", "optimizer.lr=0.01")
    with pytest.raises(CifarLabError, match="2 runs with seed=1: a_1, c@3"):
        compose(f"init_from={tmp_path}/arms", "seed=1")
    assert compose(f"init_from={tmp_path}/arms/b_*@3", "seed=1").init_from.endswith("b_1@3")
    assert load_model(tmp_path / "arms" / "c@3").steps == 10


def test_a_step_that_cannot_be_kept_is_refused(tmp_path):
    with pytest.raises(CifarLabError, match="save_at_steps has 11, and the run ends at step 10"):
        train(tmp_path / "late", *MLP, "trainer.save_at_steps=[11]")
    interrupt(tmp_path / "run", *MLP)
    with pytest.raises(CifarLabError, match="is past step 2"):
        resume(tmp_path / "run", TRUST, "trainer.save_at_steps=[2]")
    done = resume(tmp_path / "run", TRUST, "trainer.save_at_steps=[10]")
    assert (
        largest_gap(checkpoint_of(done.path, "step-10")["state_dict"], weights_of(done.path)) == 0
    )
