"""A run in words, for the console, and as the summary with which its run starts."""

import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from cifar_lab.config.fields import Component
from cifar_lab.config.hardware import usable_cores
from cifar_lab.config.inheritance import name_of
from cifar_lab.config.plan import Plan
from cifar_lab.config.schema import CLASSIFIER, SIDE, Config, SchedulerConfig
from cifar_lab.config.settings import spell
from cifar_lab.console import format_bytes, format_seconds, format_table, plural
from cifar_lab.optim.schedule import Schedule
from cifar_lab.runs.directory import FORMAT_VERSION
from cifar_lab.runs.summary import SCORES, UNKNOWN_AT_THE_START
from cifar_lab.training.preflight import Size
from cifar_lab.training.prepare import PreparedRun


def plan_text(prepared: PreparedRun, size: Size, directory: Path | None) -> str:
    plan, config, hardware = prepared.plan, prepared.config, prepared.plan.hardware
    arguments = _arguments(config.model)
    arguments += ["gradient checkpointing"] * config.model.gradient_checkpointing
    arguments += [f"BatchNorm in groups of {n}" for n in [config.model.norm_batch] if n]
    arguments += [f"{size.parameters:,} parameters"]
    arguments += [f"{size.trainable:,} of them not frozen"] * bool(config.model.freeze)
    kind = "GPU" if hardware.gpus else "CPU device"
    threads = "" if hardware.gpus else f", {plural(hardware.threads, 'thread')} a process"
    origin = f", from {prepared.dataset.origin}" if prepared.dataset.origin else ""
    rows = [
        ("Data", f"{prepared.dataset.description}{origin}"),
        *(("", note) for note in prepared.selection.notes),
        ("", _data_sizes(prepared)),
        *(("", f"and outside data, through {x}") for x in [_outside_data(config)] if x),
        ("Model", ", ".join([config.model.name, *arguments])),
        (
            "Hardware",
            f"{plural(hardware.devices * hardware.nodes, kind)} ({hardware.strategy}){threads}, "
            f"{hardware.device_name}",
        ),
        ("Precision", hardware.precision + ", with CPU kernels" * hardware.winograd),
        ("Memory", ", ".join(f"{name} {format_bytes(n)}" for name, n in size.state_bytes.items())),
        (
            "Batch",
            f"{config.data.batch_size} = {plural(hardware.devices_per_step, 'device')} x "
            f"{plural(config.trainer.accumulate_grad_batches, 'micro-batch')} x {plan.micro_batch}",
        ),
        *_hard_examples(plan),
        ("Optimizer", _optimizer(prepared)),
        ("Schedule", _schedule(prepared)),
        *_own_parts(config),
        ("Steps", f"{plan.steps:,} in {plural(plan.epochs, 'epoch')} of {plan.steps_per_epoch:,}"),
        ("Run", str(directory or "none, as this is a dry run")),
    ]
    return format_table(rows)


def result_text(summary: dict[str, Any]) -> str:
    lines = ["The test set was not scored."]
    if summary["test_accuracy"] is not None:
        augmented = summary["test_accuracy_tta"]
        lines[0] = (
            f"Test accuracy {summary['test_accuracy']:.2%}"
            + (f" ({augmented:.2%} with test-time augmentation)" if augmented is not None else "")
            + f" on {summary['test_images']:,} images; data: {summary['data']['description']}"
            + f", and outside data through {summary['outside_data']}"
            * bool(summary["outside_data"])
        )
    own = {k: v for k, v in summary.items() if k.startswith("test_") and k not in SCORES}
    lines += [f"{key} {value:.4g}" for key, value in own.items() if value is not None]
    lines.append(
        f"{plural(summary['steps'], 'step')} in {format_seconds(summary['total_seconds'])}, "
        f"{summary['images_per_second']:,.0f} images/s in training, "
        f"peak memory {format_bytes(summary['peak_memory_bytes'])}, "
        f"activations {format_bytes(summary['activation_bytes'])}"
    )
    if summary["skipped_steps"]:
        lines.append(f"The fp16 scaler skipped {plural(summary['skipped_steps'], 'update')}.")
    return "\n".join(lines)


def starting_summary(prepared: PreparedRun, size: Size, steps_done: int) -> dict[str, Any]:
    plan, hardware = prepared.plan, prepared.plan.hardware
    packages = ("cifar-lab", "torch", "torchvision", "lightning", "hydra-core", "numpy")
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "steps": steps_done,
        "planned_steps": plan.steps,
        "steps_per_epoch": plan.steps_per_epoch,
        "parameters": size.parameters,
        "flops": size.flops,
        "outside_data": _outside_data(prepared.config),
        "strategy": hardware.strategy,
        "devices": hardware.devices,
        "num_nodes": hardware.nodes,
        "precision": hardware.precision,
        **dict.fromkeys(UNKNOWN_AT_THE_START),
        "data": prepared.dataset.record()
        | prepared.selection.record()
        | {"train_images": plan.train_images, "val_images": plan.val_images},
        "hardware": {
            "accelerator": hardware.accelerator.name,
            "name": hardware.device_name,
            "usable_cores": usable_cores(),
            "threads": hardware.threads,
            "winograd": hardware.winograd,
            "platform": platform.platform(),
        },
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in packages},
        "git_commit": _git_commit(),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _outside_data(config: Config) -> str | None:
    """A score with published weights does not compare with one from the run's images alone."""
    arguments = config.model.arguments
    if arguments.get("pretrained") and not config.init_from:
        name = arguments.get("architecture") or arguments.get("model_name") or config.model.name
        return f"the published weights of {name}"
    return None


def _data_sizes(prepared: PreparedRun) -> str:
    def part(scored: int, held: int) -> str:
        return f"{held:,}" if scored == held else f"{scored:,} of {held:,}"

    plan = prepared.plan
    return (
        f"{plan.train_images:,} training, {part(plan.scored_val_images, plan.val_images)} "
        f"validation and {part(plan.scored_test_images, plan.test_images)} test images, "
        f"{len(prepared.dataset.classes)} classes"
        + f", at {plan.config.data.image_size} px"
        * (plan.config.data.image_size != SIDE)
    )


def _arguments(component: Component) -> list[str]:
    return [f"{name} {spell(value)}" for name, value in component.arguments.items()]


def _in_words(component: Component, name: str | None = None) -> str:
    return ", ".join([name or name_of(component.target), *_arguments(component)])


def _own_parts(config: Config) -> list[tuple[str, str]]:
    rows = [("Loss", _in_words(config.loss))] if isinstance(config.loss, Component) else []
    if weights := getattr(config.loss, "class_weights", None):
        rows = rows or [("Loss", f"cross-entropy, class weights {spell(weights)}")]
    rows += [("Module", _in_words(config.module))] * (config.module.target != CLASSIFIER)
    callbacks = {name: Component(**node) for name, node in config.trainer.callbacks.items()}
    titled = {"Transform": config.data.augment.transforms, "Metric": config.metrics}
    for title, entries in (titled | {"Callback": callbacks}).items():
        rows += [(title, f"{name}: {_in_words(entry)}") for name, entry in entries.items()]
    return rows


def _hard_examples(plan: Plan) -> list[tuple[str, str]]:
    words = (
        f"after step {plan.hard_examples_start:,}, {plan.passes_per_epoch} passes an epoch, "
        f"{plan.config.data.hard_examples.hardest:.0%} of each for the highest losses"
    )
    return [("Hard examples", words)] if plan.passes_per_epoch > 1 else []


def _optimizer(prepared: PreparedRun) -> str:
    config, plan = prepared.config.optimizer, prepared.plan
    name = _in_words(config, config.name) if isinstance(config, Component) else config.name
    groups = {key: getattr(config, key).lr for key in ("filters", "matrices", "biases")}
    own = ", ".join(f"{key} {lr * plan.lr_scale:g}" for key, lr in groups.items() if lr)
    return f"{name}, peak learning rate {plan.peak_lr:g}" + f" ({own})" * bool(own)


def _schedule(prepared: PreparedRun) -> str:
    config, plan = prepared.config.scheduler, prepared.plan
    if not isinstance(config, SchedulerConfig):
        return _in_words(config, config.name) + f", following {config.monitor}" * bool(
            config.monitor
        )
    schedule = Schedule(config, plan.steps, plan.steps_per_epoch)
    words: list[str] = [schedule.config.name]
    if schedule.warmup_steps:
        words.append(f"warm-up of {plural(schedule.warmup_steps, 'step')}")
    if schedule.config.name == "multistep":
        cuts = ", ".join(str(mark) for mark in schedule.milestones if mark < schedule.steps)
        words.append(f"x{schedule.config.gamma:g} after steps {cuts}" if cuts else "no cut reached")
    return ", ".join(words)


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _git_commit() -> str | None:
    """cifar_lab's own commit, when it runs from a checkout; with -dirty for unsaved changes."""
    checkout = Path(__file__).resolve().parents[2]
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=10)
            return done.stdout.strip() or None
    return None
