"""What can be told about GPUs without one."""

import sys
import sysconfig

import pytest
import torch
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.config.hardware import accelerators
from cifar_lab.config.hardware.accelerators import CPU, CUDA, MPS
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.data.augment.transforms import resize, resize_as_one_image
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.scoring import augmented_logits
from tests.helpers import CONVNET, TINY, command


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.parametrize(
    ("settings", "accelerator", "precision", "words"),
    [
        ({}, MPS, "32-true", "has not been tested"),
        ({"accelerator": "gpu", "precision": "16-mixed"}, MPS, "bf16-mixed", "not native"),
        ({"precision": "64"}, CPU, "64-true", "on the CPU, because MPS has no float64"),
        ({"devices": 2, "precision": "32"}, CPU, "32-true", "because MPS is one device"),
    ],
)
def test_a_mac_uses_its_gpu_or_says_why_not(mac, settings, accelerator, precision, words):
    hardware = resolve_hardware(TrainerConfig(**settings))
    assert (hardware.accelerator, hardware.precision) == (accelerator, precision)
    assert hardware.device().type == accelerator.name
    assert words in " ".join(hardware.notices)


def test_what_mps_cannot_do_is_refused_when_it_is_asked_for(mac):
    with pytest.raises(CifarLabError, match="no float64"):
        resolve_hardware(TrainerConfig(accelerator="mps", precision="64"))


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine without MPS")
def test_mps_is_refused_where_there_is_none():
    with pytest.raises(CifarLabError, match="has no MPS"):
        resolve_hardware(TrainerConfig(accelerator="mps"))


def test_tf32_is_set_and_put_back_whichever_of_torchs_switches_the_caller_used():
    program = """
import contextlib, torch
from cifar_lab.config.hardware.accelerators import CUDA
matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

def state():
    found = [part.fp32_precision for part in (matmul, cudnn.conv, torch.backends.mkldnn.matmul)]
    with contextlib.suppress(RuntimeError):
        found.append(torch.get_float32_matmul_precision())
    return found

def new_switches():
    matmul.fp32_precision, cudnn.conv.fp32_precision = "tf32", "ieee"

for caller in (state, new_switches, lambda: torch.set_float32_matmul_precision("medium")):
    caller()
    for tf32 in (True, False):
        before = state()
        with CUDA.tuned(tf32):
            assert matmul.allow_tf32 == cudnn.allow_tf32 == tf32
        assert state() == before
"""
    done = command("-c", program)
    assert done.returncode == 0, done.stderr


def test_cudnn_tunes_nothing_for_the_odd_batches_of_adaptive_views(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = []

    def network(images):
        seen.append(torch.backends.cudnn.benchmark)
        return torch.zeros(len(images), 2)

    augmented_logits(network, torch.zeros(3, 3, 8, 8), torch.zeros(3, 2), "adaptive", 0.5)
    assert (set(seen), torch.backends.cudnn.benchmark) == ({False}, True)


def test_lightning_still_has_the_wait_that_our_trainer_takes_out():
    assert "_broadcast_sigterm_tensor" in _TrainingEpochLoop.advance.__code__.co_names


def test_mps_trains_in_the_plain_layout(mac):
    layouts = [
        resolve_hardware(TrainerConfig(accelerator=a)).channels_last for a in ("auto", "cpu")
    ]
    assert layouts == [False, True]
    config = compose(*TINY, *CONVNET, "trainer.accelerator=auto")
    assert not Classifier.from_config(config, ImageDataModule.from_config(config)).channels_last


@pytest.mark.parametrize("side", [5, 11])
def test_cudas_way_of_resizing_gives_the_same_images(side):
    images = torch.randn(7, 8, 8, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    torch.testing.assert_close(resize_as_one_image(images, side), resize(images, side))


@pytest.fixture
def card(monkeypatch, tmp_path):
    """A GPU with all that compiling needs."""
    for name, answer in {"count": 1, "problem": None, "device_name": "a card"}.items():
        monkeypatch.setattr(CUDA, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(accelerators, "find_spec", lambda name: name)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setenv("CC", sys.executable)
    (tmp_path / "Python.h").touch()


@pytest.mark.skipif(sys.platform == "win32", reason="Triton brings its own compiler there")
@pytest.mark.parametrize("lack", ["Triton", "no C compiler", "Python.h", "sm_70"])
def test_auto_compiles_where_that_can_work_and_else_says_why(card, monkeypatch, tmp_path, lack):
    auto = TrainerConfig(accelerator="cuda", compile="auto")
    assert (resolve_hardware(auto).compile, resolve_hardware(auto).notices) == (True, ())
    match lack:
        case "Triton":
            monkeypatch.setattr(accelerators, "find_spec", lambda _: None)
        case "no C compiler":
            monkeypatch.setenv("CC", "no-such-compiler")
        case "Python.h":
            (tmp_path / "Python.h").unlink()
        case "sm_70":
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    hardware = resolve_hardware(auto)
    assert not hardware.compile
    assert lack in hardware.notices[0]
    with pytest.raises(CifarLabError, match=lack):
        resolve_hardware(TrainerConfig(accelerator="cuda", compile=True))


def test_a_cpu_compiles_only_when_told_to_and_able(monkeypatch):
    hardware = resolve_hardware(TrainerConfig(accelerator="cpu", compile="auto"))
    assert not hardware.compile
    assert "CUDA GPUs alone" in hardware.notices[-1]
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(CifarLabError, match=r"no C\+\+ compiler"):
        resolve_hardware(TrainerConfig(accelerator="cpu", compile=True))


@pytest.mark.skipif(sys.platform == "win32", reason="its nvidia-smi is a shell script")
@pytest.mark.parametrize(("listed", "is_told"), [("GPU 0: T4", True), ("No devices", False)])
def test_a_card_that_torch_cannot_use_is_pointed_out(monkeypatch, tmp_path, listed, is_told):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for name in ("_unused_card", "_driver"):  # without their caches
        monkeypatch.setattr(accelerators, name, getattr(accelerators, name).__wrapped__)
    hardware = resolve_hardware(TrainerConfig())
    assert hardware.accelerator is CPU
    assert ("pytorch.org" in " ".join(hardware.notices)) == is_told
