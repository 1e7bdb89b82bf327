import json
import re
import shutil
import signal

import pytest
from scipy import stats

from cifar_lab import compose, fit, sweep
from cifar_lab.config.loading.saved import write_settings
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.sequential import strictness
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.directory import update_summary
from cifar_lab.runs.reports.terminal import as_text
from cifar_lab.sweeps.launchers import record_failure
from tests.helpers import MLP, TINY, train

BASE = (*TINY, *MLP, "trainer.max_steps=1", "seed=auto", "sweep.metric=test_score")
SCORES = {
    0.3: [5.0, 6.0, 7.0, 8.0, 9.0],  # the baseline, which is not the report's first row
    0.1: [7.0, 7.0, 8.5, 9.5, 10.5],
    0.2: [5.01, 5.99, 7.0, 8.0, 9.0],
    0.5: [6.0, 7.33, 7.67],  # settled by one comparison's level, and not by that of two
    0.4: [6.0, 5.0, 7.5, 7.0, 9.0],
}
ARMS = ("optimizer.lr=0.3,0.1,0.2,0.4", "sweep.max_seeds=5", "sweep.negligible=0.5")


@pytest.fixture(scope="module")
def one_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), *MLP, "trainer.max_steps=1")


@pytest.fixture
def scripted(one_run, monkeypatch):
    """A job is a copy of one real run, with its own settings and a score of our choice."""

    class Script:
        def __init__(self):
            self.trained, self.stop_at, self.fail_at = [], None, None

        def __call__(self, jobs, *_):
            failed = []
            for job in jobs:
                lr, seed = key = job.config.optimizer.lr, job.config.seed
                if key == self.stop_at:
                    raise Interrupted(signal.SIGINT)
                self.trained.append(key)
                if key == self.fail_at:
                    record_failure(job, CifarLabError("No luck."))
                    failed.append(job)
                    continue
                shutil.copytree(one_run.path, job.directory, dirs_exist_ok=True)
                write_settings(job.directory, job.config)
                update_summary(job.directory, test_score=SCORES[lr][seed])
            return failed

    monkeypatch.setattr("cifar_lab.sweeps.driver.run_locally", script := Script())
    return script


def test_rounds_stop_continue_and_agree_with_the_report_of_a_moved_sweep(
    scripted, tmp_path, capsys
):
    command = (*BASE, *ARMS, f"hydra.sweep.dir={tmp_path}/sweep")
    scripted.stop_at = (0.4, 3)
    with pytest.raises(Interrupted):
        sweep(*command)
    scripted.stop_at = None
    sweep(*command)
    counts = {0.3: 5, 0.1: 4, 0.2: 3, 0.4: 5}
    assert sorted(scripted.trained) == sorted((k, s) for k, n in counts.items() for s in range(n))
    said = capsys.readouterr().out.partition("Against optimizer.lr=0.3, on test_score, in 17")[2]
    assert re.findall(r"lr=(\S+): (.*) after (\d) seeds", said) == [
        ("0.1", "higher", "4"), ("0.2", "negligible", "3"), ("0.4", "not settled", "5"),
    ]  # fmt: skip

    for run in (tmp_path / "sweep").glob("lr-*"):  # without the sweep's own folder
        shutil.move(run, tmp_path / "moved" / run.name)
    comparison = compare(load_runs(tmp_path / "moved"), "test_score")
    table = comparison.table
    assert list(table["verdict"]) == ["higher", "negligible", "baseline", "within noise"]
    assert set(table["max_seeds"]) == {5}
    level = 1 - 0.05 / strictness(5, 3)
    expected = stats.ttest_rel(SCORES[0.1][:4], SCORES[0.3][:4]).confidence_interval(level)
    assert tuple(table.loc[0, ["corrected_low", "corrected_high"]]) == pytest.approx(expected)
    assert table["corrected_p"][0] < 0.05 < table["corrected_p"][3]
    own = stats.ttest_1samp(SCORES[0.3], 0).confidence_interval(1 - 0.05 / strictness(5, 1))
    assert comparison.interval(comparison.baseline) == pytest.approx(own)
    assert "seed=auto chose the number of seeds, up to 5" in as_text(comparison)

    part = compare(load_runs(*(tmp_path / "moved").glob("lr-0.[13]_*")), "test_score")
    assert part.table["corrected_low"][0] == table["corrected_low"][0]
    next((tmp_path / "moved").glob("*/rounds.json")).write_text(json.dumps({"max_seeds": 0}))
    with pytest.raises(CifarLabError, match=r"rounds\.json is damaged"):
        compare(load_runs(tmp_path / "moved"))


def test_two_questions_share_a_baseline_and_keep_their_answers(scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for other in (0.5, 0.4):
        arms = (f"optimizer.lr=0.3,{other}", "sweep.max_seeds=3")
        sweep(*BASE, *arms, f"hydra.sweep.dir=outputs/{other}")
    assert [seed for lr, seed in scripted.trained if lr == 0.3] == [0, 1, 2]
    assert compare(load_runs("outputs/0.5"), "test_score").table["verdict"][1] == "higher"
    both = compare(load_runs("outputs"), "test_score").table
    assert list(both["verdict"]) == ["baseline", "within noise", "higher in its sweep"]
    assert (list(both["n"]), both["corrected_low"][2] < 0) == ([3, 3, 3], True)


def test_a_failed_arm_is_given_up_and_a_later_limit_is_owned_up_to(scripted, tmp_path, capsys):
    command = (*BASE, "optimizer.lr=0.3,0.4", f"hydra.sweep.dir={tmp_path}")
    scripted.fail_at = (0.4, 1)
    with pytest.raises(CifarLabError, match="1 of 6 jobs failed"):
        sweep(*command, "sweep.max_seeds=4")
    assert "optimizer.lr=0.4: given up" in capsys.readouterr().out
    scripted.fail_at = None
    sweep(*command, "sweep.max_seeds=3")
    assert scripted.trained[6:] == [(0.4, 1)]
    assert "sweep.max_seeds was changed" in " ".join(compare(load_runs(tmp_path)).notes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((), "needs something to compare"),
        (("seed=auto,1",), "Give it alone"),
        (("optimizer.lr=interval(0.1,0.2)",), "A search keeps one seed"),
        (("optimizer=adam,sgd", "sweep.max_seeds=2"), "sweep.max_seeds=2 is not allowed"),
        (("optimizer=adam,sgd", "sweep.negligible=0.5"), "For 0.5 points, write 0.005"),
    ],
)
def test_a_question_that_cannot_be_settled_is_refused_at_once(overrides, message, tmp_path):
    with pytest.raises(CifarLabError, match=message):
        sweep(*TINY, "seed=auto", *overrides, f"hydra.sweep.dir={tmp_path}/sweep")
    assert not list(tmp_path.iterdir())


def test_one_run_cannot_have_seed_auto():
    with pytest.raises(CifarLabError, match="Add -m"):
        fit(*TINY, "seed=auto", "data.split_seed=${seed}")
    with pytest.raises(CifarLabError, match="Give seed=auto to `sweep`"):
        compose("seed=auto")
