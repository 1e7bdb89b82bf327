import os
import re
import signal
import subprocess
import sys

import optuna
import pytest

from benchmarks.differences import differences
from benchmarks.soak import last_row
from cifar_lab import sweep
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.sweeps.launchers import gpus_of_slot
from tests.helpers import MLP, TINY, command, probe, snapshot
from tests.probes import wait_for

BASE = (*TINY, *MLP)


def jobs_in(folder):
    return sorted(path.parent for path in folder.glob("*/summary.json"))


@pytest.mark.slow
def test_devices_and_strategies_from_the_command_line(tmp_path):
    grid = ("trainer.devices=1,2", "trainer.strategy=ddp,cpu-multiprocess")
    done = command("cifar_lab.train", "-m", *BASE, *grid, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    runs = load_runs(tmp_path / "outputs")
    assert list(runs["status"]) == ["finished"] * 4
    assert len(set(zip(runs["devices"], runs["strategy"], strict=True))) == 4
    for path in runs["path"]:
        assert re.fullmatch(r"devices-\d_strategy-[a-z-]+_[0-9a-f]{10}", path.name)
        assert re.search(rf"finished .* {path.name}", done.stdout)
    assert compare(runs).settings == ["trainer.devices", "trainer.strategy"]


def test_a_failed_job_is_recorded_and_the_rest_go_on(tmp_path, capsys):
    with pytest.raises(CifarLabError, match="1 of 3 jobs failed"):
        sweep(*BASE, "trainer.accumulate_grad_batches=1,5,2", f"hydra.sweep.dir={tmp_path}")
    runs = load_runs(tmp_path)
    assert list(runs["status"]) == ["finished", "finished", "failed"]
    assert "does not divide" in runs["error"][2]
    said = capsys.readouterr()
    assert "does not divide" in said.err
    assert "Sweep: 3 of 3 jobs done, 1 failed" in said.out


def test_a_wrong_value_stops_the_sweep_before_it_starts(tmp_path):
    with pytest.raises(CifarLabError, match=r"optimizer\.lr=-1"):
        sweep(*BASE, "optimizer.lr=0.1,-1", f"hydra.sweep.dir={tmp_path}/sweep")
    assert not list(tmp_path.iterdir())


def test_a_widened_grid_runs_only_what_is_new(tmp_path, capsys):
    sweep(*BASE, "seed=1,2", f"hydra.sweep.dir={tmp_path}")
    before = {path: snapshot(path) for path in jobs_in(tmp_path)}
    wider = ("optimizer.lr=0.001,0.003", "seed=range(1,3)", "sweep.jobs=2")
    sweep(*BASE, *wider, f"hydra.sweep.dir={tmp_path}")
    assert {path: snapshot(path) for path in before} == before
    assert re.findall(r"Sweep: (\d of \d)", capsys.readouterr().out)[2:] == ["3 of 4", "4 of 4"]
    assert list(load_runs(tmp_path)["status"]) == ["finished"] * 4


@pytest.mark.slow
def test_a_sweep_stopped_and_killed_in_its_second_job_ends_like_a_calm_one(tmp_path):
    grid = (*BASE, "seed=0,1,2", "trainer.max_epochs=12")
    struck = tmp_path / "struck"
    for number, step, status in ((signal.SIGINT, 3, 130), (signal.SIGKILL, 20, -9)):
        arguments = [
            sys.executable,
            "-m",
            "cifar_lab.train",
            "-m",
            *grid,
            f"hydra.sweep.dir={struck}",
        ]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(arguments, start_new_session=True, **options)
        wait_for(lambda: any(last_row(job) >= step for job in struck.glob("seed-1*")), 200)  # noqa: B023
        os.killpg(process.pid, number)  # as a terminal does
        output = process.communicate()[0]
        assert (process.returncode, "Traceback" in output) == (status, False)
        assert list(load_runs(struck)["status"]) == ["finished", "interrupted"]
    sweep(*grid, f"hydra.sweep.dir={struck}")
    calm = sweep(*grid, f"hydra.sweep.dir={tmp_path}/calm")
    assert [differences(struck / job.name, job) for job in jobs_in(calm)] == [[], [], []]
    assert "Resuming after step" in (jobs_in(struck)[1] / "train.log").read_text()


def test_jobs_side_by_side_overlap(tmp_path):
    meet = probe("Meet", folder=tmp_path, count=2)
    sweep(*BASE, "seed=0,1", "sweep.jobs=2", *meet, f"hydra.sweep.dir={tmp_path}/sweep")
    assert len(list(tmp_path.glob("here-*"))) == 2


@pytest.mark.parametrize(
    ("visible", "wanted", "shares"),
    [("4567", 1, "45 67"), ("3", 1, "3 3 3"), ("01", 1, "0 1 0 1"), ("012", 2, "01 20")],
)
def test_jobs_share_gpus_when_there_are_too_few(visible, wanted, shares):
    jobs = len(shares.split())
    found = ["".join(gpus_of_slot(visible, slot, jobs, wanted)) for slot in range(jobs)]
    assert found == shares.split()


def test_a_search_optimises_validation_and_can_be_continued(tmp_path, capsys):
    search = (*BASE, "+search=optimizer", "data.batch_size=12,24", "search.metric=val_loss")
    search += ("model.depth=int(interval(1,3))", f"hydra.sweep.dir={tmp_path}")
    sweep(*search, "search.trials=2")
    sweep(*search, "search.trials=3")
    study = optuna.load_study(study_name="cifar_lab", storage=f"sqlite:///{tmp_path}/study.db")
    runs = load_runs(tmp_path).sort_values("val_loss")
    assert sorted(trial.value for trial in study.trials) == list(runs["val_loss"])
    assert runs["optimizer.lr"].nunique() == 3
    said = capsys.readouterr().out
    assert f"optimizer.lr={runs['optimizer.lr'].iloc[0]}" in said.splitlines()[-1]
    assert re.findall(r"Sweep: (\d of \d)", said) == ["1 of 2", "2 of 2", "3 of 3"]
    for change, message in (
        ("search.metric=test_accuracy", "not allowed"),
        ("data.val_size=0", "needs validation images"),
        ("seed=0,1", "only find noise"),
        ("optimizer.lr=interval(-1,1)", "greater than 0"),
        ("trainer.max_epochs=1", "begun with other settings"),
    ):
        with pytest.raises(CifarLabError, match=message):
            sweep(*search, change)


@pytest.mark.slow
def test_submitits_local_executor_runs_a_two_device_job(tmp_path):
    (tmp_path / ".conf" / "experiment").mkdir(parents=True)
    (tmp_path / ".conf" / "experiment" / "queued.yaml").write_text(
        "defaults:\n  - override /hydra/launcher: submitit_local\n"
    )
    launcher = (
        "--config-dir",
        tmp_path / ".conf",
        "+experiment=queued",
        "hydra.launcher.timeout_min=9",
    )
    grid = ("trainer.devices=2,5", f"hydra.sweep.dir={tmp_path}")
    done = command("cifar_lab.train", "-m", *BASE, *grid, *launcher)
    assert len(list(tmp_path.glob(".submitit/*/*_result.pkl"))) == 2
    assert "1 of 2 jobs failed" in done.stderr
    ranks, impossible = map(load_run, jobs_in(tmp_path))
    assert (ranks.status, ranks.summary["strategy"]) == ("finished", "ddp")
    assert "does not divide" in impossible.summary["error"]
    assert len([path for path in tmp_path.iterdir() if not path.name.startswith(".")]) == 2


def test_the_slurm_config_composes():
    shown = command("cifar_lab.train", "hydra/launcher=slurm", "--cfg", "hydra").stdout
    assert "SlurmLauncher" in shown
    assert "gpus_per_node: 1" in shown
