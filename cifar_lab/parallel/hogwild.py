"""Hogwild (Niu and others, 2011): workers update one model in shared memory, without locks."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.team import Team

_MEMORY_FOLDER = Path("/dev/shm")


class HogwildStrategy(SingleDeviceStrategy):
    """To Lightning each worker is alone, since it would hold a known group in lockstep."""

    strategy_name = "cpu-multiprocess"

    def __init__(self, team: Team, share_optimizer_state: bool) -> None:
        super().__init__("cpu")
        self._team, self._share_optimizer_state = team, share_optimizer_state
        self.global_rank = self.local_rank = team.rank

    @property
    def is_global_zero(self) -> bool:
        return self._team.leads

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._team.wait()

    def share(self, trainer: Trainer) -> None:
        """Call this once the checkpoint, if any, has been restored."""
        tensors = [*trainer.lightning_module.parameters(), *trainer.lightning_module.buffers()]
        if self._share_optimizer_state:
            (optimizer,) = trainer.optimizers
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    tensors += [value for _, value in sorted(optimizer.state[parameter].items())]
        share_tensors(tensors, self._team)


def share_tensors(tensors: Sequence[Tensor], team: Team) -> None:
    """Rebind each tensor, in place, to memory that all members map, with the leader's values."""
    needed = sum(tensor.nbytes + 4096 for tensor in tensors)
    folder = team.gather(_make_folder(needed) if team.leads else "")[0]
    try:
        if team.leads:
            _map(tensors, folder, fill=True)
        team.wait()
        if not team.leads:
            _map(tensors, folder, fill=False)
        team.wait()
    finally:
        if team.leads:  # the mappings outlive the names, and vanish with the last worker
            shutil.rmtree(folder)


def _make_folder(needed: int) -> str:
    for parent in (_MEMORY_FOLDER, Path(tempfile.gettempdir())):
        if parent.is_dir() and shutil.disk_usage(parent).free > needed:
            return tempfile.mkdtemp(prefix="cifar_lab-", dir=parent)
    raise CifarLabError(
        f"Sharing the model needs {needed:,} free bytes in {_MEMORY_FOLDER} or in $TMPDIR."
    )


def _map(tensors: Sequence[Tensor], folder: str, fill: bool) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            path = str(Path(folder, str(index)))
            flat = torch.from_file(path, shared=True, size=tensor.numel(), dtype=tensor.dtype)
            shared = flat.as_strided(tensor.shape, torch.empty_like(tensor).stride())
            tensor.data = shared.copy_(tensor.data) if fill else shared
