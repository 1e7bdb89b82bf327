"""A multirun from its overrides to its closing table."""

import shlex
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from cifar_lab import console
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.loading.overrides import literal
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run
from cifar_lab.runs.directory import create_unique, locked
from cifar_lab.sweeps.jobs import Placing, SweepJob, check_each, keeps_nothing, make_job
from cifar_lab.sweeps.launchers import SweepProgress, run_locally, run_on_cluster
from cifar_lab.sweeps.space import Space
from cifar_lab.text import format_table, plural


def sweep(loader: ConfigLoader, overrides: Sequence[str]) -> Path:
    """Run what has not finished yet, and return the sweep's directory."""
    space = Space.of(loader, overrides)
    first = loader.compose(space.fixed)
    hydra = first.hydra_config.hydra
    in_files = {**(OmegaConf.select(hydra, "sweeper.params") or {}), **first.config.search.space}
    space = Space.of(loader, [*(f"{key}={value}" for key, value in in_files.items()), *overrides])
    base = loader.compose(space.fixed).config
    searches = bool(base.search.space) or space.has_intervals
    trials = 0
    if searches:
        require_extra("search", "A search", "optuna")
        console.say(f"Searching over {', '.join(space.varied)}.")
        from cifar_lab.sweeps.search import check_search, run_search

        trials = check_search(space, base)

    destination = first.sweep_dir
    # Every job is checked before the first one starts.
    job_at = partial(make_job, loader, space.fixed)
    grid = [job_at({})] if searches else check_each(job_at, list(space.grid()), "job")
    if keeps_nothing(base):
        grid = Placing(destination.path).place(grid)
        with StopRequest().listening() as stop:
            _fail_if_any(run_locally(grid, 1, stop, SweepProgress(len(grid), 1)), len(grid))
        return destination.path
    path = create_unique(destination.path) if destination.from_clock else destination.path
    done: dict[Path, SweepJob] = {}
    failed: list[SweepJob] = []
    progress = SweepProgress(trials, base.sweep.jobs)

    def execute(jobs: Sequence[SweepJob], earlier_trials: int = 0) -> None:
        jobs = list({job.directory: job for job in jobs}.values())  # equal ones run once
        done.update({job.directory: job for job in jobs})
        due = [job for job in jobs if job.status != "finished"]
        if len(due) < len(jobs):
            console.say(f"Skipping {plural(len(jobs) - len(due), 'finished job')}.")
        for why, count in Counter(job.stale for job in due if job.stale).items():
            again = f"Running {plural(count, 'job')} again, and keeping the earlier runs"
            console.say(f"{again}: {'; '.join(why)}.")
        progress.done = earlier_trials + len(jobs) - len(due)
        if not searches:
            progress.total = len(jobs)
        if due and not first.uses_launcher:
            with StopRequest().listening() as stop:
                failed.extend(run_locally(due, base.sweep.jobs, stop, progress))
                stop.check()
        elif due:
            failed.extend(run_on_cluster(due, loader, space.fixed, path))
        for job in (job for job in due if job.status == "finished"):
            for file, _ in job.identity.code.items() - Run(job.directory).identity.code.items():
                console.notice(f"{file} was edited during the sweep, before {job.title} began.")

    with locked(path):
        console.say(f"Sweep directory: {path}")
        try:
            if searches:
                conclusion = run_search(space, base, path, execute)
            else:
                execute(Placing(path).place(grid))
                conclusion = f"To compare: python -m cifar_lab.report {shlex.quote(str(path))}"
        finally:
            console.say(f"\n{_table(list(done.values()), with_test=not searches)}\n")
            if any(job.status != "finished" for job in done.values()):
                again = shlex.quote(f"hydra.sweep.dir={literal(path)}")
                console.say(f"To run the unfinished jobs, repeat the command with {again}")
    console.say(conclusion, style="bold")
    _fail_if_any(failed, len(done))
    return path


def _fail_if_any(failed: list[SweepJob], total: int) -> None:
    if failed:
        raise CifarLabError(f"{len(failed)} of {total} jobs failed; their errors are above.")


def _table(jobs: list[SweepJob], with_test: bool) -> str:
    columns = {"validation": ("val_accuracy", "{:.2%}"), "seconds": ("total_seconds", "{:.1f}")}
    columns |= {"test": ("test_accuracy", "{:.2%}")} if with_test else {}
    rows = [[*(jobs[0].swept if jobs else ()), "status", *columns, "directory"]]
    for job in jobs:
        summary = Run(job.directory).summary if job.status == "finished" else {}
        figures = [
            "-" if summary.get(key) is None else form.format(summary[key])
            for key, form in columns.values()
        ]
        rows.append([*job.swept.values(), job.status, *figures, job.directory.name])
    return format_table(rows)
