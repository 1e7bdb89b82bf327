import pytest

from cifar_lab.errors import Interrupted
from tests.helpers import CONVNET, MLP, largest_gap, probe, resume, train, weights_of

GPU = ("trainer.accelerator=gpu", "trainer.tf32=false", "optimizer=sgd", "optimizer.lr=0.01")


@pytest.mark.gpu
def test_a_gpu_learns_what_a_cpu_learns(tmp_path):
    recipe = (*MLP, *GPU, "data.augment.cutout=4", "data.augment.mixup=1", "average.decay=0.9")
    on_gpu = train(tmp_path / "gpu", *recipe)
    train(tmp_path / "cpu", *recipe, "trainer.accelerator=cpu")
    assert largest_gap(weights_of(tmp_path / "gpu"), weights_of(tmp_path / "cpu")) < 1e-4
    assert on_gpu.summary["hardware"]["accelerator"] == "cuda"
    assert on_gpu.summary["peak_memory_bytes"] > 0


@pytest.mark.gpu
def test_fp16_with_clipping_and_checkpointing_resumes(tmp_path):
    settings = ("trainer.precision=16-mixed", "trainer.gradient_clip_val=1")
    settings += ("model.gradient_checkpointing=true",)
    with pytest.raises(Interrupted):
        train(tmp_path, *CONVNET, *GPU, *settings, *probe("Signal", steps="[3]"))
    summary = resume(tmp_path, "trust_code=true").summary
    assert (summary["steps"], summary["precision"]) == (10, "16-mixed")


@pytest.mark.gpu(2)
@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_two_gpus_learn_what_one_learns(tmp_path, strategy):
    train(tmp_path / "one", *MLP, *GPU)
    train(tmp_path / "two", *MLP, *GPU, "trainer.devices=2", f"trainer.strategy={strategy}")
    assert largest_gap(weights_of(tmp_path / "one"), weights_of(tmp_path / "two")) < 1e-4


@pytest.mark.gpu(2)
@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_two_gpus_in_mixed_precision(tmp_path, strategy):
    settings = ("trainer.devices=2", f"trainer.strategy={strategy}", "trainer.precision=16-mixed")
    summary = train(tmp_path, *CONVNET, *GPU, *settings).summary
    assert (summary["status"], summary["test_images"]) == ("finished", 31)


@pytest.mark.gpu(2)
def test_sync_batchnorm_sees_the_whole_batch(tmp_path):
    recipe = (*CONVNET, "model.dropout=0", *GPU)
    train(tmp_path / "one", *recipe)
    train(tmp_path / "two", *recipe, "trainer.devices=2", "trainer.sync_batchnorm=true")
    assert largest_gap(weights_of(tmp_path / "one"), weights_of(tmp_path / "two")) < 1e-3
