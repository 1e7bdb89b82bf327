"""What commit c039d8f wrote into tests/fixtures opens, resumes and is found again."""

import shutil
from pathlib import Path

import pytest
import torch

from cifar_lab import compose, sweep
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.migration import earlier_job_names
from cifar_lab.sweeps.jobs import Placing, make_job
from tests import frozen
from tests.helpers import ROOT, TRUST, largest_gap, resume, snapshot, weights_of

FIXTURES = ROOT / "tests" / "fixtures"
# What that commit logged on resume=RUN trainer.max_epochs=2, for a run of one epoch.
EXTENDED = (
    "2026-12-29 07:01:53 Note: The budget grows from 3 to 6 steps, so the schedule is re-planned, "
    "and the run continues on the longer one.\n"
    "2026-12-29 07:01:53 Note: Resuming after step 3 of 6.\n"
)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return frozen.write_photos(tmp_path_factory.mktemp("frozen") / "photos")


@pytest.fixture
def old_jobs(tmp_path, photos):
    """The frozen sweep, under the names that it would have had with the photos where they are."""
    jobs = sorted((FIXTURES / "sweep_v2").iterdir())
    names = [f"fold-{fold}_{job_name(fold, photos)}" for fold in range(2)]
    return [shutil.copytree(job, tmp_path / name) for job, name in zip(jobs, names, strict=True)]


def job_name(fold, root):
    config = compose(*frozen.RECIPE, "data.folds=2", f"data.fold={fold}", f"data.root={root}")
    return next(earlier_job_names(config))


def test_a_job_is_sought_under_the_name_that_the_commit_gives_it():
    assert job_name(0, "/example/photos") == "a6fda05988"


def test_a_run_resumes_with_the_users_loss_and_keeps_it_from_then_on(project, photos):
    Path("idea.py").write_text(frozen.LOSS)
    run = shutil.copytree(FIXTURES / "photos_run_v2", Path("run"))
    old = load_run(run)
    assert (old.status, old.load_model().steps) == ("interrupted", 7)
    rows_then = old.metrics
    done = resume(run, TRUST, f"data.root={photos}")
    expected = torch.load(FIXTURES / "photos_run_v2.pt", weights_only=True)
    assert largest_gap(weights_of(run), expected) < 1e-5
    assert done.metrics[rows_then.columns][:7].equals(rows_then)
    assert done.identity.history == ("The code was not recorded until step 7",)
    assert (run / "code" / "idea.py").read_text() == frozen.LOSS


def test_a_sweep_with_folds_opens_and_is_skipped_when_it_is_repeated(
    old_jobs, photos, tmp_path, capsys
):
    table = compare(load_runs(tmp_path), "val_loss").table
    assert list(table["data.fold"]) == ["0", "1"]
    assert table["mean"][0] == 3.0864654443467336
    old = load_run(old_jobs[0])
    with torch.no_grad():
        logits = old.load_model()(torch.from_numpy(old.load_dataset(str(photos)).test.images))
    assert logits.numpy() == pytest.approx(old.predictions.logits, abs=1e-4)
    before = snapshot(tmp_path)
    sweep(*frozen.SWEEP, f"data.root={photos}", f"hydra.sweep.dir={tmp_path}")
    assert "Skipping 2 finished jobs." in capsys.readouterr().out
    assert {k: v for k, v in snapshot(tmp_path).items() if k.name != ".lock"} == before


def test_a_job_that_was_extended_has_its_history_and_stands_for_no_true_run(
    old_jobs, photos, tmp_path
):
    extended = shutil.copytree(old_jobs[0], tmp_path / "extended")
    for run in (extended, old_jobs[1]):
        with (run / "train.log").open("a") as log:
            log.write(EXTENDED)
    history = "extended from 3 to 6 steps at step 3"
    table = compare(load_runs(old_jobs[0], extended)).table
    assert table[["history", "n"]].to_numpy().tolist() == [["-", 1], [history, 1]]
    fixed = [*frozen.RECIPE, "data.folds=2", f"data.root={photos}"]
    jobs = [make_job(ConfigLoader(), fixed, {"data.fold": fold}) for fold in "01"]
    placed = Placing(tmp_path).place(jobs)
    assert [(job.status, job.stale) for job in placed] == [
        ("finished", ()),
        ("not started", (history,)),
    ]
    longer = resume(extended, f"data.root={photos}", "trainer.max_epochs=3")
    assert longer.identity.history == (history, "extended from 6 to 9 steps at step 6")
