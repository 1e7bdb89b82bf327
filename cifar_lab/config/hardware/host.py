"""The cores and memory that this process may use, within its container's or job's limits."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# By version of cgroups: the controller, the file with the limit, and memory.stat's key for what
# cannot be dropped. Cached files count as used there too, but give way.
_VERSIONS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))
# From glibc's malloc.h, with their defaults.
_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD = -1, 128 * 1024
_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD = -3, 128 * 1024
_M_MMAP_MAX, _DEFAULT_MMAP_MAX = -4, 65536


@dataclass(frozen=True)
class HostMemory:
    total: int
    available: int


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def threads_each(processes: int) -> int:
    if threads := _count_in("OMP_NUM_THREADS"):
        return threads
    cores = _count_in("SLURM_CPUS_PER_TASK")
    if cores and _count_in("SLURM_NTASKS") > 1:
        return cores
    return max(1, min(usable_cores(), cores or usable_cores()) // processes)


def host_memory(root: Path = Path("/")) -> HostMemory:
    machine = psutil.virtual_memory()
    limits = [HostMemory(machine.total, machine.available), *_group_limits(root)]
    return HostMemory(min(x.total for x in limits), min(x.available for x in limits))


def swap_bytes() -> int:
    try:
        return psutil.swap_memory().total
    except (OSError, RuntimeError):  # on Windows, where the performance counters are off
        return 0


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """By default glibc hands each large activation back to the kernel, and faults it in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        libc.malloc_trim(0)


def return_freed_memory() -> None:
    """Or else glibc raises its threshold, and tensors of up to 32 MB leave holes in the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)


def _count_in(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


def _group_limits(root: Path) -> Iterator[HostMemory]:
    """Of our group and of those above it, since Slurm sets its limit on the job, not the task."""
    own: dict[str, Path] = {}
    with suppress(OSError):
        rows = (line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines())
        own = {controller: Path(path.lstrip("/")) for _, controller, path in rows}
    for controller, limit_file, key in _VERSIONS:
        group = own.get(controller, Path())
        for folder in (root / "sys/fs/cgroup" / controller / g for g in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no limit is spelled "max"
                limit = int((folder / limit_file).read_text())
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield HostMemory(limit, max(0, limit - int(used.get(key, 0))))
