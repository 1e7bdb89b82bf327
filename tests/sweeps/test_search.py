import re
import resource
import signal
from contextlib import contextmanager

import optuna
import pytest

from cifar_lab import sweep
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import compare, load_runs
from tests.helpers import MLP, TINY

pytestmark = pytest.mark.usefixtures("jobs_in_this_process")


def search(folder, trials=1):
    recipe = (*TINY, *MLP, "trainer.max_epochs=1", "optimizer.lr=interval(0.001,0.01)")
    sweep(*recipe, f"search.trials={trials}", f"hydra.sweep.dir='{folder}'")
    return load_runs(folder)


@contextmanager
def files_limited_to(size):
    """Writing beyond it fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_each_directory_has_its_own_study_whatever_its_name(tmp_path):
    folders = [tmp_path / "does lr help?" / name for name in ("a", "a%20b#c&mode=ro")]
    for folder in folders:
        assert list(search(folder)["status"]) == ["finished"]
    assert sorted(tmp_path.rglob("study.db")) == [folder / "study.db" for folder in folders]
    assert [path.name for path in tmp_path.iterdir()] == ["does lr help?"]


def test_trials_that_failed_on_a_full_disk_run_again(tmp_path, capsys):
    with files_limited_to(150_000), pytest.raises(CifarLabError, match="No trial gave"):
        search(tmp_path, 2)  # the study fits, and a checkpoint does not
    failed = load_runs(tmp_path)
    assert list(failed["status"]) == ["failed"] * 2
    runs = search(tmp_path, 2)
    assert (list(runs["path"]), set(runs["status"])) == (list(failed["path"]), {"finished"})
    assert f"of 2 trials: {runs['val_accuracy'].max():.4f}" in capsys.readouterr().out
    assert len(search(tmp_path, 3)) == 3
    assert "Skipping" not in capsys.readouterr().out


def test_a_trial_that_was_half_written_is_drawn_again(tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    optuna.create_study(study_name="cifar_lab", storage=storage, direction="maximize").ask()
    (rate,) = search(tmp_path)["optimizer.lr"]
    assert rate == pytest.approx(0.001 + 0.009 * 0.5488, rel=1e-3)  # NumPy's first draw of seed 0


@pytest.mark.usefixtures("capsys")  # which, unlike a file, the limit does not reach
def test_a_database_that_cannot_be_used_is_a_message(tmp_path):
    with files_limited_to(4096), pytest.raises(CifarLabError, match=r"study\.db: .*free space"):
        search(tmp_path)
    (tmp_path / "study.db").write_text("not a database, " * 100)
    with pytest.raises(CifarLabError, match=r"study\.db: file is not a database"):
        search(tmp_path)


def test_arms_get_the_same_budget_and_can_be_added(tmp_path, capsys):
    recipe = (*TINY, *MLP, "trainer.max_steps=2", "optimizer.lr=interval(0.001,0.01)")
    recipe += (f"hydra.sweep.dir={tmp_path}",)
    sweep(*recipe, "optimizer=adam,sgd", "search.trials=3")
    said = capsys.readouterr().out
    assert said.endswith(" --tune optimizer.lr\n")
    runs = load_runs(tmp_path)
    adam, sgd = (own for _, own in runs.groupby("optimizer.name"))
    assert len(adam) == 2
    assert set(adam["optimizer.lr"]) == set(sgd["optimizer.lr"])
    table = compare(runs, "val_accuracy", tune="optimizer.lr").table
    assert re.findall(r"of 2 trials: ([\d.]+)", said) == [f"{best:.4f}" for best in table["mean"]]

    with pytest.raises(CifarLabError, match=r"Set search\.trials=6"):
        sweep(*recipe, "optimizer=adam,sgd,adamw", "search.trials=3")
    sweep(*recipe, "optimizer=adam,sgd,adamw", "search.trials=6")
    assert list(load_runs(tmp_path)["optimizer.name"].value_counts()) == [2, 2, 2]
    with pytest.raises(CifarLabError, match="needs validation images"):
        sweep(*recipe, "data.val_size=23,0")


def test_a_list_that_a_study_chooses_from_stays_in_it(tmp_path):
    recipe = (*TINY, *MLP, "trainer.max_steps=2", "optimizer.lr=interval(0.001,0.01)")
    recipe += ("data.batch_size=12,24", f"hydra.sweep.dir={tmp_path}")
    sweep(*recipe, "+search.space={data.batch_size:'12,24'}", "search.trials=1")
    sweep(*recipe, "search.trials=2")
    assert optuna.get_all_study_names(f"sqlite:///{tmp_path}/study.db") == ["cifar_lab"]
    assert len(load_runs(tmp_path)) == 2
