"""The jobs of a sweep: making and checking them, and finding the run that each one is."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

from cifar_lab import console
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.config.targets.instantiate import check_targets
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import Run, code_copy
from cifar_lab.runs.ancestry import DataRecords
from cifar_lab.runs.directory import SUMMARY_FILE, has_progress
from cifar_lab.runs.identity import BUDGET, Change, Identity
from cifar_lab.runs.migration import earlier_job_names, reading_data_like
from cifar_lab.runs.user_code import Code
from cifar_lab.text import format_seconds, plural

SECONDS_BETWEEN_LINES = 5.0
_LONGEST_NAME = 100
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class SweepJob:
    swept: Mapping[str, str]
    identity: Identity
    code: Code
    directory: Path
    notices: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()
    """Why an earlier run of it no longer counts."""

    @property
    def config(self) -> Config:
        return self.identity.config

    @property
    def title(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.swept.items()) or "the one job"

    @property
    def status(self) -> str:
        return _status_of(self.directory)


def make_job(loader: ConfigLoader, fixed: Sequence[str], swept: Mapping[str, str]) -> SweepJob:
    """It has no directory until `Placing` finds or names one."""
    own = (f"{key}={value}" for key, value in swept.items())
    composed = loader.compose([*fixed, *own], is_whole=True)
    if composed.config.resume not in (None, "auto") or composed.config.resume_changed:
        raise CifarLabError(
            "A sweep takes no resume= or resume_changed=. Repeat it with its hydra.sweep.dir."
        )
    if composed.has_auto_seed:
        raise CifarLabError("seed=auto chooses all the seeds. Give it alone, or list the seeds.")
    config, code = code_copy.for_new_run(with_setting(composed.config, "resume", "auto"))
    with code.in_use():
        check_targets(config, imported_by="A sweep's jobs")
    return SweepJob(swept, Identity.of(config, code), code, Path(), composed.notices)


def keeps_nothing(config: Config) -> bool:
    return bool(config.dry_run or config.trainer.fast_dev_run)


def check_each(
    check: Callable[[_Item], _Result], items: Sequence[_Item], noun: str
) -> list[_Result]:
    """Map under a bar; in a file or a pipe, with a line now and then."""
    console.say(f"Checking {plural(len(items), noun)}.")
    began = said = time.monotonic()
    results = []
    with console.progress_bar(BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task(noun, total=len(items))
        for done, item in enumerate(items, 1):
            results.append(check(item))
            bar.advance(task)
            now = time.monotonic()
            if bar.disable and done < len(items) and now - said >= SECONDS_BETWEEN_LINES:
                said, left = now, format_seconds((now - began) / done * (len(items) - done))
                console.say(f"Checked {done:,} of {len(items):,}, about {left} left.")
    return results


class Placing:
    """Finds each job's run in a sweep's directory, or names a new directory for it."""

    def __init__(self, sweep_dir: Path) -> None:
        self._folder, self._data = sweep_dir, DataRecords()
        self._placed: dict[Hashable, SweepJob] = {}
        self._claimed: set[Path] = set()
        self._by_hash: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(sweep_dir.glob("*/"), key=lambda path: (len(path.name), path.name)):
            if found := hash_in_name(path):
                self._by_hash[found].append(path)
        self._taken = {path for paths in self._by_hash.values() for path in paths}

    def place(self, jobs: Sequence[SweepJob]) -> list[SweepJob]:
        """Equal jobs get the same directory. A stale run is left as it is."""
        new = {key: job for job in jobs if (key := _key_of(job)) not in self._placed}
        found = {key: self._earlier_runs(job) for key, job in new.items()}
        fresh = {path for runs in found.values() for path, changes in runs.items() if not changes}
        for key, runs in found.items():
            if own := next(
                (p for p, changes in runs.items() if not changes and self._claim(p)), None
            ):
                self._placed[key] = replace(new[key], directory=own)
                continue
            # A run that another job has is not this job's past.
            reasons = (_reasons(changes) for path, changes in runs.items() if path not in fresh)
            stale = min(filter(None, reversed(list(reasons))), key=len, default=())
            self._placed[key] = replace(new[key], directory=self._new_name(new[key]), stale=stale)
        return [self._placed[_key_of(job)] for job in jobs]

    def _claim(self, path: Path) -> bool:
        """Jobs may share a finished run, as for two copies of the same data, but no other."""
        is_claimed = path in self._claimed
        self._claimed.add(path)
        return not is_claimed or _status_of(path) == "finished"

    def _earlier_runs(self, job: SweepJob) -> dict[Path, list[Change]]:
        """The finished ones first, each with what sets it apart from the job."""
        hashes = (job.identity.job, *earlier_job_names(job.config))
        runs = [Run(path) for name in hashes for path in self._by_hash.get(name, ())]
        runs.sort(key=lambda run: _status_of(run.path) != "finished")
        return {run.path: self.changes(job, run) for run in runs}

    def changes(self, job: SweepJob, run: Run) -> list[Change]:
        try:
            earlier = run.identity
        except CifarLabError:  # resuming will mend it, or say what is wrong
            return []
        code = Code.find([*job.code.roots, *code_copy.modules_of(earlier.code)], job.code)
        identity = replace(job.identity, code=code.digests)
        changes = identity.changes_since(earlier)
        if not has_progress(run.path) and run.status != "finished":
            return [change for change in changes if change.part == "recipe"]  # it has no result
        if changes:
            return changes
        config = reading_data_like(earlier.config, job.config)
        with code.in_use():
            return identity.with_data(self._data(config, run.path)).changes_since(earlier)

    def _new_name(self, job: SweepJob) -> Path:
        keys = (key.removesuffix("._target_").split(".")[-1] for key in job.swept)
        parts = "_".join(map("{}-{}".format, keys, job.swept.values()))
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", parts)[:_LONGEST_NAME].strip("-.")
        name = f"{name}_{job.identity.job}".lstrip("_")
        versions = (self._folder / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        self._taken.add(path := next(path for path in versions if path not in self._taken))
        return path


def hash_in_name(directory: Path) -> str | None:
    found = re.search(r"(?:^|_)([0-9a-f]{10})(-\d+)?$", directory.name)
    return found[1] if found else None


def _reasons(changes: list[Change]) -> tuple[str, ...]:
    """None for a run that had another recipe from its start."""
    if any(change.part == "recipe" and change.name not in BUDGET for change in changes):
        return ()
    return tuple(change.text for change in changes if change.part != "recipe")


def _key_of(job: SweepJob) -> Hashable:
    return job.identity.digest, job.config.data.root, job.config.data.rules


def _status_of(directory: Path) -> str:
    try:
        return Run(directory).status
    except CifarLabError:
        return "damaged" if (directory / SUMMARY_FILE).exists() else "not started"
