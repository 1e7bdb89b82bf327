"""The two promises, held against what commit 71f279e wrote into tests/fixtures."""

import json
import shutil

import pytest
import torch

from cifar_lab import Classifier, compose, fit, sweep
from cifar_lab.config.settings import flatten, saved_settings, spell
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.migration import earlier_job_names
from tests.helpers import ROOT, checkpoint_of, largest_gap, resume, snapshot, weights_of

FIXTURES = ROOT / "tests" / "fixtures"
EXPERIMENTS = json.loads((FIXTURES / "experiments_v1.json").read_text())
COMMANDS = json.loads((FIXTURES / "commands_v1.json").read_text())
WEIGHTS = torch.load(FIXTURES / "weights_v1.pt", weights_only=True)


@pytest.mark.parametrize("choice", EXPERIMENTS)
def test_a_released_experiment_keeps_its_settings_and_its_hash(choice):
    config, then = compose(*choice.split()), flatten(EXPERIMENTS[choice]["config"])
    now = flatten(saved_settings(config))
    assert {key: spell(now[key]) for key in then} == {k: spell(v) for k, v in then.items()}
    assert EXPERIMENTS[choice]["hash"] in earlier_job_names(config)


@pytest.mark.parametrize("overrides", COMMANDS["hashes"])
def test_an_old_command_finds_its_job(overrides):
    assert COMMANDS["hashes"][overrides] in earlier_job_names(compose(*overrides.split()))


@pytest.mark.parametrize("overrides", [key for key in WEIGHTS if "resmlp" in key])
def test_an_old_command_gives_the_old_weights(tmp_path, overrides):
    done = fit(*overrides.split(), f"hydra.run.dir={tmp_path}")
    assert largest_gap(weights_of(done.path), WEIGHTS[overrides]) < 1e-5


def test_the_old_sweep_is_repeated_without_running_a_job(tmp_path, capsys):
    directory = shutil.copytree(FIXTURES / "sweep_v1", tmp_path / "sweep")
    before = snapshot(directory)
    sweep(*COMMANDS["sweep"].split(), f"hydra.sweep.dir={directory}")
    assert "Skipping 2 finished jobs" in capsys.readouterr().out
    assert {k: v for k, v in snapshot(directory).items() if k.name != ".lock"} == before
    runs = load_runs(directory)
    errors = [load_run(path).predictions.calibration().expected_error for path in runs["path"]]
    assert compare(runs, "test_calibration_error").table["mean"].tolist() == errors


def test_an_old_run_with_muon_and_averaging_ends_as_it_would_have(tmp_path):
    directory = shutil.copytree(FIXTURES / "muon_run_v1", tmp_path / "run")
    loaded = Classifier.load_from_checkpoint(directory)
    assert largest_gap(loaded.state_dict(), weights_of(directory)) == 0
    rows_then = load_run(directory).metrics
    done = resume(directory)
    assert largest_gap(weights_of(directory), WEIGHTS["muon_run_v1"]) < 1e-4
    assert done.metrics[rows_then.columns][:7].equals(rows_then)
    second_epoch = done.metrics["train/loss"][5:].mean()
    assert done.metrics["train/epoch_loss"].iloc[-1] == pytest.approx(second_epoch)
    assert (
        done.summary["format_version"]
        == checkpoint_of(directory)["cifar_lab"]["format_version"]
        == 3
    )


def test_an_old_run_with_adam_opens_and_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    old = load_run(directory)
    assert (old.status, old.metrics["step"].max(), old.load_model().steps) == ("interrupted", 7, 7)
    expected = json.loads((FIXTURES / "run_v1_losses.json").read_text())
    done = resume(directory, "trainer.accelerator=cpu")
    assert done.status == "finished"
    assert done.metrics["train/loss"].tolist() == pytest.approx(expected, abs=1e-4)


def test_an_old_finished_run_trains_longer(tmp_path):
    job = next((FIXTURES / "sweep_v1").glob("lr-0.01*"))
    done = resume(shutil.copytree(job, tmp_path / "run"), "trainer.max_epochs=2")
    assert (done.status, done.metrics["step"].tolist()) == ("finished", list(range(1, 11)))
