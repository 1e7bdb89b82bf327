"""How each training image has fared: for choosing hard examples, and for `data.record_examples`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from cifar_lab.config.plan import Plan
from cifar_lab.data.randomness import random_stream
from cifar_lab.data.sampler import MicroBatch
from cifar_lab.errors import CifarLabError

UNSEEN = -1
"""In place of NaN, which would make equal checkpoints compare as different."""


def asking_for_logits(plan: Plan) -> str | None:
    """The setting for which the run keeps a log, if it does."""
    if plan.passes_per_epoch > 1:
        return "data.hard_examples"
    return "data.record_examples" if plan.config.data.record_examples else None


def lack_of_logits(plan: Plan) -> CifarLabError:
    return CifarLabError(
        f"{asking_for_logits(plan)} got no logits. Return them from compute_step, or in a "
        "training_step of your own call self.trainer.datamodule.note_logits(batch, logits)."
    )


class ExampleLog:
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
        self.epochs: list[dict[str, Tensor]] = []
        """With `data.record_examples`: each image's `loss` and `correct` at its last visit."""
        self._start = 0
        """The current pass's first position in its epoch."""
        self._fresh = torch.zeros(0, 2)
        """The loss and correctness at each position of the pass, where this rank has seen it."""

    def start_pass(self, plan: Plan, steps: range, plain: np.ndarray) -> None:
        """`plain` is the epoch's order without any choosing. A resumed pass is left as it is."""
        if steps.start == self.first_step:
            return
        fresh = self.exchange(plan)
        seen = fresh != UNSEEN
        if len(fresh) and not seen.any():
            raise lack_of_logits(plan)
        self.losses[self.order[seen]] = fresh[seen]
        self.visits[self.order] += 1

        batch = plan.config.data.batch_size
        self.first_step, self._start = steps.start, steps.start % plan.steps_per_epoch * batch
        self.order = plain[self._start : self._start + len(steps) * batch]
        if plan.passes_per_epoch > 1 and steps.start >= plan.hard_examples_start:
            self.order = self._choose(plan, len(self.order))
        self._fresh = torch.full((len(self.order), 2), UNSEEN, dtype=torch.float32)

    def in_epoch(self, plain: np.ndarray) -> np.ndarray:
        """The epoch's order with the current pass in its place."""
        return np.concatenate(
            [plain[: self._start], self.order, plain[self._start + len(self.order) :]]
        )

    def note(self, place: MicroBatch, losses: Tensor, correct: Tensor) -> None:
        """They stay on their device until the pass ends."""
        self._fresh = self._fresh.to(losses.device)
        positions = slice(place.start - self._start, place.stop - self._start)
        self._fresh[positions] = torch.stack([losses, correct], 1)

    def exchange(self, plan: Plan) -> np.ndarray:
        """Return all ranks' losses of the current pass, and bring `epochs` up to date."""
        own = self._fresh.cpu().nan_to_num(UNSEEN).numpy()
        everyones = [own] * plan.hardware.processes
        if len(everyones) > 1:
            distributed.all_gather_object(everyones, own)
        losses, correct = np.maximum.reduce(everyones).T
        if plan.config.data.record_examples and (new := correct != UNSEEN).any():
            while len(self.epochs) <= self.first_step // plan.steps_per_epoch:
                blank = torch.full((len(self.losses),), UNSEEN, dtype=torch.int8)
                self.epochs.append({"loss": blank.float(), "correct": blank})
            for name, values in (("loss", losses), ("correct", correct)):
                self.epochs[-1][name].numpy()[self.order[new]] = values[new]
        return losses

    def state_dict(self, plan: Plan) -> dict[str, Any]:
        fresh = self.exchange(plan)
        arrays = {"losses": self.losses, "visits": self.visits, "order": self.order, "fresh": fresh}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        recorded = {"epochs": self.epochs} if self.epochs else {}
        return tensors | recorded | {"first_step": self.first_step, "start": self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses, self.visits, self.order = (
            state[name].numpy().copy() for name in ("losses", "visits", "order")
        )
        self.epochs = [{k: v.clone() for k, v in each.items()} for each in state.get("epochs", ())]
        # The correctness so far is in `epochs` already.
        self._fresh = torch.stack([state["fresh"], torch.full_like(state["fresh"], UNSEEN)], 1)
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
