"""The logits of one validation or test, from all batches and ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, zip_longest

import numpy as np
import torch
from torch import Tensor

from cifar_lab.data.batch import Batch
from cifar_lab.models.outputs import check_logits
from cifar_lab.parallel.ranks import RankGroup
from cifar_lab.runs.predictions import Predictions
from cifar_lab.runs.scoring import Metrics, batch_logits, scores_of

_Part = tuple[Tensor | None, ...]
"""Logits, labels, indices, and logits with test-time augmentation."""


class Evaluation:
    def __init__(self) -> None:
        self._parts: dict[str, list[_Part]] = defaultdict(list)

    @property
    def is_empty(self) -> bool:
        return not self._parts

    def add(
        self,
        split: str,
        network: Callable[[Tensor], Tensor],
        batch: Batch,
        views: str = "none",
        margin: float = 0.0,
    ) -> None:
        """Everything stays on its device until the end."""
        part: _Part = ()
        if len(batch.labels):  # a rank has none when there are more ranks than images
            plain, augmented = batch_logits(network, batch.images, views, margin)
            part = (plain, batch.labels, batch.indices, augmented)
        self._parts[split].append(part)

    def gather(self, ranks: RankGroup) -> dict[str, Predictions]:
        """Ranks hold consecutive parts of each batch, so taking them in turn restores the order."""
        own = {
            split: [
                [None if t is None else t.detach().cpu().numpy() for t in part] for part in parts
            ]
            for split, parts in self._parts.items()
        }
        self._parts.clear()
        everyone = ranks.gather(own)
        gathered = {}
        for split in everyone[0]:
            in_order = chain.from_iterable(zip_longest(*(rank.get(split, ()) for rank in everyone)))
            logits, labels, indices, augmented = zip(*filter(None, in_order), strict=True)
            count = sum(map(len, labels))
            gathered[split] = Predictions(
                np.concatenate(logits),
                np.concatenate(labels),
                np.arange(count) if indices[0] is None else np.concatenate(indices),
                tuple(map(str, range(logits[0].shape[1]))),
                None if augmented[0] is None else np.concatenate(augmented),
            )
            check_logits(torch.from_numpy(gathered[split].logits), "The model")
        return gathered


@torch.no_grad()
def score(
    network: Callable[[Tensor], Tensor],
    batches: Iterable[Batch],
    metrics: Metrics,
    ranks: RankGroup,
) -> dict[str, float]:
    """What validation and the test do in Lightning's loops, for batches outside of those."""
    evaluation = Evaluation()
    for batch in batches:
        evaluation.add("", network, batch)
    return scores_of(evaluation.gather(ranks)[""], metrics)
