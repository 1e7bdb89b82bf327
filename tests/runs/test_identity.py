"""Which runs are the same run: in sweeps, on resume, and in reports."""

import random
import shutil
import sys
from pathlib import Path

import pytest

from cifar_lab import fit, sweep
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.reports.terminal import as_text
from cifar_lab.runs.user_code import Code
from cifar_lab.sweeps.jobs import Placing, make_job
from cifar_lab.training.run import run
from tests.helpers import MLP, TINY, TRUST, interrupt, resume, snapshot, train
from tests.project import LOSS, NET, edit, enter, write_photos

QUICK = (*MLP, "model.depth=1", "trainer.max_epochs=1", "trainer.log_every_n_steps=5")
PHOTOS = ("data=folder", "data.root=photos", "data.batch_size=12", "data.val_size=4")


def sweep_here(*overrides, seeds=(0,)):
    """A sweep's own placing, with its jobs in this process. Return those that ran."""
    grid = [{"seed": str(seed)} for seed in seeds]
    jobs = [make_job(ConfigLoader(), [*TINY, *QUICK, *overrides], swept) for swept in grid]
    due = [job for job in Placing(Path("sweep")).place(jobs) if job.status != "finished"]
    for job in due:
        run(job.config, job.directory)
    return due


def rows(*paths):
    comparison = compare(load_runs(*paths))
    return comparison.table[[*comparison.settings, "n"]].to_numpy().tolist()


def test_a_mended_loss_runs_again_and_is_reported_apart(project, capsys):
    grid = (*TINY, *QUICK, "loss._target_=null,idea.loss", "hydra.sweep.dir=sweep")
    sweep(*grid, "seed=0,1")
    before = snapshot("sweep")
    edit("tools/numbers.py", "1.0", "2.0")
    capsys.readouterr()
    sweep(*grid, "seed=0,1,2")
    said = capsys.readouterr().out
    assert "Skipping 2 finished jobs." in said
    assert "Running 2 jobs again, and keeping the earlier runs: tools/numbers.py has ch" in said
    assert before.items() <= snapshot("sweep").items()
    assert rows("sweep") == [
        ["(cross-entropy)", "-", 3],
        ["idea.loss", "tools/numbers.py v1", 2],
        ["idea.loss", "tools/numbers.py v2 (newest)", 3],
    ]
    assert "v1 is its oldest version" in " ".join(as_text(compare(load_runs("sweep"))).split())

    edit("idea.py", "table=None):", "table=None):  # Why.\n    'What.'\n")
    sweep(*grid, "seed=0,1,2")
    said = capsys.readouterr().out
    assert "Skipping 6 finished jobs.\n" in said
    assert "changed" not in said


@pytest.mark.parametrize("seed", range(2))
def test_a_job_runs_again_exactly_when_something_that_counts_has_changed(
    project, monkeypatch, seed
):
    draw, done = random.Random(seed), set()
    state = dict.fromkeys(["lr", "accumulate", "one", "photos", "table"], 1)
    state |= {"classes": "abc", "label": "a"}
    choices = {key: [1, 2] for key in state} | {"classes": ["abc", "ab"], "label": "ab"}
    idle = ["comment", "move", "rename", "progress bar", "unused file", "save again"]
    labels, extra, ran_at_all = "labels.csv", [], []
    changes = [*state, *idle]
    for turn, change in enumerate([None, *draw.sample(changes, len(changes))]):
        if change in state:
            state[change] = draw.choice([x for x in choices[change] if x != state[change]])
        if change == "move":
            folder = Path.cwd()
            shutil.move(folder, moved := folder.with_name(f"moved-{turn}"))
            enter(moved, monkeypatch)
        labels = f"labels-{turn}.csv" if change == "rename" else labels
        extra += ["trainer.enable_progress_bar=false"] * (change == "progress bar")
        Path("passwords.py").write_text(f"SECRET = {turn * (change == 'unused file')}")
        comment = f"# turn {turn}\n\n" * (change == "comment")
        Path("tools/numbers.py").write_text(f"{comment}ONE = {state['one']}.0\n")
        Path("table.txt").write_text(str(state["table"]))
        Path(labels).write_text(f"path,label\na/0.png,{state['label']}\n")
        if change in (None, "photos", "classes", "save again"):
            write_photos("photos", state["classes"], state["photos"])
        common = [*PHOTOS, f"data.labels={Path(labels).absolute()}", *extra]
        common += [f"optimizer.lr=0.00{state['lr']}"]
        common += [f"trainer.accumulate_grad_batches={state['accumulate']}"]
        arms = {"baseline": ([], ["one", "table"]), "idea": ([LOSS, "loss.table=table.txt"], [])}
        for arm, (own, unread) in arms.items():
            key = (arm, *(value for name, value in state.items() if name not in unread))
            ran_at_all.append(ran := bool(sweep_here(*common, *own)))
            assert ran == (key not in done), (change, arm)
            done.add(key)
    assert len(compare(load_runs("sweep")).groups) == len(done) == sum(ran_at_all)


def test_a_sweep_names_the_labels_or_the_data_that_changed(project):
    write_photos("photos")
    Path("labels.csv").write_text("path,label\na/0.png,b\n")
    recipe = (*PHOTOS, "data.labels=labels.csv")
    sweep_here(*recipe)
    edit("labels.csv", ",b", ",a")
    assert sweep_here(*recipe)[0].stale == (f"data.labels={project / 'labels.csv'} has changed",)
    shutil.rmtree("photos/c")
    assert "trained on other data (images of 3 classes" in sweep_here(*recipe)[0].stale[0]


def test_a_job_that_failed_before_its_first_step_runs_in_its_own_directory(project):
    edit("idea.py", "logits * scale()", "logits * scale(1)")
    with pytest.raises(CifarLabError, match="1 of 1 jobs failed"):
        sweep(*TINY, *QUICK, LOSS, "hydra.sweep.dir=sweep")
    edit("idea.py", "scale(1)", "scale()")
    sweep_here(LOSS)
    assert list(load_runs("sweep")["status"]) == ["finished"]


@pytest.mark.usefixtures("jobs_in_this_process")
def test_a_search_begins_anew_after_its_code_has_changed(project, capsys):
    search = (*TINY, *QUICK, LOSS, "optimizer.lr=interval(0.001,0.01)", "search.trials=1")
    for _ in range(2):
        sweep(*search, "hydra.sweep.dir=sweep")
    assert len(load_runs("sweep")) == 1
    edit("tools/numbers.py", "1.0", "-1.0")
    sweep(*search, "hydra.sweep.dir=sweep")
    said, runs = capsys.readouterr().out, load_runs("sweep").sort_values("started")
    assert "tools/numbers.py has changed" in said
    assert f"of 1 trial: {runs['val_accuracy'].iloc[1]:.4f}" in said.splitlines()[-2]


def test_a_resume_refuses_changed_code_unless_asked_and_then_says_so_for_ever(project):
    calm, stopped = train("calm", *MLP, LOSS), interrupt("struck", *MLP, LOSS)
    edit("tools/numbers.py", "1.0", "2.0")
    before = snapshot(stopped)
    with pytest.raises(CifarLabError, match=r"tools/numbers.py has changed.*resume_changed=true"):
        resume(stopped, TRUST)
    with pytest.raises(CifarLabError, match=r"tools/numbers.py has changed"):
        train("calm", *MLP, LOSS, "resume=auto")
    assert snapshot(stopped) == before
    kept = resume(shutil.copytree(stopped, "kept"), TRUST, "code_from=kept")
    assert (kept.summary["test_loss"], kept.identity.history) == (calm.summary["test_loss"], ())

    changed = resume(stopped, TRUST, "resume_changed=true")
    assert changed.summary["test_loss"] != calm.summary["test_loss"]
    assert "1.0" in Path("struck/code/until-step-3/tools/numbers.py").read_text()
    assert "2.0" in Path("struck/code/tools/numbers.py").read_text()
    longer = resume(stopped, TRUST, "trainer.max_epochs=3").summary["identity"]["history"]
    assert longer[0].startswith("tools/numbers.py changed at step 3")
    assert longer[1:] == ["extended from 10 to 15 steps at step 10"]


def test_an_extended_run_is_neither_the_short_run_nor_the_long_one(project):
    (job,) = sweep_here()
    resume(job.directory, "trainer.max_epochs=2")
    assert sweep_here()[0].stale
    assert sweep_here("trainer.max_epochs=2")
    assert rows("sweep") == [
        ["1", "-", 1],
        ["2", "-", 1],
        ["2", "extended from 5 to 10 steps at step 5", 1],
    ]


def test_a_first_stage_that_was_trained_anew_gives_two_groups(project):
    for seed, lr in enumerate((0.001, 0.002)):
        shutil.rmtree("pre", ignore_errors=True)
        train("pre", *QUICK, f"optimizer.lr={lr}")
        due = sweep_here("init_from=pre", "data.val_size=0", seeds=range(seed + 1))
    assert [job.stale for job in due] == [("init_from=pre has changed",), ()]
    assert rows("sweep") == [["pre v1", 1], ["pre v2 (newest)", 2]]


def test_stages_and_splits_that_follow_the_seed_are_repeats(project):
    for seed in range(3):
        first = (*QUICK, f"seed={seed}", "data.split_seed=${seed}")
        train(f"pre/s{seed}", *first)
        train(f"tuned/s{seed}", *first, "init_from=pre/s${seed}", "data.val_size=0")
    assert compare(load_runs("pre")).table["n"].tolist() == [3]
    table = compare(load_runs("pre", "tuned")).table
    assert table[["init_from", "n"]].to_numpy().tolist() == [["null", 3], ["pre/s${seed}", 3]]
    assert "Add seed" not in as_text(compare(load_runs("tuned")))


@pytest.mark.parametrize(
    ("runs", "sizes"),
    [([(0, 0), (0, 1), (1, 0), (1, 1)], [2, 2]), ([(5, 0), (7, 1)], [1, 1])],
)
def test_splits_that_do_not_follow_the_seed_stay_apart(copy, tmp_path, runs, sizes):
    for split_seed, seed in runs:
        copy({"data.split_seed": split_seed, "seed": seed})
    assert compare(load_runs(tmp_path)).table["n"].tolist() == sizes


def test_another_version_of_a_named_library_is_another_run(project):
    sys.path.insert(0, str(site := project / "site"))
    (about := site / "losslib-1.0.dist-info").mkdir(parents=True)
    (site / "losslib.py").write_text("from torch.nn import CrossEntropyLoss as Loss")
    for version in ("1.0", "1.1"):
        (about / "METADATA").write_text(f"Name: losslib\nVersion: {version}\n")
        (job,) = sweep_here("loss._target_=losslib.Loss")
    assert job.stale == ("losslib has gone from 1.0 to 1.1",)
    assert rows("sweep") == [["losslib 1.0", 1], ["losslib 1.1", 1]]
    assert not (job.directory / "code").exists()
    shutil.move(site / "losslib.py", "losslib.py")
    assert sweep_here("loss._target_=losslib.Loss")[0].stale == ("losslib is now your own copy",)


def test_a_module_that_is_imported_by_its_name_counts_too(project):
    edit("idea.py", "* scale()", "* __import__('ga' + 'in').GAIN")
    sweep_here(LOSS)
    assert not sweep_here(LOSS)
    edit("gain.py", "0.25", "0.5")
    assert sweep_here(LOSS)[0].stale == ("gain.py has changed",)


def test_a_notebook_runs_and_records_the_file_as_it_is_now(project):
    import idea  # noqa: F401

    first = train("first", *QUICK, LOSS)
    edit("tools/numbers.py", "1.0", "3.0")
    assert train("second", *QUICK, LOSS).summary["test_loss"] != first.summary["test_loss"]


def test_a_loss_in_a_notebook_is_known_by_what_it_does(project, monkeypatch):
    cell = "import torch\nSCALE = {}\ndef helper(x): return x * SCALE\n"
    cell += "def own(x, y): return torch.nn.functional.cross_entropy(helper(x), y)"
    monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
    for seed, scale in enumerate((1, 1, 2)):
        exec("\n" * seed + cell.format(scale), vars(notebook))
        fit(*TINY, *QUICK, "loss._target_=__main__.own", f"seed={seed}", f"hydra.run.dir=r/{seed}")
    assert rows("r") == [["__main__.own v1", 2], ["__main__.own v2 (newest)", 1]]


def test_outside_data_is_carried_through_a_chain_of_runs(project):
    edit("net.py", "num_classes):", "num_classes, pretrained=False):")
    first = train("0", "model._target_=net.Net", "model.pretrained=true", "trainer.max_epochs=1")
    expected = "the published weights of Net"
    assert first.summary["outside_data"] == expected
    later = (TRUST, "data.val_size=0", "trainer.max_epochs=1")
    train("1", "init_from=0", *later)
    shutil.copy("1/checkpoints/last.ckpt", "alone.ckpt")
    train("2", "init_from=alone.ckpt", *later)
    assert [load_run(name).summary["outside_data"] for name in "12"] == [expected] * 2


READING = """
import json
from pathlib import Path

ONE = json.loads((Path(__file__).parent / "one.json").read_text())
Path("imports.txt").open("a").write("once more")
"""


def test_a_file_that_the_code_reads_counts_and_one_that_it_writes_does_not(
    project, tmp_path, monkeypatch
):
    Path("tools/numbers.py").write_text(READING)
    Path("tools/one.json").write_text("1.0")
    (first,), stopped = sweep_here(LOSS), interrupt("stopped", *QUICK, LOSS)
    enter(shutil.move(project, tmp_path / "moved"), monkeypatch)
    assert not sweep_here(LOSS)

    Path("tools/one.json").write_text("-1.0")
    name = "tools/one.json (read by tools/numbers.py)"
    (second,) = sweep_here(LOSS)
    assert second.stale == (f"{name} has changed",)
    assert len({load_run(job.directory).summary["test_loss"] for job in (first, second)}) == 2
    assert rows("sweep") == [[f"{name} v1", 1], [f"{name} v2 (newest)", 1]]
    assert not list(Path("sweep").rglob("one.json"))
    with pytest.raises(CifarLabError, match=r"one.json .* has changed .* resume_changed=true"):
        resume(stopped, TRUST)


def test_a_network_is_not_loaded_with_another_file_than_it_read(project):
    Path("gain.py").write_text("GAIN = float(open('gain.txt').read())")
    Path("gain.txt").write_text("0.25")
    editing = "from lightning.pytorch import Callback\nclass Editing(Callback):\n"
    editing += "    def on_train_end(self, *_): open('gain.txt', 'w').write('0.5')"
    Path("idea.py").write_text(editing)
    run = train("run", NET, "trainer.max_steps=1", "trainer.callbacks.edit._target_=idea.Editing")
    with pytest.raises(CifarLabError, match=r"gain.txt \(read by gain.py\) has changed"):
        run.load_model(trust_code=True)
    Path("gain.txt").write_text("0.25")
    run.load_model(trust_code=True)


def test_files_in_a_named_folder_count_and_a_named_file_counts_once(project):
    edit(
        "idea.py", "* scale()", "* float(open(table if '.' in table else table + '/a.txt').read())"
    )
    Path("tables").mkdir()
    for file in ("tables/a.txt", "b.txt"):
        Path(file).write_text("1")
    sweep_here(LOSS, "loss.table=tables")
    Path("tables/a.txt").write_text("2")
    assert "tables/a.txt" in sweep_here(LOSS, "loss.table=tables")[0].stale[0]
    sweep_here(LOSS, "loss.table=b.txt")
    Path("b.txt").rename("c.txt")
    assert not sweep_here(LOSS, "loss.table=c.txt")


@pytest.mark.parametrize(
    "cell",
    [
        "own = functools.partial(lambda x, power: x**power, power={})",
        "WEIGHTS = torch.tensor([1, {}])\ndef own(x): return x * WEIGHTS",
        "args = argparse.Namespace(power={})\ndef own(x): return x**args.power",
        "class Own(torch.nn.Module): pass\nown = Own()\nown.power = {}",
    ],
)
def test_a_notebooks_partials_tensors_and_objects_count_by_their_values(monkeypatch, cell):
    monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
    digests = []
    for value in (2, 2, 3):
        exec(f"import argparse, functools, torch\n{cell.format(value)}", vars(notebook))
        digests.append(Code.find(["__main__.own"]).digests)
    assert digests[0] == digests[1] != digests[2]


def test_a_module_that_hydra_imports_for_the_code_counts_too(project):
    edit("idea.py", "from tools.scales import scale", "import hydra")
    edit("idea.py", "scale()", "hydra.utils.instantiate({'_target_': 'tools.scales.scale'})")
    sweep_here(LOSS)
    edit("tools/numbers.py", "1.0", "2.0")
    assert sweep_here(LOSS)[0].stale == ("tools/numbers.py has changed",)


@pytest.mark.usefixtures("jobs_in_this_process")
def test_a_sweep_says_which_jobs_met_an_edit(project, capsys):
    edit(
        "idea.py", "    return", "    open('tools/numbers.py', 'w').write('ONE = 2.0')\n    return"
    )
    sweep(*TINY, *QUICK, LOSS, "trainer.max_steps=1", "seed=0,1", "hydra.sweep.dir=sweep")
    said = [line for line in capsys.readouterr().out.splitlines() if "was edited" in line]
    assert len(said) == 1
    assert "tools/numbers.py was edited during the sweep, before seed=1 began" in said[0]
