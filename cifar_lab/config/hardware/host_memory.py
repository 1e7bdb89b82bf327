"""How much memory this process may have: the machine's, within its container's or job's limit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# By version of cgroups: the controller, the file with the limit, and memory.stat's key for what
# cannot be dropped. Cached files count as used there too, but give way.
_VERSIONS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


@dataclass(frozen=True)
class HostMemory:
    total: int
    available: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    machine = psutil.virtual_memory()
    limits = [HostMemory(machine.total, machine.available), *_group_limits(root)]
    return HostMemory(min(x.total for x in limits), min(x.available for x in limits))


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
