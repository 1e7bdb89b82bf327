"""Hogwild (Niu and others, 2011): workers update one model in shared memory, without locks."""

import mmap
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from cifar_lab.errors import CifarLabError
from cifar_lab.optim.state import has_modes
from cifar_lab.parallel.ranks import RankGroup

_MEMORY_FOLDER = Path("/dev/shm")


class HogwildStrategy(SingleDeviceStrategy):
    """To Lightning each worker is alone, since it would hold a known group in lockstep."""

    strategy_name = "cpu-multiprocess"

    def __init__(self, ranks: RankGroup, share_optimizer_state: bool) -> None:
        super().__init__("cpu")
        self.ranks, self._share_optimizer_state = ranks, share_optimizer_state
        self.global_rank = self.local_rank = ranks.rank
        self._is_idle = False
        self.turns_between_meetings = 8 if ranks.size > 1 else 1
        """Workers wait for each other only this often, to log and to hear of a signal."""

    @property
    def is_global_zero(self) -> bool:
        return self.ranks.is_first

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.ranks.wait()

    def on_train_start(self) -> None:
        share_tensors(self._shared_tensors(), self.ranks)

    def on_validation_start(self) -> None:
        self.ranks.wait()  # for a model at rest

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._is_idle = not batch.count

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_idle:  # the passes run, so that every hook finds what it expects
            return closure()
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def _shared_tensors(self) -> list[Tensor]:
        module = cast(LightningModule, self.lightning_module)
        tensors = [*module.parameters(), *module.buffers()]
        for optimizer in self.optimizers if self._share_optimizer_state else ():
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                tensors += [value for _, value in sorted(optimizer.state[parameter].items())]
        return tensors


def check_shareable(optimizer: Optimizer) -> None:
    if has_modes(optimizer):
        raise CifarLabError(
            f"The eval() of {type(optimizer).__name__} changes the weights, which Hogwild's "
            "workers share. Use trainer.strategy=ddp."
        )


def share_tensors(tensors: Sequence[Tensor], ranks: RankGroup) -> None:
    """Rebind each tensor, in place, to memory that all members map, with the leader's values."""
    needed = sum(tensor.nbytes + 4096 for tensor in tensors)
    folder = ranks.gather(_make_folder(needed) if ranks.is_first else "")[0]
    try:
        if ranks.is_first:
            _map(tensors, folder, fill=True)
        ranks.wait()
        if not ranks.is_first:
            _map(tensors, folder, fill=False)
        ranks.wait()
    finally:
        if ranks.is_first:  # the mappings outlive the names, and vanish with the last worker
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
            flat = _memory(Path(folder, str(index)), tensor)
            shared = flat.as_strided(tensor.shape, torch.empty_like(tensor).stride())
            tensor.data = shared.copy_(tensor.data) if fill else shared


def _memory(path: Path, like: Tensor) -> Tensor:
    if sys.platform == "win32":  # it cannot delete a file that is mapped, but it can name memory
        return torch.frombuffer(mmap.mmap(-1, like.nbytes, path.as_posix()), dtype=like.dtype)
    return torch.from_file(str(path), shared=True, size=like.numel(), dtype=like.dtype)
