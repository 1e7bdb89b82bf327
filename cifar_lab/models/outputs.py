"""What networks return: logits alone, or logits among other things."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


def logits_of(output: Any) -> Any:
    """The output's `logits`, or the first of several; else the output, for the caller to check."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    if hasattr(output, "logits"):
        return output.logits
    return output[0] if isinstance(output, tuple | list) and output else output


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
