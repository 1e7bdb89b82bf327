"""What differs on Windows. `.ci/with-wine` runs these with Windows' Python and wheels."""

import csv
import json
import re
import shutil
import subprocess
import sys
import threading

import pytest

from benchmarks.differences import differences
from cifar_lab.errors import CifarLabError
from cifar_lab.files import write_atomically
from cifar_lab.runs import Run
from cifar_lab.runs.directory import is_alive, locked
from cifar_lab.text import shell_line
from tests.helpers import MLP, ROOT, TINY, largest_gap, probe, resume, train, weights_of

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or .ci/with-wine")
TWO = ("trainer.strategy=ddp", "trainer.devices=2")


def output_of(line, status=0, shell=False):
    """In a console of its own, so that its Ctrl-C spares the tests."""
    done = subprocess.run(
        line,
        shell=shell,
        cwd=ROOT,
        creationflags=subprocess.CREATE_NO_WINDOW,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert (done.returncode, "Traceback" in done.stdout) == (status, False), done.stdout
    return done.stdout


def command(module, *words, status=0):
    return output_of([sys.executable, "-m", f"cifar_lab.{module}", *map(str, words)], status)


def pasted_into_cmd(line):
    return output_of(line.replace("python", shell_line(sys.executable), 1), shell=True)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demo") / "new runs" / "café 猫"
    return path, command("train", "+experiment=demo", f"hydra.run.dir={path}")


def test_the_demo_learns(demo):
    path, said = demo
    assert Run(path).summary["test_accuracy"] > 0.9
    assert "new runs\\café \\u732b" in said  # the pipe's code page has no Chinese
    assert str(path) in (path / "train.log").read_text(encoding="utf-8")


def test_predict_labels_a_folder(demo, tmp_path):
    (photos := tmp_path / "my photos").mkdir()
    shutil.copy(demo[0] / "curves.png", photos / "猫.png")
    command("predict", demo[0], f"{photos}\\", "--csv", table := tmp_path / "labels.csv")
    (row,) = csv.DictReader(table.read_text(encoding="utf-8").splitlines())
    assert row["path"] == str(photos / "猫.png")
    assert row["label"] in Run(demo[0]).load_model().classes


def test_ctrl_c_saves_and_the_printed_command_resumes_exactly(tmp_path):
    path, recipe = tmp_path / "R&D runs" / "struck", (*MLP, *probe("CtrlC", step=3))
    said = command("train", *TINY, *recipe, f"hydra.run.dir={path}", status=130)
    assert (Run(path).status, Run(path).summary["steps"]) == ("interrupted", 3)
    pasted_into_cmd(said.splitlines()[-1])
    assert differences(path, train(tmp_path / "calm", *MLP).path) == []


def test_two_ranks_stop_on_ctrl_c_and_learn_what_one_does(tmp_path):
    path, recipe = tmp_path / "two ranks", (*MLP, "optimizer=sgd", "optimizer.lr=0.01")
    keys = probe("CtrlC", step=3)
    command("train", *TINY, *recipe, *TWO, *keys, f"hydra.run.dir={path}", status=130)
    assert (Run(path).status, Run(path).summary["steps"]) == ("interrupted", 3)
    resume(path, "trust_code=true", "trainer.strategy=auto", "trainer.devices=1")
    assert largest_gap(weights_of(path), weights_of(train(tmp_path / "calm", *recipe).path)) < 1e-5


def test_a_hogwild_update_reaches_the_other_worker(tmp_path):
    hogwild = ("trainer.strategy=cpu-multiprocess", "trainer.devices=2")
    done = train(tmp_path / "run", *MLP, *hogwild, *probe("AwaitUpdate", folder=tmp_path))
    assert (done.status, (tmp_path / "seen").exists()) == ("finished", True)


def test_a_sweep_and_its_report(tmp_path):
    sweep, page = tmp_path / "my sweep", tmp_path / "a report.html"
    grid = ("optimizer.lr=0.001,0.01", "seed=0,1", f"hydra.sweep.dir={sweep}")
    said = command("train", "-m", *TINY, *MLP, *grid)
    assert "4 of 4 jobs done" in said
    offered = re.search("To compare: (.*)", said)[1]
    assert "baseline" in pasted_into_cmd(f'{offered} --html "{page}"')
    assert "optimizer.lr" in page.read_text(encoding="utf-8")


def test_ctrl_c_saves_a_sweeps_job_and_starts_no_other(tmp_path):
    grid = ("seed=0,1", f"hydra.sweep.dir={tmp_path}")
    command("train", "-m", *TINY, *MLP, *probe("CtrlC", step=3), *grid, status=130)
    (job,) = (Run(path.parent) for path in tmp_path.glob("*/summary.json"))
    assert (job.status, job.summary["steps"]) == ("interrupted", 3)


def test_a_run_has_one_writer(tmp_path):
    with locked(tmp_path):
        assert is_alive(tmp_path)
        with pytest.raises(CifarLabError, match="Another process is running"), locked(tmp_path):
            pass
    assert not is_alive(tmp_path)


def test_a_write_waits_for_a_reader(tmp_path):
    write_atomically(path := tmp_path / "summary.json", b"old")
    reader = path.open("rb")
    with pytest.raises(PermissionError):
        shutil.copyfile(path, tmp_path / "copy").replace(path)
    threading.Timer(0.5, reader.close).start()
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


def test_a_printed_command_arrives_word_for_word():
    words = ["C:\\my runs\\", "a&b", 'name="x & y"', 'a\\"b', "", "seed=0,1", "(a)|b^", "it's"]
    echo = "import json, sys; print(json.dumps(sys.argv[1:]))"
    assert json.loads(pasted_into_cmd(shell_line("python", "-c", echo, *words))) == words
