"""The order of an epoch's images, and each process's share of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from cifar_lab.config.plan import Plan
from cifar_lab.data.randomness import random_stream


class MicroBatch(NamedTuple):
    """One micro-batch: the positions `start` to `stop` of an epoch's order."""

    step: int
    start: int
    stop: int
    done_after: int | None
    """On a step's last micro-batch: the steps that all processes have then done together."""
    is_idle: bool = False
    """Whether it is a stand-in for a Hogwild worker that sits this turn out."""


class StepSampler(DistributedSampler[MicroBatch]):
    """One rank's micro-batches, from `first_step` to the end of that step's epoch.

    Ranks divide each step's batch. Hogwild's workers take whole steps in turn instead, and get
    an idle micro-batch when too few steps remain before a pause, so that all reach it together.
    """

    def __init__(self, plan: Plan, rank: int, first_step: int) -> None:
        images = range(plan.train_images)
        super().__init__(images, plan.hardware.processes, rank, seed=plan.config.seed)  # type: ignore[arg-type]
        self.plan = plan
        self.first_step = first_step
        self.set_epoch(first_step // plan.steps_per_epoch)

    @property
    def draw(self) -> int:
        """The epoch whose random numbers this one uses."""
        return 0 if self.plan.config.trainer.overfit_batches else self.epoch

    def order(self) -> np.ndarray:
        """The index of the image at each position of the epoch."""
        return random_stream(self.seed, self.draw, "order").permutation(self.plan.train_images)

    def __iter__(self) -> Iterator[MicroBatch]:
        plan, workers = self.plan, self.plan.hardware.workers
        batch = plan.config.data.batch_size
        micro_batches = plan.config.trainer.accumulate_grad_batches
        size = batch * workers // (self.num_replicas * micro_batches)
        worker, part = (self.rank, 0) if workers > 1 else (0, self.rank)
        done, end = self.first_step, min(plan.steps, (self.epoch + 1) * plan.steps_per_epoch)
        while done < end:
            step, done = done + worker, min(done + workers, plan.next_pause(done))
            for micro in range(micro_batches):
                start = step % plan.steps_per_epoch * batch + (part * micro_batches + micro) * size
                done_after = done if micro == micro_batches - 1 else None
                if step < done:
                    yield MicroBatch(step, start, start + size, done_after)
                else:
                    yield MicroBatch(done - 1, 0, size, done_after, is_idle=True)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def evaluation_parts(indices: np.ndarray, size: int, ranks: int, rank: int) -> list[np.ndarray]:
    """A rank's part of every batch: nothing is padded, and all ranks have as many batches.

    No part is empty, unless there are fewer images than ranks.
    """
    size = max(size, ranks)
    ends = range(size, len(indices) - ranks + 1, size)
    batches = np.split(indices, ends) if len(indices) else []
    return [np.array_split(batch, ranks)[rank] for batch in batches]
