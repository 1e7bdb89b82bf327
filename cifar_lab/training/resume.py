"""Deciding whether a run directory may be continued, and from where."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cifar_lab.config.saved import read_settings
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import (
    BUDGET_KEYS,
    differing_keys,
    parse_config,
    recipe_of,
    spell,
)
from cifar_lab.data.dataset import same_classes
from cifar_lab.errors import CifarLabError
from cifar_lab.files import writing
from cifar_lab.runs.checkpoints import OWN_KEY, DamagedCheckpointError, read_checkpoint
from cifar_lab.runs.directory import NewerFormatError, checkpoint_path, read_summary
from cifar_lab.training.prepare import PreparedRun


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None = None
    steps_done: int = 0
    finished: bool = False
    damaged: tuple[Path, ...] = ()
    notices: tuple[str, ...] = ()

    def set_damaged_aside(self) -> None:
        """Otherwise the next save would keep a damaged file as the good previous one."""
        for path in self.damaged:
            with writing(path):
                path.replace(path.with_suffix(".damaged"))


def check_recipe(directory: Path, config: Config, saved: dict[str, Any] | None = None) -> None:
    old, new = recipe_of(parse_config(saved or read_settings(directory))), recipe_of(config)
    changed = [key for key in differing_keys(old, new) if key not in BUDGET_KEYS]
    if changed == ["model.name"]:  # the same network; the first release misnamed users' own
        return
    if changed:
        lines = "".join(f"\n  {k}: {spell(old.get(k))} -> {spell(new.get(k))}" for k in changed)
        raise CifarLabError(
            f"Resuming {directory} would change its recipe:{lines}\n"
            "Leave these as they were, or use init_from in place of resume to start a new run "
            "from its weights."
        )


def find_resume_point(directory: Path, prepared: PreparedRun) -> ResumePoint:
    """Read, and change nothing."""
    summary: dict[str, Any] = {}
    try:
        summary = read_summary(directory)
    except NewerFormatError:
        raise
    except CifarLabError:
        pass  # the checkpoint holds all that a summary is rebuilt from
    if summary.get("status") == "finished" and summary.get("planned_steps") == prepared.plan.steps:
        _check_data(directory, summary["data"], prepared)
        return ResumePoint(steps_done=summary["steps"], finished=True)

    path, record, damaged = _newest_good_checkpoint(directory)
    notices = [f"{bad} is damaged, so {path} is used." for bad in damaged]
    if path is None:
        if summary.get("steps"):
            raise CifarLabError(
                f"{directory} had reached step {summary['steps']}, but its checkpoints are gone. "
                "Restore them, or start a new run in another directory."
            )
        with suppress(KeyError):
            _check_data(directory, summary["data"], prepared)
        return ResumePoint(
            notices=("There is no checkpoint yet, so the run starts from its first step.",)
        )

    check_recipe(directory, prepared.config, record["config"])  # config.yaml may have been edited
    _check_data(directory, record["data"], prepared)
    steps_done, planned = record["progress"]["steps"], record["planned_steps"]
    if prepared.plan.steps < planned:
        raise CifarLabError(
            f"{directory} was planned for {planned:,} steps, and trainer.max_epochs and "
            f"trainer.max_steps now allow {prepared.plan.steps:,}. A budget can only grow."
        )
    if prepared.plan.steps > planned:
        notices.append(
            f"The budget grows from {planned:,} to {prepared.plan.steps:,} steps, so the "
            "schedule is re-planned, and the run continues on the longer one."
        )
    was, now = record["precision"], prepared.plan.hardware.precision
    if was != now:
        notices.append(
            f"The precision changes from {was} to {now}. Set trainer.precision to choose."
        )
    notices += _changed_callbacks(parse_config(record["config"]), prepared.config)
    notices.append(f"Resuming after step {steps_done:,} of {prepared.plan.steps:,}.")
    return ResumePoint(path, steps_done, False, tuple(damaged), tuple(notices))


def _changed_callbacks(old: Config, new: Config) -> Iterator[str]:
    """They are no part of the recipe, and yet they may bear on what is learned."""
    before, after = old.trainer.callbacks, new.trainer.callbacks
    for name in {**before, **after}:
        was, now = (spell(side[name]) if name in side else "absent" for side in (before, after))
        if before.get(name) != after.get(name):
            yield f"trainer.callbacks.{name} changes from {was} to {now}."


def _newest_good_checkpoint(directory: Path) -> tuple[Path | None, dict[str, Any], list[Path]]:
    damaged: list[Path] = []
    for name in ("last", "previous", "best"):
        path = checkpoint_path(directory, name)
        if path.exists():
            try:
                return path, read_checkpoint(path)[OWN_KEY], damaged
            except DamagedCheckpointError:
                damaged.append(path)
    if damaged:
        raise CifarLabError(
            f"Every checkpoint in {damaged[0].parent} is damaged. "
            "Restore one from a copy, or start a new run in another directory."
        )
    return None, {}, damaged


def _check_data(directory: Path, saved: dict[str, Any], prepared: PreparedRun) -> None:
    dataset = prepared.dataset
    is_same = saved["fingerprint"] == dataset.fingerprint
    if not (is_same and same_classes(saved["classes"], dataset.classes)):
        raise CifarLabError(
            f"{directory} was trained on other data ({saved['description']}, from "
            f"{saved['origin']}) than {dataset.origin} holds now. Point data.root at that data."
        )
    if saved.get("selection") != prepared.selection.record().get("selection"):
        raise CifarLabError(
            f"{directory} was trained on other images or labels than data.subset and data.labels "
            "give now. Restore those files, and the data in its own layout."
        )
