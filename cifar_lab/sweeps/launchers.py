"""Running a sweep's jobs: on this machine, or through one of Hydra's launchers on a cluster."""

import os
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from cifar_lab import console
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.loading.hydra_internals import launcher_context
from cifar_lab.config.loading.overrides import path_override
from cifar_lab.config.loading.saved import write_settings
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.imports import quick_imports
from cifar_lab.parallel.processes import POLL_SECONDS, child_processes, start_importing
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run
from cifar_lab.runs.directory import FORMAT_VERSION, write_summary
from cifar_lab.sweeps.jobs import SweepJob, keeps_nothing
from cifar_lab.sweeps.workers import Worker, run_job
from cifar_lab.text import format_seconds, plural, shell_line


@dataclass
class SweepProgress:
    """The time left supposes that the remaining jobs take as long as the finished ones did."""

    total: int
    at_once: int
    done: int = 0
    """Starts at the number that an earlier command finished."""
    failed: int = 0
    _durations: list[float] = field(default_factory=list)
    _began: float = field(default_factory=time.monotonic)

    def job_ended(self, seconds: float, failed: bool) -> None:
        self.done += 1
        if failed:  # mostly at once, which says nothing about the others
            self.failed += 1
        else:
            self._durations.append(seconds)
        parts = [f"{self.done:,} of {plural(self.total, 'job')} done"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        parts.append(f"{format_seconds(time.monotonic() - self._began)} so far")
        if (left := self.total - self.done) and self._durations:
            each = sum(self._durations) / len(self._durations)
            parts.append(f"about {format_seconds(each * left / min(left, self.at_once))} left")
        console.say(f"Sweep: {', '.join(parts)}.", style="bold")


def run_locally(
    jobs: Sequence[SweepJob], at_once: int, stop: StopRequest, progress: SweepProgress
) -> list[SweepJob]:
    """Return the jobs that failed. They run in workers, so that a death is not the sweep's.

    After a stop request, no further job starts.
    """
    start_importing()
    waiting, failed = list(enumerate(jobs, progress.done + 1)), []
    slots: dict[int, Worker] = {}
    began: dict[int, float] = {}

    def next_job(slot: int) -> SweepJob:
        number, job = waiting.pop(0)
        console.say(f"\nJob {number}/{progress.total}: {job.title}", style="bold")
        began[slot] = time.monotonic()
        return job

    with child_processes() as (children, scratch):
        while slots or (waiting and not stop.signal_number):
            for slot in range(at_once):
                if slot not in slots and waiting and not stop.signal_number:
                    job = next_job(slot)
                    quiet = at_once > 1 and not job.config.dry_run
                    slots[slot] = Worker(job, quiet, scratch, _share_of_machine(job, slot, at_once))
                    children.append(slots[slot].child)
            time.sleep(POLL_SECONDS)
            for slot, worker in list(slots.items()):
                job, child, seconds = worker.job, worker.child, time.monotonic() - began[slot]
                child.pass_on(stop)
                if worker.has_succeeded():
                    if waiting and not stop.signal_number and worker.can_take(waiting[0][1]):
                        progress.job_ended(seconds, failed=False)
                        worker.give(next_job(slot))
                    else:
                        worker.give(None)
                    continue
                if child.exit_code is None:
                    continue
                del slots[slot]
                children.remove(child)  # each holds open files, of which a process has few
                error = child.ending()[1]
                if isinstance(error, Interrupted):
                    stop.signal_number = stop.signal_number or error.signal_number
                    continue
                if error is not None:
                    record_failure(job, error)
                    failed.append(job)
                progress.job_ended(seconds, failed=error is not None)
    return failed


def run_on_cluster(
    jobs: Sequence[SweepJob], loader: ConfigLoader, fixed: Sequence[str], sweep_dir: Path
) -> list[SweepJob]:
    """Return the jobs that did not finish."""
    quiet = ["hydra.output_subdir=null", "hydra/job_logging=none"]
    place = path_override("hydra.sweep.dir", sweep_dir)
    tree = loader.hydra_settings([*fixed, *quiet, place])
    tasks = tree.hydra.launcher.get("tasks_per_node", 1) * tree.hydra.launcher.get("nodes", 1)
    if tasks == 1:  # the job's one task starts its ranks
        configs = (with_setting(job.config, "trainer.launcher", "local") for job in jobs)
        pairs = zip(jobs, configs, strict=True)
        jobs = [replace(job, identity=replace(job.identity, config=c)) for job, c in pairs]
    console.say(f"Launching {plural(len(jobs), 'job')}; their output is in {sweep_dir}")
    with loader.hydra() as hydra:
        context = launcher_context(hydra, tree)
        task = partial(_task, jobs, tasks == 1)
        launcher = Plugins.instance().instantiate_launcher(context, task, tree)
        shared = list(tree.hydra.overrides.task)
        named = [[*shared, f"hydra.sweep.subdir='{job.directory.name}'"] for job in jobs]
        try:
            launcher.launch(named, initial_job_idx=0)
        except RuntimeError as error:  # no sbatch, a refused submission, a job past its time
            raise CifarLabError(
                f"The launcher failed: {error}\nCheck hydra.launcher's settings. "
                f"Repeating the command with {shell_line(place)} continues the sweep."
            ) from error
    return [job for job in jobs if job.status != "finished"]


def record_failure(job: SweepJob, error: BaseException) -> None:
    """Leave word of a job that failed before it could, or without being able to, do so itself."""
    expected = isinstance(error, CifarLabError)
    text = str(error) if expected else "".join(traceback.format_exception(error))
    console.complain(f"{job.title}: {text}")
    if keeps_nothing(job.config) or job.status in ("running", "finished", "damaged"):
        return
    with suppress(CifarLabError):
        if job.status == "not started":
            write_settings(job.directory, job.config)
            summary = {"format_version": FORMAT_VERSION, "steps": 0}
        else:
            summary = Run(job.directory).summary
        write_summary(job.directory, summary | {"status": "failed", "error": str(error)})


def gpus_of_slot(visible: Sequence[str], slot: int, at_once: int, wanted: int) -> list[str]:
    """Jobs get GPUs of their own while there are enough, and otherwise share them in turn."""
    each = max(len(visible) // at_once, wanted)
    return list(dict.fromkeys(visible[(slot * each + i) % len(visible)] for i in range(each)))


def _share_of_machine(job: SweepJob, slot: int, at_once: int) -> dict[str, str]:
    if at_once == 1:
        return {}
    with quick_imports():
        from cifar_lab.config.hardware.accelerators import gpu_count
        from cifar_lab.config.hardware.host import usable_cores

    trainer = job.config.trainer
    processes = trainer.devices if isinstance(trainer.devices, int) and trainer.devices > 0 else 1
    env = {"OMP_NUM_THREADS": str(max(1, usable_cores() // (at_once * processes)))}
    if trainer.accelerator != "cpu" and trainer.strategy != "cpu-multiprocess" and gpu_count():
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else [str(index) for index in range(gpu_count())]
        wanted = max(trainer.devices) + 1 if isinstance(trainer.devices, list) else processes
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of_slot(visible, slot, at_once, wanted))
    return env


def _task(jobs: Sequence[SweepJob], is_alone: bool, _config: DictConfig) -> None:
    job = jobs[HydraConfig.get().job.num]
    try:
        with StopRequest(defers_handlers=True).listening(at_once=is_alone) as stop:
            run_job(stop, job)
    except Interrupted:
        pass  # it is saved, and its summary says so
    except Exception as error:
        record_failure(job, error)
