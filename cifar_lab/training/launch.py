"""Starting the training: in this process, or in a child for each rank."""

from dataclasses import replace
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.cuda_driver import hide_broken_gpus
from cifar_lab.config.hardware import Hardware, resolve_hardware
from cifar_lab.config.schema import Config
from cifar_lab.imports import quick_imports
from cifar_lab.parallel.cluster import RankInfo
from cifar_lab.parallel.launcher import Child, child_processes, wait_for_all
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import directory as files
from cifar_lab.runs.code import Code
from cifar_lab.training.memory_limits import explaining_memory_errors
from cifar_lab.training.prepare import PreparedRun, prepare_run
from cifar_lab.training.resume import ResumePoint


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
