"""Weights that a layer computes: with a mask of `torch.nn.utils.prune`, or by a parametrization.

Both rename a layer's tensors, perhaps in the midst of training. A mask is all in the state dict,
so any network can take one on. A parametrization is code, so a network without it takes its result.
"""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from cifar_lab.models.surgery import (
    Mixin,
    Module,
    SavedState,
    copy_of,
    evaluating,
    mix_in,
    on_trial,
)

PARAMETRIZED = "parametrizations."
State = dict[str, Any]


class _Fixed(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self) -> Tensor:
        return self.weight


class _StillInEval(Mixin):
    def forward(self) -> Any:
        with nullcontext() if self.training else SavedState(self).in_place():
            return super().forward()


def masks_in(network: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """For each pruned tensor: its key, its layer, and the hook that applies the mask."""
    for prefix, layer in network.named_modules():
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                yield _key(prefix, hook._tensor_name), layer, hook


@torch.no_grad()
def apply_masks(network: nn.Module) -> None:
    """torch does so before each pass, so `layer.weight` would lag behind an update or a load."""
    for _, layer, hook in masks_in(network):
        hook(layer, ())


def match_masks(network: nn.Module, keys: Iterable[str]) -> None:
    """Give it a mask, of ones for now, on just the tensors that have one among these keys."""
    keys = set(keys)
    for key, layer, hook in list(masks_in(network)):
        if key in keys and f"{key}_mask" not in keys:
            prune.remove(layer, hook._tensor_name)
    for key, _ in list(network.named_parameters(remove_duplicate=False)):
        if {f"{key}_orig", f"{key}_mask"} <= keys:
            prefix, _, name = key.rpartition(".")
            if not hasattr(layer := network.get_submodule(prefix), f"{name}_mask"):  # a shared one
                prune.identity(layer, name)


def with_fixed_weights(network: Module) -> Module:
    """If it computes any weights, a copy that merely holds the results."""
    pruned, computed = [key for key, _, _ in masks_in(network)], computed_weights(network)
    if pruned or computed:
        match_masks(network := copy_of(network), pruned)
    for key, weight in computed.items():
        prefix, _, name = key.rpartition(".")
        # remove_parametrizations would change the class, which the copy shares.
        network.set_submodule(_key(prefix, PARAMETRIZED + name), _Fixed(weight))
    return network


def keep_still_in_eval(network: nn.Module) -> None:
    """torch's FakeQuantize moves its range at every call, so scoring would change the model."""
    for layer in network.modules():
        if isinstance(layer, parametrize.ParametrizationList) and list(layer.buffers()):
            mix_in(layer, _StillInEval)


def computed_weights(network: nn.Module) -> dict[str, Tensor]:
    """What its parametrizations give in eval mode, under the keys of a network without them."""
    if not (layers := [p for p in network.named_modules() if parametrize.is_parametrized(p[1])]):
        return {}
    with on_trial(network), evaluating(network):
        return {
            _key(prefix, name): getattr(layer, name).detach().clone()
            for prefix, layer in layers
            for name in layer.parametrizations
        }


def with_computed(state: State, computed: Mapping[str, Tensor], own: Iterable[str]) -> State:
    """The state, with a parametrization's result in its place wherever that is among `own` keys."""
    plain = {key: computed[key] for key in own if key in computed}
    parts = (key.rpartition(".") for key in plain)
    replaced = tuple(_key(prefix, f"{PARAMETRIZED}{name}.") for prefix, _, name in parts)
    return {key: value for key, value in state.items() if not key.startswith(replaced)} | plain


def follow(average: nn.Module, network: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Give the average the network's masks and parametrizations. Return the other tensors' pairs.

    A mask or a quantiser's range is copied, since a mean of masks is no mask.
    """
    kept, sources = (each.state_dict(keep_vars=True) for each in (average, network))
    if kept.keys() != sources.keys():
        match_masks(average, sources)
        if (kept := average.state_dict(keep_vars=True)).keys() != sources.keys():
            fresh = copy_of(network).requires_grad_(False).train(average.training)
            fresh.load_state_dict(kept, strict=False)  # the mean of a new tensor starts here
            average.__class__, average.__dict__ = type(fresh), vars(fresh)
            kept = average.state_dict(keep_vars=True)
    pairs = {}
    for key, source in sources.items():
        is_mask = key.endswith("_mask") and f"{key[:-5]}_orig" in sources
        if is_mask or (PARAMETRIZED in key and not isinstance(source, nn.Parameter)):
            kept[key].data.copy_(source.data)
        else:
            pairs[id(kept[key])] = kept[key], source  # tied weights move once
    return list(pairs.values())


@torch.no_grad()
def sparsity(network: nn.Module) -> float | None:
    """The share of zeros in the filters and matrices, as the layers use them."""
    own = {key: value for key, value in network.named_parameters() if PARAMETRIZED not in key}
    masked = {f"{key}_orig": hook.apply_mask(layer) for key, layer, hook in masks_in(network)}
    weights = [w for w in (own | masked | computed_weights(network)).values() if w.ndim > 1]
    total = sum(weight.numel() for weight in weights)
    return int(sum((weight == 0).sum() for weight in weights)) / total if total else None


@functools.cache
def allow_pruning_channels_last() -> None:
    """torch's pruning flattens weights with `view`, which fails for channels-last filters.

    Nobody can tell beforehand that a callback will prune, so it is shown contiguous copies.
    """
    apply, to_vector = (
        vars(prune.BasePruningMethod)["apply"].__func__,
        nn.utils.parameters_to_vector,
    )

    def apply_to_copy(cls: type, module: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
        if (scores := kwargs.get("importance_scores")) is not None:
            kwargs["importance_scores"] = scores.contiguous()
        tensor = getattr(module, name)
        laid_out, tensor.data = tensor.data, tensor.data.contiguous()
        try:
            hook = apply(cls, module, name, *args, **kwargs)
        finally:
            tensor.data = laid_out
        # `prune.remove` gives the weight its mask's layout, and the optimizer's state must match.
        mask, weight = (getattr(module, f"{name}_{part}") for part in ("mask", "orig"))
        mask.data = torch.empty_like(weight, dtype=mask.dtype).copy_(mask)
        hook(module, ())
        return hook

    def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
        # Others may go on to vector_to_parameters, which changes the layout under the optimizer.
        is_pruning = sys._getframe(1).f_globals is vars(prune)
        return to_vector([p.contiguous() for p in parameters] if is_pruning else parameters)

    prune.BasePruningMethod.apply = classmethod(apply_to_copy)  # type: ignore[method-assign,assignment]
    nn.utils.parameters_to_vector = parameters_to_vector


def _key(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
