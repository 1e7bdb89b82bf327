"""Whether what is loaded is what was trained. Only the logits tell: `repr` shows no hook."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cifar_lab import console
from cifar_lab.config.plan import Plan
from cifar_lab.config.schema import CLASSIFIER, Config
from cifar_lab.config.settings import parse_config
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.masks import match_masks
from cifar_lab.models.outputs import logits_of
from cifar_lab.models.surgery import SavedState, class_of
from cifar_lab.parallel.cluster import RankInfo
from cifar_lab.runs.identity import targets_of
from cifar_lab.runs.model import load_model, plain_network
from cifar_lab.training.module.first_weights import noise_images

_IMAGES, _ROUNDING = 4, 1e-3  # of the largest logit


def needs_module(model: Any) -> bool:
    """Whether a Classifier gives other logits than its config's network with the same weights."""
    if "config" not in model.provenance:
        return False
    config = parse_config(model.provenance["config"])
    if config.module.target == CLASSIFIER:
        return False
    network = plain_network(config, len(model.provenance["data"]["classes"]))
    scored = model.network if model.average is None else model.average
    match_masks(network, scored.state_dict())
    try:
        network.load_state_dict(scored.state_dict())
    except RuntimeError:  # the module has added layers or removed some
        return True
    return not _give_same_logits(model, _set_up_like(model, network), config)


def loading_problem(model: Any, directory: Path, plan: Plan, rank: RankInfo) -> str | None:
    """Load the run as `evaluate` would, and say if that gives another model."""
    if not targets_of(plan.config, ["model", "module", "trainer"]):
        return None  # nothing but our own code has touched the network
    model.to(plan.hardware.device(rank.local_rank))
    try:
        with console.muted(), keeping_random_states():
            loaded = _set_up_like(model, load_model(directory, trust_code=True).network)
    except Exception as error:  # the run itself is sound, and must be recorded
        problem = f"building it again fails with {error!r}."
    else:
        with plan.hardware.autocast():
            if _give_same_logits(model, loaded, plan.config):
                return None
        problem = (
            "it gives other logits. Change the network in its own __init__ or in that of a "
            "module._target_, and keep what changes during training in buffers."
        )
    console.notice(f"evaluate, predict and export cannot use this run, as {problem}")
    return problem


def are_alike(first: nn.Module, second: nn.Module, config: Config) -> bool:
    has_same_keys = first.state_dict().keys() == second.state_dict().keys()
    return has_same_keys and _give_same_logits(first, second, config)


def _set_up_like(model: Any, network: nn.Module) -> nn.Module:
    """With the same device, layout and kernels, so that even the rounding is the same."""
    weight = next(model.network.parameters())
    network.to(weight.device, weight.dtype)
    if model.channels_last:
        network.to(memory_format=torch.channels_last)
    kernels = use_winograd.__module__.rpartition(".")[0]
    if any(class_of(layer).__module__.startswith(kernels) for layer in model.network.modules()):
        use_winograd(network)
    return network


def _give_same_logits(first: nn.Module, second: nn.Module, config: Config) -> bool:
    try:
        one, other = (_logits(network, config) for network in (first, second))
    except Exception:  # one of them needs what only its module or a Trainer gives it
        return False
    scale = float(one.nan_to_num(0, 0, 0).abs().max())
    is_same_shape = one.shape == other.shape
    return is_same_shape and one.allclose(other, 0, _ROUNDING * scale, equal_nan=True)


@torch.no_grad()
def _logits(network: nn.Module, config: Config) -> Tensor:
    """The network keeps its mode and its state, and the run its random numbers."""
    weight = next(network.parameters())
    images = noise_images(config, _IMAGES).to(weight.device, weight.dtype)
    if config.trainer.channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
    uncompiled = torch.compiler.set_stance("force_eager")  # compiled code rounds differently
    with uncompiled, SavedState(network).in_place(), keeping_random_states():
        seed_generators(0, weight.device)
        # A network that is no classifier may return several things, and no logits.
        return pytree.tree_leaves(logits_of(network.eval()(images)))[0].float()
