import platform
import re

import psutil
import pytest
import torch

from cifar_lab import compose
from cifar_lab.config.hardware.host import HostMemory, host_memory
from cifar_lab.errors import CifarLabError
from cifar_lab.models.measures import held_per_image
from cifar_lab.training.module.first_weights import new_network
from cifar_lab.training.planning import memory, prepare
from tests.helpers import CONVNET, MLP, TINY, command, largest_gap, plan_for, train, weights_of

DEEP = (*CONVNET, "model.depth=22", "trainer.max_steps=1", "evaluation.batch_size=24")
LAYOUTS = {
    "a container": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": "5000\n",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3500\n",
    },
    "a task of a job": {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000\n",
    },
    "a container of version 1, which sees the host's name for its group": {
        "proc/self/cgroup": "4:memory:/docker/abc\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
        "sys/fs/cgroup/memory/memory.stat": "rss 1\ntotal_rss 1000\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_groups_limit_counts_and_its_cached_files_do_not(tmp_path, layout):
    for name, text in LAYOUTS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == HostMemory(5000, 4000)


def test_without_groups_it_is_the_machines_memory(tmp_path):
    assert host_memory(tmp_path).total == psutil.virtual_memory().total


@pytest.fixture
def machine(monkeypatch):
    """Give the run this much, and let Python and the libraries take none of it."""

    def with_memory(size):
        monkeypatch.setattr(prepare, "room", lambda plan: (size, size))
        monkeypatch.setattr(memory, "_idle_process", lambda *_: 0)
        monkeypatch.setattr(memory, "_SMALL_HOLES", 0)

    return with_memory


def forecast(*overrides):
    config = compose(*TINY, *DEEP, *overrides)
    plan = plan_for(*TINY, *DEEP, *overrides)
    return memory.forecast_memory(new_network(config, 10), plan, 0)


def test_a_run_that_would_not_fit_gets_checkpointing_and_the_same_result(tmp_path, machine, capsys):
    roomy = train(tmp_path / "roomy", *DEEP)
    assert "would need" not in capsys.readouterr().out
    machine(7_500_000)
    tight = train(tmp_path / "tight", *DEEP)
    assert "so it uses model.gradient_checkpointing=true " in capsys.readouterr().out
    assert tight.config["model"]["gradient_checkpointing"]
    assert tight.summary["activation_bytes"] < roomy.summary["activation_bytes"] / 2
    assert largest_gap(weights_of(roomy.path), weights_of(tight.path)) == 0

    told = train(tmp_path / "told", *DEEP, "model.gradient_checkpointing=false")
    assert "may not fit" in capsys.readouterr().out
    assert told.summary["activation_bytes"] == roomy.summary["activation_bytes"]


def test_a_config_that_is_handed_on_remembers_whether_the_user_chose():
    assert compose(compose()).trainer.fit_memory
    assert not compose(compose("model.gradient_checkpointing=false")).trainer.fit_memory
    assert not compose({"model": {"gradient_checkpointing": False}}).trainer.fit_memory


def test_a_run_that_cannot_fit_is_refused_and_a_dry_run_says_so(tmp_path, machine, capsys):
    machine(10**6)
    train(tmp_path / "run", *DEEP, "dry_run=true")
    assert "may not fit" in capsys.readouterr().out
    with pytest.raises(CifarLabError, match=r"has 1\.0 MB of memory.*accumulate_grad_batches"):
        train(tmp_path / "run", *DEEP)
    assert not list(tmp_path.iterdir())


def test_the_limit_of_the_runs_group_is_the_one_that_counts(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: HostMemory(5000, 4000))
    assert memory.room(plan_for("trainer.devices=2")) == (
        4000,
        5000 + psutil.swap_memory().total,
    )


def test_the_activations_of_an_image_are_what_a_batch_holds_for_each():
    network, images = new_network(compose(*DEEP), 10), torch.randn(24, 3, 8, 8)
    held = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.setdefault(t.data_ptr(), t), id):
        network(images)
    batch = sum(tensor.nbytes for tensor in held.values() if len(tensor) == 24)
    assert 24 * held_per_image(network, images).total == batch


@pytest.mark.parametrize(
    ("override", "share"),
    [
        ("trainer.devices=2", 1),
        ("trainer.devices=2 trainer.strategy=dp", 1),
        ("trainer.devices=2 trainer.strategy=cpu-multiprocess", 2),
        ("trainer.accumulate_grad_batches=4", 1 / 4),
        ("trainer.precision=bf16", 1 / 2),
        ("trainer.precision=64", 2),
        ("data.image_size=64", 4),
    ],
)
def test_the_forecast_follows_the_hardware_settings(override, share):
    # The kernels, which keep less, are for fp32 alone.
    base = ("trainer.winograd=false", "trainer.emulate_precision=true", "data.batch_size=960")
    base += ("data.image_size=32",)
    ratio = forecast(*base, *override.split()).least / forecast(*base).least
    assert ratio == pytest.approx(share, rel=0.01)


def test_a_run_of_more_than_a_day_names_what_would_be_quicker(tmp_path, capsys):
    train(tmp_path, *MLP, "dry_run=true")
    assert re.search(
        r"Expected: about [\d.]+ s, with a peak memory of .*B$", capsys.readouterr().out
    )
    train(tmp_path, *MLP, "trainer.max_epochs=2000000000", "dry_run=true")
    printed = capsys.readouterr().out
    assert re.search(r"(?s)about [\d,.]+ days.*sprint94.*trainer.max_epochs=\d+, which", printed)


def test_a_long_run_tells_its_cost_first_and_learns_the_same(tmp_path, capsys, monkeypatch):
    short = train(tmp_path / "short", *DEEP)
    assert "Expected" not in capsys.readouterr().out
    monkeypatch.setattr("cifar_lab.training.planning.describe._LONG_RUN_FLOPS", 1)
    long = train(tmp_path / "long", *DEEP)
    assert "Expected: about" in capsys.readouterr().out.partition("Epoch")[0]
    assert largest_gap(weights_of(short.path), weights_of(long.path)) == 0


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_without_keep_memory_a_tensor_between_two_others_goes_back_to_the_system():
    program = """
import psutil, torch
from cifar_lab.config.hardware.resolve import resolve_hardware, tuned
from cifar_lab.config.schema import TrainerConfig
config = TrainerConfig(accelerator="cpu", keep_memory=False)
with tuned(config, resolve_hardware(config)):
    torch.ones(6_000_000)  # freeing it invites glibc to keep smaller ones in its heap
    tensors = [torch.ones(4_000_000) for _ in range(3)]
    before = psutil.Process().memory_info().rss
    del tensors[1]
    print(before - psutil.Process().memory_info().rss)
"""
    assert int(command("-c", program).stdout) > 15_000_000
