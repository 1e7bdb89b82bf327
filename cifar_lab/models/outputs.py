"""What networks return: logits alone, or logits among other things."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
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
