"""A multirun from its overrides to its closing table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from cifar_lab import console
from cifar_lab.config.hardware.host import host_memory
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.loading.overrides import path_override
from cifar_lab.config.settings import is_under
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run
from cifar_lab.runs.directory import create_unique, locked
from cifar_lab.sweeps.jobs import Placing, SweepJob, check_each, keeps_nothing, make_job
from cifar_lab.sweeps.launchers import SweepProgress, run_locally, run_on_cluster
from cifar_lab.sweeps.reuse import OtherRuns
from cifar_lab.sweeps.space import Space
from cifar_lab.text import format_table, plural, shell_line

_CHEAP = (
    "seed", "optimizer", "scheduler", "loss", "data.augment", "data.label_noise", "data.imbalance",
    "data.fold", "data.split_seed", "trainer.max_epochs", "trainer.max_steps",
)  # fmt: skip
"""Settings that hardly change a job's memory."""
_SAFE_SHARE = 0.7  # of the free memory


def sweep(loader: ConfigLoader, overrides: Sequence[str]) -> Path:
    """Run what has not finished yet, and return the sweep's directory."""
    space = Space.of(loader, overrides)
    first = loader.compose(space.fixed)
    hydra = first.hydra_config.hydra
    in_files = {**(OmegaConf.select(hydra, "sweeper.params") or {}), **first.config.search.space}
    space = Space.of(loader, [*(f"{key}={value}" for key, value in in_files.items()), *overrides])
    composed = loader.compose(space.fixed)
    base, in_rounds = composed.config, composed.has_auto_seed and "seed" not in space.varied
    searches = bool(base.search.space) or space.has_intervals
    trials = 0
    if in_rounds:
        from cifar_lab.sweeps.rounds import arms_of, check_rounds, run_rounds

        check_rounds(space, base, searches)
        seeds = Space.of(loader, [f"seed=range({base.sweep.max_seeds})"])
        space = replace(space, varied=space.varied | seeds.varied)
    elif idle := sorted(base.sweep.model_dump(exclude_defaults=True).keys() - {"jobs", "reuse"}):
        console.notice(f"sweep.{idle[0]} has no effect without seed=auto.")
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
        grid = Placing(destination.path).place(grid[:: base.sweep.max_seeds if in_rounds else 1])
        with StopRequest().listening() as stop:
            _fail_if_any(run_locally(grid, 1, stop, SweepProgress(len(grid), 1)), len(grid))
        return destination.path
    path = create_unique(destination.path) if destination.from_clock else destination.path
    done: dict[Path, SweepJob] = {}
    failed: list[SweepJob] = []
    progress = AdvisingProgress(trials, base.sweep.jobs)
    others = OtherRuns(path, first.uses_launcher)

    def execute(jobs: Sequence[SweepJob], earlier: int = 0) -> None:
        jobs = list({job.directory: job for job in jobs}.values())  # equal ones run once
        done.update({job.directory: job for job in jobs})
        due = [job for job in jobs if job.status != "finished"]
        if len(due) < len(jobs):
            console.say(f"Skipping {plural(len(jobs) - len(due), 'finished job')}.")
        if base.sweep.reuse:
            others.copy_for(due)
            due = [job for job in due if job.status != "finished"]
        for why, count in Counter(job.stale for job in due if job.stale).items():
            again = f"Running {plural(count, 'job')} again, and keeping the earlier runs"
            console.say(f"{again}: {'; '.join(why)}.")
        progress.done = earlier + len(jobs) - len(due)
        if not searches:
            progress.total = earlier + len(jobs)
            progress.jobs = due if base.sweep.reuse else ()  # otherwise they are being timed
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
            elif in_rounds:
                arms = arms_of(Placing(path).place(grid), base.sweep.max_seeds)
                conclusion = run_rounds(arms, base.sweep, path, execute)
            else:
                execute(Placing(path).place(grid))
                conclusion = f"To compare: python -m cifar_lab.report {shell_line(str(path))}"
        finally:
            console.say(f"\n{_table(list(done.values()), with_test=not searches)}\n")
            if any(job.status != "finished" for job in done.values()):
                again = shell_line(path_override("hydra.sweep.dir", path))
                console.say(f"To run the unfinished jobs, repeat the command with {again}")
    console.say(conclusion, style="bold")
    _fail_if_any(failed, len(done))
    return path


@dataclass
class AdvisingProgress(SweepProgress):
    """After the first job, whose memory is then known, it says if two at a time are quicker."""

    jobs: Sequence[SweepJob] = ()
    _has_looked: bool = False

    def job_ended(self, seconds: float, failed: bool) -> None:
        super().job_ended(seconds, failed)
        if self._has_looked or self.at_once > 1 or len(self.jobs) < 3 or failed:
            return
        self._has_looked, first = True, self.jobs[0]
        # Another network or batch may need more memory, and swept hardware is there to be timed.
        are_alike = all(
            len({job.swept[key] for job in self.jobs}) == 1
            for key in first.swept
            if not is_under(key, *_CHEAP)
        )
        if not are_alike or first.status != "finished" or first.config.trainer.threads:
            return
        summary = Run(first.directory).summary
        on_cpu = summary["hardware"]["accelerator"] == "cpu" and summary["devices"] == 1
        fits = 2 * summary["peak_memory_bytes"] < _SAFE_SHARE * host_memory().available
        if on_cpu and fits and summary["hardware"]["threads"] > 1:
            console.notice(
                "sweep.jobs=2 would finish sooner. Each job then has half the cores, which "
                "changes its rounding and its times."
            )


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
