"""Optimizers from their config, with rates and decay by group of parameters."""

from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from cifar_lab.config.schema import OptimizerConfig
from cifar_lab.optim.muon import Muon
from cifar_lab.optim.schedule import Schedule


def build_optimizer(
    network: nn.Module,
    config: OptimizerConfig,
    lr_scale: float = 1.0,
    fused: bool = False,
    muon_dtype: torch.dtype = torch.float32,
) -> Optimizer:
    groups = _parameter_groups(network, config, lr_scale)
    optimizer: Optimizer
    if config.name == "muon":
        optimizer = Muon(
            groups, config.momentum, config.nesterov, config.muon_iterations, muon_dtype
        )
    elif config.name == "sgd":
        optimizer = SGD(groups, momentum=config.momentum, nesterov=config.nesterov, fused=fused)
    else:
        kind = Adam if config.name == "adam" else AdamW
        betas = (config.betas[0], config.betas[1])
        optimizer = kind(groups, betas=betas, eps=config.eps, fused=fused)
    _allocate_state(optimizer)
    optimizer.register_load_state_dict_pre_hook(_keep_own_groups)
    optimizer.register_load_state_dict_post_hook(_match_layouts)
    return optimizer


def apply_schedule(optimizer: Optimizer, schedule: Schedule, step: int) -> None:
    factor, momentum = schedule.factor(step), schedule.momentum(step)
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
        if momentum is not None and "betas" in group:
            group["betas"] = (momentum, group["betas"][1])
        elif momentum is not None and not group.get("orthogonal"):
            group["momentum"] = momentum


def state_copies(config: OptimizerConfig) -> int:
    """How many tensors of each parameter's size the optimizer keeps."""
    return 2 if config.name in ("adam", "adamw") else 1


def _parameter_groups(
    network: nn.Module, config: OptimizerConfig, lr_scale: float
) -> list[dict[str, Any]]:
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    members = {
        "filters": [parameter for parameter in trainable if parameter.ndim > 2],
        "matrices": [parameter for parameter in trainable if parameter.ndim == 2],
        "biases": [parameter for parameter in trainable if parameter.ndim < 2],
    }
    groups = []
    for name, parameters in members.items():
        own = getattr(config, name)
        lr = (own.lr or config.lr) * lr_scale
        decay = config.weight_decay if own.weight_decay is None else own.weight_decay
        group = {"name": name, "params": parameters, "lr": lr, "peak_lr": lr, "weight_decay": decay}
        if name == "filters" and config.name == "muon":
            group |= {"orthogonal": True, "momentum": config.muon_momentum, "nesterov": True}
        if parameters:
            groups.append(group)
    return groups


def _allocate_state(optimizer: Optimizer) -> None:
    """Create the state before the first step.

    Hogwild must share it from the start, and fused SGD would leave its momentum uninitialised
    if the fp16 scaler skipped the first update.
    """
    for group in optimizer.param_groups:
        names = ["exp_avg", "exp_avg_sq"] if "betas" in group else ["momentum_buffer"]
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            state.update({name: torch.zeros_like(parameter) for name in names})
            if "betas" in group:
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else None)


def _keep_own_groups(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint brings state alone: whether to fuse is up to today's hardware."""
    return saved | {"param_groups": optimizer.state_dict()["param_groups"]}


def _match_layouts(optimizer: Optimizer) -> None:
    """Fused kernels walk raw memory, so state saved in another layout would be scrambled."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if name != "step":
                state[name] = torch.empty_like(parameter).copy_(value)
