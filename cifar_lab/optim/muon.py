"""Muon (Keller Jordan and others) for convolution filters, with SGD for everything else."""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from cifar_lab.config.hardware.accelerators import CPU

Tensors = list[Tensor] | tuple[Tensor, ...]

# The quintic's coefficients, tuned by Muon's authors for the steepest slope at zero.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalize(filters: Tensors, iterations: int, dtype: torch.dtype) -> list[Tensor]:
    """Push the singular values of each tensor, as a matrix with a row per filter, towards 1.

    Tensors of one shape go through the Newton-Schulz iteration together, in `dtype`.
    """
    by_shape: dict[torch.Size, list[int]] = {}
    for place, each in enumerate(filters):
        by_shape.setdefault(each.shape, []).append(place)
    norms = torch._foreach_norm([filters[place] for place in chain(*by_shape.values())])
    divisors = (torch.stack(norms) + 1e-7).view(-1, 1, 1).split([*map(len, by_shape.values())])
    results: dict[int, Tensor] = {}
    for places, divisor in zip(by_shape.values(), divisors, strict=True):
        # The order of the columns does not matter, so channels-last filters are read as they lie.
        channels = -1 if filters[places[0]].stride(1) == 1 else 1
        stacked = torch.stack([filters[place].movedim(1, channels) for place in places])
        # One GPU kernel scales and rounds them all. `_foreach_div` would launch one for each.
        rows = stacked.flatten(2)
        units = torch.div(rows, divisor, out=rows.new_empty(rows.shape, dtype=dtype))
        done = _iterate(units, iterations).to(stacked.dtype)
        done = done.reshape(stacked.shape).movedim(-1 if channels < 0 else 2, 2)
        results.update(zip(places, done.unbind(), strict=True))
    return [results[place] for place in range(len(filters))]


def _iterate(matrices: Tensor, iterations: int) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _iterate(matrices.mT, iterations).mT
    # Iterating on the small Gram matrix saves most of the work, but multiplies its rounding errors
    # by 12 each time, which half precision and a GPU's TF32 cannot afford.
    if matrices.is_cpu and matrices.element_size() >= 4:
        for done in range(0, iterations, 3):
            step = _combined_steps(product(matrices, matrices.mT), min(3, iterations - done))
            matrices = product(step, matrices)
        return matrices
    for _ in range(iterations):
        gram = matrices.bmm(matrices.mT)
        step = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        matrices = torch.baddbmm(matrices, step, matrices, beta=_A)
    return matrices


def _combined_steps(gram: Tensor, count: int) -> Tensor:
    """The factor that takes a matrix with this Gram matrix through `count` iterations."""
    step = product(gram, gram).mul_(_C).add_(gram, alpha=_B)
    step.diagonal(0, 1, 2).add_(_A)
    if count == 1:
        return step
    return product(_combined_steps(product(product(step, gram), step), count - 1), step)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`bmm` on a CPU. torch's own calls MKL, which has half of oneDNN's speed on AMD's AVX-512."""
    if left.dtype != torch.float32 or not _is_amds_avx512():
        return left.bmm(right)
    linear = torch.ops.mkldnn._linear_pointwise
    pairs = zip(left, right.mT, strict=True)
    return torch.stack([linear(*pair, None, "none", [], "") for pair in pairs])


@cache
def _is_amds_avx512() -> bool:
    name = CPU.device_name(0)
    return "AMD" in name and "AVX512" in name and torch.backends.mkldnn.is_available()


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
        fused: bool = False,
    ) -> None:
        defaults = {"momentum": momentum, "nesterov": nesterov, "orthogonal": False}
        super().__init__(groups, defaults | {"weight_decay": 0.0})
        self.iterations = iterations
        self.compute_dtype, self.fused = compute_dtype, fused

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                update = self._update_filters if group["orthogonal"] else self._update_plainly
                if parameters := [p for p in group["params"] if p.grad is not None]:
                    update(parameters, group)
        return loss

    def _update_plainly(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        options = {name: group[name] for name in ("lr", "momentum", "nesterov", "weight_decay")}
        grads, velocities = self._grads_and_velocities(parameters)
        options |= {"dampening": 0.0, "maximize": False, "fused": self.fused}
        sgd(parameters, grads, velocities, **options)

    def _update_filters(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        grads, velocities = self._grads_and_velocities(parameters)
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, grads)
        if group["nesterov"]:
            velocities = torch._foreach_add(grads, velocities, alpha=group["momentum"])
        directions = orthogonalize(velocities, self.iterations, self.compute_dtype)
        decay = 1 - group["lr"] * group["weight_decay"]
        excess = torch._foreach_clamp_min(torch._foreach_norm(parameters), 1e-12)
        torch._foreach_div_(excess, [len(parameter) ** 0.5 * decay for parameter in parameters])
        torch._foreach_div_(parameters, excess)
        torch._foreach_sub_(parameters, directions, alpha=group["lr"])

    def _grads_and_velocities(self, parameters: list[Tensor]) -> tuple[Any, Any]:
        for parameter in parameters:
            if "momentum_buffer" not in self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [p.grad for p in parameters], [self.state[p]["momentum_buffer"] for p in parameters]
