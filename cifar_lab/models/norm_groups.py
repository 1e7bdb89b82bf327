"""BatchNorm over groups of a fixed size (Hoffer and others' ghost batches), for any network.

Each group is a forward pass of its own, from the buffers that the step began with. The buffers then
move once, by the mean of what the groups would have done to them. So no split of a step changes
either the statistics or their running averages.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cifar_lab.errors import CifarLabError
from cifar_lab.models.outputs import concatenate
from cifar_lab.models.surgery import has_statistics

Forward = Callable[[Tensor], Any]


class NormGroups:
    def __init__(self, size: int) -> None:
        self.size = size
        self._changes: list[list[Tensor]] = []
        """For each group of this step, its change to each buffer. dp's threads add to it."""

    def start_step(self) -> None:
        self._changes.clear()

    def run(self, network: nn.Module, images: Tensor) -> Any:
        norms, groups = _norms(network), images.split(self.size)
        # The CPU kernels' layers can divide a batch themselves, which saves the others' calls.
        # That takes a network whose every layer has the images in their order, as ours have.
        is_ours = type(network).__module__.startswith(__package__)
        if (
            not (is_ours and all(hasattr(norm, "groups") for norm in norms))
            or len(images) % self.size
        ):
            return concatenate([self._run_group(norms, network, group) for group in groups])
        try:
            for norm in norms:
                vars(norm)["groups"] = len(groups)
            return self._run_group(norms, network, images)
        finally:
            for norm in norms:
                del vars(norm)["groups"]

    def finish_step(self, network: nn.Module, mean_of_ranks: Callable[[Tensor], Tensor]) -> None:
        buffers = _buffers(_norms(network))
        if not (buffers and self._changes):
            return
        by_group = [_flat(changes).to(buffers[0].device) for changes in self._changes]
        mean = mean_of_ranks(torch.stack(by_group).mean(0))
        for buffer, change in zip(buffers, mean.split([b.numel() for b in buffers]), strict=True):
            change = change if buffer.is_floating_point() else change.round()  # a count of batches
            buffer.add_(change.view(buffer.shape).to(buffer.dtype))
        self._changes.clear()

    def _run_group(self, norms: list[nn.Module], forward: Forward, images: Tensor) -> Any:
        before = [buffer.clone() for buffer in _buffers(norms)]
        output = forward(images)
        # A pass in eval mode, such as an attack's, must not water down the mean of the others.
        if any(norm.training for norm in norms) and (after := _buffers(norms)):
            self._changes.append(list(torch._foreach_sub(after, before)))
            torch._foreach_copy_(after, before)
        return output


class Bypasses:
    """Refuses a step in which a subclass trains the network's BatchNorm outside the groups."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._is_grouped, self._was_grouped = network, False, False
        # Groups leave the counts as they were, so these show a call of any part of the network.
        self._counts = self._count()
        # A function, unlike a bound method, goes with a copy of the network and watches that too.
        self._hook = network.register_forward_pre_hook(lambda called, _: self._check(called))

    @contextmanager
    def grouped(self) -> Iterator[None]:
        self._is_grouped = self._was_grouped = True
        try:
            yield
        finally:
            self._is_grouped = False

    def finish(self) -> None:
        self._hook.remove()
        if not self._was_grouped or self._count() != self._counts:
            self._check(self._network)

    def _count(self) -> int:
        counts = (getattr(norm, "num_batches_tracked", None) for norm in _norms(self._network))
        return int(sum(count for count in counts if count is not None))

    def _check(self, network: nn.Module) -> None:
        if not self._is_grouped and any(norm.training for norm in _norms(network)):
            raise CifarLabError(
                "model.norm_batch has no effect where the module calls self.network, or a part or "
                "a copy of it. Call super().forward(images) instead, or drop the setting."
            )


def in_groups(norm: nn.Module, forward: Forward, images: Tensor, count: int) -> Tensor:
    """One call of one layer, in this many groups."""
    groups = NormGroups(len(images) // count)
    output = torch.cat([groups._run_group([norm], forward, own) for own in images.chunk(count)])
    groups.finish_step(norm, lambda mean: mean)
    return output


class InGroups(nn.Module):
    """A module, so that dp can put a copy on each device."""

    def __init__(self, network: nn.Module, groups: NormGroups) -> None:
        super().__init__()
        self.network, self.groups = network, groups

    def forward(self, images: Tensor) -> Any:
        return self.groups.run(self.network, images)


def _norms(network: nn.Module) -> list[nn.Module]:
    return list(filter(has_statistics, network.modules()))


def _buffers(norms: list[nn.Module]) -> list[Tensor]:
    # Through .data: putting them back must not count as a change to a tensor saved for backward.
    return [buffer.data for norm in norms for buffer in norm.buffers(recurse=False)]


def _flat(tensors: list[Tensor]) -> Tensor:
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    return flat if flat.dtype == torch.float64 else flat.float()
