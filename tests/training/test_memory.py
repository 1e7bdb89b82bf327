import platform
import subprocess
import sys

import psutil
import pytest

from cifar_lab.config.host_memory import HostMemory, host_memory
from cifar_lab.errors import CifarLabError
from cifar_lab.training import memory
from tests.helpers import CONVNET, train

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


@pytest.mark.skipif(psutil.swap_memory().total > 0, reason="with swap, it is only a notice")
def test_a_run_past_its_groups_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: HostMemory(10**6, 10**6))
    with pytest.raises(CifarLabError, match=r"this machine or job has 1\.0 MB"):
        train(tmp_path, *CONVNET)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_without_keep_memory_a_tensor_between_two_others_goes_back_to_the_system():
    program = """
import psutil, torch
from cifar_lab.config.hardware import resolve_hardware
from cifar_lab.config.schema import TrainerConfig
from cifar_lab.training.tuning import tuned
config = TrainerConfig(accelerator="cpu", keep_memory=False)
with tuned(config, resolve_hardware(config)):
    torch.ones(6_000_000)  # freeing it invites glibc to keep smaller ones in its heap
    tensors = [torch.ones(4_000_000) for _ in range(3)]
    before = psutil.Process().memory_info().rss
    del tensors[1]
    print(before - psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 15_000_000
