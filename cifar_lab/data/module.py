"""The LightningDataModule: all images as uint8 on the training device, and no loader workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from cifar_lab.config.plan import Plan
from cifar_lab.data.augment import AugmentedEpoch, Examples
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.preparation import Normalization, Normalize, split_validation
from cifar_lab.data.sampler import Share, StepSampler

Batch = TypeVar("Batch")


class TrainBatch(NamedTuple):
    share: Share
    examples: Examples | None
    """None when a Hogwild worker sits a turn out."""


class EvalBatch(NamedTuple):
    split: str
    positions: Tensor
    """Where the images stand in their split. A rank's part of the last batch may be empty."""
    images: Tensor


@dataclass(frozen=True)
class Batches(Generic[Batch]):
    """A lazy loader with a length, which keeps Lightning from fetching ahead."""

    length: int
    generate: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return self.generate()


class ImageDataModule(LightningDataModule):
    def __init__(
        self,
        dataset: Dataset,
        normalization: Normalization,
        plan: Plan,
        device: torch.device,
        rank: int = 0,
        first_step: int = 0,
    ) -> None:
        super().__init__()
        self.plan, self.rank, self.first_step = plan, rank, first_step
        self.normalize = Normalize(normalization).to(device)
        self.images = torch.from_numpy(dataset.train.images).to(device)
        self.labels = torch.from_numpy(dataset.train.labels).to(device)
        self.train_indices, held_out = split_validation(dataset.train.labels, plan.val_images)
        val, test = held_out[: plan.scored_val_images], slice(plan.scored_test_images)
        self.eval_images = {
            "val": self.images[val],
            "test": torch.from_numpy(dataset.test.images[test]).to(device),
        }
        self.eval_labels = {
            "val": torch.from_numpy(dataset.train.labels[val]),
            "test": torch.from_numpy(dataset.test.labels[test]),
        }

    def sample(self, count: int) -> Tensor:
        """The first training images, normalised and not augmented."""
        return self._as_input(self.images[self.train_indices[:count]])

    def train_dataloader(self) -> Batches[TrainBatch]:
        """The rest of the current epoch. The Trainer asks again for every epoch."""
        epoch = self.trainer.current_epoch if self.trainer else 0
        first_step = max(self.first_step, epoch * self.plan.steps_per_epoch)
        sampler = StepSampler(self.plan, self.rank, first_step)
        return Batches(len(sampler), partial(self._train_batches, sampler))

    def val_dataloader(self) -> Batches[EvalBatch]:
        with_curve = self.plan.config.evaluation.test_curve
        return self._eval_batches(["val", "test"] if with_curve else ["val"])

    def test_dataloader(self) -> Batches[EvalBatch]:
        return self._eval_batches(["test"])

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return batch  # it was made there

    def _train_batches(self, sampler: StepSampler) -> Iterator[TrainBatch]:
        config, order = self.plan.config, self.train_indices[sampler.order()]
        epoch = AugmentedEpoch(
            self.images, self.labels, self.normalize, config.data, order, config.seed, sampler.epoch
        )
        for share in sampler:
            if share.is_idle:
                yield TrainBatch(share, None)
            else:
                examples = epoch.examples(share.start, share.stop, self.plan.resolution(share.step))
                yield TrainBatch(share, examples._replace(images=self._laid_out(examples.images)))

    def _eval_batches(self, splits: list[str]) -> Batches[EvalBatch]:
        """Every rank takes a part of every batch: nothing is padded, and the counts are equal."""
        size, ranks = self.plan.config.evaluation.batch_size, self.plan.hardware.processes
        parts = [
            (split, batch.tensor_split(ranks)[self.rank])
            for split in splits
            for batch in torch.arange(len(self.eval_labels[split])).split(size)
            if len(batch)
        ]

        def generate() -> Iterator[EvalBatch]:
            for split, positions in parts:
                yield EvalBatch(
                    split, positions, self._as_input(self.eval_images[split][positions])
                )

        return Batches(len(parts), generate)

    def _as_input(self, stored: Tensor) -> Tensor:
        return self._laid_out(self.normalize(stored.permute(0, 3, 1, 2)))

    def _laid_out(self, images: Tensor) -> Tensor:
        channels_last = self.plan.config.trainer.channels_last
        return images.contiguous(
            memory_format=torch.channels_last if channels_last else torch.contiguous_format
        )
