"""Lightning's DDP, for ranks that have already been started and have already met."""

from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from cifar_lab.parallel.cluster import Seat


class SeatEnvironment(LightningEnvironment):
    """Keeps Lightning from reading a place of its own out of the environment's variables."""

    def __init__(self, seat: Seat, devices: int) -> None:
        super().__init__()
        self._seat, self._devices = seat, devices

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._seat.local_rank

    def node_rank(self) -> int:
        return self._seat.rank // self._devices

    def global_rank(self) -> int:
        return self._seat.rank

    def teardown(self) -> None:
        """The variables are the launcher's, and stay."""


class StartedDDPStrategy(DDPStrategy):
    def _configure_launcher(self) -> None:
        """No launcher: even an idle one would change the number of threads."""

    def configure_ddp(self) -> None:
        super().configure_ddp()
        on_cpu = self.root_device.type == "cpu"
        if on_cpu and self.world_size > 2 and isinstance(self.model, DistributedDataParallel):
            self.model.register_comm_hook(None, _mean_in_rank_order)


def _mean_in_rank_order(
    _state: Any, bucket: distributed.GradBucket
) -> torch.futures.Future[Tensor]:
    """Add the gradients in a fixed order.

    A ring's order depends on the buckets, which DDP rearranges after a process's first step, so
    a resumed run would round differently. Two ranks need no help, as a + b is b + a.
    """
    own = bucket.buffer().div_(distributed.get_world_size())
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]

    def add(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()
        return own.copy_(sum(parts[1:], parts[0]))

    return distributed.all_gather(parts, own, async_op=True).get_future().then(add)
