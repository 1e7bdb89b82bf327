"""On a real Slurm: `.ci/with-slurm .venv/bin/pytest tests/parallel/test_slurm.py`."""

import os
import shlex
import subprocess
import sys
import time

import pytest

from cifar_lab.runs import load_run
from tests.helpers import MLP, ROOT, TINY, largest_gap, probe, train, weights_of

pytestmark = pytest.mark.skipif(
    "CIFAR_LAB_TEST_SLURM" not in os.environ, reason="needs the Slurm of .ci/with-slurm"
)
RECIPE = (*MLP, "trainer.precision=64")
TRAIN = (sys.executable, "-m", "cifar_lab.train", *TINY, *RECIPE)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return weights_of(train(tmp_path_factory.mktemp("reference"), *RECIPE).path)


def shell(line):
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(line, shell=True, cwd=ROOT, env=env, timeout=400, **options)


@pytest.mark.parametrize(
    "line",
    [
        "srun -n2 {train}",
        "salloc -n2 srun {train}",
        "salloc -n2 --job-name=interactive srun {train}",
        "salloc -n2 {train}",
        "sbatch --wait -o {log} -n2 --wrap {quoted}",
        "sbatch --wait -o {log} -n2 --wrap 'srun '{quoted}",
        "sbatch --wait -o {log} -c2 --wrap {quoted}",
    ],
)
def test_two_ranks_learn_what_one_learns(tmp_path, reference, line):
    train = shlex.join([*TRAIN, "trainer.devices=2", f"hydra.run.dir={tmp_path / 'run'}"])
    (log := tmp_path / "log").touch()
    done = shell(line.format(train=train, quoted=shlex.quote(train), log=log))
    output = done.stdout + log.read_text()
    assert (done.returncode, output.count("Test accuracy")) == (0, 1), output
    assert largest_gap(weights_of(tmp_path / "run"), reference) < 1e-9
    assert load_run(tmp_path / "run").summary["hardware"]["threads"] == 1


def test_a_job_that_is_warned_of_its_time_limit_saves_and_is_requeued(tmp_path, reference):
    launcher = {"gpus_per_node": "null", "cpus_per_task": 1, "mem_gb": 1, "timeout_min": 2}
    arguments = [*TRAIN, "-m", "hydra/launcher=slurm", f"hydra.sweep.dir={tmp_path}"]
    arguments += [f"hydra.launcher.{key}={value}" for key, value in launcher.items()]
    arguments += ["hydra.launcher.signal_delay_s=60", *probe("AwaitSignal", step=3)]
    with subprocess.Popen(arguments, cwd=ROOT) as sweep:
        while sweep.poll() is None:  # Slurm would hold a requeued job for two minutes
            shell("squeue -h -t PD -o %i | xargs -r -I @ scontrol update job=@ StartTime=now")
            time.sleep(2)
    assert sweep.returncode == 0
    (log,) = tmp_path.glob("*/train.log")
    assert "the run is saved up to step 3" in log.read_text()
    assert largest_gap(weights_of(log.parent), reference) < 1e-9
