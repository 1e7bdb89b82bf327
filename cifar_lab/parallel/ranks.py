"""How the processes of a run talk to each other, apart from gradients."""

import os
import re
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import distributed

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.schema.trainer import DdpConfig
from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.cluster import RankInfo

Item = TypeVar("Item")


@dataclass(frozen=True)
class RankGroup:
    """All members must make the same calls in the same order. A group of one costs nothing."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """A gloo group, so that messages pass between hosts and never make a GPU wait."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, item: Item) -> list[Item]:
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item, self.group)
        return items

    def highest(self, *numbers: int) -> list[int]:
        if self.size == 1:
            return list(map(int, numbers))
        values = torch.tensor(list(map(int, numbers)))
        distributed.all_reduce(values, distributed.ReduceOp.MAX, self.group)
        return values.tolist()

    def wait(self) -> None:
        self.highest(0)


def ranks_of(trainer: Trainer) -> RankGroup:
    """Our strategies bring their own group. Lightning's use torch's default one."""
    stock = RankGroup(trainer.global_rank, trainer.world_size)
    return getattr(trainer.strategy, "ranks", stock)


@contextmanager
def join_ranks(rank_info: RankInfo, hardware: Hardware, config: DdpConfig) -> Iterator[RankGroup]:
    size = hardware.processes
    if hardware.strategy in ("single", "dp"):
        yield RankGroup()
        return
    best = "nccl" if hardware.gpus and distributed.is_nccl_available() else "gloo"
    backend = best if config.backend == "auto" else config.backend
    timeout = timedelta(seconds=config.timeout_seconds)
    with _environment(_loopback(hardware) | config.env):
        if hardware.gpus:
            torch.cuda.set_device(hardware.gpus[rank_info.local_rank])
        try:
            meeting = meeting_place(rank_info, size, timeout)
            distributed.init_process_group(
                backend, rank=rank_info.rank, world_size=size, timeout=timeout, **meeting
            )
            group = None if backend == "gloo" else distributed.new_group(None, timeout, "gloo")
        except RuntimeError as error:
            raise CifarLabError(
                f"The {size} ranks did not all meet: {str(error).splitlines()[0]}\n"
                "Check that every node was started and reaches the first, or raise "
                "trainer.ddp.timeout_seconds. "
                "trainer.ddp.env.GLOO_SOCKET_IFNAME names the network interface to use."
            ) from error
        failed = False
        try:
            yield RankGroup(rank_info.rank, size, group)
        except Exception as error:
            failed = True
            if isinstance(error, RuntimeError) and (
                text := _explanation(str(error), rank_info.rank, config)
            ):
                raise CifarLabError(text) from error
            raise
        finally:
            # Closing would make the other ranks fail before this one's error is on record.
            if size == 1 or not failed:
                distributed.destroy_process_group()


def _explanation(error: str, rank: int, config: DdpConfig) -> str | None:
    if "find_unused_parameters=True" in error:
        return (
            "Some parameters take no part in the loss, as those of a second head may not. "
            "Set trainer.ddp.find_unused_parameters=true, or name them in model.freeze."
        )
    if re.search(r"gloo.*Timed out", error):
        return (
            f"Rank {rank} waited {config.timeout_seconds:g} s for another, which is stopped or "
            "stuck. If it is merely slow, raise trainer.ddp.timeout_seconds."
        )
    if re.search(r"gloo.*Connection (closed|reset) by peer", error):
        return (
            f"Rank {rank} lost another, which has died. See that one's output, and resume the run."
        )
    return None


def _loopback(hardware: Hardware) -> dict[str, str]:
    """On one machine, keep gloo off the network, and working whatever the host's name is."""
    names = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if hardware.nodes > 1 or not names or "GLOO_SOCKET_IFNAME" in os.environ:
        return {}
    return {"GLOO_SOCKET_IFNAME": names[0]}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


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
