"""From a config to the run that will be trained: reading its data, and adapting its settings."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from cifar_lab.config.hardware.resolve import Hardware, resolve_hardware, tuned
from cifar_lab.config.plan import Plan, make_plan
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import spell, with_setting, with_settings
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.load import load_dataset
from cifar_lab.data.normalization import Normalization, measure_normalization
from cifar_lab.data.splits import Selection, select
from cifar_lab.errors import MEMORY_ADVICE, CifarLabError
from cifar_lab.kernels.modules import build_kernels
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.runs.ancestry import inherited
from cifar_lab.text import format_bytes, plural
from cifar_lab.training.module.first_weights import (
    StartingNetwork,
    new_network,
    noise_images,
    starting_network,
    takes_channels_last,
)
from cifar_lab.training.planning.memory import forecast_memory, room

if TYPE_CHECKING:
    from cifar_lab.training.data_module import ImageDataModule

_FEWEST_BATCHES, _FEW_STEPS = 5, 100
_SAFE_SHARE = 0.85  # of the free memory
_NO_AMX = "The C compiler cannot build for AMX, so training is slower. Set CC to a newer one."
_NO_CHANNELS_LAST = "Channels-last is off, as the model fails with it. Prefer flatten() to view()."


@dataclass(frozen=True)
class PreparedRun:
    plan: Plan
    dataset: Dataset
    selection: Selection
    normalization: Normalization
    notices: tuple[str, ...] = ()

    @property
    def config(self) -> Config:
        return self.plan.config

    def data_module(self, first_step: int = 0) -> "ImageDataModule":
        from cifar_lab.training.data_module import ImageDataModule

        parts = (self.dataset, self.selection, self.normalization)
        return ImageDataModule.for_run(self.plan, *parts, first_step)

    def new_network(self) -> nn.Module:
        return new_network(self.config, len(self.dataset.classes))

    @cached_property
    def starting_network(self) -> StartingNetwork:
        """Made once in a process, with the run's threads, on which an initialiser may depend."""
        with tuned(self.config.trainer, self.plan.hardware):
            return starting_network(self.config, self.dataset.classes)


def cut_short(config: Config) -> Config:
    """What `trainer.fast_dev_run` trains."""
    if config.resume not in (None, "auto"):
        raise CifarLabError("trainer.fast_dev_run starts afresh and keeps nothing. Drop resume=.")
    count = int(config.trainer.fast_dev_run)
    limits = {"trainer.max_epochs": -1, "trainer.max_steps": count, "logger.name": "csv"}
    for key in ("limit_val_batches", "limit_test_batches"):
        limits[f"trainer.{key}"] = count if getattr(config.trainer, key) else 0
    return with_settings(config, limits | {"trainer.save_at_steps": []})


def prepare_run(config: Config, hardware: Hardware, directory: Path | None = None) -> PreparedRun:
    """Read the data, and count the steps.

    `directory` is that of a run that continues, whose `init_from` may have changed since.
    """
    dataset = load_dataset(config.data, inherited(config, directory))
    # With the data's real place, a saved config works from any folder and without $CIFAR_LAB_DATA.
    config = with_setting(config, "data.root", dataset.origin)
    selection = select(config.data, dataset)
    plan = make_plan(config, hardware, len(selection.train), len(selection.val), len(dataset.test))
    normalization = measure_normalization(config.data, dataset.train.images)
    notices = (*selection.notices, *_on_few_images(plan))
    return PreparedRun(plan, dataset, selection, normalization, notices)


def adapt_run(prepared: PreparedRun, spare: nn.Module) -> PreparedRun:
    """Give up what the network or the machine cannot do. The spare network is changed to match."""
    config = prepared.config
    if config.trainer.channels_last and not takes_channels_last(spare, config):
        spare.to(memory_format=torch.contiguous_format)
        prepared = _without(prepared, "trainer.channels_last", _NO_CHANNELS_LAST)
    if prepared.plan.hardware.winograd:
        prepared = _with_kernels_built(prepared, spare)
    return _fitted_into_memory(prepared, spare)


def _on_few_images(plan: Plan) -> Iterator[str]:
    """The defaults are for 50,000 images, and on a few hundred would learn nothing."""
    batch = plan.config.data.batch_size
    if plan.train_images < _FEWEST_BATCHES * batch and 0 < plan.steps < _FEW_STEPS:
        yield (
            f"With {plan.train_images:,} training images in batches of {batch:,}, the run has only "
            f"{plural(plan.steps, 'step')}. To learn from few images, lower data.batch_size, raise "
            "trainer.max_epochs, and start from a trained run with init_from."
        )


def _with_kernels_built(prepared: PreparedRun, network: nn.Module) -> PreparedRun:
    """Now, so that the plan says what will run. The time still counts as the run's."""
    config, started = prepared.config, time.perf_counter()
    on_amx = prepared.plan.hardware.amx  # which leaves only the scoring to Winograd's kernels
    sides = [config.data.image_size] if on_amx else config.data.sides
    samples = [noise_images(config, 2, side) for side in sides]
    if failure := build_kernels(network, samples, prepared.plan.micro_batch, on_amx):
        if on_amx:
            return _with_kernels_built(_without(prepared, "trainer.amx", _NO_AMX), network)
        prepared = _without(prepared, "trainer.winograd", failure)
    hardware = replace(prepared.plan.hardware, build_seconds=time.perf_counter() - started)
    return replace(prepared, plan=replace(prepared.plan, hardware=hardware))


def _without(prepared: PreparedRun, setting: str, notice: str) -> PreparedRun:
    config = with_setting(prepared.config, setting, False)
    # Ranks and resumes go by the saved setting, and without the kernels `auto` may be bf16.
    plan = replace(prepared.plan, config=config, hardware=resolve_hardware(config.trainer))
    return replace(prepared, plan=plan, notices=(*prepared.notices, notice))


def _fitted_into_memory(prepared: PreparedRun, network: nn.Module) -> PreparedRun:
    """Turn on what saves memory and changes no result. Refuse a run that cannot fit even so.

    A GPU raises an error when it is full. A host freezes, or kills the process without a word.
    """
    plan, data_bytes = prepared.plan, prepared.dataset.nbytes
    free, total = room(plan)
    plain = replace(plan, hardware=replace(plan.hardware, winograd=False))
    if forecast_memory(network, plain, data_bytes).peak <= _SAFE_SHARE * free:
        return prepared  # the kernels need less, so this spares a copy with them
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
