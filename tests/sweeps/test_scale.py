import pytest

from cifar_lab import sweep
from cifar_lab.errors import CifarLabError
from cifar_lab.sweeps import driver, jobs
from cifar_lab.sweeps.launchers import SweepProgress


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("seed=range(1000000)", "1,000,000 jobs, and the limit is 10,000"),
        ("seed=shuffle(range(10000000000000))", "the limit is"),
        ("optimizer.lr=range(0.1,1,1e-12)", "the limit is"),
        ("seed=range(100) data.batch_size=range(1,102)", "10,100 jobs"),
        ("seed=range(0,5,0)", "step of 0"),
    ],
)
def test_an_endless_grid_is_refused(tmp_path, grid, message):
    with pytest.raises(CifarLabError, match=message):
        sweep("data=shapes", *grid.split(), f"hydra.sweep.dir={tmp_path}/sweep")
    assert not list(tmp_path.iterdir())


def test_a_sweep_speaks_before_and_while_it_checks_its_jobs(tmp_path, capsys, monkeypatch):
    said_before, make_job = [], driver.make_job

    def listening(*arguments, **options):
        said_before.append(capsys.readouterr().out)
        return make_job(*arguments, **options)

    monkeypatch.setattr(driver, "make_job", listening)
    monkeypatch.setattr(jobs, "SECONDS_BETWEEN_LINES", 0)
    with pytest.raises(CifarLabError, match="lr=-1"):
        sweep("data=shapes", "optimizer.lr=1,-1", f"hydra.sweep.dir={tmp_path}")
    assert said_before[0] == "Checking 2 jobs.\n"
    assert said_before[1].startswith("Checked 1 of 2, about ")


def test_the_time_left_goes_by_finished_jobs_and_by_how_many_run_at_once(capsys):
    sweep_progress = SweepProgress(total=11, at_once=2, done=2)
    for seconds, failed in ((1, True), (100, False), (200, False)):
        sweep_progress.job_ended(seconds, failed)
    first, _, last = capsys.readouterr().out.splitlines()
    assert first.endswith("so far.")
    assert last.startswith("Sweep: 5 of 11 jobs done, 1 failed, ")
    assert last.endswith("about 7 min 30 s left.")
