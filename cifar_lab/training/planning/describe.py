"""A run's plan and its result, in words for the console."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.plan import Plan, lr_scale
from cifar_lab.config.schema import CLASSIFIER, Config, ModelConfig
from cifar_lab.config.schema.data import SIDE
from cifar_lab.config.schema.fields import Component
from cifar_lab.config.schema.optim import SchedulerConfig
from cifar_lab.config.settings import spell
from cifar_lab.config.targets import name_of
from cifar_lab.optim.schedule import Schedule
from cifar_lab.runs.metrics import SCORES
from cifar_lab.text import format_bytes, format_seconds, format_table, plural
from cifar_lab.training.planning.memory import Size
from cifar_lab.training.planning.prepare import PreparedRun

Rows = Iterator[tuple[str, str]]
_LONG_RUN_FLOPS = 5e13  # for each thread, which is a quarter of an hour or so


def plan_text(
    prepared: PreparedRun, size: Size, outside: str | None, directory: Path | None
) -> str:
    plan, config = prepared.plan, prepared.config
    rows = [
        *_data(prepared, outside),
        ("Model", ", ".join(_model(config.model, size))),
        *_hardware(plan.hardware),
        ("Memory", ", ".join(f"{name} {format_bytes(n)}" for name, n in size.state_bytes.items())),
        *(_training(plan) if plan.steps else [("Steps", "none; the starting weights are scored")]),
        ("Run", str(directory or "none, as this is a dry run")),
    ]
    return format_table(rows)


def is_long(plan: Plan, flops: int | None, steps_done: int) -> bool:
    """On a GPU the progress bar knows within seconds, and a probe would stay in its memory."""
    images = (plan.steps - steps_done) * plan.config.data.batch_size
    threads = plan.hardware.threads * plan.hardware.processes
    return not plan.hardware.gpus and 3 * (flops or 0) * images > _LONG_RUN_FLOPS * threads


def result_text(summary: dict[str, Any], init_from: str | None) -> str:
    scored = summary["test_accuracy"] is not None
    lines = [_score(summary, init_from) if scored else "The test set was not scored."]
    own = {k: v for k, v in summary.items() if k.startswith("test_") and k not in SCORES}
    lines += [f"{key} {value:.4g}" for key, value in own.items() if value is not None]
    if not summary["planned_steps"]:
        return "\n".join(lines)
    rate = summary["images_per_second"]
    speed = f"{rate:,.0f} images/s in training, " if rate else ""
    lines.append(
        f"{plural(summary['steps'], 'step')} in {format_seconds(summary['total_seconds'])}, "
        f"{speed}peak memory {format_bytes(summary['peak_memory_bytes'])}, "
        f"activations {format_bytes(summary['activation_bytes'])}"
    )
    if summary.get("compile_steps"):
        lines.append(
            f"Compiling and tuning took {format_seconds(summary['compile_seconds'])}, with the "
            f"{plural(summary['compile_steps'], 'step')} in which they happened."
        )
    if summary["skipped_steps"]:
        lines.append(f"The fp16 scaler skipped {plural(summary['skipped_steps'], 'update')}.")
    return "\n".join(lines)


def _score(summary: dict[str, Any], init_from: str | None) -> str:
    text = f"Test accuracy {summary['test_accuracy']:.2%}"
    if (augmented := summary["test_accuracy_tta"]) is not None:
        text += f" ({augmented:.2%} with test-time augmentation)"
    text += f" on {summary['test_images']:,} images; data: {summary['data']['description']}"
    if seen := summary["data"].get("seen_test_images"):
        text += f", with {plural(seen, 'test image')} that earlier weights were trained on"
    if summary["outside_data"]:
        text += f", and outside data through {summary['outside_data']}"
    return f"{text}, and whatever {init_from} had learned from" if init_from else text


def _data(prepared: PreparedRun, outside: str | None) -> Rows:
    def part(scored: int, held: int) -> str:
        return f"{held:,}" if scored == held else f"{scored:,} of {held:,}"

    plan, dataset, side = prepared.plan, prepared.dataset, prepared.config.data.image_size
    yield "Data", dataset.description + (f", from {dataset.origin}" if dataset.origin else "")
    yield from (("", note) for note in prepared.selection.notes)
    sizes = (
        f"{plan.train_images:,} training, {part(plan.scored_val_images, plan.val_images)} "
        f"validation and {part(plan.scored_test_images, plan.test_images)} test images, "
        f"{len(dataset.classes)} classes"
    )
    yield "", sizes if side == SIDE else f"{sizes}, at {side} px"
    if outside:
        yield "", f"and outside data, through {outside}"


def _model(model: ModelConfig, size: Size) -> Iterator[str]:
    yield _in_words(model, model.name)
    if model.gradient_checkpointing:
        yield "gradient checkpointing"
    if model.norm_batch:
        yield f"BatchNorm in groups of {model.norm_batch}"
    yield f"{size.parameters:,} parameters"
    if model.freeze:
        yield f"{size.trainable:,} of them not frozen"


def _hardware(hardware: Hardware) -> Rows:
    devices = plural(hardware.devices * hardware.nodes, "GPU" if hardware.gpus else "CPU device")
    threads = "" if hardware.gpus else f", {plural(hardware.threads, 'thread')} a process"
    yield "Hardware", f"{devices} ({hardware.strategy}){threads}, {hardware.device_name}"
    kernels = ", with CPU kernels" + " that train in bf16 on AMX" * hardware.amx
    means = kernels * hardware.winograd + ", compiled" * hardware.compile
    yield "Precision", hardware.precision + means


def _training(plan: Plan) -> Rows:
    yield from _batch(plan)
    yield "Optimizer", _optimizer(plan)
    yield "Schedule", ", ".join(_schedule(plan))
    yield from _own_parts(plan.config)
    yield "Steps", f"{plan.steps:,} in {plural(plan.epochs, 'epoch')} of {plan.steps_per_epoch:,}"


def _batch(plan: Plan) -> Rows:
    data, devices = plan.config.data, plural(plan.hardware.devices_per_step, "device")
    micro_batches = plural(plan.config.trainer.accumulate_grad_batches, "micro-batch")
    yield "Batch", f"{data.batch_size} = {devices} x {micro_batches} x {plan.micro_batch}"
    if data.views:
        yield "Views", f"the augmented images, and {', '.join(data.views)}"
    if plan.passes_per_epoch > 1:
        words = (
            f"after step {plan.hard_examples_start:,}, {plan.passes_per_epoch} passes an epoch, "
            f"{data.hard_examples.hardest:.0%} of each for the highest losses"
        )
        yield "Hard examples", words


def _optimizer(plan: Plan) -> str:
    config = plan.config.optimizer
    name = _in_words(config, config.name) if isinstance(config, Component) else config.name
    groups = {key: getattr(config, key).lr for key in ("filters", "matrices", "biases")}
    own = ", ".join(f"{key} {lr * lr_scale(plan.config):g}" for key, lr in groups.items() if lr)
    rate = plan.peak_lr
    peak = "at its own learning rate" if rate is None else f"peak learning rate {rate:g}"
    return f"{name}, {peak}" + (f" ({own})" if own else "")


def _schedule(plan: Plan) -> Iterator[str]:
    config = plan.config.scheduler
    if not isinstance(config, SchedulerConfig):
        yield _in_words(config, config.name)
        if config.monitor:
            yield f"following {config.monitor}"
        return
    schedule = Schedule(config, plan.steps, plan.steps_per_epoch)
    yield config.name
    if schedule.warmup_steps:
        yield f"warm-up of {plural(schedule.warmup_steps, 'step')}"
    if config.name == "multistep":
        cuts = ", ".join(str(mark) for mark in schedule.milestones if mark < schedule.steps)
        yield f"x{config.gamma:g} after steps {cuts}" if cuts else "no cut reached"


def _own_parts(config: Config) -> Rows:
    if isinstance(config.loss, Component):
        yield "Loss", _in_words(config.loss)
    elif config.loss.class_weights:
        yield "Loss", f"cross-entropy, class weights {spell(config.loss.class_weights)}"
    if config.module.target != CLASSIFIER:
        yield "Module", _in_words(config.module)
    callbacks = {name: Component(**node) for name, node in config.trainer.callbacks.items()}
    transforms = config.data.augment.transforms | {
        f"{name} of {view}": entry
        for view, augment in config.data.views.items()
        for name, entry in augment.transforms.items()
    }
    titled = {"Transform": transforms, "Metric": config.metrics, "Callback": callbacks}
    for title, entries in titled.items():
        yield from ((title, f"{name}: {_in_words(entry)}") for name, entry in entries.items())


def _in_words(component: Component, name: str | None = None) -> str:
    arguments = (f"{key} {spell(value)}" for key, value in component.arguments.items())
    return ", ".join([name or name_of(component.target), *arguments])
