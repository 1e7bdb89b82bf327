"""Loading an optimizer's state on other hardware, and after its groups have changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cifar_lab.errors import CifarLabError

_UP_TO_THE_HARDWARE = ("fused", "foreach", "capturable")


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


def _keep_own_kernels(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: optimizer.defaults[key] for key in _UP_TO_THE_HARDWARE if key in optimizer.defaults}
    return {**saved, "param_groups": [group | own for group in saved["param_groups"]]}


def _match_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk raw memory, so state saved in another layout would be scrambled."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and value.ndim > 2 and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
