"""Keeping a run within the memory that there is, and saying so when that runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil
import torch
from torch import nn

from cifar_lab.config.host_memory import host_memory
from cifar_lab.config.plan import Plan
from cifar_lab.config.settings import spell, with_settings
from cifar_lab.errors import MEMORY_ADVICE, CifarLabError
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.text import format_bytes
from cifar_lab.training.memory import forecast_memory
from cifar_lab.training.network import noise_images
from cifar_lab.training.prepare import PreparedRun

_SAFE_SHARE = 0.85


def fit_into_memory(prepared: PreparedRun, network: nn.Module) -> PreparedRun:
    """Turn on what saves memory and changes no result. Refuse a run that cannot fit even so.

    A GPU raises an error when it is full. A host freezes, or kills the process without a word.
    """
    plan, data_bytes = prepared.plan, prepared.dataset.nbytes
    free, total = _room(plan)
    plain = replace(plan, hardware=replace(plan.hardware, winograd=False))
    if forecast_memory(network, plain, data_bytes).peak <= _SAFE_SHARE * free:
        return prepared  # without building the kernels, which belongs on the run's clock
    need, notices = forecast_memory(network, plan, data_bytes), []
    owner = "the GPU" if plan.hardware.gpus else "this machine or job"
    if need.peak > _SAFE_SHARE * free and (savings := _turn_on_savings(plan, network)):
        typed = " ".join(f"{key}={spell(value)}" for key, value in savings.items())
        notices.append(
            f"The run would need about {format_bytes(need.peak)}, and {owner} has "
            f"{format_bytes(free)} free, so it uses {typed}. That is slower, and changes no "
            "result; model.gradient_checkpointing=false prevents it."
        )
        plan = replace(plan, config=with_settings(plan.config, savings))
        need = forecast_memory(network, plan, data_bytes)
    if need.least > total and not plan.config.dry_run:
        raise CifarLabError(
            f"The weights and activations alone need {format_bytes(need.least)}, and {owner} has "
            f"{format_bytes(total)} of memory. {MEMORY_ADVICE}"
        )
    if need.peak > _SAFE_SHARE * free:
        notices.append(
            f"The run may not fit: it needs about {format_bytes(need.peak)}, and {owner} has "
            f"{format_bytes(free)} free. {MEMORY_ADVICE}"
        )
    return replace(prepared, plan=plan, notices=(*prepared.notices, *notices))


def _turn_on_savings(plan: Plan, network: nn.Module) -> dict[str, bool]:
    """Checkpoint the network if that is up to us, and return the settings that say so."""
    config, savings = plan.config, {}
    if not config.trainer.fit_memory or config.model.gradient_checkpointing:
        return {}
    if enable_checkpointing(network, noise_images(config, 2)):
        savings["model.gradient_checkpointing"] = True
    if config.trainer.keep_memory and not plan.hardware.gpus:  # it would keep what is saved
        savings["trainer.keep_memory"] = False
    return savings


def _room(plan: Plan) -> tuple[int, int]:
    """The bytes that are free for the run, and those that it could have at the most."""
    if gpus := plan.hardware.gpus:
        capacity = plan.hardware.accelerator.capacity(gpus)
        return capacity, capacity
    host, own = host_memory(), psutil.Process().memory_info().rss
    free = min(host.total, host.available + own * (plan.hardware.processes == 1))
    return free, host.total + psutil.swap_memory().total


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise CifarLabError(f"Out of memory. {MEMORY_ADVICE}") from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    known_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    words = ("can't allocate", "bad_alloc", "MPS backend out of memory")
    return known_type or any(each in str(error) for each in words)
