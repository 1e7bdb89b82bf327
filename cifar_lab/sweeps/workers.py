"""A process that runs a sweep's job, and then the like ones, with its data and compiled code."""

import gc
import multiprocessing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cifar_lab import console
from cifar_lab.parallel.processes import Child
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.sweeps.jobs import SweepJob

_FREE_TO_DIFFER = {"seed", "name", "optimizer", "scheduler", "loss"}


class Worker:
    """It ends with the first job that fails, so no other meets what that one has left behind."""

    def __init__(self, job: SweepJob, quiet: bool, scratch: Path, env: Mapping[str, str]) -> None:
        self.job = job
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = {"job": job, "quiet": quiet, "pipe": theirs}
            self.child = Child("The job", f"{__name__}:work", arguments, scratch, env)

    def has_succeeded(self) -> bool:
        """True once for each job that ends well. The worker then waits for `give`."""
        with suppress(EOFError, OSError):  # the child's ending says why
            return self._pipe.poll() and self._pipe.recv()
        return False

    def can_take(self, job: SweepJob) -> bool:
        """A user's code may keep state in its modules, so each of its jobs starts afresh."""
        trainer = job.config.trainer
        has_ranks = trainer.devices != 1 and not (
            isinstance(trainer.devices, list) and len(trainer.devices) == 1
        )
        is_ours = not (job.code.digests or self.job.code.digests)
        return is_ours and not has_ranks and _kind(job) == _kind(self.job)

    def give(self, job: SweepJob | None) -> None:
        """With None, the process ends."""
        self.job = job or self.job
        with suppress(OSError):
            self._pipe.send(job)


def run_job(stop: StopRequest, job: SweepJob, quiet: bool = False) -> None:
    from cifar_lab.training.run import run

    with console.muted(quiet):
        run(job.config, job.directory, stop=stop, notices=job.notices)


def work(stop: StopRequest, job: SweepJob | None, quiet: bool, pipe: Any) -> None:
    from cifar_lab.data.load import reusing_data

    with reusing_data():
        while job is not None:
            run_job(stop, job, quiet)
            pipe.send(True)
            if (job := pipe.recv()) is not None:
                gc.collect()  # or the last job's tensors would count as this one's memory


def _kind(job: SweepJob) -> tuple[dict[str, Any], str]:
    """Jobs of one kind need the same memory, so the peak that each reports is its own."""
    return job.config.model_dump(exclude=_FREE_TO_DIFFER), job.config.optimizer.name
