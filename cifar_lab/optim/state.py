"""An optimizer's state: loading it on other hardware or with added groups, and its two modes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cifar_lab.errors import CifarLabError

_UP_TO_THE_HARDWARE = ("fused", "foreach", "capturable")
_KEPT = "weights_in_training"


def load_across_hardware(optimizer: Optimizer) -> None:
    """Let `load_state_dict` take state that was saved with other kernels and memory formats."""
    if not hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
        return  # a wrapper such as Lookahead, which never calls Optimizer.__init__
    optimizer.register_load_state_dict_pre_hook(_keep_own_kernels)
    optimizer.register_load_state_dict_post_hook(_match_layouts)


def group_members(optimizer: Optimizer, module: nn.Module) -> list[list[str | None]]:
    """Each group's parameters by name; None for one that is not the module's."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    return [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]


def add_saved_groups(
    optimizer: Optimizer, module: nn.Module, members: list[list[str | None]]
) -> None:
    """Bring back the groups that callbacks had added, and have not added again."""
    parameters = dict(module.named_parameters())
    for names in members[len(optimizer.param_groups) :]:
        if None in names:
            raise CifarLabError(
                "The run had a group of parameters from outside its module. Resume it with the "
                "callback that adds them, at the start of training."
            )
        optimizer.add_param_group({"params": [parameters[str(name)] for name in names]})


def has_modes(optimizer: Optimizer) -> bool:
    """Whether it trains one set of weights and offers another for scoring, as schedulefree's do."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


def to_scoring(optimizers: Iterable[Any]) -> list[Optimizer]:
    """Call `eval()`, and return the optimizers that were still training.

    The way there and back rounds, so the optimizer's state keeps the weights for `to_training`.
    Neither validation nor a checkpoint then changes what is learned.
    """
    training = [each for each in filter(has_modes, optimizers) if not _with_kept_weights(each)]
    for optimizer in training:
        optimizer.train()  # in case the user's own hook has called eval()
        kept = {p: p.detach().clone() for group in optimizer.param_groups for p in group["params"]}
        optimizer.eval()
        for parameter, weights in kept.items():
            optimizer.state[parameter][_KEPT] = weights
    return training


def to_training(optimizers: Iterable[Any]) -> None:
    for optimizer in cast(Iterator[Any], filter(has_modes, optimizers)):
        kept = {p: optimizer.state[p].pop(_KEPT) for p in _with_kept_weights(optimizer)}
        optimizer.train()
        for parameter, weights in kept.items():
            parameter.data.copy_(weights)


@contextmanager
def scoring_weights(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    switched = to_scoring(optimizers)
    try:
        yield
    finally:
        to_training(switched)


def _with_kept_weights(optimizer: Optimizer) -> list[Tensor]:
    return [p for p, state in optimizer.state.items() if torch.is_tensor(p) and _KEPT in state]


def _keep_own_kernels(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: optimizer.defaults[key] for key in _UP_TO_THE_HARDWARE if key in optimizer.defaults}
    return {**saved, "param_groups": [group | own for group in saved["param_groups"]]}


def _match_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk raw memory, so state saved in another layout would be scrambled."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and value.ndim > 2 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
