"""A run from start to end: plan it, own its directory, launch it, and record how it ended."""

import os
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.hardware.accelerators import hide_broken_gpus
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.loading.compose import Destination, default_run_dir
from cifar_lab.config.loading.overrides import path_override
from cifar_lab.config.loading.saved import write_settings
from cifar_lab.config.plan import Plan
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import idle_settings
from cifar_lab.config.targets.instantiate import check_targets
from cifar_lab.data.splits import data_record
from cifar_lab.errors import CifarLabError, Interrupted, OutOfTime, explaining_memory_errors
from cifar_lab.files import remove_staged_files, user_path, writing
from cifar_lab.imports import IMPORTED, quick_imports
from cifar_lab.parallel.cluster import RankInfo, external_rank
from cifar_lab.parallel.processes import Child, child_processes, start_importing, wait_for_all
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run, code_copy
from cifar_lab.runs.ancestry import write_inherited
from cifar_lab.runs.directory import (
    CHECKPOINTS,
    LOG_FILE,
    create_unique,
    holds_run,
    last_change,
    locked,
    read_summary,
    update_summary,
    write_summary,
)
from cifar_lab.runs.identity import targets_of
from cifar_lab.runs.predictions import PREDICTIONS_FILE
from cifar_lab.runs.user_code import Code
from cifar_lab.text import shell_line
from cifar_lab.training.planning.checks import check_config, check_network, check_users_parts
from cifar_lab.training.planning.describe import is_long, plan_text, result_text
from cifar_lab.training.planning.memory import Size, size_of
from cifar_lab.training.planning.prepare import PreparedRun, adapt_run, cut_short, prepare_run
from cifar_lab.training.planning.resume import ResumePoint, find_resume_point, identify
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
    # Find the hardware, and this process's place if torchrun or srun has started it.
    hide_broken_gpus()
    hardware = resolve_hardware(config.trainer)
    rank_info = external_rank(config.trainer, hardware)
    leads = rank_info is None or rank_info.rank == 0
    starts_ranks = rank_info is None and hardware.processes > 1
    destination = _destination(config, directory)
    with console.muted(not leads), explaining_memory_errors(), ExitStack() as stack:
        if config.trainer.fast_dev_run:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="cifar_lab-"))
            config, destination = cut_short(config), Destination(Path(scratch))
            notices = [*notices, "This is a trainer.fast_dev_run, so nothing of it is kept."]

        # Settle what the run is made of: its recipe, the user's code, and its data.
        found_as = last_change(destination.path)
        # A cluster's other ranks may find the directory that the first has only just made.
        resumes = (leads or config.resume is not None) and _continues(config, destination)
        continued = destination.path if resumes else None
        identity, code = identify(config, continued)
        config = identity.config  # it may now name a run's copies of files
        stack.enter_context(code.in_use())
        check_config(config, hardware)
        if starts_ranks and not config.dry_run:
            start_importing()
        check_targets(config, imported_by="The ranks" if starts_ranks else None)
        prepared = prepare_run(config, hardware, continued)
        identity = identity.with_data(data_record(prepared.dataset, prepared.selection))
        start = find_resume_point(continued, prepared, identity)
        if start.finished:
            console.say(
                f"{continued} has already finished, so there is nothing to do. To train "
                "longer, raise trainer.max_epochs and trainer.max_steps; the lower one applies."
            )
            return Run(destination.path) if leads else None

        # Try a spare network, so that whatever would fail does so before there is a directory.
        spare = prepared.new_network()
        check_network(spare, prepared)
        prepared = adapt_run(prepared, spare)
        size = size_of(spare, prepared.plan)
        on_users_parts = check_users_parts(prepared, spare)
        del spare
        on_weights = () if start.checkpoint else prepared.starting_network.notices
        notices = [*notices, *prepared.notices, *on_weights, *on_users_parts, *start.notices]
        code = Code.find(code.roots, code)  # building the parts may have imported more by name
        start = replace(start, identity=replace(start.identity, code=code.digests))
        if config.dry_run:
            if leads:
                _announce(prepared, size, start, notices, None)
            return None

        # From here on, a signal or trainer.max_time stops the run where it can be resumed.
        stack.enter_context(suppress(OutOfTime))
        if stop is None:
            # A cluster's ranks listen once they train: waiting for a lost node must stay killable.
            stop = stack.enter_context(StopRequest().listening(at_once=rank_info is None))
        if rank_info is not None and not leads:
            _train(prepared, destination.path, start, rank_info, stop)
            return None

        # Own the directory, which then records an interruption or a failure, and launch.
        path = stack.enter_context(_owning(destination, found_as, config))
        _open_directory(path, prepared, size, start, code)
        _announce(prepared, size, start, notices, path)
        if starts_ranks:
            plan = prepared.plan
            del prepared  # each rank reads the images for itself
            _train_in_ranks(plan, path, start, code, stop)
        else:
            _train(prepared, path, start, rank_info or RankInfo(), stop)
        console.say(result_text(read_summary(path), config.init_from), style="bold")
    return None if config.trainer.fast_dev_run else Run(path)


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
        occupied = not destination.from_clock and holds_run(path)
    if config.resume is None and occupied:
        raise CifarLabError(
            f"{path} already holds a run. Continue it with resume=auto, or choose another "
            "hydra.run.dir."
        )
    return occupied or config.resume not in (None, "auto")


@contextmanager
def _owning(destination: Destination, found_as: object, config: Config) -> Iterator[Path]:
    path = create_unique(destination.path) if destination.from_clock else destination.path
    with locked(path):
        if not destination.from_clock and last_change(path) != found_as:
            raise CifarLabError(f"Another process has just written to {path}. Try again.")
        with console.logging_to(path / LOG_FILE), _recording_the_end(path, config):
            yield path


@contextmanager
def _recording_the_end(path: Path, config: Config) -> Iterator[None]:
    # The disk may be full, and then the first error is the one to report.
    try:
        yield
    except Interrupted as stop:
        with suppress(CifarLabError):
            update_summary(path, status="interrupted")
            step = read_summary(path)["steps"]
            command = shell_line("python", "-m", "cifar_lab.train", *_resuming(path, config))
            why = "trainer.max_time has passed" if isinstance(stop, OutOfTime) else "Stopped"
            console.say(f"{why}; the run is saved up to step {step:,}. Continue with:\n{command}")
        raise
    except Exception as error:
        with suppress(CifarLabError):
            if read_summary(path)["status"] != "finished":
                update_summary(path, status="failed", error=str(error) or repr(error))
            console.log(str(error) if isinstance(error, CifarLabError) else traceback.format_exc())
        raise


def _resuming(path: Path, config: Config) -> list[str]:
    """The user has just run this config's code, so the command that continues it trusts it."""
    resume, code = (path_override(key, path.absolute()) for key in ("resume", "code_from"))
    own = [code] if config.code_from and config.trust_code else []
    return [resume, *(["trust_code=true", *own] if targets_of(config) else [])]


def _open_directory(
    path: Path, prepared: PreparedRun, size: Size, start: ResumePoint, code: Code
) -> None:
    with writing(path):
        for folder in (path, path / CHECKPOINTS):
            remove_staged_files(folder)
        (path / PREDICTIONS_FILE).unlink(missing_ok=True)  # those of a shorter budget
    start.set_damaged_aside()
    write_settings(path, prepared.config)
    code_copy.keep(start.identity, code, path, start.steps_done)
    write_inherited(path, prepared.dataset)
    imported = None
    with suppress(CifarLabError):  # a resume mends a damaged summary
        imported = read_summary(path).get("imported") if start.checkpoint else IMPORTED
    write_summary(path, starting_summary(prepared, size, start, code) | {"imported": imported})


def _announce(
    prepared: PreparedRun, size: Size, start: ResumePoint, notices: Sequence[str], path: Path | None
) -> None:
    """A dry run has no `path`, and the plan is then the command's answer."""
    plan, tell = prepared.plan, console.say if path else console.answer
    tell(plan_text(prepared, size, start.identity.outside_data, path))
    first = (*prepared.dataset.notices, *plan.hardware.notices, *idle_settings(plan.config))
    for text in (*first, *notices):
        console.notice(text)
    if plan.steps and (path is None or is_long(plan, size.flops, start.steps_done)):
        with quick_imports():
            from cifar_lab.training.planning.duration import forecast_text
        tell(forecast_text(prepared, start.steps_done))


def _train(
    prepared: PreparedRun, path: Path, start: ResumePoint, rank_info: RankInfo, stop: StopRequest
) -> None:
    with quick_imports():  # late, because only a process that trains needs Lightning
        from cifar_lab.training.fit import fit_and_test

    with explaining_memory_errors():
        fit_and_test(prepared, path, start, rank_info, stop)


def _train_in_ranks(
    plan: Plan, path: Path, start: ResumePoint, code: Code, stop: StopRequest
) -> None:
    env = {"OMP_NUM_THREADS": str(plan.hardware.threads)}
    shared = {"config": plan.config, "path": path, "start": start, "code": code}
    shared["build_seconds"] = plan.hardware.build_seconds
    with child_processes() as (children, scratch):
        for rank in range(plan.hardware.processes):
            own = {"rank_info": RankInfo(rank, rank, meeting_file=str(scratch / "meeting"))}
            children.append(
                Child(f"Rank {rank}", f"{__name__}:be_rank", shared | own, scratch, env)
            )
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
        console.logging_to(path / LOG_FILE),
        code.in_use(),
    ):
        prepared = prepare_run(config, hardware, path)
        _train(prepared, path, start, rank_info, stop)
