"""Jobs on this machine, each in a process of its own, so that one's death is not the sweep's."""

import os
import time
from collections.abc import Sequence

from cifar_lab import console
from cifar_lab.errors import Interrupted
from cifar_lab.imports import quick_imports
from cifar_lab.parallel.launcher import POLL_SECONDS, Child, child_processes, start_importing
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.sweeps.jobs import SweepJob, record_failure
from cifar_lab.sweeps.progress import SweepProgress


def run_locally(
    jobs: Sequence[SweepJob], at_once: int, stop: StopRequest, progress: SweepProgress
) -> list[SweepJob]:
    """Return the jobs that failed. After a stop request, no further job starts."""
    start_importing()
    waiting, failed = list(enumerate(jobs, progress.done + 1)), []
    slots: dict[int, tuple[SweepJob, Child, float]] = {}
    with child_processes() as (children, scratch):
        while slots or (waiting and not stop.signal_number):
            for slot in range(at_once):
                if slot not in slots and waiting and not stop.signal_number:
                    number, job = waiting.pop(0)
                    console.say(f"\nJob {number}/{progress.total}: {job.title}", style="bold")
                    arguments = {"job": job, "quiet": at_once > 1 and not job.config.dry_run}
                    env = _share_of_machine(job, slot, at_once)
                    child = Child(
                        "The job", "cifar_lab.sweeps.jobs:run_job", arguments, scratch, env
                    )
                    children.append(child)
                    slots[slot] = (job, child, time.monotonic())
            time.sleep(POLL_SECONDS)
            for slot, (job, child, began) in list(slots.items()):
                child.pass_on(stop)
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
                progress.job_ended(time.monotonic() - began, failed=error is not None)
    return failed


def gpus_of_slot(visible: Sequence[str], slot: int, at_once: int, wanted: int) -> list[str]:
    """Jobs get GPUs of their own while there are enough, and otherwise share them in turn."""
    each = max(len(visible) // at_once, wanted)
    return list(dict.fromkeys(visible[(slot * each + i) % len(visible)] for i in range(each)))


def _share_of_machine(job: SweepJob, slot: int, at_once: int) -> dict[str, str]:
    if at_once == 1:
        return {}
    with quick_imports():
        from cifar_lab.config.cuda_driver import gpu_count
        from cifar_lab.config.hardware import usable_cores

    trainer = job.config.trainer
    processes = trainer.devices if isinstance(trainer.devices, int) and trainer.devices > 0 else 1
    env = {"OMP_NUM_THREADS": str(max(1, usable_cores() // (at_once * processes)))}
    if trainer.accelerator != "cpu" and trainer.strategy != "cpu-multiprocess" and gpu_count():
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else [str(index) for index in range(gpu_count())]
        wanted = max(trainer.devices) + 1 if isinstance(trainer.devices, list) else processes
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of_slot(visible, slot, at_once, wanted))
    return env
