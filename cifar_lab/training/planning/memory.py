"""The size of a network, the memory that its run will need, and the memory that there is."""

import sys
from dataclasses import dataclass

import psutil
import torch
from torch import nn

from cifar_lab.config.hardware.host import host_memory, swap_bytes
from cifar_lab.config.plan import Plan
from cifar_lab.imports import quick_imports
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.measures import flops_per_image, held_by_blocks, held_per_image
from cifar_lab.models.surgery import copy_of
from cifar_lab.optim.optimizers import state_copies
from cifar_lab.training.module.first_weights import noise_images

# These are fitted to the runs of benchmarks/forecast.py and benchmarks/memory.py.
_LIGHTNING_BYTES = 300_000_000
_TENSORS_IN_FLIGHT = 3
"""Of the largest size: a layer's input, its output and its workspace, or their gradients."""
_HOLES, _SMALL_HOLES = 0.5, 250_000_000
"""What trainer.keep_memory adds: a share of all that a step allocates, and a fixed amount."""
_RANKS_SHARE = 0.75
"""Of the libraries' pages, a forked rank touches fewer than the process that imported them."""
_LARGEST_IDLE_PROCESS = 1.2e9


@dataclass(frozen=True)
class Size:
    parameters: int
    trainable: int
    flops: int | None
    state_bytes: dict[str, int]


@dataclass(frozen=True)
class Need:
    """In bytes: on a CPU of all this machine's processes together, or else of one GPU."""

    least: int
    """The weights, their gradients, the optimizer's state and the activations."""
    peak: int
    """As the summary's `peak_memory_bytes` will have it."""


def size_of(network: nn.Module, plan: Plan) -> Size:
    parameters = list(network.parameters())
    with quick_imports():  # the count of flops is the first to load torch._dynamo
        flops = flops_per_image(network, noise_images(plan.config, 1))
    return Size(
        sum(parameter.numel() for parameter in parameters),
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        flops,
        _state_bytes(network, plan),
    )


def _state_bytes(network: nn.Module, plan: Plan) -> dict[str, int]:
    config, width = plan.config, plan.hardware.weight_dtype.itemsize
    trainable = width * sum(p.numel() for p in network.parameters() if p.requires_grad)
    weights = width * sum(p.numel() for p in network.parameters())
    sizes = {"parameters": weights * (2 if config.average.decay else 1), "gradients": trainable}
    copies = state_copies(config.optimizer)
    return sizes | ({"optimizer state": trainable * copies} if copies else {})


def forecast_memory(network: nn.Module, plan: Plan, data_bytes: int) -> Need:
    """From passes over two and four images. The network is not changed."""
    config, hardware, images = plan.config, plan.hardware, noise_images(plan.config, 4)
    if hardware.winograd:  # the kernels keep less than torch's layers
        network = copy_of(network).to(memory_format=torch.channels_last)
        use_winograd(network)
    kept = held_per_image(network, images)
    blocks = held_by_blocks(network, images) if config.model.gradient_checkpointing else []
    share = hardware.compute_dtype.itemsize / 4
    at_once = share * plan.micro_batch * (hardware.devices if _are_chunks_in_turn(plan) else 1)
    data = config.data  # each view is taken to pass through the network too
    at_once *= 1 + sum((max(data.sides_of(v)) / data.image_size) ** 2 for v in data.views.values())
    activations = at_once * (kept.total + max((block.total for block in blocks), default=0))
    in_flight = _TENSORS_IN_FLIGHT * max(held.largest for held in (kept, *blocks))
    scored = share * config.evaluation.batch_size / hardware.devices
    passing = max(activations + at_once * in_flight, scored * in_flight)

    state = _state_bytes(network, plan)
    buckets = state["gradients"] if hardware.strategy == "ddp" else 0
    least = sum(state.values()) + activations
    peak = sum(state.values()) + buckets + data_bytes + passing
    if hardware.gpus:
        return Need(int(least), int(peak))
    peak += _idle_process(plan, data_bytes, state)
    if config.trainer.keep_memory:
        allocated = at_once * (kept.total + 2 * sum(block.total for block in blocks))
        peak += _HOLES * allocated + _SMALL_HOLES
    return Need(*(int(each * hardware.local_processes) for each in (least, peak)))


def _are_chunks_in_turn(plan: Plan) -> bool:
    return plan.hardware.strategy == "dp" and not plan.hardware.gpus


def _idle_process(plan: Plan, data_bytes: int, state: dict[str, int]) -> float:
    """Python and the libraries, judged by this process, which also holds the data and a network."""
    own = psutil.Process().memory_info().rss - data_bytes - state["gradients"]
    own += _LIGHTNING_BYTES * ("lightning" not in sys.modules)
    return own if plan.hardware.processes == 1 else _RANKS_SHARE * min(own, _LARGEST_IDLE_PROCESS)


def room(plan: Plan) -> tuple[int, int]:
    """The bytes that are free for the run, and those that it could have at the most."""
    if gpus := plan.hardware.gpus:
        capacity = plan.hardware.accelerator.capacity(gpus)
        return capacity, capacity
    host, own = host_memory(), psutil.Process().memory_info().rss
    free = min(host.total, host.available + own * (plan.hardware.processes == 1))
    return free, host.total + swap_bytes()
