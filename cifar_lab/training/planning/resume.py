"""Deciding whether a run directory may be continued, and from where."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cifar_lab.config.loading.overrides import path_override
from cifar_lab.config.loading.stages import STEP, source_path
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import parse_config, spell
from cifar_lab.errors import CifarLabError
from cifar_lab.files import writing
from cifar_lab.runs import code_copy
from cifar_lab.runs.checkpoints import OWN_KEY, DamagedCheckpointError, read_checkpoint
from cifar_lab.runs.directory import NewerFormatError, checkpoint_path, read_summary
from cifar_lab.runs.identity import BUDGET, Identity, Named, paths_in, run_of
from cifar_lab.runs.migration import UNKNOWN, stored_settings
from cifar_lab.runs.user_code import Code
from cifar_lab.text import shell_line
from cifar_lab.training.planning.prepare import PreparedRun


@dataclass(frozen=True)
class ResumePoint:
    identity: Identity
    """That of the run from here on."""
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


def identify(config: Config, directory: Path | None) -> tuple[Identity, Code]:
    """A run's identity apart from its data, and its code. `directory` is one that it continues."""
    if directory is None:
        config, code = code_copy.for_new_run(config)
        identity = Identity.of(config, code)
    else:
        earlier = _identity_so_far(directory)
        config, code = code_copy.for_resuming(config, earlier, directory)
        _check_recipe(directory, identity := Identity.of(config, code), earlier)
    named = (source_path(path) for key, path in paths_in(config).items() if key in identity.files)
    code.named = [(run_of(path) or path).resolve() for path in named]
    return identity, code


def find_resume_point(
    directory: Path | None, prepared: PreparedRun, identity: Identity
) -> ResumePoint:
    """Read, and change nothing."""
    if directory is None:
        return ResumePoint(identity)
    summary, plan = _summary(directory), prepared.plan
    if summary.get("status") == "finished" and summary.get("planned_steps") == plan.steps:
        identity = _continued(directory, identity, _identity_so_far(directory), summary["steps"])
        _check_kept_steps(directory, identity.config, summary["steps"])
        return ResumePoint(identity, steps_done=summary["steps"], finished=True)
    if summary.get("planned_steps") == 0 < plan.steps:
        raise CifarLabError(
            f"{directory} only scored its starting weights. To train them, start a new run with "
            f"{shell_line(path_override('init_from', directory))}."
        )
    path, record, damaged = _newest_good_checkpoint(directory)
    notices = [f"{bad} is damaged, so {path} is used." for bad in damaged]
    if path is None:
        if summary.get("steps"):
            raise CifarLabError(
                f"{directory} had reached step {summary['steps']}, but its checkpoints are gone. "
                "Restore them, or start a new run in another directory."
            )
        afresh = "There is no checkpoint yet, so the run starts from its first step."
        return ResumePoint(identity, notices=(afresh,))
    earlier = Identity.stored(parse_config(record["config"]), record)
    _check_recipe(directory, identity, earlier)  # config.yaml may have been edited
    steps_done, planned = record["progress"]["steps"], record["planned_steps"]
    identity = _continued(directory, identity, earlier, steps_done)
    events = [f"{text} at step {steps_done:,}" for text in _changed_callbacks(earlier, identity)]
    notices += [f"{text}." for text in (*identity.history[len(earlier.history) :], *events)]
    _check_kept_steps(directory, identity.config, steps_done)
    if plan.steps < planned:
        raise CifarLabError(
            f"{directory} was planned for {planned:,} steps, and trainer.max_epochs and "
            f"trainer.max_steps now allow {plan.steps:,}. A budget can only grow."
        )
    if plan.steps > planned:
        events.append(f"extended from {planned:,} to {plan.steps:,} steps at step {steps_done:,}")
        notices.append(
            f"The budget grows from {planned:,} to {plan.steps:,} steps, so the schedule is "
            "re-planned, and the run continues on the longer one."
        )
    was, now = record["precision"], plan.hardware.precision
    if was != now:
        notices.append(
            f"The precision changes from {was} to {now}. Set trainer.precision to choose."
        )
    notices.append(f"Resuming after step {steps_done:,} of {plan.steps:,}.")
    identity = replace(identity, history=(*identity.history, *events))
    return ResumePoint(identity, path, steps_done, False, tuple(damaged), tuple(notices))


def _identity_so_far(directory: Path) -> Identity:
    return Identity.stored(parse_config(stored_settings(directory)), _summary(directory))


def _check_recipe(directory: Path, identity: Identity, earlier: Identity) -> None:
    changes = identity.changes_since(earlier)
    if lines := [f"\n  {c.text}" for c in changes if c.part == "recipe" and c.name not in BUDGET]:
        raise CifarLabError(
            f"Resuming {directory} would change its recipe:{''.join(lines)}\n"
            "Leave these as they were, or use init_from in place of resume to start a new run "
            "from its weights."
        )


def _check_kept_steps(directory: Path, config: Config, done: int) -> None:
    """One that the run was asked to keep before may have been deleted on purpose."""
    earlier = parse_config(stored_settings(directory)).trainer.save_at_steps
    for step in set(config.trainer.save_at_steps) - set(earlier):
        if step <= done and not checkpoint_path(directory, f"{STEP}{step}").exists():
            raise CifarLabError(
                f"{directory} is past step {step:,}, so trainer.save_at_steps cannot keep it. "
                "Leave that step out, or start a new run."
            )


def _continued(directory: Path, identity: Identity, earlier: Identity, step: int) -> Identity:
    """Refuse other data and other code, or else add what has changed to the history."""
    # What the labels and the subset do is in the data, and the first weights are history by now.
    settled = ["data.labels", "data.subset"]
    first = [side.files.get("init_from", Named(UNKNOWN)).digest for side in (identity, earlier)]
    is_asked_anew = identity.config.resume == "auto" and UNKNOWN not in first
    if identity.config.init_from == earlier.config.init_from and not is_asked_anew:
        settled.append("init_from")
    files = {
        key: named if key in settled else identity.files.get(key, named)
        for key, named in earlier.files.items()
    }
    identity, events = replace(identity, files=files), []
    for change in identity.changes_since(earlier):
        if change.part == "data" or change.name == "init_from":
            remedy = "Restore that, or point data.root at a copy, or start a new run"
            raise CifarLabError(f"Cannot resume {directory}: {change.text}. {remedy}.")
        if change.name == UNKNOWN:
            events.append(f"The code was not recorded until step {step:,}")
        elif change.part in ("code", "file"):
            if not identity.config.resume_changed:
                raise CifarLabError(
                    f"{change.text} since {directory} was trained. To continue with the run's own "
                    f"copy, add {shell_line(path_override('code_from', directory))} "
                    "trust_code=true. To continue with the change, add resume_changed=true."
                )
            before = earlier.code.get(change.name) or earlier.digest
            events.append(f"{change.name} changed at step {step:,} (from {before[:8]})")
    return replace(identity, history=(*earlier.history, *events))


def _summary(directory: Path) -> dict[str, Any]:
    try:
        return read_summary(directory)
    except NewerFormatError:
        raise
    except CifarLabError:
        return {}  # the checkpoint holds all that a summary is rebuilt from


def _changed_callbacks(old: Identity, new: Identity) -> Iterator[str]:
    """They are no part of the recipe, and yet they may bear on what is learned."""
    before, after = old.config.trainer.callbacks, new.config.trainer.callbacks
    for name in {**before, **after}:
        was, now = (spell(side[name]) if name in side else "absent" for side in (before, after))
        if before.get(name) != after.get(name):
            yield f"trainer.callbacks.{name} changes from {was} to {now}"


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
