"""Muon (Keller Jordan and others) for convolution filters, with SGD for everything else."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Tensors = list[Tensor] | tuple[Tensor, ...]

# The quintic's coefficients, tuned by Muon's authors for the steepest slope at zero.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalize(matrices: Tensor, iterations: int) -> Tensor:
    """Push the singular values of a matrix, or of a stack, towards 1 by Newton-Schulz iteration."""
    if matrices.ndim == 2:
        return orthogonalize(matrices[None], iterations)[0]
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, iterations).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    # Iterating on the small Gram matrix saves most of the work, but multiplies its rounding errors
    # by 12 each time, which half precision and a GPU's TF32 cannot afford.
    at_once = 3 if matrices.is_cpu and matrices.element_size() >= 4 else 1
    for done in range(0, iterations, at_once):
        step = _combined_steps(matrices.bmm(matrices.mT), min(at_once, iterations - done))
        matrices = step.bmm(matrices)
    return matrices


def _combined_steps(gram: Tensor, count: int) -> Tensor:
    """The factor that takes a matrix with this Gram matrix through `count` iterations."""
    step = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
    step.diagonal(0, 1, 2).add_(_A)
    if count == 1:
        return step
    return _combined_steps(step.bmm(gram).bmm(step), count - 1).bmm(step)


def _orthogonalize_filters(filters: Tensors, iterations: int, dtype: torch.dtype) -> Tensor:
    """The filters have one shape. The order of a matrix's columns does not matter, so those that
    are stored channels-last are flattened as they lie."""
    if filters[0].stride(1) != 1:
        stacked = torch.stack(filters)
        return orthogonalize(stacked.flatten(2).to(dtype), iterations).reshape(stacked.shape)
    stacked = torch.stack([tensor.movedim(1, -1) for tensor in filters])
    result = orthogonalize(stacked.flatten(2).to(dtype), iterations)
    return result.reshape(stacked.shape).movedim(-1, 2)


class Muon(torch.optim.Optimizer):
    """Groups with `orthogonal=True` get Muon's update, and the others that of torch's SGD.

    Before its update each filter tensor is rescaled to the norm sqrt(output channels), so the rate
    is a relative step size. That suits convolutions that a normalisation layer follows.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        momentum: float,
        nesterov: bool,
        iterations: int,
        compute_dtype: torch.dtype = torch.float32,
    ) -> None:
        defaults = {"momentum": momentum, "nesterov": nesterov, "orthogonal": False}
        super().__init__(groups, defaults | {"weight_decay": 0.0})
        self.iterations = iterations
        self.compute_dtype = compute_dtype

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                update = self._update_filters if group["orthogonal"] else self._update_plainly
                if parameters := [p for p in group["params"] if p.grad is not None]:
                    update(parameters, [p.grad for p in parameters], group)
        return loss

    def _update_plainly(self, parameters: Tensors, grads: Tensors, group: dict[str, Any]) -> None:
        grads = torch._foreach_add(grads, parameters, alpha=group["weight_decay"])
        directions = self._with_momentum(parameters, grads, group)
        torch._foreach_sub_(parameters, directions, alpha=group["lr"])

    def _update_filters(self, parameters: Tensors, grads: Tensors, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for pair in zip(parameters, self._with_momentum(parameters, grads, group), strict=True):
            by_shape[pair[0].shape].append(pair)
        ordered: list[Tensor] = []
        directions: list[Tensor] = []
        for pairs in by_shape.values():
            same, raw = zip(*pairs, strict=True)
            stacked = _orthogonalize_filters(raw, self.iterations, self.compute_dtype)
            ordered += same
            directions += stacked.to(same[0].dtype).unbind()
        decay = 1 - group["lr"] * group["weight_decay"]
        scales = torch._foreach_reciprocal(
            torch._foreach_clamp_min(torch._foreach_norm(ordered), 1e-12)
        )
        torch._foreach_mul_(scales, [len(parameter) ** 0.5 * decay for parameter in ordered])
        torch._foreach_mul_(ordered, scales)
        torch._foreach_sub_(ordered, directions, alpha=group["lr"])

    def _with_momentum(self, parameters: Tensors, grads: Tensors, group: dict[str, Any]) -> Tensors:
        for parameter in parameters:
            if "momentum_buffer" not in self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        velocities = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, grads)
        if not group["nesterov"]:
            return velocities
        return torch._foreach_add(grads, velocities, alpha=group["momentum"])
