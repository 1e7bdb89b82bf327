"""The kernels inside networks and runs."""

import copy
import shutil

import pytest
import torch
from torch import nn

from cifar_lab.kernels.library import has_compiler, library, suits_this_cpu
from cifar_lab.kernels.modules import use_winograd
from tests.helpers import CONVNET, TINY, command, largest_gap, plan_for, train, weights_of

pytestmark = pytest.mark.skipif(
    not (suits_this_cpu() and has_compiler()), reason="needs Linux, AVX2 and a C compiler"
)


def with_kernels(network):
    changed = copy.deepcopy(network)
    use_winograd(changed)
    return changed


def steps_of(result):
    """The names of the operations that made a tensor."""
    names, nodes = [], [result.grad_fn]
    while nodes:
        if node := nodes.pop():
            names.append(node.name())
            nodes += [parent for parent, _ in node.next_functions]
    return " ".join(names)


def conv(**options):
    return nn.Conv2d(16, 16, **{"kernel_size": 3, "padding": 1} | options)


@pytest.mark.parametrize(
    ("layers", "by_kernels", "pooled_by_torch"),
    [
        ([conv()], True, False),
        ([conv(padding="same", bias=False), nn.ReLU(inplace=True)], True, False),
        ([conv(), nn.MaxPool2d(2), nn.ReLU(inplace=True)], True, False),
        ([conv(), nn.MaxPool2d(2, ceil_mode=True)], True, True),
        ([conv(), nn.MaxPool2d(2, stride=1)], True, True),
        ([conv(), nn.MaxPool2d(3)], True, True),
        ([conv(stride=2), nn.MaxPool2d(2)], False, True),
        ([conv(padding=0)], False, False),
        ([conv(dilation=2)], False, False),
        ([conv(groups=2)], False, False),
        ([conv(padding_mode="reflect")], False, False),
        ([conv(kernel_size=1)], False, False),
    ],
)
def test_a_network_keeps_its_keys_and_its_meaning(layers, by_kernels, pooled_by_torch):
    torch.manual_seed(0)
    plain, images = nn.Sequential(*layers), torch.randn(16, 16, 11, 11)
    changed = with_kernels(plain)
    result = changed(images)
    assert changed.state_dict().keys() == plain.state_dict().keys()
    assert ("ConvolveBackward" in steps_of(result)) == by_kernels
    assert ("MaxPool" in steps_of(result)) == pooled_by_torch
    torch.testing.assert_close(result, plain(images), atol=1e-4, rtol=0)
    torch.testing.assert_close(changed[:1](images), plain[:1](images), atol=1e-4, rtol=0)


def test_a_hook_sees_the_convolution_before_pooling():
    network, seen = with_kernels(nn.Sequential(conv(), nn.MaxPool2d(2))), []
    network[0].register_forward_hook(lambda _, __, output: seen.append(output.shape[2:]))
    network(torch.randn(16, 16, 12, 12))
    assert seen == [(12, 12)]


def test_other_precisions_and_wrong_inputs_go_to_torch():
    layer, images = with_kernels(conv()), torch.randn(16, 16, 12, 12)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(images).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="to have 16 channels"):
        layer(images[:, :8])
    assert layer(images[0]).shape == (16, 12, 12)
    assert layer.double()(images.double()).dtype == torch.float64


def test_a_run_learns_the_same_with_and_without(tmp_path):
    recipe = (*CONVNET, "optimizer=sgd", "optimizer.lr=0.01", "trainer.max_steps=3")
    on, off = (train(tmp_path / v, *recipe, f"trainer.winograd={v}") for v in ("true", "false"))
    assert [run.summary["hardware"]["winograd"] for run in (on, off)] == [True, False]
    assert 0 < largest_gap(weights_of(tmp_path / "true"), weights_of(tmp_path / "false")) < 1e-4


@pytest.mark.parametrize(
    "override", ["trainer.precision=64", "trainer.channels_last=false", "trainer.compile=true"]
)
def test_settings_that_rule_the_kernels_out(override):
    assert plan_for("trainer.precision=32").hardware.winograd
    assert not plan_for("trainer.precision=32", override).hardware.winograd


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "'unclosed"])
def test_a_missing_or_broken_compiler_gives_a_notice(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    hardware = plan_for("trainer.precision=32").hardware
    assert not hardware.winograd
    assert "Install gcc, or set trainer.winograd=false" in hardware.notices[0]
    assert not plan_for("trainer.precision=32", "trainer.winograd=false").hardware.notices


def test_a_compiler_that_fails_on_the_kernels_is_named(tmp_path):
    arguments = (*TINY, *CONVNET, f"hydra.run.dir={tmp_path}")
    done = command("cifar_lab.train", *arguments, env={"CC": "cc -DLayout=0"})
    assert done.returncode != 0
    assert "cannot build the Winograd kernels" in done.stderr
    assert "trainer.winograd=false" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_cache_is_used_mended_and_not_needed(tmp_path):
    def load(cache):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CIFAR_LAB_CACHE", str(cache))
            return library.__wrapped__(2)

    load(tmp_path / "first")
    (kept,) = (tmp_path / "first/kernels").iterdir()
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert load(tmp_path / "first")._name == str(kept)

    damaged = tmp_path / "second/kernels" / kept.name
    damaged.write_bytes(b"not a library")
    assert load(tmp_path / "second").forward
    assert damaged.read_bytes() == kept.read_bytes()

    (tmp_path / "file").touch()
    assert load(tmp_path / "file").forward
