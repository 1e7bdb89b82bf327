"""The kernels inside runs."""

import pytest

from tests.helpers import CONVNET, largest_gap, plan_for, train, weights_of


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


def test_a_run_outlives_a_compiler_that_fails_on_the_kernels(tmp_path, monkeypatch, unloaded):
    monkeypatch.setenv("CC", "cc -DJob=0")
    run = train(tmp_path, *CONVNET, "trainer.max_steps=2")
    assert run.summary["status"] == "finished"
    assert (tmp_path / "train.log").read_text().count("cannot build the CPU kernels") == 1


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
    monkeypatch.setattr("cifar_lab.config.accelerators.Accelerator.has_bf16", lambda *_: True)
    monkeypatch.setattr("torch.cpu._is_amx_tile_supported", lambda: amx)
    hardware = plan_for("trainer.precision=auto", *overrides).hardware
    assert (hardware.precision, hardware.winograd) == (precision, precision == "32-true")
    assert not hardware.notices
