"""Lightning's DDP, for ranks that have already been started and have already met."""

from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cifar_lab.parallel.cluster import RankInfo
from cifar_lab.parallel.ranks import RankGroup


class RankEnvironment(LightningEnvironment):
    """Keeps Lightning from reading a place of its own out of the environment's variables."""

    def __init__(self, rank_info: RankInfo, devices: int) -> None:
        super().__init__()
        self._rank_info, self._devices = rank_info, devices

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank_info.local_rank

    def node_rank(self) -> int:
        return self._rank_info.rank // self._devices

    def global_rank(self) -> int:
        return self._rank_info.rank

    def teardown(self) -> None:
        """The variables are the launcher's, and stay."""


class StartedDDPStrategy(DDPStrategy):
    def __init__(self, ranks: RankGroup, find_unused_parameters: bool) -> None:
        super().__init__()
        self.ranks, self._finds_unused = ranks, find_unused_parameters
        self._trainable: list[bool] = []
        self._parameters: list[Tensor] = []

    @property
    def launcher(self) -> None:
        """None: even an idle one would change the number of threads."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        """Not on Lightning's side stream, which is for CUDA graphs and makes backward wait."""
        devices = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, devices, find_unused_parameters=self._finds_unused)

    def configure_ddp(self) -> None:
        super().configure_ddp()
        if isinstance(self.model, DistributedDataParallel):
            self._parameters = list(self.model.parameters())
            self._trainable = [parameter.requires_grad for parameter in self._parameters]
            if self.root_device.type == "cpu" and self.world_size > 2:
                self.model.register_comm_hook(None, _mean_in_rank_order)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """DDP exchanges only what trained when it was built, so unfreezing must build it again."""
        changed = self._trainable != [parameter.requires_grad for parameter in self._parameters]
        if changed and isinstance(self.model, DistributedDataParallel):
            self.model._remove_autograd_hooks()
            self.model = self.model.module
            self.configure_ddp()

    def on_validation_start(self) -> None:
        """Score the statistics that get saved, which are the first rank's."""
        for buffer in self.lightning_module.buffers() if self.lightning_module else ():
            distributed.broadcast(buffer, src=0)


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
