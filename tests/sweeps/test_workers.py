"""Like jobs share a process, and none of them can tell."""

import multiprocessing
import os
import signal

import pytest

from benchmarks.differences import differences
from cifar_lab import sweep
from cifar_lab.config.loading.compose import compose
from cifar_lab.data.load import load_dataset, reusing_data
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.sweeps.workers import Worker
from tests.helpers import CONVNET, MLP, TINY, train

BRIEF = (*TINY, "trainer.max_steps=3", "trainer.winograd=false", "sweep.reuse=false")


@pytest.fixture
def started(monkeypatch):
    """The job with which each process began."""
    titles, start = [], Worker.__init__
    monkeypatch.setattr(
        Worker,
        "__init__",
        lambda w, job, *rest: (titles.append(job.title), start(w, job, *rest))[1],
    )
    return titles


def test_a_later_seed_learns_what_it_learns_alone(tmp_path, started):
    recipe = (*BRIEF, *CONVNET, "data.augment.mixup=1", "average.decay=0.9")
    sweep(*recipe, "seed=0,1", f"hydra.sweep.dir={tmp_path}/sweep")
    alone = train(tmp_path / "alone", *recipe, "seed=1")
    assert started == ["seed=0"]
    assert differences(*tmp_path.glob("sweep/seed-1*"), alone.path) == []


def test_a_failed_job_takes_its_process_with_it(tmp_path, started):
    with pytest.raises(CifarLabError, match="1 of 3 jobs failed"):
        sweep(
            *BRIEF,
            *MLP,
            "optimizer=sgd",
            "optimizer.lr=0.01,1e9,0.02",
            f"hydra.sweep.dir={tmp_path}",
        )
    assert started == ["optimizer.lr=0.01", "optimizer.lr=0.02"]
    runs = load_runs(tmp_path).sort_values("optimizer.lr")
    assert list(runs["status"]) == ["finished", "finished", "failed"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_process_costs_one_job(tmp_path, monkeypatch):
    def give(worker, job, give=Worker.give):
        if job is not None:
            (process,) = (p for p in multiprocessing.active_children() if p.name == "The job")
            os.kill(process.pid, signal.SIGKILL)
        give(worker, job)

    monkeypatch.setattr(Worker, "give", give)
    with pytest.raises(CifarLabError, match="1 of 3 jobs failed"):
        sweep(*BRIEF, *MLP, "seed=0,1,2", f"hydra.sweep.dir={tmp_path}")
    runs = load_runs(tmp_path).sort_values("seed")
    assert list(runs["status"]) == ["finished", "failed", "finished"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "grid",
    [
        (*MLP, "model.width=8,16"),
        (*MLP, "optimizer=sgd,adam"),
        ("model._target_=tests.probes.Small", "seed=0,1"),
    ],
    ids=["another network", "another optimizer", "a user's code"],
)
def test_other_jobs_start_afresh(tmp_path, started, grid):
    sweep(*BRIEF, *grid, f"hydra.sweep.dir={tmp_path}")
    assert len(started) == 2


def test_only_the_same_data_is_reused():
    small, other = (compose(*TINY, f"data.test_size={size}").data for size in (31, 5))
    with reusing_data():
        assert load_dataset(small) is load_dataset(small)
        assert len(load_dataset(other).test) == 5
    assert load_dataset(small) is not load_dataset(small)
