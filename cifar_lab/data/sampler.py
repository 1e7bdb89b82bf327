"""The order of an epoch's images, plain or by hard examples, and each process's share of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler

from cifar_lab.config.plan import Plan
from cifar_lab.data.randomness import random_stream
from cifar_lab.errors import CifarLabError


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


class HardExamples:
    """Images are numbered within the training split. All ranks make the same calls, and agree.

    A pass is chosen from the losses as they stood before it, so no split of its steps changes it.
    """

    def __init__(self, images: int) -> None:
        self.losses = np.full(images, np.inf, np.float32)  # what was never seen counts as hardest
        self.visits = np.zeros(images, np.int32)
        """Before the current pass."""
        self.order = np.zeros(0, np.int64)
        """The images of the current pass."""
        self.first_step = -1
        self._start = 0
        """The current pass's first position in its epoch."""
        self._fresh = torch.zeros(0)
        """The losses of the current pass, as far as this rank has seen them; NaN elsewhere."""

    def start_pass(self, plan: Plan, steps: range, plain: np.ndarray) -> None:
        """`plain` is the epoch's order without any choosing. A resumed pass is left as it is."""
        if steps.start == self.first_step:
            return
        fresh = self._all_fresh(plan)
        if len(fresh) and np.isnan(fresh).all():
            raise CifarLabError(
                "data.hard_examples got no losses. A training_step of your own must call "
                "self.trainer.datamodule.note_logits(batch, logits)."
            )
        seen = ~np.isnan(fresh)
        self.losses[self.order[seen]] = fresh[seen]
        self.visits[self.order] += 1

        batch = plan.config.data.batch_size
        self.first_step, self._start = steps.start, steps.start % plan.steps_per_epoch * batch
        self.order = plain[self._start : self._start + len(steps) * batch]
        if steps.start >= plan.hard_examples_start:
            self.order = self._choose(plan, len(self.order))
        self._fresh = torch.full((len(self.order),), torch.nan)

    def in_epoch(self, plain: np.ndarray) -> np.ndarray:
        """The epoch's order with the current pass in its place."""
        return np.concatenate(
            [plain[: self._start], self.order, plain[self._start + len(self.order) :]]
        )

    def note(self, place: MicroBatch, losses: Tensor) -> None:
        """They stay on their device until the pass ends."""
        self._fresh = self._fresh.to(losses.device)
        self._fresh[place.start - self._start : place.stop - self._start] = losses

    def state_dict(self, plan: Plan) -> dict[str, Any]:
        arrays = {"losses": self.losses, "visits": self.visits, "order": self.order}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        # -1 for NaN, which would make equal checkpoints compare as different.
        fresh = torch.tensor(self._all_fresh(plan)).nan_to_num(-1)
        return tensors | {"fresh": fresh, "first_step": self.first_step, "start": self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses, self.visits, self.order = (
            state[name].numpy().copy() for name in ("losses", "visits", "order")
        )
        self._fresh = state["fresh"].masked_fill(state["fresh"] < 0, torch.nan)
        self.first_step, self._start = state["first_step"], state["start"]

    def _choose(self, plan: Plan, count: int) -> np.ndarray:
        """One image more or less among the hardest leaves the rest of the pass nearly as it was."""
        hardest = round(count * plan.config.data.hard_examples.hardest)
        draws, places = (
            random_stream(plan.config.seed, self.first_step, purpose).permutation(len(self.losses))
            for purpose in ("easy examples", "order of examples")
        )
        by_loss = np.argsort(-self.losses, kind="stable")
        others = by_loss[hardest:]
        chosen = np.concatenate(
            [by_loss[:hardest], others[draws[others].argsort()[: count - hardest]]]
        )
        return chosen[places[chosen].argsort()]

    def _all_fresh(self, plan: Plan) -> np.ndarray:
        own = self._fresh.cpu().numpy()
        everyones = [own] * plan.hardware.processes
        if len(everyones) > 1:
            distributed.all_gather_object(everyones, own)
        return np.fmax.reduce(everyones)
