"""What a run will cost, in words, for a dry run and for a long one."""

import math
from collections.abc import Iterator

from cifar_lab.config.hardware import resolve_hardware
from cifar_lab.config.plan import Plan
from cifar_lab.imports import quick_imports
from cifar_lab.text import format_bytes, format_seconds
from cifar_lab.training.memory import forecast_memory
from cifar_lab.training.prepare import PreparedRun

_LONG_RUN_FLOPS = 5e13  # for each thread, which is a quarter of an hour or so
_DAY = 86_400


def is_long(plan: Plan, flops: int | None, steps_done: int) -> bool:
    """On a GPU the progress bar knows within seconds, and a probe would stay in its memory."""
    images = (plan.steps - steps_done) * plan.config.data.batch_size
    threads = plan.hardware.threads * plan.hardware.processes
    return not plan.hardware.gpus and 3 * (flops or 0) * images > _LONG_RUN_FLOPS * threads


def forecast_text(prepared: PreparedRun, steps_done: int) -> str:
    plan, network = prepared.plan, prepared.new_network()
    with quick_imports():
        from cifar_lab.training.timing import forecast_seconds
    peak = forecast_memory(network, plan, prepared.dataset.nbytes).peak
    seconds = forecast_seconds(prepared, network, steps_done)
    text = f"Expected: about {format_seconds(seconds)}, with a peak memory of {format_bytes(peak)}"
    if plan.hardware.gpus:
        text += " on each GPU"
    if seconds <= _DAY:
        return text
    return "\n  ".join([f"{text}. These would be quicker:", *_quicker(plan, seconds)])


def _quicker(plan: Plan, seconds: float) -> Iterator[str]:
    hardware, trainer = plan.hardware, plan.config.trainer
    recipe = "gpu94" if hardware.gpus else "sprint94"
    if plan.config.name != recipe:
        yield f"+experiment={recipe}, which reaches 94% on CIFAR-10 with far less work"
    if hardware.gpus and hardware.precision.startswith(("32", "64")):
        yield "trainer.precision=auto"
    if not hardware.gpus:
        in_fp32 = trainer.model_copy(update={"precision": "32", "winograd": True})
        if not hardware.winograd and resolve_hardware(in_fp32).winograd:
            also = "" if trainer.winograd else " trainer.winograd=true"
            yield f"trainer.precision=32{also}, for the CPU kernels"
        yield "a GPU"
    if epochs := math.floor(plan.epochs * _DAY / seconds):
        yield f"trainer.max_epochs={epochs}, which takes less than a day"
    else:
        yield "a smaller model, or a part of the images with data.subset"
