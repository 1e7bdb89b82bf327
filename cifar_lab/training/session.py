"""A run from start to end: plan it, own its directory, start its ranks, record how it ended."""

import os
import shlex
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.compose import Destination, default_run_dir
from cifar_lab.config.hardware import Hardware, resolve_hardware
from cifar_lab.config.saved import write_settings
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import idle_settings
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.files import remove_staged_files, user_path, writing
from cifar_lab.imports import quick_imports
from cifar_lab.parallel.cluster import Seat, external_seat
from cifar_lab.parallel.launcher import Child, family, start_importing, wait_for_all
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run
from cifar_lab.runs import directory as files
from cifar_lab.training.describe import Size, plan_text, result_text, starting_summary
from cifar_lab.training.extensions import check_extensions
from cifar_lab.training.job import Job, check_network, fit_layout, prepare_job
from cifar_lab.training.memory import check_host_memory, explaining_memory_errors
from cifar_lab.training.resume import Start, check_recipe, find_start

TRAINING_MODULE = "cifar_lab.training.fit"


def run(
    config: Config,
    directory: str | os.PathLike[str] | Destination | None = None,
    *,
    stop: StopRequest | None = None,
) -> Run | None:
    """Train, test, and return the run; or None for a dry run and on a cluster's other ranks.

    Without a `directory`, the run gets a new one under outputs/.
    """
    destination = _destination(config, directory)
    hardware = resolve_hardware(config.trainer)
    seat = external_seat(config.trainer, hardware)
    leads = seat is None or seat.rank == 0
    with console.muted(not leads), explaining_memory_errors(), ExitStack() as stack:
        check_extensions(config)
        last_change = files.last_change(destination.path)
        # A cluster's other ranks may find the directory that the first has only just made.
        resuming = (leads or config.resume is not None) and _continues(config, destination)
        has_children = seat is None and hardware.processes > 1
        if has_children and not config.dry_run:
            start_importing(TRAINING_MODULE)
        job = prepare_job(config, hardware)
        start = find_start(destination.path, job) if resuming else Start()
        if start.finished:
            console.say(
                f"{destination.path} has already finished, so there is nothing to do. To train "
                "longer, raise trainer.max_epochs and trainer.max_steps; the lower one applies."
            )
            return Run(destination.path) if leads else None
        job, size = _try_network(job, start)
        if config.dry_run:
            _announce(job, size, start, None)
            return None

        if stop is None:
            # A cluster's ranks listen once they train: waiting for a lost node must stay killable.
            stop = StopRequest() if seat else stack.enter_context(StopRequest().listening())
        if seat is not None and not leads:
            _train_here(job, destination.path, start.checkpoint, seat, stop)
            return None
        path = stack.enter_context(_owning(destination, last_change))
        _open_directory(path, job, size, start)
        _announce(job, size, start, path)
        if has_children:
            config = job.config
            del job  # each rank reads the images for itself
            _train_in_children(config, hardware, path, start.checkpoint, stop)
        else:
            _train_here(job, path, start.checkpoint, seat or Seat(), stop)
        console.say(result_text(files.read_summary(path)), style="bold")
        return Run(path)


def _destination(
    config: Config, directory: str | os.PathLike[str] | Destination | None
) -> Destination:
    if not isinstance(directory, Destination):
        directory = Destination(Path(directory)) if directory else default_run_dir()
    if config.resume == "auto" and directory.from_clock:
        raise CifarLabError("resume=auto needs a fixed directory to look in. Set hydra.run.dir.")
    if config.resume in (None, "auto"):
        return directory
    resumed = user_path(str(config.resume))
    if not directory.from_clock and directory.path.resolve() != resumed.resolve():
        raise CifarLabError(
            f"A resumed run stays in {resumed}. Leave out hydra.run.dir, or copy the run first."
        )
    return Destination(resumed)


def _continues(config: Config, destination: Destination) -> bool:
    """Whether there is a run to continue. Refuse one that is in the way, or has another recipe."""
    path = destination.path
    with writing(path):
        occupied = not destination.from_clock and files.holds_run(path)
    if config.resume is None and occupied:
        raise CifarLabError(
            f"{path} already holds a run. Continue it with resume=auto, or choose another "
            "hydra.run.dir."
        )
    if config.resume is None or (config.resume == "auto" and not occupied):
        return False
    check_recipe(path, config)
    return True


@contextmanager
def _owning(destination: Destination, last_change: object) -> Iterator[Path]:
    path = files.create_unique(destination.path) if destination.from_clock else destination.path
    with files.locked(path):
        if not destination.from_clock and files.last_change(path) != last_change:
            raise CifarLabError(f"Another process has just written to {path}. Try again.")
        with console.logging_to(path / files.LOG_FILE), _recording_the_end(path):
            yield path


def _try_network(job: Job, start: Start) -> tuple[Job, Size]:
    network = job.new_network()
    if job.config.init_from and start.checkpoint is None:
        job.load_initial_weights(network, job.config.init_from)
    check_network(job, network)
    job = replace(job, notices=check_host_memory(network, job.plan))
    return fit_layout(job, network), Size.of(network)


def _open_directory(path: Path, job: Job, size: Size, start: Start) -> None:
    with writing(path):
        for folder in (path, path / files.CHECKPOINTS):
            remove_staged_files(folder)
        (path / files.PREDICTIONS_FILE).unlink(missing_ok=True)  # those of a shorter budget
    start.set_damaged_aside()
    write_settings(path, job.config)
    files.write_summary(path, starting_summary(job, size, start.steps_done))


def _announce(job: Job, size: Size, start: Start, path: Path | None) -> None:
    console.say(plan_text(job, size, path))
    notices = (*job.dataset.notices, *job.plan.hardware.notices, *idle_settings(job.config))
    for text in (*notices, *job.notices, *start.notices):
        console.notice(text)


@contextmanager
def _recording_the_end(path: Path) -> Iterator[None]:
    # The disk may be full, and then the first error is the one to report.
    try:
        yield
    except Interrupted:
        with suppress(CifarLabError):
            files.update_summary(path, status="interrupted")
            step = files.read_summary(path)["steps"]
            command = shlex.join(["python", "-m", "cifar_lab.train", f"resume={path.absolute()}"])
            console.say(f"Stopped; the run is saved up to step {step:,}. Continue with:\n{command}")
        raise
    except Exception as error:
        with suppress(CifarLabError):
            if files.read_summary(path)["status"] != "finished":
                files.update_summary(path, status="failed", error=str(error) or repr(error))
            console.log(str(error) if isinstance(error, CifarLabError) else traceback.format_exc())
        raise


def _train_here(
    job: Job, path: Path, checkpoint: Path | None, seat: Seat, stop: StopRequest
) -> None:
    with quick_imports():  # late, because only a process that trains needs Lightning
        from cifar_lab.training.fit import fit_and_test

    with explaining_memory_errors():
        fit_and_test(job, path, checkpoint, seat, stop)


def _train_in_children(
    config: Config, hardware: Hardware, path: Path, checkpoint: Path | None, stop: StopRequest
) -> None:
    env = {"OMP_NUM_THREADS": str(hardware.threads)}
    with family() as (children, scratch):
        for rank in range(hardware.processes):
            seat = Seat(rank, rank, meeting_file=str(scratch / "meeting"))
            arguments = {"config": config, "path": path, "checkpoint": checkpoint, "seat": seat}
            children.append(Child(f"Rank {rank}", f"{__name__}:be_rank", arguments, scratch, env))
        wait_for_all(children, stop)


def be_rank(
    stop: StopRequest, config: Config, path: Path, checkpoint: Path | None, seat: Seat
) -> None:
    with console.muted(seat.rank > 0), console.logging_to(path / files.LOG_FILE):
        job = prepare_job(config, resolve_hardware(config.trainer))
        _train_here(job, path, checkpoint, seat, stop)
