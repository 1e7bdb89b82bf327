import os
import socket
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pytest
import torch

from benchmarks.soak import still_alive
from cifar_lab.data.load import load_dataset
from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.processes import ChildCrashed
from cifar_lab.runs import load_run
from tests.helpers import (
    CONVNET,
    MLP,
    ROOT,
    TINY,
    checkpoint_of,
    largest_gap,
    probe,
    train,
    weights_of,
)
from tests.probes import watched

REFERENCE = (
    *MLP, "model.width=96",  # over 1 MB, for more than one of DDP's buckets
    "optimizer=sgd", "optimizer.lr=0.01", "scheduler=constant",
    "data.batch_size=24", "data.train_size=263", "trainer.max_steps=20",
)  # fmt: skip
BATCHNORM = (*CONVNET, "model.dropout=0", "optimizer=sgd")
HOGWILD = ("trainer.strategy=cpu-multiprocess", "trainer.devices=2")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), *REFERENCE)


def assert_same_result(directory, reference):
    done = load_run(directory)
    assert done.summary["steps"] == 20
    assert largest_gap(weights_of(directory), weights_of(reference.path)) < 1e-5
    np.testing.assert_allclose(done.metrics, reference.metrics, atol=1e-5)
    np.testing.assert_allclose(done.predictions.logits, reference.predictions.logits, atol=1e-4)


@pytest.mark.parametrize(
    "split",
    [
        "trainer.accumulate_grad_batches=4",
        "model.gradient_checkpointing=true",
        "trainer.devices=2",
        "trainer.devices=3",
        "trainer.strategy=dp trainer.devices=2",
        "trainer.strategy=dp trainer.devices=3 trainer.accumulate_grad_batches=2",
        "trainer.strategy=ddp",
        "trainer.strategy=cpu-multiprocess",
    ],
)
def test_every_split_gives_the_same_result(tmp_path, reference, split):
    train(tmp_path, *REFERENCE, *split.split())
    assert_same_result(tmp_path, reference)


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def run_nodes(tmp_path, commands_and_variables):
    """Each node works in a folder of its own. Return what each printed."""
    processes = []
    for node, (prefix, variables) in enumerate(commands_and_variables):
        (tmp_path / f"node{node}").mkdir()
        arguments = [*prefix, "-m", "cifar_lab.train", *TINY, *REFERENCE, "trainer.num_nodes=2"]
        env = os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(
            subprocess.Popen(arguments, cwd=tmp_path / f"node{node}", env=env, **options)
        )
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
@pytest.mark.slow
def test_two_nodes_on_loopback(tmp_path, reference, launcher):
    port = str(free_port())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    slurm = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_LOCALID": "0", "SLURM_STEP_ID": "0"}
    slurm |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": port, "SLURM_NTASKS_PER_NODE": "1"}
    nodes = [
        ([*torchrun, f"--node-rank={node}"], {})
        if launcher == "torchrun"
        else ([sys.executable], slurm | {"SLURM_PROCID": str(node)})
        for node in range(2)
    ]
    outputs = run_nodes(tmp_path, nodes)
    (summary,) = tmp_path.rglob("summary.json")
    assert_same_result(summary.parent, reference)
    assert ["Test accuracy" in output for output in outputs] == [True, False]


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        ("RANK=0 LOCAL_RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1",
         "trainer.devices=2", "Use trainer.devices=2 trainer.num_nodes=2"),
        ("SLURM_NTASKS=3 SLURM_PROCID=1", "trainer.devices=2", "Use trainer.devices=3"),
        ("SLURM_NTASKS=1 SLURM_PROCID=0", "trainer.devices=2", "trainer.launcher=local"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0", " ".join(HOGWILD), "needs trainer.strategy=ddp"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0 ENVIRONMENT=BATCH", "trainer.num_nodes=2", "or srun"),
    ],
)  # fmt: skip
def test_a_world_size_that_disagrees_is_an_error(
    tmp_path, monkeypatch, variables, overrides, message
):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path, *overrides.split())


def test_batchnorm_sees_the_micro_batch_however_it_comes_about(tmp_path):
    accumulated = train(tmp_path / "accumulated", *BATCHNORM, "trainer.accumulate_grad_batches=2")
    expected = weights_of(accumulated.path, buffers=False)
    for strategy in ("ddp", "dp"):
        train(tmp_path / strategy, *BATCHNORM, "trainer.devices=2", f"trainer.strategy={strategy}")
        assert largest_gap(weights_of(tmp_path / strategy, buffers=False), expected) == 0
    # Both keep the running statistics of the first half of each batch.
    assert largest_gap(weights_of(tmp_path / "ddp"), weights_of(tmp_path / "dp")) == 0
    whole = train(tmp_path / "whole", *BATCHNORM)
    assert largest_gap(weights_of(whole.path, buffers=False), expected) > 1e-3


@pytest.mark.parametrize("strategy", ["auto", "dp"])
def test_checkpointing_leaves_weights_and_buffers_identical(tmp_path, strategy):
    recipe = (*CONVNET, f"trainer.strategy={strategy}", f"trainer.devices={1 + (strategy == 'dp')}")
    train(tmp_path / "off", *recipe)
    train(tmp_path / "on", *recipe, "model.gradient_checkpointing=true")
    assert largest_gap(weights_of(tmp_path / "off"), weights_of(tmp_path / "on")) == 0


@pytest.mark.parametrize(("images", "batch"), [(37, 6), (2, 128)])
def test_evaluation_counts_each_image_once(tmp_path, images, batch):
    sizes = (
        f"data.test_size={images}",
        f"data.val_size={images}",
        f"evaluation.batch_size={batch}",
    )
    done = train(tmp_path, *CONVNET, *sizes, "trainer.devices=3", "trainer.max_steps=3")
    assert done.summary["test_images"] == images
    model = done.load_model()
    test = load_dataset(model.config.data).test
    logits = model(torch.from_numpy(test.images)).detach().numpy()
    np.testing.assert_allclose(done.predictions.logits, logits, atol=1e-5)
    assert done.summary["test_accuracy"] == (logits.argmax(1) == test.labels).mean()


def test_ranks_take_their_share_and_exchange_once_a_step(tmp_path):
    settings = ("trainer.ddp.env.NCCL_DEBUG=WARN", "trainer.ddp.log_rank_losses=true")
    split = ("trainer.devices=2", "trainer.accumulate_grad_batches=3", "trainer.threads=2")
    before = dict(os.environ)
    train(tmp_path / "run", *MLP, *split, *settings, *probe("Watch", folder=tmp_path))
    seen = watched(tmp_path)
    assert [line["syncs"] for line in seen] == [False, False, True] * 20
    assert {(len(x["images"]), x["threads"], x["nccl_debug"]) for x in seen} == {(4, 2, "WARN")}
    assert "step 10 rank 1 loss" in (tmp_path / "run" / "train.log").read_text()
    assert dict(os.environ) == before


@pytest.mark.parametrize("share", [True, False])
def test_a_hogwild_update_reaches_the_other_worker(tmp_path, share):
    probes = (*probe("AwaitUpdate", folder=tmp_path), *probe("Watch", folder=tmp_path))
    done = train(
        tmp_path / "run", *MLP, *HOGWILD, f"trainer.share_optimizer_state={share}", *probes
    )
    assert (tmp_path / "seen").exists()
    alone = tmp_path / "alone"
    alone.mkdir()
    single = train(alone / "run", *MLP, *probe("Watch", folder=alone))

    def steps(folder):
        return sorted((line["step"], line["lr"], line["images"]) for line in watched(folder))

    assert steps(tmp_path) == steps(alone)
    assert done.metrics[["step", "lr"]].equals(single.metrics[["step", "lr"]])
    adam_steps = checkpoint_of(done.path)["optimizer_states"][0]["state"][0]["step"]
    assert adam_steps > 6 if share else adam_steps == 6


@pytest.mark.parametrize("strategy", ["ddp", "cpu-multiprocess"])
@pytest.mark.parametrize(
    ("cause", "kind", "message"),
    [
        (probe("Fail", step=4, rank=1), ChildCrashed, r"(?s)Rank 1 failed.*Traceback.*planted bug"),
        (probe("Signal", steps="[4]", name="SIGKILL", rank=1), CifarLabError, "Rank 1 was killed"),
    ],
)
def test_a_dying_rank_ends_the_job_with_its_error(tmp_path, strategy, cause, kind, message):
    split = ("trainer.devices=2", f"trainer.strategy={strategy}")
    with pytest.raises(kind, match=message):
        train(tmp_path / "run", *MLP, *split, *cause, *probe("Watch", folder=tmp_path))
    assert load_run(tmp_path / "run").status == "failed"
    ranks = {line["pid"] for line in watched(tmp_path)}
    assert len(ranks) == 2
    assert not still_alive([psutil.Process(pid) for pid in ranks if psutil.pid_exists(pid)], 0)


def test_an_idle_worker_has_nothing_to_clip_and_tmpdir_may_have_spaces(tmp_path, monkeypatch):
    (tmp_path / "a b é").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b é"))
    clipping = ("trainer.gradient_clip_val=1", "trainer.gradient_clip_algorithm=value")
    done = train(tmp_path / "run", *MLP, *HOGWILD, *clipping, "trainer.ddp.timeout_seconds=60")
    assert done.summary["steps"] == 10


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank_and_ends_as_if_unbroken(tmp_path, reference):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    settings = [*probe("KillOnce", step=7, rank=1), "resume=auto", f"hydra.run.dir={tmp_path}"]
    arguments = ["--local-addr=127.0.0.1", "-m", "cifar_lab.train", *TINY, *REFERENCE, *settings]
    options = {"capture_output": True, "text": True, "timeout": 300, "cwd": ROOT}
    done = subprocess.run(
        [
            *torchrun,
            *arguments,
            "trainer.devices=2",
            "trainer.ddp.timeout_seconds=40",
            "trainer.checkpoint_every_seconds=0",
        ],
        **options,
    )
    assert done.returncode == 0, done.stderr
    assert "Resuming after step 6" in done.stdout
    assert_same_result(tmp_path, reference)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("trainer.ddp.env.GLOO_SOCKET_IFNAME=nowhere", "GLOO_SOCKET_IFNAME names the network"),
        ("model._target_=tests.probes.WithSpare", "trainer.ddp.find_unused_parameters=true"),
    ],
)
def test_what_stops_ranks_is_explained(tmp_path, settings, message):
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path, *(() if "model" in settings else MLP), settings, "trainer.devices=2")
