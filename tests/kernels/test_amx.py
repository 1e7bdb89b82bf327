"""The kernels for Intel's matrix units. All but the first tests need a CPU that has them."""

import platform
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from cifar_lab.kernels import amx, library, winograd
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.speednet import SpeedNet
from cifar_lab.training.module.optimization import make_optimizer
from tests.kernels.checks import relative_error

needs_amx = pytest.mark.skipif(not amx.has_amx(), reason="needs a CPU with AMX")


def gradients(output, inputs, grad_output):
    return [
        output,
        *torch.autograd.grad(output, [t for t in inputs if t.requires_grad], grad_output),
    ]


@pytest.mark.parametrize("program", ["gcc", "clang"])
def test_they_compile_without_a_warning(program, tmp_path):
    if platform.machine() != "x86_64" or not shutil.which(program):
        pytest.skip(f"needs {program} for x86")
    strict = amx.AMX._replace(flags=(*amx.AMX.flags, "-Wall", "-Werror"))
    library.compile_library(program, '#include "amx.c"\n', strict, tmp_path / "amx.so")
    assert b"amx_backward" in (tmp_path / "amx.so").read_bytes()


def test_they_are_found_where_linux_lists_them():
    is_listed = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    assert amx.has_amx() == (is_listed and library.AVX512 in library.targets())


@needs_amx
@pytest.mark.parametrize("seed", range(40))
def test_small_whole_numbers_give_torchs_results_exactly(seed, set_threads, monkeypatch):
    """bf16 holds them exactly, and many windows have equal values."""
    draw, pool = random.Random(seed), seed % 2 == 1
    torch.manual_seed(seed)
    set_threads(draw.randint(1, 5))
    monkeypatch.setattr(amx, "lay_out", amx.lay_out.__wrapped__)
    monkeypatch.setattr(amx, "_CACHED_SLABS", draw.choice([1, 100, 1000]))
    monkeypatch.setattr(amx, "_PIXELS", draw.choice([1, 16]))
    channels, outputs = draw.randint(16, 80), 16 * draw.randint(1, 5)
    shape = (draw.randint(1, 100), channels, *(draw.randint(1 + pool, 9) for _ in range(2)))
    wanted = draw.choice([(True, True, True), (False, True, False), (True, False, False)])
    inputs = [
        torch.randint(-3, 4, size).float().requires_grad_(want)
        for size, want in zip((shape, (outputs, channels, 3, 3), (outputs,)), wanted, strict=True)
    ]
    ours = winograd.winograd(*inputs, 1, pool, amx.DIRECT)[0]
    exact = winograd.by_torch(*inputs, 1, pool)
    grad_output = torch.randint(-3, 4, exact.shape).float()
    both = (gradients(output, inputs, grad_output) for output in (ours, exact))
    assert all(torch.equal(*pair) for pair in zip(*both, strict=True))


@needs_amx
def test_the_only_error_is_one_rounding_of_each_operand():
    torch.manual_seed(0)
    inputs = [torch.randn(40, 48, 7, 7), torch.randn(64, 48, 3, 3)]
    grad_output = torch.randn(40, 64, 7, 7)
    rounded = [t.bfloat16().double().requires_grad_() for t in inputs]
    ours = winograd.winograd(*(t.requires_grad_() for t in inputs), None, 1, False, amx.DIRECT)[0]
    exact = functional.conv2d(*rounded, padding=1)
    expected = gradients(exact, rounded, grad_output.bfloat16().double())
    pairs = zip(gradients(ours, inputs, grad_output), expected, strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1e-6


@needs_amx
@pytest.mark.parametrize("pixel", range(16))
def test_a_nan_wins_its_windows(pixel):
    images, weight = torch.randn(2, 16, 4, 4), torch.randn(16, 16, 3, 3)
    images[1, 5, pixel // 4, pixel % 4] = torch.nan
    ours = winograd.winograd(images, weight, None, 1, True, amx.DIRECT)[0]
    assert torch.equal(ours.isnan(), winograd.by_torch(images, weight, None, 1, True).isnan())


@needs_amx
def test_a_network_trains_on_them_and_is_scored_in_fp32():
    torch.manual_seed(0)
    network = SpeedNet(widths=[16, 32, 32], residual=[0, 16, 32])
    network.to(memory_format=torch.channels_last)
    images = torch.randn(33, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    state = {key: value.clone() for key, value in network.state_dict().items()}

    def logits():
        network.load_state_dict(state)
        return [network.train(mode)(images).detach() for mode in (False, True)]

    plain = logits()
    use_winograd(network, on_amx=True)
    scoring, training = map(relative_error, logits(), plain)
    assert scoring < 1e-4 < training < 2e-2


@pytest.mark.parametrize("asked", [False, True])
def test_an_optimizer_is_offered_bf16_only_where_the_network_trains_on_them(asked):
    def factory(parameters, compute_dtype):
        offered.append(compute_dtype)
        return torch.optim.SGD(parameters)

    offered, network = [], SpeedNet(widths=[16, 16, 16])
    use_winograd(network, on_amx=asked)
    make_optimizer(factory, network, "32-true", clips=False)
    assert offered == [torch.bfloat16 if asked and amx.has_amx() else torch.float32]
