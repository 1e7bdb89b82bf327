import os
import pty
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cifar_lab.runs import load_run
from tests.helpers import MLP, ROOT, TINY, command, pipe_without_reader, probe


def test_the_demo_learns_and_prints_plain_lines_alone(tmp_path):
    done = command("cifar_lab.train", "+experiment=demo", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert done.stdout.count("| val ") == 3
    (summary,) = tmp_path.glob("outputs/*/*/summary.json")
    assert load_run(summary.parent).summary["test_accuracy"] > 0.9


def all_output_of(screen):
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    return shown


def test_the_signature_command_shows_one_console_on_a_terminal(tmp_path):
    small = ("model.depth=10", "model.width=1", "data=shapes", "data.train_size=600")
    arguments = ["+experiment=wrn_amp", "trainer.devices=2", "trainer.accelerator=cpu", *small]
    arguments += [
        "trainer.max_steps=2",
        "data.test_size=20",
        "data.image_size=8",
        f"hydra.run.dir={tmp_path}",
    ]
    screen, terminal = pty.openpty()
    with ThreadPoolExecutor() as pool:
        shown = pool.submit(all_output_of, screen)
        try:
            env = {"TERM": "xterm", "COLUMNS": "120"}
            done = command("cifar_lab.train", *arguments, env=env, fresh=True, stdout=terminal)
        finally:
            os.close(terminal)
    assert (done.returncode, done.stderr) == (0, "")
    text = shown.result().decode()
    for once in ("512 = 2 devices x 1 micro-batch x 256", "is not native", "Test accuracy"):
        assert text.count(once) == 1
    assert "left" in text
    assert "Warning" not in text
    assert load_run(tmp_path).summary["strategy"] == "ddp"


@pytest.mark.parametrize(
    ("override", "words"),
    [("trainer.max_epoch=1", "trainer.max_epochs"), ("optimizer.lr=-1", "greater than 0")],
)
def test_bad_input_gets_a_short_message(tmp_path, override, words):
    done = command("cifar_lab.train", override, cwd=tmp_path)
    assert done.returncode == 1
    assert words in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_missing_data_with_no_network(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mirror = f"data.download.mirrors=['http://127.0.0.1:{deaf.getsockname()[1]}/cifar']"
        done = command("cifar_lab.train", mirror, "data.root=data", cwd=tmp_path)
    assert done.returncode == 1
    assert "Put cifar-10-python.tar.gz in that folder" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "outputs").exists()


def test_a_bug_keeps_its_traceback(tmp_path):
    done = command(
        "cifar_lab.train", *TINY, *MLP, *probe("Fail", step=1), f"hydra.run.dir={tmp_path}"
    )
    assert done.returncode == 1
    assert "Traceback" in done.stderr
    assert "a planted bug" in load_run(tmp_path).summary["error"]


def test_a_script_needs_no_main_guard_nor_a_short_tmpdir_and_may_train_twice(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from cifar_lab import fit\n"
        "for strategy in ('ddp', 'cpu-multiprocess'):\n"
        f"    run = fit(*{(*TINY, *MLP)}, 'trainer.devices=2', f'trainer.strategy={{strategy}}')\n"
        "    print('ended', run.summary['strategy'], run.status)\n"
    )
    (deep := tmp_path / ("too long for a socket " * 5)).mkdir()
    done = subprocess.run(
        [sys.executable, script, "--its", "own=arguments"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(deep)},
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    ended = [line for line in done.stdout.splitlines() if line.startswith("ended")]
    assert ended == ["ended ddp finished", "ended cpu-multiprocess finished"]


def test_ctrl_c_saves_and_exits_as_usual_when_the_output_pipe_is_gone(tmp_path):
    stop = probe("Signal", steps="[5]", name="SIGINT")
    with pipe_without_reader() as pipe:
        done = command(
            "cifar_lab.train", *TINY, *MLP, *stop, f"hydra.run.dir={tmp_path}", stdout=pipe
        )
    assert (done.returncode, done.stderr) == (130, "")
    assert "saved up to step 5" in (tmp_path / "train.log").read_text()
