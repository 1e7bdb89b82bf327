"""Where the ranks of a run find each other."""

import time
import uuid
from datetime import timedelta
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import distributed

from cifar_lab.parallel.cluster import RankInfo


class _SlurmAddress(SLURMEnvironment):
    def __init__(self) -> None:
        """Lightning's refuses `srun -n2`. We have checked the tasks against the config."""


def meeting_place(rank_info: RankInfo, size: int, timeout: timedelta) -> dict[str, Any]:
    """As arguments for `init_process_group`."""
    if size == 1 and hasattr(distributed, "HashStore"):
        return {"store": distributed.HashStore()}
    if size == 1:  # Windows
        return {"store": distributed.TCPStore("127.0.0.1", 0, 1, is_master=True)}
    if rank_info.meeting_file is not None:
        return {"store": distributed.FileStore(rank_info.meeting_file, size)}
    if rank_info.started_by == "srun":
        slurm = _SlurmAddress()
        return {"init_method": f"tcp://{slurm.main_address}:{slurm.main_port}"}
    store, *_ = next(distributed.rendezvous("env://", rank_info.rank, size, timeout=timeout))
    store.set_timeout(timeout)
    return {"store": distributed.PrefixStore(_attempt(store, rank_info.rank, size, timeout), store)}


def _attempt(store: distributed.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A new name, which all ranks learn.

    After a restart, torchrun's store still has the addresses of the ranks that died. Its count of
    restarts cannot serve as the name, since that may differ between nodes.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if rank:
        store.set(f"hello/{rank}", own)
        name = store.get(f"welcome/{own}").decode()
        store.set(f"{name}/here/{rank}", "yes")
        return name
    while not store.check([f"{own}/here/{other}" for other in range(1, size)]):
        if time.monotonic() > deadline:
            raise distributed.DistStoreError("Some did not come back after a restart.")
        for other in range(1, size):  # a greeting may be a dead rank's, so look again and again
            store.set(f"welcome/{store.get(f'hello/{other}').decode()}", own)
        time.sleep(0.05)
    return own
