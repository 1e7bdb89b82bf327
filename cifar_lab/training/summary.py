"""What summary.json holds: the plan and the origin from the start, and then the progress."""

import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from cifar_lab.config.hardware.resolve import usable_cores
from cifar_lab.data.splits import data_record
from cifar_lab.runs.directory import FORMAT_VERSION
from cifar_lab.runs.metrics import UNKNOWN_AT_THE_START
from cifar_lab.runs.user_code import Code
from cifar_lab.training.planning.memory import Size
from cifar_lab.training.planning.prepare import PreparedRun
from cifar_lab.training.planning.resume import ResumePoint

_FOR_RESUMING_ALONE = ("epoch_totals", "since_last_row", "validation")


@dataclass
class Progress:
    """What a resumed run needs besides tensors. Checkpoints hold it as a dictionary."""

    steps: int = 0
    skipped_steps: int = 0
    stopped_early: bool = False
    epoch_totals: dict[str, list[Any]] = field(default_factory=dict)
    """By column: the epoch's sum or extreme so far, and the steps that a mean divides it by.

    None in their place stands for every step of the epoch so far.
    """
    since_last_row: dict[str, float] = field(default_factory=dict)
    """By column: the latest value that no row holds yet."""
    validation: dict[str, float | None] = field(default_factory=dict)
    """The latest validation, under the summary's keys."""
    best_val_accuracy: float | None = None
    best_step: int | None = None
    sparsity: float | None = None
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    compile_steps: int = 0
    """The steps that `compile_seconds` holds, and `train_seconds` does not."""
    total_seconds: float = 0.0
    peak_memory_bytes: int = 0
    activation_bytes: int = 0

    @property
    def timed_steps(self) -> int:
        return self.steps - self.compile_steps

    def for_summary(self, batch_size: int) -> dict[str, Any]:
        figures = {k: v for k, v in asdict(self).items() if k not in _FOR_RESUMING_ALONE}
        speed = self.timed_steps * batch_size / max(self.train_seconds, 1e-9)
        # If every step counted as compiling, a report must not take 0 for a measurement.
        return figures | self.validation | {"images_per_second": speed or None}


def starting_summary(
    prepared: PreparedRun, size: Size, start: ResumePoint, code: Code
) -> dict[str, Any]:
    plan, hardware = prepared.plan, prepared.plan.hardware
    packages = ("cifar-lab", "torch", "torchvision", "lightning", "hydra-core", "numpy")
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "steps": start.steps_done,
        "planned_steps": plan.steps,
        "steps_per_epoch": plan.steps_per_epoch,
        "parameters": size.parameters,
        "flops": size.flops,
        "outside_data": start.identity.outside_data,
        "strategy": hardware.strategy,
        "devices": hardware.devices,
        "num_nodes": hardware.nodes,
        "precision": hardware.precision,
        **dict.fromkeys((*UNKNOWN_AT_THE_START, "compile_seconds", "compile_steps")),
        "data": data_record(prepared.dataset, prepared.selection),
        "hardware": {
            "accelerator": hardware.accelerator.name,
            "name": hardware.device_name,
            "usable_cores": usable_cores(),
            "threads": hardware.threads,
            "winograd": hardware.winograd,
            "amx": hardware.amx,
            "compile": hardware.compile,
            "platform": platform.platform(),
        },
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in packages},
        "identity": start.identity.record(),
        "git_commit": _own_commit(),
        "user_git": _users_repository(code),
        "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


@cache
def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


@cache
def _own_commit() -> str | None:
    """cifar_lab's, when it runs from a checkout; with -dirty for unsaved changes."""
    checkout = Path(__file__).resolve().parents[2]
    return _commit(checkout) if (checkout / ".git").exists() else None


def _users_repository(code: Code) -> dict[str, Any] | None:
    """The one that holds their code, or else the folder that they run from."""
    if any(source.is_copy for source in code.sources.values()):
        return None
    files = [source.path for source in code.sources.values()]
    folder = files[0].parent if files else Path.cwd()
    if not (commit := _commit(folder)):
        return None
    are_tracked = not files or _git(folder, "ls-files", "--error-unmatch", "--", *files)
    is_clean = bool(are_tracked) and not commit.endswith("-dirty")
    return {"commit": commit.removesuffix("-dirty"), "clean": is_clean}


def _commit(folder: Path) -> str | None:
    return _git(folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")


def _git(folder: Path, *arguments: str | Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", *map(str, arguments)]
        said = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
        return said.stdout.decode(errors="replace").strip()
    return None
