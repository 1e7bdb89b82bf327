"""Baselines are trained once: a job takes a copy of a finished run from below outputs/."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.loading.saved import write_settings
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import CifarLabError
from cifar_lab.files import writing
from cifar_lab.imports import quick_imports
from cifar_lab.runs import Run
from cifar_lab.runs.directory import (
    ROUNDS_FILE,
    SUMMARY_FILE,
    checkpoint_path,
    last_change,
    update_summary,
)
from cifar_lab.runs.predictions import PREDICTIONS_FILE
from cifar_lab.sweeps.jobs import Placing, SweepJob, hash_in_name
from cifar_lab.text import plural, printable

OUTPUTS = "outputs"


class OtherRuns:
    """Those in outputs/ of the working directory, or in an outputs/ that holds the sweep."""

    def __init__(self, sweep_dir: Path, on_cluster: bool) -> None:
        self._folder, self._on_cluster = sweep_dir, on_cluster
        self._placing = Placing(sweep_dir)

    def copy_for(self, jobs: Sequence[SweepJob]) -> None:
        """Give each job that has not begun a finished run, where there is one, and say so."""
        taken, outdated = Counter[Path](), 0
        for job in (job for job in jobs if not job.directory.exists()):
            equal = [p for p in self._by_hash.get(job.identity.job, ()) if self._is_run_of(job, p)]
            current = [path for path in equal if _is_of_this_version(Run(path))]
            outdated += bool(equal and not current)
            if source := next((path for path in current if _copy(path, job)), None):
                taken[source.parent if hash_in_name(source) else source] += 1
        for folder, count in taken.items():
            console.say(
                f"Taking {plural(count, 'finished run')} from {printable(str(folder))}. "
                "To train anew, set sweep.reuse=false."
            )
        if outdated:
            console.say(
                f"Not taking {plural(outdated, 'finished run')} from {OUTPUTS}, as cifar_lab or "
                "torch has changed since."
            )

    @cached_property
    def _by_hash(self) -> dict[str, list[Path]]:
        """A job's directory has its hash in its name, which spares reading its config."""
        found = defaultdict(list)
        above = [path for path in self._folder.resolve().parents if path.name == OUTPUTS]
        roots = {path.resolve(): path for path in (*above[:1], Path(OUTPUTS))}
        for folder, children, files in (entry for r in roots.values() for entry in os.walk(r)):
            is_run, path = SUMMARY_FILE in files, Path(folder)
            children[:] = [] if is_run else sorted(c for c in children if not c.startswith("."))
            with suppress(CifarLabError, KeyError, TypeError, AttributeError):  # it is damaged
                if is_run:
                    found[hash_in_name(path) or Run(path).identity.job].append(path)
        return found

    def _is_run_of(self, job: SweepJob, path: Path) -> bool:
        with suppress(CifarLabError, KeyError, TypeError, AttributeError):
            run = Run(path)
            config, is_tested = run.identity.config, run.summary["test_images"]
            return (
                run.status == "finished"
                and checkpoint_path(path, "last").is_file()
                and (not is_tested or (path / PREDICTIONS_FILE).is_file())
                and run.identity.job == job.identity.job
                and config.data.rules == job.config.data.rules
                and job.config.logger.name == "csv"  # any other must see the run being trained
                and self._had_the_hardware(job, run)
                and not self._placing.changes(job, run)
            )
        return False

    def _had_the_hardware(self, job: SweepJob, run: Run) -> bool:
        """Equal settings may say `auto`, which comes to something else on another machine."""
        if self._on_cluster:  # whose nodes cannot be seen from here
            return (run.path.parent / ".submitit").is_dir()
        with quick_imports():
            from cifar_lab.config.hardware.resolve import resolve_hardware

        now, then = resolve_hardware(job.config.trainer), run.summary
        used = (then["hardware"]["name"], then["precision"], then["strategy"], then["devices"])
        is_alike = used == (now.device_name, now.precision, now.strategy, now.devices)
        return is_alike and then["hardware"].get("amx", False) == now.amx


def _is_of_this_version(run: Run) -> bool:
    """An identity leaves our own code out, and yet people edit it between two sweeps."""
    with suppress(KeyError, TypeError, ValueError):
        began = datetime.fromisoformat(run.summary["imported"]).timestamp()
        return began > _last_edit() and run.summary["versions"]["torch"] == _torch_version()
    return False


@cache
def _last_edit() -> float:
    files = Path(__file__).parents[1].rglob("*")
    return max(file.stat().st_mtime for file in files if file.suffix in (".py", ".c", ".h"))


@cache
def _torch_version() -> str:
    return metadata.version("torch")


def _copy(source: Path, job: SweepJob) -> bool:
    """Whole or not at all. False if the run could not be read, or changed meanwhile."""
    staged, before = job.directory.with_name(".copying"), last_change(source)
    shutil.rmtree(staged, ignore_errors=True)  # what a killed sweep left
    try:
        shutil.copytree(source, staged, ignore=shutil.ignore_patterns(".lock", ROUNDS_FILE))
        run = Run(staged)
        if last_change(source) != before or run.status != "finished" or run.identity.history:
            return False
        write_settings(staged, with_setting(run.identity.config, "name", job.config.name))
        update_summary(staged, reused_from=run.summary.get("reused_from", str(source)))
        with writing(job.directory):
            staged.rename(job.directory)
    except OSError:  # if the disk is full, the job will say so
        return False
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return True
