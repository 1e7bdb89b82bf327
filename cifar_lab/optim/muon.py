"""Muon (Keller Jordan and others) for convolution filters, with SGD for everything else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The quintic's coefficients, tuned by Muon's authors for the steepest slope at zero.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalize(matrix: Tensor, iterations: int) -> Tensor:
    """Push a matrix's singular values towards 1 by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, iterations).T
    matrix = matrix / (matrix.norm() + 1e-7)
    # Iterating on the small Gram matrix saves most of the work, but multiplies its rounding errors
    # by 12 each time, which half precision and a GPU's TF32 cannot afford.
    at_once = 3 if matrix.is_cpu and matrix.element_size() >= 4 else 1
    for done in range(0, iterations, at_once):
        matrix = _combined_steps(matrix @ matrix.T, min(at_once, iterations - done)) @ matrix
    return matrix


def _combined_steps(gram: Tensor, count: int) -> Tensor:
    """The factor that takes a matrix with this Gram matrix through `count` iterations."""
    step = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
    step.diagonal().add_(_A)
    return step if count == 1 else _combined_steps(step @ gram @ step, count - 1) @ step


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
                update = self._update_filter if group["orthogonal"] else self._update_plainly
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        update(parameter, parameter.grad, group)
        return loss

    def _update_plainly(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        gradient = gradient.add(parameter, alpha=group["weight_decay"])
        parameter.sub_(self._with_momentum(parameter, gradient, group), alpha=group["lr"])

    def _update_filter(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        direction = self._with_momentum(parameter, gradient, group).flatten(1)
        direction = orthogonalize(direction.to(self.compute_dtype), self.iterations)
        rescale = len(parameter) ** 0.5 / parameter.norm().clamp_min(1e-12)
        parameter.mul_(rescale * (1 - group["lr"] * group["weight_decay"]))
        parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"])

    def _with_momentum(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        velocity: Tensor = state["momentum_buffer"].mul_(group["momentum"]).add_(gradient)
        return gradient.add(velocity, alpha=group["momentum"]) if group["nesterov"] else velocity
