"""All that is checked before a run has a directory."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import require_extra
from cifar_lab.imports import quick_imports
from cifar_lab.kernels.modules import build_kernels
from cifar_lab.models.measures import flops_per_image
from cifar_lab.training.module.network import (
    check_network,
    noise_images,
    starting_network,
    takes_channels_last,
)
from cifar_lab.training.planning.memory import fit_into_memory, state_bytes
from cifar_lab.training.planning.prepare import PreparedRun

_NO_CHANNELS_LAST = "Channels-last is off, as the model fails with it. Prefer flatten() to view()."


@dataclass(frozen=True)
class Size:
    parameters: int
    trainable: int
    flops: int | None
    state_bytes: dict[str, int]


def check_extras(config: Config) -> None:
    if (name := config.logger.name) != "csv":
        require_extra(name, f"logger={name}", name)


def preflight(prepared: PreparedRun, checkpoint: Path | None) -> tuple[PreparedRun, Size]:
    """Try a spare network, and return the run as it can be trained."""
    config, classes = prepared.config, prepared.dataset.classes
    if checkpoint:
        network = prepared.new_network()
    else:
        start = starting_network(config, classes)
        prepared = replace(prepared, notices=prepared.notices + start.notices)
        network = start.network
    check_network(network, prepared.plan, len(classes))
    if config.trainer.channels_last and not takes_channels_last(network, config):
        network.to(memory_format=torch.contiguous_format)
        prepared = _without(prepared, "trainer.channels_last", _NO_CHANNELS_LAST)
    if prepared.plan.hardware.winograd:
        prepared = _with_kernels_built(prepared, network)
    with quick_imports():  # the count of flops is the first to load torch._dynamo
        size = _size_of(network, prepared)
    prepared = fit_into_memory(prepared, network)

    # Only these need Lightning, whose import a process that merely starts ranks can spare.
    if _has_own_parts(config):
        with quick_imports():
            from cifar_lab.training.planning.checks import rehearse
        prepared = replace(prepared, notices=prepared.notices + rehearse(prepared, network))
    return prepared, size


def _size_of(network: nn.Module, prepared: PreparedRun) -> Size:
    parameters = list(network.parameters())
    return Size(
        sum(parameter.numel() for parameter in parameters),
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        flops_per_image(network, noise_images(prepared.config, 1)),
        state_bytes(network, prepared.plan),
    )


def _with_kernels_built(prepared: PreparedRun, network: nn.Module) -> PreparedRun:
    """Now, so that the plan says what will run. The time still counts as the run's."""
    config, started = prepared.config, time.perf_counter()
    samples = [noise_images(config, 2, side) for side in config.data.sides]
    if failure := build_kernels(network, samples, prepared.plan.micro_batch):
        prepared = _without(prepared, "trainer.winograd", failure)
    hardware = replace(prepared.plan.hardware, build_seconds=time.perf_counter() - started)
    return replace(prepared, plan=replace(prepared.plan, hardware=hardware))


def _without(prepared: PreparedRun, setting: str, notice: str) -> PreparedRun:
    config = with_setting(prepared.config, setting, False)
    # Ranks and resumes go by the saved setting, and without the kernels `auto` may be bf16.
    plan = replace(prepared.plan, config=config, hardware=resolve_hardware(config.trainer))
    return replace(prepared, plan=plan, notices=(*prepared.notices, notice))


def _has_own_parts(config: Config) -> bool:
    has_target = (
        hasattr(part, "target") for part in (config.loss, config.optimizer, config.scheduler)
    )
    entries = (config.metrics, config.data.augment.transforms, config.trainer.callbacks)
    return any(has_target) or any(entries) or config.module != Config().module
