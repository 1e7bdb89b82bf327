"""Starting the training: in this process, or in a child for each rank."""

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
from cifar_lab.training.memory_limits import explaining_memory_errors
from cifar_lab.training.prepare import PreparedRun, prepare_run


def train_here(
    prepared: PreparedRun,
    path: Path,
    checkpoint: Path | None,
    rank_info: RankInfo,
    stop: StopRequest,
) -> None:
    with quick_imports():  # late, because only a process that trains needs Lightning
        from cifar_lab.training.fit import fit_and_test

    with explaining_memory_errors():
        fit_and_test(prepared, path, checkpoint, rank_info, stop)


def train_in_children(
    config: Config, hardware: Hardware, path: Path, checkpoint: Path | None, stop: StopRequest
) -> None:
    env = {"OMP_NUM_THREADS": str(hardware.threads)}
    with child_processes() as (children, scratch):
        for rank in range(hardware.processes):
            rank_info = RankInfo(rank, rank, meeting_file=str(scratch / "meeting"))
            arguments = {
                "config": config,
                "path": path,
                "checkpoint": checkpoint,
                "rank_info": rank_info,
            }
            children.append(Child(f"Rank {rank}", f"{__name__}:be_rank", arguments, scratch, env))
        wait_for_all(children, stop)


def be_rank(
    stop: StopRequest, config: Config, path: Path, checkpoint: Path | None, rank_info: RankInfo
) -> None:
    hide_broken_gpus()
    with console.muted(rank_info.rank > 0), console.logging_to(path / files.LOG_FILE):
        prepared = prepare_run(config, resolve_hardware(config.trainer))
        train_here(prepared, path, checkpoint, rank_info, stop)
