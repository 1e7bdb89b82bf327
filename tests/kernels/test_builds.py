"""Other compilers and vector widths, the cache, and builds that fail."""

import shutil

import pytest
import torch
from torch import nn

from cifar_lab.kernels import library
from cifar_lab.kernels.library import (
    AVX2,
    AVX512,
    NEON,
    _load,
    compile_library,
    target_for,
    targets,
)
from cifar_lab.kernels.matrices import line_transforms
from cifar_lab.kernels.modules import use_winograd
from tests.kernels.checks import batch_norm_error, stem_error, winograd_error


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


def assert_right_results(lanes):
    """Widths that take whole panels, and each kind of remainder."""
    torch.manual_seed(0)
    for inputs, outputs in [(1, 7), (5, 2), (4, 9)]:
        shape = (5, inputs * lanes, 10, 6)
        assert winograd_error(shape, outputs * lanes, tile=4, pool=inputs > 1) < 1e-5
        assert stem_error((3, 3, 7, 9), outputs * lanes, size=3, padding=1) < 1e-5
        assert batch_norm_error(shape, inputs > 1, "silu" if outputs > 2 else "relu") < 1e-5


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=["AVX2", "AVX-512", "NEON"])
def test_other_widths_give_the_same_results(target, monkeypatch, unloaded, set_threads):
    if target not in targets():  # the compiler makes them of this CPU's instructions
        target = target._replace(flags=(*targets()[-1].flags, "-O0"))
    monkeypatch.setattr(library, "targets", lambda: (target,))
    set_threads(2)
    assert_right_results(target.lanes)


@pytest.mark.parametrize("pool", [False, True])
def test_inputs_may_fill_half_of_the_outputs_vectors(pool, monkeypatch, unloaded):
    narrow = targets()[-1]
    wide = narrow._replace(lanes=2 * narrow.lanes, flags=(*narrow.flags, "-O0"))
    monkeypatch.setattr(library, "targets", lambda: (wide, narrow))
    torch.manual_seed(0)
    assert winograd_error((5, 3 * narrow.lanes, 10, 6), 2 * wide.lanes, tile=4, pool=pool) < 1e-5


def test_clang_gives_the_same_results(monkeypatch, unloaded, set_threads):
    need("clang")
    monkeypatch.setenv("CC", "clang")
    set_threads(2)
    assert_right_results(targets()[0].lanes)


@pytest.mark.parametrize(
    ("program", "target"), [("x86_64-linux-gnu-gcc", AVX512), ("aarch64-linux-gnu-gcc", NEON)]
)
def test_the_real_instructions_compile_without_a_warning(program, target, tmp_path):
    need(program)
    for name in ("batch_norm", "stem", "winograd", "transforms"):
        source = line_transforms(2, 1) * (name == "transforms") + f'#include "{name}.c"\n'
        compile_library(f"{program} -Wall -Werror", source, target, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(b"\x7fELF")


def test_channels_take_the_widest_vectors_that_they_fill(monkeypatch):
    monkeypatch.setattr(library, "targets", lambda: (AVX512, AVX2))
    assert [target_for(32, outputs) for outputs in (48, 24, 12)] == [AVX512, AVX2, None]


def test_a_failed_build_gives_one_notice_and_torchs_results(monkeypatch, unloaded, capsys):
    monkeypatch.setenv("CC", "cc -DJob=0")
    layers = (nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
    network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    expected = network(images := torch.randn(16, 3, 12, 12))
    use_winograd(network)
    assert torch.equal(network(images), expected)
    assert capsys.readouterr().out.count("cannot build the CPU kernels") == 1


def test_the_cache_is_used_mended_and_not_needed(tmp_path, monkeypatch):
    def load(cache):
        monkeypatch.setenv("CIFAR_LAB_CACHE", str(tmp_path / cache))
        return _load.__wrapped__("cc", "batch_norm", quick, "")

    quick = targets()[0]._replace(flags=(*targets()[0].flags, "-O0"))
    load("first")
    (kept,) = (tmp_path / "first/kernels").iterdir()
    assert load("first")._name == str(kept)

    whole = kept.read_bytes()
    half = len(whole) // 2
    for cache, content in {
        "cut": whole[:half],
        "blank": whole[:half].ljust(len(whole), b"\0"),
    }.items():
        damaged = tmp_path / cache / "kernels" / kept.name
        damaged.parent.mkdir(parents=True)
        damaged.write_bytes(content)
        assert load(cache).batch_norm_forward
        assert damaged.read_bytes() == whole

    (tmp_path / "file").touch()
    assert load("file").batch_norm_forward
