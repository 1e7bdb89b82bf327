"""What a run meets on other people's machines."""

import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import SoftFileLock

from cifar_lab.config.hardware.accelerators import too_old
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.parallel.signals import STOP_SIGNALS, StopRequest
from cifar_lab.runs import load_run
from cifar_lab.runs.directory import locked
from tests.helpers import (
    MLP,
    ROOT,
    TINY,
    TRUST,
    checkpoint_of,
    command,
    interrupt,
    probe,
    resume,
    train,
)

OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuInit(unsigned flags) { return 0; }
"""
ONE_GPU = """
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }
"""


@pytest.mark.skipif(
    not (shutil.which("cc") and (torch.version.cuda or "").startswith("13")),
    reason="needs a C compiler, and a torch built for CUDA 13",
)
def test_with_an_old_driver_the_run_says_why_it_is_on_the_cpu(tmp_path):
    for name, source in (("libcuda.so.1", OLD_DRIVER), ("libnvidia-ml.so.1", ONE_GPU)):
        arguments = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / name]
        subprocess.run(arguments, input=source, text=True, check=True)
    arguments = (*TINY, *MLP, "trainer.accelerator=auto", f"hydra.run.dir={tmp_path / 'run'}")
    done = command(
        "cifar_lab.train", *arguments, env={"LD_LIBRARY_PATH": str(tmp_path)}, fresh=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "on the CPU, because the NVIDIA driver is too old" in done.stdout


def test_a_gpu_older_than_torchs_kernels_is_named():
    built_for = ["sm_75", "sm_90", "sm_100a", "compute_120"]
    assert "sm_75 or later, and the GPU is sm_70" in too_old((7, 0), built_for)
    assert too_old((7, 5), built_for) is too_old((13, 0), built_for) is None


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_output_fails_a_report_but_no_run(tmp_path):
    def with_full_output(*arguments):
        with Path("/dev/full").open("w") as full:
            return command(*arguments, stdout=full.fileno())

    sweep = tmp_path / "sweep"
    trained = with_full_output("cifar_lab.train", "-m", *TINY, *MLP, f"hydra.sweep.dir={sweep}")
    assert (trained.returncode, trained.stderr) == (0, "")
    (log,) = sweep.glob("*/train.log")
    assert "Test accuracy" in log.read_text()
    reported = with_full_output("cifar_lab.report", sweep)
    assert reported.returncode == 1
    assert reported.stderr == "Error: Cannot write the output: No space left on device.\n"


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_hang_up_or_a_schedulers_warning_saves_the_run(tmp_path, handle, name, devices):
    handle(signal.Signals[name], signal.SIG_DFL)
    with pytest.raises(Interrupted) as stop:
        train(
            tmp_path, *MLP, f"trainer.devices={devices}", *probe("Signal", steps="[3]", name=name)
        )
    assert stop.value.signal_number == signal.Signals[name]
    assert (load_run(tmp_path).status, checkpoint_of(tmp_path)["global_step"]) == ("interrupted", 3)


def test_under_nohup_a_hang_up_stays_ignored(tmp_path, handle):
    handle(signal.SIGHUP, signal.SIG_IGN)
    done = train(tmp_path, *MLP, *probe("Signal", steps="[3]", name="SIGHUP"))
    assert done.status == "finished"


def test_the_callers_own_handler_keeps_its_signal(tmp_path, handle):
    seen = []
    handle(signal.SIGUSR2, lambda number, _: seen.append(number))
    done = train(tmp_path, *MLP, *probe("Signal", steps="[3]", name="SIGUSR2"))
    assert (done.status, seen) == ("finished", [signal.SIGUSR2])


def test_a_deferred_handler_is_called_afterwards_even_if_sigterm_came_first(handle):
    seen = []
    handle(signal.SIGUSR2, lambda number, _: seen.append(number))
    with StopRequest(defers_handlers=True).listening() as stop:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR2)
        assert (stop.signal_number, seen) == (signal.SIGTERM, [])
    assert seen == [signal.SIGUSR2]


def test_output_that_was_lost_once_arrives_again_when_there_is_room(tmp_path):
    program = """
import resource, signal
from cifar_lab import console
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for limit, text in ((0, "lost"), (1000, "kept")):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 1000))
    console.say(text)
    console.complain(text)
"""
    with (tmp_path / "output").open("w") as file:
        subprocess.run([sys.executable, "-c", program], stdout=file, stderr=file, check=True)
    assert (tmp_path / "output").read_text() == "kept\nError: kept\n"


def test_without_channels_last_a_resume_keeps_the_precision(tmp_path):
    settings = ("model._target_=tests.probes.Viewing", "trainer.precision=auto")
    interrupt(tmp_path, *settings)
    before = load_run(tmp_path).summary["precision"]
    assert resume(tmp_path, TRUST).summary["precision"] == before


def test_the_printed_resume_command_works_under_a_folder_that_looks_like_a_variable(tmp_path):
    directory = tmp_path / "${x}" / "run"
    interrupt(directory, *MLP)
    where, *others = shlex.split((directory / "train.log").read_text().splitlines()[-1])[5:]
    assert resume(where.removeprefix("resume="), *others).path == directory
    assert load_run(directory).status == "finished"


@pytest.mark.slow
def test_a_stopped_rank_ends_the_run_with_the_name_of_the_timeout(tmp_path):
    stopped = probe("Signal", steps="[2]", name="SIGSTOP", rank=1)
    settings = ("trainer.devices=2", "trainer.ddp.timeout_seconds=8", f"hydra.run.dir={tmp_path}")
    done = command("cifar_lab.train", *TINY, *MLP, *stopped, *settings)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Rank 0 waited 8 s for another")
    assert "trainer.ddp.timeout_seconds" in done.stderr


def test_make_names_the_pythons_that_it_needs_before_it_makes_anything(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (old := tmp_path / "python3.9").write_text("#!/bin/sh\nexit 1\n")
    old.chmod(0o755)
    arguments = ["make", "demo", f"PYTHON={old}"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert "needs Python 3.11, 3.12 or 3.13" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_without_flock_a_requeued_job_takes_over_its_dead_selfs_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("cifar_lab.runs.directory.FileLock", SoftFileLock)  # filelock's fallback
    (tmp_path / ".lock").write_text("4242\nanother-node\n")
    with pytest.raises(CifarLabError, match=r"If it has died, delete .*\.lock"), locked(tmp_path):
        pass
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with locked(tmp_path):
        assert "another-node" not in (tmp_path / ".lock").read_text()
