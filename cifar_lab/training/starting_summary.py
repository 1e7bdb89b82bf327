"""The summary with which a run starts: its plan, and where it came from."""

import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from cifar_lab.config.hardware import usable_cores
from cifar_lab.config.schema import Config
from cifar_lab.runs.directory import FORMAT_VERSION
from cifar_lab.runs.summary import UNKNOWN_AT_THE_START
from cifar_lab.training.preflight import Size
from cifar_lab.training.prepare import PreparedRun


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
        "outside_data": outside_data(prepared.config),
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


def outside_data(config: Config) -> str | None:
    """A score with published weights does not compare with one from the run's images alone."""
    arguments = config.model.arguments
    if arguments.get("pretrained") and not config.init_from:
        name = arguments.get("architecture") or arguments.get("model_name") or config.model.name
        return f"the published weights of {name}"
    return None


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
