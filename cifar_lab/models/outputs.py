"""What networks return: logits alone, or logits among other things."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cifar_lab.errors import CifarLabError


def logits_of(output: Any) -> Any:
    """The output's `logits`, or the first of several; else the output, for the caller to check."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    if hasattr(output, "logits"):
        return output.logits
    return output[0] if isinstance(output, tuple | list) and output else output


def check_logits(logits: Tensor, source: str) -> None:
    """Refuse probabilities, of which the loss and the scores would take the softmax again."""
    last = logits.grad_fn.name() if logits.grad_fn else ""
    ending = next((name for name in ("Softmax", "Sigmoid") if last.startswith(name)), None)
    if not ending and logits.is_cpu and logits.shape[-1] > 1:  # no GPU is made to wait
        add_up = (logits.detach().float().sum(-1) - 1).abs() < 1e-5
        ending = "Softmax" if add_up.all() and (logits >= 0).all() else None
    if ending:
        raise CifarLabError(
            f"{source} returns probabilities, and must return logits. "
            f"Remove the {ending.lower()} at its end."
        )


def concatenate(outputs: Sequence[Any]) -> Any:
    """The output for a batch, from those for its equal parts. Single numbers are averaged."""
    return pytree.tree_map(_joined, *outputs)


def _joined(*parts: Any) -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(parts) if first.ndim else torch.stack(parts).mean()
    if hasattr(first, "logits"):  # an object of the user's own class
        first = copy.copy(first)
        vars(first).update(concatenate([vars(part) for part in parts]))
    return first


def features_before_head(network: nn.Module, classes: int, forward: Callable[[], Any]) -> Tensor:
    """The head is the last layer to run that has an output for each class.

    Features that still have a height and a width are averaged over those.
    """
    inputs: list[Tensor] = []

    def note(_layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs[:] = [*args, *kwargs.values()][:1]

    with ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes:
                stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        forward()
    if not inputs or inputs[0].ndim not in (2, 4):
        raise CifarLabError(
            f"The network has no head to take features from. End it with an nn.Linear of {classes} "
            "outputs."
        )
    return inputs[0].mean((2, 3)) if inputs[0].ndim == 4 else inputs[0]
