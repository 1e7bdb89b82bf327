"""Optimizers from their config, with learning rates and decay by group of parameters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cifar_lab.config.build import build
from cifar_lab.config.schema.optim import GroupConfig, OptimizerConfig, OwnOptimizerConfig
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
    groups = _parameter_groups([p for p in parameters if p.requires_grad], config, lr_scale)
    rates = {"lr": config.lr * lr_scale, "weight_decay": config.weight_decay}
    if isinstance(config, OwnOptimizerConfig):
        return _build_own(config, groups, rates)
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
    config: OwnOptimizerConfig, groups: list[Group], rates: Mapping[str, float]
) -> Optimizer:
    if all(getattr(config, name) == GroupConfig() for name in _GROUPS):
        # Some optimizers, such as LBFGS, take one group alone.
        groups = [{"params": [p for group in groups for p in group["params"]], **rates}]
    decays = any(group["weight_decay"] for group in groups)
    keywords = {name: value for name, value in rates.items() if value}
    optimizer = build(
        config.node, "optimizer", rates, subject=("params", groups), keywords=keywords
    )
    if not isinstance(optimizer, Optimizer):
        raise CifarLabError(f"optimizer._target_={config.target} must make a torch optimizer.")
    if decays and "weight_decay" not in optimizer.defaults:
        raise CifarLabError(f"{config.target} has no weight decay. Set optimizer.weight_decay=0.")
    return optimizer


def _parameter_groups(
    trainable: list[nn.Parameter], config: OptimizerConfig | OwnOptimizerConfig, lr_scale: float
) -> list[Group]:
    groups = []
    for name in _GROUPS:
        own: GroupConfig = getattr(config, name)
        members = [parameter for parameter in trainable if _group_of(parameter) == name]
        lr = (own.lr or config.lr) * lr_scale
        decay = config.weight_decay if own.weight_decay is None else own.weight_decay
        if members:
            groups.append({"name": name, "params": members, "lr": lr, "weight_decay": decay})
    return groups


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
