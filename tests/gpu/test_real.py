"""On a real GPU. `make gpu-check` runs these; $CIFAR_LAB_TEST_ACCELERATOR=cpu rehearses them."""

import csv

import numpy as np
import pytest
import torch

from cifar_lab import sweep
from cifar_lab.errors import Interrupted
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.runs.analysis.table import load_runs
from tests.conftest import ACCELERATOR
from tests.data import layouts
from tests.helpers import (
    CONVNET,
    MLP,
    TINY,
    TRUST,
    command,
    interrupt,
    largest_gap,
    probe,
    resume,
    train,
    weights_of,
)

pytestmark = pytest.mark.gpu
GPU = (f"trainer.accelerator={ACCELERATOR}", "trainer.tf32=false", "trainer.emulate_precision=true")
SGD = ("optimizer=sgd", "optimizer.lr=0.01")
STEADY = (*CONVNET, "model.dropout=0")  # a GPU draws other masks than a CPU
SPEEDNET = ("model.widths=[8,16,16]", "trainer.max_steps=4", "trainer.compile=false")
AUGMENTED = [
    f"data.augment.{setting}"
    for setting in ("cutout=4", "mixup=1", "cutmix=1", "brightness=0.2", "policy=trivial")
]


def on_both(folder, *recipe, on_gpu=()):
    gpu, cpu = train(folder / "gpu", *recipe, *GPU, *on_gpu), train(folder / "cpu", *recipe)
    assert gpu.summary["hardware"]["accelerator"] == ACCELERATOR
    assert gpu.summary["peak_memory_bytes"] > 0
    return gpu, cpu


def loss_gap(first, second):
    return (first.metrics["train/loss"] - second.metrics["train/loss"]).abs().max()


@pytest.mark.parametrize(
    "recipe",
    [
        (*MLP, *AUGMENTED, "average.decay=0.9"),
        (*STEADY, "model.norm_batch=6", "trainer.accumulate_grad_batches=2"),
        (
            *STEADY,
            "model.gradient_checkpointing=true",
            "data.augment.resolutions=[8,12]",
            "data.image_size=12",
        ),
        (*MLP, "data.image_size=48", "loss.class_weights=balanced"),
    ],
    ids=["augmentation", "norm_batch", "checkpointing", "larger images"],
)
def test_a_gpu_learns_what_a_cpu_learns(tmp_path, recipe):
    gpu, cpu = on_both(tmp_path, *recipe, *SGD)
    assert largest_gap(weights_of(gpu.path), weights_of(cpu.path)) < 1e-3


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "muon"])
def test_each_optimizer_follows_the_cpu(tmp_path, optimizer):
    recipe = (*STEADY, f"optimizer={optimizer}", "optimizer.lr=0.003", "trainer.max_steps=5")
    assert loss_gap(*on_both(tmp_path, *recipe)) < 0.01


@pytest.mark.parametrize("precision", ["auto", "16-mixed", "bf16", "bf16-true", "16-true", "64"])
def test_each_precision_follows_the_cpus_fp32(tmp_path, precision):
    if (ACCELERATOR, precision) == ("mps", "64"):
        pytest.skip("MPS has no float64")
    recipe = (*MLP, *SGD, "trainer.gradient_clip_val=1")
    assert loss_gap(*on_both(tmp_path, *recipe, on_gpu=[f"trainer.precision={precision}"])) < 0.05


@pytest.mark.parametrize("experiment", ["fast90", "sprint94", "gpu94"])
def test_the_fast_recipes_start_as_on_a_cpu_and_score_their_views(tmp_path, experiment):
    gpu, cpu = on_both(tmp_path, f"+experiment={experiment}", *SPEEDNET)
    assert gpu.metrics["train/loss"][0] == pytest.approx(cpu.metrics["train/loss"][0], abs=1e-3)
    assert np.isfinite(gpu.predictions.logits_tta).all()
    assert not np.array_equal(gpu.predictions.logits_tta, gpu.predictions.logits)


def test_a_compiled_speednet_follows_the_plain_one(tmp_path):
    recipe = ("model=speednet", *SPEEDNET, *SGD, *GPU, "trainer.limit_val_batches=0")
    recipe += ("trainer.limit_test_batches=0",)
    compiled = train(tmp_path / "compiled", *recipe, "trainer.compile=true")
    assert loss_gap(compiled, train(tmp_path / "plain", *recipe)) < 0.01


@pytest.mark.parametrize(("first", "then"), [(ACCELERATOR, "cpu"), ("cpu", ACCELERATOR)])
def test_a_run_resumes_on_the_other_kind_of_device(tmp_path, first, then):
    recipe, stop = (*MLP, "optimizer.lr=0.001", *GPU), probe("Signal", steps="[3]")
    with pytest.raises(Interrupted):
        train(tmp_path / "moved", *recipe, f"trainer.accelerator={first}", *stop)
    moved = resume(tmp_path / "moved", TRUST, f"trainer.accelerator={then}")
    assert loss_gap(moved, train(tmp_path / "whole", *recipe)) < 0.01


def test_fp16_with_clipping_and_checkpointing_resumes(tmp_path):
    settings = ("trainer.precision=16-mixed", "trainer.gradient_clip_val=1")
    settings += ("model.gradient_checkpointing=true", "trainer.max_steps=4", "data.batch_size=4")
    interrupt(tmp_path, *CONVNET, *GPU, *SGD, *settings)
    summary = resume(tmp_path, TRUST).summary
    assert (summary["steps"], summary["precision"]) == (4, "16-mixed")


def test_evaluate_predict_and_export(tmp_path):
    done = train(tmp_path / "run", *STEADY, *GPU, "evaluation.tta=adaptive")
    again = evaluate(done.load_model())
    np.testing.assert_allclose(again.logits_tta, done.predictions.logits_tta, atol=1e-3)
    photos = layouts.folders(tmp_path / "photos", layouts.sample()) / "test"
    labelled = command("cifar_lab.predict", done.path, photos, "--csv", tmp_path / "labels.csv")
    assert labelled.returncode == 0, labelled.stderr
    assert len(list(csv.reader((tmp_path / "labels.csv").read_text().splitlines()))) == 8
    pytest.importorskip("onnxruntime")
    exported = command("cifar_lab.export", done.path)
    assert exported.returncode == 0, exported.stderr


def test_a_dry_run_and_the_callers_generator(tmp_path, capsys):
    def draw():
        return torch.rand(3, device=ACCELERATOR).tolist()

    torch.manual_seed(0)
    expected = draw()
    torch.manual_seed(0)
    train(tmp_path, *CONVNET, *GPU, "dry_run=true")
    train(tmp_path, *CONVNET, *GPU, "trainer.max_steps=1")
    assert draw() == expected
    assert "Expected: about" in capsys.readouterr().out


def test_two_jobs_of_a_sweep_run_side_by_side_and_are_reported(tmp_path):
    meet = probe("Meet", folder=tmp_path, count=2)
    folder = sweep(
        *TINY,
        *MLP,
        *GPU,
        *meet,
        "seed=0,1",
        "sweep.jobs=2",
        "sweep.reuse=false",
        f"hydra.sweep.dir={tmp_path}/s",
    )
    assert list(load_runs(folder)["status"]) == ["finished"] * 2
    assert command("cifar_lab.report", folder).returncode == 0


@pytest.mark.gpu(2)
@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_two_gpus_learn_what_one_learns(tmp_path, strategy):
    recipe = (*STEADY, "model.norm_batch=6", *GPU, *SGD)
    train(tmp_path / "one", *recipe)
    train(tmp_path / "two", *recipe, "trainer.devices=2", f"trainer.strategy={strategy}")
    assert largest_gap(weights_of(tmp_path / "one"), weights_of(tmp_path / "two")) < 1e-3


@pytest.mark.gpu(2)
@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_two_gpus_in_mixed_precision(tmp_path, strategy):
    settings = ("trainer.devices=2", f"trainer.strategy={strategy}", "trainer.precision=16-mixed")
    summary = train(tmp_path, *MLP, *GPU, *SGD, *settings).summary
    assert (summary["status"], summary["test_images"]) == ("finished", 31)


@pytest.mark.gpu(2)
@pytest.mark.skipif(ACCELERATOR == "cpu", reason="SyncBatchNorm needs GPUs")
def test_sync_batchnorm_sees_the_whole_batch(tmp_path):
    recipe = (*STEADY, *GPU, *SGD)
    train(tmp_path / "one", *recipe)
    train(tmp_path / "two", *recipe, "trainer.devices=2", "trainer.sync_batchnorm=true")
    assert largest_gap(weights_of(tmp_path / "one"), weights_of(tmp_path / "two")) < 1e-3
