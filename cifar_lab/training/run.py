"""A run from start to end: plan it, own its directory, launch it, and record how it ended."""

import os
import shlex
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.hardware.accelerators import hide_broken_gpus
from cifar_lab.config.hardware.resolve import Hardware, resolve_hardware
from cifar_lab.config.loading.compose import Destination, default_run_dir
from cifar_lab.config.loading.overrides import literal
from cifar_lab.config.loading.saved import check_readable_when_saved, write_settings
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import idle_settings, with_settings
from cifar_lab.config.targets.instantiate import check_targets
from cifar_lab.data.splits import data_record
from cifar_lab.errors import CifarLabError, Interrupted, OutOfTime
from cifar_lab.files import remove_staged_files, user_path, writing
from cifar_lab.imports import quick_imports
from cifar_lab.parallel.cluster import RankInfo, external_rank
from cifar_lab.parallel.processes import Child, child_processes, start_importing, wait_for_all
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run, copies
from cifar_lab.runs import directory as files
from cifar_lab.runs.ancestry import write_inherited
from cifar_lab.runs.code import Code
from cifar_lab.runs.identity import Identity, targets_of
from cifar_lab.runs.predictions import PREDICTIONS_FILE
from cifar_lab.training.planning.describe import is_long, plan_text, result_text
from cifar_lab.training.planning.memory import explaining_memory_errors
from cifar_lab.training.planning.preflight import Size, check_extras, preflight
from cifar_lab.training.planning.prepare import PreparedRun, prepare_run
from cifar_lab.training.planning.resume import (
    ResumePoint,
    check_recipe,
    find_resume_point,
    identity_so_far,
)
from cifar_lab.training.summary import starting_summary


def run(
    config: Config,
    directory: str | os.PathLike[str] | Destination | None = None,
    *,
    stop: StopRequest | None = None,
    notices: Sequence[str] = (),
) -> Run | None:
    """Train, test, and return the run; or None where nothing is kept, and on other ranks.

    Without a `directory`, the run gets a new one under outputs/.
    """
    destination = _destination(config, directory)
    if config.trainer.fast_dev_run:
        with tempfile.TemporaryDirectory(prefix="cifar_lab-") as scratch:
            notices = [*notices, "This is a trainer.fast_dev_run, so nothing of it is kept."]
            _run(_cut_short(config), Destination(Path(scratch)), stop, notices)
        return None
    return _run(config, destination, stop, notices)


def _cut_short(config: Config) -> Config:
    if config.resume not in (None, "auto"):
        raise CifarLabError("trainer.fast_dev_run starts afresh and keeps nothing. Drop resume=.")
    count = int(config.trainer.fast_dev_run)
    limits = {"trainer.max_epochs": -1, "trainer.max_steps": count, "logger.name": "csv"}
    for key in ("limit_val_batches", "limit_test_batches"):
        limits[f"trainer.{key}"] = count if getattr(config.trainer, key) else 0
    return with_settings(config, limits)


def _run(
    config: Config, destination: Destination, stop: StopRequest | None, notices: Sequence[str]
) -> Run | None:
    hide_broken_gpus()
    hardware = resolve_hardware(config.trainer)
    rank_info = external_rank(config.trainer, hardware)
    leads = rank_info is None or rank_info.rank == 0
    with console.muted(not leads), explaining_memory_errors(), ExitStack() as stack:
        check_extras(config)
        check_readable_when_saved(config)
        last_change = files.last_change(destination.path)
        # A cluster's other ranks may find the directory that the first has only just made.
        resuming = (leads or config.resume is not None) and _continues(config, destination)
        if resuming:
            earlier = identity_so_far(destination.path)
            config, code = copies.for_resuming(config, earlier, destination.path)
            check_recipe(destination.path, identity := Identity.of(config, code), earlier)
        else:
            config, code = copies.for_new_run(config)
            identity = Identity.of(config, code)
        stack.enter_context(code.in_use())
        has_children = rank_info is None and hardware.processes > 1
        if has_children and not config.dry_run:
            start_importing()
        check_targets(config, imported_by="The ranks" if has_children else None)
        prepared = prepare_run(config, hardware, destination.path if resuming else None)
        identity = identity.with_data(data_record(prepared.dataset, prepared.selection))
        start = ResumePoint(identity)
        if resuming:
            start = find_resume_point(destination.path, prepared, identity)
        if start.finished:
            console.say(
                f"{destination.path} has already finished, so there is nothing to do. To train "
                "longer, raise trainer.max_epochs and trainer.max_steps; the lower one applies."
            )
            return Run(destination.path) if leads else None
        prepared = replace(prepared, notices=(*notices, *prepared.notices))
        prepared, size = preflight(prepared, start.checkpoint)
        code = Code.find(code.roots, code)  # building the parts may have imported more by name
        start = replace(start, identity=replace(start.identity, code=code.digests))
        if config.dry_run:
            if leads:
                _announce(prepared, size, start, None)
            return None

        if stop is None:
            # A cluster's ranks listen once they train: waiting for a lost node must stay killable.
            stop = stack.enter_context(StopRequest().listening(at_once=rank_info is None))
        if rank_info is not None and not leads:
            with suppress(OutOfTime):
                train_here(prepared, destination.path, start, rank_info, stop)
            return None
        stack.enter_context(suppress(OutOfTime))
        path = stack.enter_context(_owning(destination, last_change, config))
        _open_directory(path, prepared, size, start, code)
        _announce(prepared, size, start, path)
        if has_children:
            config, hardware = prepared.config, prepared.plan.hardware
            del prepared  # each rank reads the images for itself
            train_in_children(config, hardware, path, start, code, stop)
        else:
            train_here(prepared, path, start, rank_info or RankInfo(), stop)
        console.say(result_text(files.read_summary(path), config.init_from), style="bold")
    return Run(path)


def _destination(
    config: Config, directory: str | os.PathLike[str] | Destination | None
) -> Destination:
    if not isinstance(directory, Destination):
        directory = Destination(Path(directory)) if directory else None
    if config.resume in (None, "auto"):
        directory = directory or default_run_dir()
        if config.resume == "auto" and directory.from_clock:
            raise CifarLabError(
                "resume=auto needs a fixed directory to look in. Set hydra.run.dir."
            )
        return directory
    resumed = user_path(str(config.resume))
    if directory and not directory.from_clock and directory.path.resolve() != resumed.resolve():
        raise CifarLabError(
            f"A resumed run stays in {resumed}. Leave out hydra.run.dir, or copy the run first."
        )
    return Destination(resumed)


def _continues(config: Config, destination: Destination) -> bool:
    """Whether there is a run to continue. Refuse one that is in the way."""
    path = destination.path
    with writing(path):
        occupied = not destination.from_clock and files.holds_run(path)
    if config.resume is None and occupied:
        raise CifarLabError(
            f"{path} already holds a run. Continue it with resume=auto, or choose another "
            "hydra.run.dir."
        )
    return occupied or config.resume not in (None, "auto")


@contextmanager
def _owning(destination: Destination, last_change: object, config: Config) -> Iterator[Path]:
    path = files.create_unique(destination.path) if destination.from_clock else destination.path
    with files.locked(path):
        if not destination.from_clock and files.last_change(path) != last_change:
            raise CifarLabError(f"Another process has just written to {path}. Try again.")
        with console.logging_to(path / files.LOG_FILE), _recording_the_end(path, config):
            yield path


def _open_directory(
    path: Path, prepared: PreparedRun, size: Size, start: ResumePoint, code: Code
) -> None:
    with writing(path):
        for folder in (path, path / files.CHECKPOINTS):
            remove_staged_files(folder)
        (path / PREDICTIONS_FILE).unlink(missing_ok=True)  # those of a shorter budget
    start.set_damaged_aside()
    write_settings(path, prepared.config)
    copies.keep(start.identity, code, path, start.steps_done)
    write_inherited(path, prepared.config, prepared.dataset)
    files.write_summary(path, starting_summary(prepared, size, start, code))


def _announce(prepared: PreparedRun, size: Size, start: ResumePoint, path: Path | None) -> None:
    tell = console.say if path else console.answer
    tell(plan_text(prepared, size, start.identity.outside_data, path))
    notices = (
        *prepared.dataset.notices,
        *prepared.plan.hardware.notices,
        *idle_settings(prepared.config),
    )
    for text in (*notices, *prepared.notices, *start.notices):
        console.notice(text)
    if path is None or is_long(prepared.plan, size.flops, start.steps_done):
        with quick_imports():
            from cifar_lab.training.planning.forecast import forecast_text
        tell(forecast_text(prepared, start.steps_done))


@contextmanager
def _recording_the_end(path: Path, config: Config) -> Iterator[None]:
    # The disk may be full, and then the first error is the one to report.
    try:
        yield
    except Interrupted as stop:
        with suppress(CifarLabError):
            files.update_summary(path, status="interrupted")
            step = files.read_summary(path)["steps"]
            command = shlex.join(["python", "-m", "cifar_lab.train", *_resuming(path, config)])
            why = "trainer.max_time has passed" if isinstance(stop, OutOfTime) else "Stopped"
            console.say(f"{why}; the run is saved up to step {step:,}. Continue with:\n{command}")
        raise
    except Exception as error:
        with suppress(CifarLabError):
            if files.read_summary(path)["status"] != "finished":
                files.update_summary(path, status="failed", error=str(error) or repr(error))
            console.log(str(error) if isinstance(error, CifarLabError) else traceback.format_exc())
        raise


def _resuming(path: Path, config: Config) -> list[str]:
    """The user has just run this config's code, so the command that continues it trusts it."""
    run = literal(path.absolute())
    own = [f"code_from={run}"] if config.code_from and config.trust_code else []
    return [f"resume={run}", *(["trust_code=true", *own] if targets_of(config) else [])]


def train_here(
    prepared: PreparedRun,
    path: Path,
    start: ResumePoint,
    rank_info: RankInfo,
    stop: StopRequest,
) -> None:
    with quick_imports():  # late, because only a process that trains needs Lightning
        from cifar_lab.training.fit import fit_and_test

    with explaining_memory_errors():
        fit_and_test(prepared, path, start, rank_info, stop)


def train_in_children(
    config: Config,
    hardware: Hardware,
    path: Path,
    start: ResumePoint,
    code: Code,
    stop: StopRequest,
) -> None:
    env = {"OMP_NUM_THREADS": str(hardware.threads)}
    with child_processes() as (children, scratch):
        for rank in range(hardware.processes):
            rank_info = RankInfo(rank, rank, meeting_file=str(scratch / "meeting"))
            arguments = {
                "config": config,
                "path": path,
                "start": start,
                "code": code,
                "rank_info": rank_info,
                "build_seconds": hardware.build_seconds,
            }
            children.append(Child(f"Rank {rank}", f"{__name__}:be_rank", arguments, scratch, env))
        wait_for_all(children, stop)


def be_rank(
    stop: StopRequest,
    config: Config,
    path: Path,
    start: ResumePoint,
    code: Code,
    rank_info: RankInfo,
    build_seconds: float,
) -> None:
    hide_broken_gpus()
    hardware = replace(resolve_hardware(config.trainer), build_seconds=build_seconds)
    with (
        console.muted(rank_info.rank > 0),
        console.logging_to(path / files.LOG_FILE),
        code.in_use(),
    ):
        prepared = prepare_run(config, hardware, path)
        train_here(prepared, path, start, rank_info, stop)
