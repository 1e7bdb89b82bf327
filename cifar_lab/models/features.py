"""The features that any network's head takes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from cifar_lab.errors import CifarLabError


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
