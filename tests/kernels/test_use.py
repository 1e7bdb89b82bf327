"""The kernels inside runs."""

import re
import time

import pytest
import torch

from cifar_lab import compose
from cifar_lab.kernels import amx, library, modules
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.training.module.first_weights import new_network, noise_images
from tests.helpers import CONVNET, largest_gap, plan_for, resume, train, weights_of

BRIEF = ("trainer.max_steps=2", "data.val_size=0", "data.test_size=2")


def test_a_run_learns_the_same_with_and_without(tmp_path):
    recipe = (*CONVNET, *BRIEF, "optimizer=sgd", "optimizer.lr=0.01", "trainer.max_steps=3")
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


def compiler_that_fails(folder, name):
    """Of each other source it makes an empty library, which is quick, and which no run can use."""
    script = folder / "cc"
    fail = f"case $(cat) in *{name}.c*) echo planted error >&2; exit 1;; esac"
    script.write_text(f'#!/bin/sh\n{fail}\ncc "$@" < /dev/null\n')
    script.chmod(0o755)
    return str(script)


@pytest.mark.parametrize(
    ("failing", "has_bf16", "devices"),
    [("stem", True, 1), ("batch_norm", False, 2), ("transforms", False, 1)],
)
def test_the_plan_and_the_summary_know_of_a_failed_build(
    tmp_path, monkeypatch, failing, has_bf16, devices
):
    monkeypatch.setenv("CC", compiler_that_fails(tmp_path, failing))
    monkeypatch.setattr(
        "cifar_lab.config.hardware.accelerators.Accelerator.has_bf16", lambda *_: has_bf16
    )
    precision = "auto" if devices == 1 else "32"  # the ranks know the real CPU
    recipe = (*CONVNET, *BRIEF, f"trainer.precision={precision}", f"trainer.devices={devices}")
    recipe += ("data.image_size=8",)
    run = train(tmp_path / "failed", *recipe)
    ran, log = "bf16-mixed" if has_bf16 else "32-true", (run.path / "train.log").read_text()
    assert (run.summary["hardware"]["winograd"], run.summary["precision"]) == (False, ran)
    assert re.search(rf"Precision +{ran}$", log, re.MULTILINE)
    assert log.count("cannot build the CPU kernels") == log.count("planted error") == 1
    without = train(tmp_path / "without", *recipe, "trainer.winograd=false")
    assert largest_gap(weights_of(run.path), weights_of(without.path)) == 0


def test_amx_is_used_where_there_is_one_and_resumes_exactly(tmp_path):
    recipe = (*CONVNET, *BRIEF, "optimizer=sgd", "optimizer.lr=0.01", "scheduler=constant")
    whole = train(tmp_path / "whole", *recipe, "trainer.amx=true")
    train(tmp_path / "parts", *recipe, "trainer.amx=true", "trainer.max_steps=1")
    resume(tmp_path / "parts", "trainer.max_steps=2")
    plain = train(tmp_path / "plain", *recipe)
    assert [run.summary["hardware"]["amx"] for run in (whole, plain)] == [amx.has_amx(), False]
    assert ("bf16 on AMX" in (whole.path / "train.log").read_text()) == amx.has_amx()
    assert largest_gap(weights_of(whole.path), weights_of(tmp_path / "parts")) == 0
    gap = largest_gap(weights_of(whole.path), weights_of(plain.path))
    assert 0 < gap < 1e-2 if amx.has_amx() else gap == 0


def test_a_compiler_that_lacks_amx_keeps_the_other_kernels(tmp_path, monkeypatch):
    script = tmp_path / "cc"
    script.write_text('#!/bin/sh\ncase "$*" in *-mamx*) exit 1;; esac\nexec cc "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    monkeypatch.setattr("cifar_lab.config.hardware.resolve.has_amx", lambda: True)
    run = train(tmp_path / "run", *CONVNET, *BRIEF, "data.image_size=8", "trainer.amx=true")
    assert (run.summary["hardware"]["winograd"], run.summary["hardware"]["amx"]) == (True, False)
    assert (run.path / "train.log").read_text().count("cannot build for AMX") == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_building_is_on_the_runs_clock(tmp_path, monkeypatch, devices):
    def build_for_an_hour(*arguments):
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600)
        return library.failure_to_build(*arguments)

    clock = time.perf_counter
    monkeypatch.setattr(modules, "failure_to_build", build_for_an_hour)
    summary = train(tmp_path, *CONVNET, *BRIEF, f"trainer.devices={devices}").summary
    assert summary["total_seconds"] > 3600 > summary["train_seconds"]


@pytest.mark.parametrize("model", ["simple_cnn", "resnet20"])
def test_what_is_built_ahead_is_what_a_step_uses(monkeypatch, unloaded, model):
    built, used, config, load = set(), set(), compose(f"model={model}"), library._load
    monkeypatch.setattr(modules, "failure_to_build", lambda *each: built.add(each))
    monkeypatch.setattr(library, "_load", lambda *each: used.add(each[1:]) or load(*each))
    network = new_network(config, 10).to(memory_format=torch.channels_last)
    modules.build_kernels(network, [noise_images(config, 2)], 24)
    use_winograd(network)
    network(noise_images(config, 24).contiguous(memory_format=torch.channels_last))
    assert built == used != set()


@pytest.mark.parametrize(
    ("amx", "compiler", "overrides", "precision"),
    [
        (False, "cc", (), "32-true"),
        (False, "cc", ("trainer.winograd=false",), "bf16-mixed"),
        (False, "no-such-compiler", (), "bf16-mixed"),
        (True, "cc", (), "32-true"),
        (True, "cc", ("trainer.winograd=false",), "bf16-mixed"),
    ],
)
def test_auto_prefers_the_kernels_to_bf16(monkeypatch, amx, compiler, overrides, precision):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(
        "cifar_lab.config.hardware.accelerators.Accelerator.has_bf16", lambda *_: True
    )
    monkeypatch.setattr("torch.cpu._is_amx_tile_supported", lambda: amx)
    hardware = plan_for("trainer.precision=auto", *overrides).hardware
    assert (hardware.precision, hardware.winograd) == (precision, precision == "32-true")
    assert not hardware.notices
