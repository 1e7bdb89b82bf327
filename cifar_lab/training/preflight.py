"""All that is checked before a run has a directory."""

from dataclasses import replace

import torch

from cifar_lab.config.hardware import resolve_hardware
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import require_extra
from cifar_lab.imports import quick_imports
from cifar_lab.training.describe import Size
from cifar_lab.training.memory import check_host_memory
from cifar_lab.training.network import check_network, load_initial_weights, takes_channels_last
from cifar_lab.training.prepare import PreparedRun

_NO_CHANNELS_LAST = "Channels-last is off, as the model fails with it. Prefer flatten() to view()."


def check_extras(config: Config) -> None:
    if (name := config.logger.name) != "csv":
        require_extra(name, f"logger={name}", name)


def preflight(prepared: PreparedRun, is_new: bool) -> tuple[PreparedRun, Size]:
    """Try a spare network, and return the run as it can be trained."""
    config, plan, classes = prepared.config, prepared.plan, len(prepared.dataset.classes)
    network = prepared.new_network()
    if config.init_from and is_new:
        load_initial_weights(network, config.init_from)
    check_network(network, plan, classes)
    if config.trainer.channels_last and not takes_channels_last(network):
        network.to(memory_format=torch.contiguous_format)
        prepared = _without_channels_last(prepared)
    size, notices = Size.of(network), prepared.notices + check_host_memory(network, prepared.plan)

    # Only these need Lightning, whose import a process that merely starts ranks can spare.
    if _has_own_parts(config):
        with quick_imports():
            from cifar_lab.training.rehearsal import rehearse
        notices += rehearse(prepared, network)
    return replace(prepared, notices=notices), size


def _without_channels_last(prepared: PreparedRun) -> PreparedRun:
    config = with_setting(prepared.config, "trainer.channels_last", False)
    # Ranks and resumes go by the saved setting, and without the kernels `auto` may be bf16.
    plan = replace(prepared.plan, config=config, hardware=resolve_hardware(config.trainer))
    return replace(prepared, plan=plan, notices=(*prepared.notices, _NO_CHANNELS_LAST))


def _has_own_parts(config: Config) -> bool:
    has_target = (
        hasattr(part, "target") for part in (config.loss, config.optimizer, config.scheduler)
    )
    entries = (config.metrics, config.data.augment.transforms, config.trainer.callbacks)
    return any(has_target) or any(entries) or config.module != Config().module
