import psutil
import pytest

from cifar_lab.training.host_memory import HostMemory, host_memory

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
