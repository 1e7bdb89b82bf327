"""The time that a run will take, from a few small steps with its own parts."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cifar_lab.config.hardware.host import usable_cores
from cifar_lab.config.hardware.resolve import resolve_hardware, tuned
from cifar_lab.config.plan import Plan
from cifar_lab.data.randomness import keeping_random_states
from cifar_lab.text import format_bytes, format_seconds
from cifar_lab.training.module import building, optimization
from cifar_lab.training.module.classifier import Classifier
from cifar_lab.training.planning.memory import forecast_memory
from cifar_lab.training.planning.prepare import PreparedRun

_DAY = 86_400


def forecast_text(prepared: PreparedRun, steps_done: int) -> str:
    plan, network = prepared.plan, prepared.new_network()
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


_LONG_PASS, _ENOUGH_SECONDS, _MOST_REPEATS = 0.5, 0.25, 7
_LIGHTNINGS_STEP, _START_AND_END = 0.002, 2.0
_MOST_THREADS = 4  # more would have too little to do in a small step
_VIEWS = {"none": 1, "mirror": 2, "six": 6, "adaptive": 2}  # if a fifth of the images are unsure


def forecast_seconds(prepared: PreparedRun, network: nn.Module, steps_done: int = 0) -> float:
    """The network is a spare one, and is trained. Exchanges between devices are left out."""
    plan, hardware = prepared.plan, prepared.plan.hardware
    cores = min(hardware.threads * hardware.local_processes, max(usable_cores(), hardware.threads))
    threads = min(cores, max(hardware.threads, _MOST_THREADS))
    # How many such probes the hardware runs side by side.
    side_by_side = hardware.nodes * (hardware.devices if hardware.gpus else cores / threads)
    steps = range(steps_done, plan.steps)
    sampled = steps[:: -(-len(steps) // 100)] if steps else [plan.steps - 1]
    with ExitStack() as stack:
        stack.enter_context(keeping_random_states())
        stack.enter_context(hardware.accelerator.keeping_generators(hardware.gpus[:1]))
        stack.enter_context(tuned(plan.config.trainer, replace(hardware, threads=threads)))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        probe = _Probe(prepared, network)
        step_at = {plan.resolution(step): step for step in sampled}
        by_side = {s: probe.seconds_per_image(partial(probe.train, n)) for s, n in step_at.items()}
        update, scoring = probe.update_seconds(), probe.seconds_per_image(probe.score)

    left = map(plan.resolution, sampled)
    passes = plan.config.data.batch_size * statistics.fmean(by_side[side] for side in left)
    step = (passes + update * hardware.processes / hardware.workers) / side_by_side
    overhead = _LIGHTNINGS_STEP * plan.config.trainer.accumulate_grad_batches / hardware.workers
    scored = scoring * _scored_images(plan, len(steps)) / side_by_side
    return len(steps) * (step + overhead) + scored + _START_AND_END


def _scored_images(plan: Plan, steps: int) -> int:
    evaluation, interval = plan.config.evaluation, plan.validation_interval
    each = plan.scored_val_images + plan.scored_test_images * evaluation.test_curve
    validations = -(-steps // interval) if interval else 0
    return validations * each + plan.scored_test_images * _VIEWS[evaluation.tta]


class _Probe:
    def __init__(self, prepared: PreparedRun, network: nn.Module) -> None:
        self._plan = prepared.plan
        self._hardware = hardware = prepared.plan.hardware
        self._data = prepared.data_module()
        self._epoch = self._data.first_epoch(hardware.device())
        arguments = {"network": network, "channels_last": hardware.channels_last}
        model = building.for_trying(Classifier, self._data, hardware.winograd, **arguments)
        self._model: Classifier = model.to(hardware.device(), hardware.weight_dtype)

    def train(self, step: int, count: int) -> None:
        batch, model, loss = self._epoch(0, count, step), self._model.train(), None
        batch.images = self._as_input(batch.images)
        batch.views = {name: self._as_input(images) for name, images in batch.views.items()}
        with self._hardware.autocast():
            with suppress(Exception):  # a subclass's step may need a Trainer
                loss = model.compute_step(batch)[0]
            if loss is None:
                outputs = pytree.tree_leaves([*map(model, (batch.images, *batch.views.values()))])
                loss = torch.stack([o.float().mean() for o in outputs if torch.is_tensor(o)]).sum()
        loss.backward()

    @torch.no_grad()
    def score(self, count: int) -> None:
        with self._hardware.autocast():
            self._model.eval()(self._as_input(self._data.sample(count).images))

    def update_seconds(self) -> float:
        model, precision = self._model, self._hardware.precision
        if model.overrides("configure_optimizers"):
            return 0.0
        optimizer = optimization.make_optimizer(model.make_optimizer, model, precision, False)
        return self._seconds(partial(optimizer.step, lambda: torch.zeros(())))

    def seconds_per_image(self, run: Callable[[int], None]) -> float:
        """In a whole micro-batch: measured if that is quick, else on a line through two sizes."""
        whole = self._plan.micro_batch
        fewer = count = min(2, whole)
        earlier = seconds = self._seconds(partial(run, count))
        while count < whole and (seconds < _LONG_PASS or count == fewer):
            fewer, earlier = count, seconds
            count = min(whole, 4 * count)
            seconds = self._seconds(partial(run, count))
        slope = (seconds - earlier) / max(count - fewer, 1)
        slope = min(max(slope, 0.6 * seconds / count), seconds / count)  # against noise
        return (seconds + slope * (whole - count)) / whole

    def _seconds(self, work: Callable[[], object]) -> float:
        """A first call also makes plans and touches memory, so it does not count."""
        times: list[float] = []
        while len(times) < 2 or (sum(times[1:]) < _ENOUGH_SECONDS and len(times) < _MOST_REPEATS):
            started = time.perf_counter()
            work()
            self._hardware.accelerator.synchronize(self._hardware.gpus[:1])
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    def _as_input(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self._model.channels_last else torch.contiguous_format
        images = images.to(self._hardware.device(), self._hardware.weight_dtype)
        return images.contiguous(memory_format=layout)
