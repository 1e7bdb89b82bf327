"""What can be told about GPUs without one."""

import pytest
import torch
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

from cifar_lab.config.hardware.accelerators import CPU, MPS
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.scoring import augmented_logits
from tests.helpers import command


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
