import shutil
from datetime import datetime
from pathlib import Path

import pytest

from benchmarks.differences import differences
from cifar_lab import sweep
from cifar_lab.config.hardware.host import HostMemory
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.directory import update_summary
from cifar_lab.sweeps.driver import AdvisingProgress
from tests.helpers import MLP, TINY, TRUST, interrupt, resume, snapshot, train

BASE = (*TINY, *MLP, "trainer.max_steps=1")


class WouldTrain(Exception):
    pass


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train(tmp_path_factory.mktemp("original"), *MLP, "trainer.max_steps=1")


@pytest.fixture
def earlier(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(original.path, "outputs/some/day"))


@pytest.fixture
def no_training(monkeypatch):
    def refuse(jobs, *_):
        raise WouldTrain(jobs)

    monkeypatch.setattr("cifar_lab.sweeps.driver.run_locally", refuse)


@pytest.mark.usefixtures("jobs_in_this_process")
def test_a_run_is_taken_counted_once_and_outlives_its_folder(original, earlier, capsys):
    before = snapshot(earlier)
    folder = sweep(*BASE, "name=second", "seed=0,1", "hydra.sweep.dir=outputs/second")
    assert f"Taking 1 finished run from {earlier}." in capsys.readouterr().out
    assert snapshot(earlier) == before
    both = compare(load_runs("outputs"))
    assert list(both.table["n"]) == [2]
    assert both.notes[0].startswith("Counted 1 run once")
    shutil.rmtree("outputs/some")
    taken, trained = (load_run(path) for path in sorted(folder.glob("seed-*")))
    assert (taken.name, taken.summary["reused_from"]) == ("second", str(earlier))
    assert "reused_from" not in trained.summary
    assert differences(taken.path, original.path) == []
    taken.load_model()


@pytest.mark.usefixtures("no_training")
def test_a_run_that_started_after_an_edit_but_with_the_earlier_code_is_left(earlier, monkeypatch):
    edited = datetime.fromisoformat(load_run(earlier).summary["started"]).timestamp() - 0.001
    monkeypatch.setattr("cifar_lab.sweeps.reuse._last_edit", lambda: edited)
    with pytest.raises(WouldTrain):
        sweep(*BASE, "hydra.sweep.dir=outputs/second")


def test_a_resumed_run_is_as_old_as_its_first_part(tmp_path):
    update_summary(interrupt(tmp_path, *MLP, "trainer.max_steps=4"), imported="long ago")
    assert resume(tmp_path, TRUST).summary["imported"] == "long ago"


def _summary(**changes):
    return lambda run: update_summary(run, **changes)


def _within(key, **changes):
    return lambda run: update_summary(run, **{key: load_run(run).summary[key] | changes})


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    "change",
    [
        "sweep.reuse=false",
        "trainer.accumulate_grad_batches=2",
        "logger=tensorboard",
        _summary(status="interrupted"),
        _summary(precision="bf16-mixed"),
        _summary(imported="2001-01-01T00:00:00+00:00"),
        _within("versions", torch="1.0"),
        _within("hardware", name="Another GPU"),
        _within("hardware", amx=True),
        _within("identity", history=["extended"]),
        _within("data", fingerprint={"train": "0", "test": "0"}),
        lambda run: (run / "checkpoints" / "last.ckpt").unlink(),
        lambda run: (run / "summary.json").write_text("{"),
    ],
)
def test_a_run_that_is_not_quite_the_job_is_left(earlier, change):
    if callable(change):
        change(earlier)
    overrides = [] if callable(change) else [change]
    with pytest.raises(WouldTrain):
        sweep(*BASE, *overrides, "hydra.sweep.dir=outputs/second")


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("swept", "threads", "free", "advises"),
    [("seed=0,1,2", 2, 1e11, True), ("seed=0,1,2", 1, 1e11, False), ("seed=0,1,2", 2, 1e8, False),
     ("model.width=16,32,64", 2, 1e11, False)],
)  # fmt: skip
def test_two_jobs_at_a_time_are_advised_where_they_would_help(
    original, tmp_path, monkeypatch, capsys, swept, threads, free, advises
):
    monkeypatch.setattr("cifar_lab.sweeps.driver.host_memory", lambda: HostMemory(free, free))
    with pytest.raises(WouldTrain) as caught:
        sweep(*BASE, swept, f"hydra.sweep.dir={tmp_path}")
    jobs = caught.value.args[0]
    _within("hardware", threads=threads)(shutil.copytree(original.path, jobs[0].directory))
    progress = AdvisingProgress(3, 1, jobs=jobs)
    progress.job_ended(1, failed=False)
    progress.job_ended(1, failed=False)
    assert "".join(capsys.readouterr()).count("sweep.jobs=2 would finish sooner") == advises
