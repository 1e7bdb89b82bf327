"""Optimizers from their config, with learning rates and decay by group of parameters."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cifar_lab.config.schema.optim import (
    GroupConfig,
    LearningRates,
    OptimizerConfig,
    OwnOptimizerConfig,
)
from cifar_lab.config.targets.instantiate import build
from cifar_lab.errors import CifarLabError

Group = dict[str, Any]
_GROUPS = ("filters", "matrices", "biases")


@dataclass(frozen=True)
class BuiltIn:
    target: str
    arguments: Callable[[OptimizerConfig], dict[str, Any]]
    state: tuple[str, ...]
    """The tensors that it keeps of each parameter's size."""
    filters: Callable[[OptimizerConfig], Group] = lambda _: {}
    """What the group of filters has apart from the others."""


def _momentum(config: OptimizerConfig) -> dict[str, Any]:
    return {"momentum": config.momentum, "nesterov": config.nesterov}


def _moments(config: OptimizerConfig) -> dict[str, Any]:
    return {"betas": config.betas, "eps": config.eps}


BUILT_IN = {
    "sgd": BuiltIn("torch.optim.SGD", _momentum, ("momentum_buffer",)),
    "adam": BuiltIn("torch.optim.Adam", _moments, ("exp_avg", "exp_avg_sq")),
    "adamw": BuiltIn("torch.optim.AdamW", _moments, ("exp_avg", "exp_avg_sq")),
    "muon": BuiltIn(
        "cifar_lab.optim.muon.Muon",
        lambda config: _momentum(config) | {"iterations": config.muon_iterations},
        ("momentum_buffer",),
        lambda config: {"orthogonal": True, "momentum": config.muon_momentum, "nesterov": True},
    ),
}


def build_optimizer(
    parameters: Iterable[nn.Parameter],
    config: OptimizerConfig | OwnOptimizerConfig,
    lr_scale: float = 1.0,
    fused: bool = False,
    may_fuse: bool = True,
    compute_dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """`fused` is the user's wish, and `may_fuse` whether the Trainer allows it."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if isinstance(config, OwnOptimizerConfig):
        return _build_own(config, trainable, lr_scale)
    groups, rates = _parameter_groups(trainable, config, lr_scale), _rates(config, lr_scale)
    choice = BUILT_IN[config.name]
    for group in groups:
        group.update(choice.filters(config) if group["name"] == "filters" else {})
    node = {"_target_": choice.target, **choice.arguments(config)}
    offers = rates | {"fused": fused and may_fuse, "compute_dtype": compute_dtype}
    optimizer: Optimizer = build(node, "optimizer", offers, subject=("params", groups))
    optimizer.defaults.setdefault("lr", rates["lr"])  # for groups that are added later
    _allocate_state(optimizer, choice)
    return optimizer


def state_copies(config: OptimizerConfig | OwnOptimizerConfig) -> int | None:
    """How many tensors of each parameter's size the optimizer keeps, where that is known."""
    return len(BUILT_IN[config.name].state) if isinstance(config, OptimizerConfig) else None


def _build_own(
    config: OwnOptimizerConfig, trainable: list[nn.Parameter], lr_scale: float
) -> Optimizer:
    # A rate that the optimizer chooses itself can be scaled only once it is built.
    before, after = (lr_scale, 1.0) if config.lr else (1.0, lr_scale)
    groups, rates = _parameter_groups(trainable, config, before), _rates(config, before)
    if all(getattr(config, name) == GroupConfig() for name in _GROUPS):
        # Some optimizers, such as LBFGS, take one group alone.
        groups = [{"params": [p for group in groups for p in group["params"]], **rates}]
    decays = any(group.get("weight_decay") for group in groups)
    keywords = {name: value for name, value in rates.items() if value}
    optimizer = build(
        config.node, "optimizer", rates, subject=("params", groups), keywords=keywords
    )
    if not isinstance(optimizer, Optimizer):
        raise CifarLabError(f"optimizer._target_={config.target} must make a torch optimizer.")
    if decays and "weight_decay" not in optimizer.defaults:
        raise CifarLabError(f"{config.target} has no weight decay. Set optimizer.weight_decay=0.")
    for group in optimizer.param_groups:
        if group.get("lr") is None:
            raise CifarLabError(f"{config.target} has no rate of its own. Set optimizer.lr.")
        group["lr"] = group["lr"] * after
    return optimizer


def _parameter_groups(
    trainable: list[nn.Parameter], config: OptimizerConfig | OwnOptimizerConfig, lr_scale: float
) -> list[Group]:
    groups = []
    for name in _GROUPS:
        if members := [parameter for parameter in trainable if _group_of(parameter) == name]:
            rates = _rates(config, lr_scale) | _rates(getattr(config, name), lr_scale)
            groups.append({"name": name, "params": members, **rates})
    return groups


def _rates(config: LearningRates | GroupConfig, lr_scale: float) -> dict[str, float]:
    """Those that are set."""
    rates = {"lr": config.lr and config.lr * lr_scale, "weight_decay": config.weight_decay}
    return {name: value for name, value in rates.items() if value is not None}


def _group_of(parameter: nn.Parameter) -> str:
    return "filters" if parameter.ndim > 2 else "matrices" if parameter.ndim == 2 else "biases"


def _allocate_state(optimizer: Optimizer, choice: BuiltIn) -> None:
    """Create the state before the first step.

    Hogwild must share it from the start, and fused SGD would leave its momentum uninitialised
    if the fp16 scaler skipped the first update. Other optimizers may need an empty state to start.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            state.update({name: torch.zeros_like(parameter) for name in choice.state})
            if "betas" in group:
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else None)
