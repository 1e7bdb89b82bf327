"""Choosing the images of each pass by their latest loss, which training gives for free."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from cifar_lab.config.plan import Plan
from cifar_lab.data.sampler import MicroBatch, random_stream
from cifar_lab.errors import CifarLabError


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
