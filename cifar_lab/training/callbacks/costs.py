"""What a run costs in time and memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from cifar_lab.config.plan import Plan
from cifar_lab.models.measures import held_per_image
from cifar_lab.parallel.cluster import RankInfo
from cifar_lab.parallel.ranks import RankGroup
from cifar_lab.training.data_module import ImageDataModule
from cifar_lab.training.module.first_weights import noise_images
from cifar_lab.training.summary import Progress


class Costs(Callback):
    """The clock starts when this is made. Training time leaves out validation and saving.

    Where a new shape is compiled or tuned for, the first step at each resolution counts apart.
    """

    def __init__(
        self, plan: Plan, rank_info: RankInfo, ranks: RankGroup, progress: Progress
    ) -> None:
        self._plan, self._ranks, self._progress = plan, ranks, progress
        self._gpus = plan.hardware.own_gpus(rank_info.local_rank)
        self._origin = time.perf_counter() - plan.hardware.build_seconds - progress.total_seconds
        self._training_since: float | None = None
        self._done, self._resolutions = progress.steps, set[int]()
        self._is_compiling = self._meets_new_shape()
        plan.hardware.accelerator.reset_peak_memory(self._gpus)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        data: ImageDataModule = trainer.datamodule  # type: ignore[attr-defined]
        images = data.laid_out(noise_images(self._plan.config, 4).to(pl_module.device))
        with trainer.precision_plugin.forward_context():
            images = trainer.precision_plugin.convert_input(images)
            held = held_per_image(pl_module.network, images).total
        self._progress.activation_bytes = held * self._plan.micro_batch

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training_since = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (done := batch.place.done_after) is None:
            return
        self._progress.compile_steps += (done - self._done) * self._is_compiling
        self._done = done
        if (compiles_next := self._meets_new_shape()) != self._is_compiling:
            self.count_training_time()
            self._is_compiling = compiles_next

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.count_training_time()
        self._training_since = None

    on_validation_start = on_train_epoch_end
    on_validation_end = on_train_epoch_start

    def count_training_time(self) -> None:
        if self._training_since is not None:
            self._plan.hardware.accelerator.synchronize(self._gpus)  # it lags behind the host
            now = time.perf_counter()
            if self._is_compiling:
                self._progress.compile_seconds += now - self._training_since
            else:
                self._progress.train_seconds += now - self._training_since
            self._training_since = now

    @contextmanager
    def not_training(self) -> Iterator[None]:
        self.count_training_time()
        was_training, self._training_since = self._training_since is not None, None
        yield
        self._training_since = time.perf_counter() if was_training else None

    def measure(self) -> None:
        """Bring the total time and the peak memory up to date. All ranks must call this."""
        progress, gpus = self._progress, self._gpus
        peaks = self._ranks.gather(self._plan.hardware.accelerator.peak_memory(gpus))
        progress.peak_memory_bytes = max(progress.peak_memory_bytes, (max if gpus else sum)(peaks))
        progress.total_seconds = time.perf_counter() - self._origin

    def _meets_new_shape(self) -> bool:
        plan = self._plan
        if self._done >= plan.steps or not (plan.hardware.compile or self._gpus):
            return False
        is_new = (side := plan.resolution(self._done)) not in self._resolutions
        self._resolutions.add(side)
        return is_new
