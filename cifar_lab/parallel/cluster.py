"""A process's place among the ranks, when torchrun or Slurm's srun started it."""

import os
from dataclasses import dataclass
from typing import Literal

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.errors import CifarLabError

_SALLOC_SHELL = "4294967290"  # the number of Slurm's interactive step


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    local_rank: int = 0
    started_by: Literal["cifar_lab", "torchrun", "srun"] = "cifar_lab"
    meeting_file: str | None = None
    """Where ranks that cifar_lab started find each other."""


def external_rank(trainer: TrainerConfig, hardware: Hardware) -> RankInfo | None:
    """Return None when it is up to us to start the processes."""
    env = os.environ
    if trainer.launcher == "local":
        found = None
    elif all(name in env for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")):
        found = RankInfo(int(env["RANK"]), int(env["LOCAL_RANK"]), "torchrun")
        world, local = int(env["WORLD_SIZE"]), env.get("LOCAL_WORLD_SIZE")
    elif _started_by_srun():
        found = RankInfo(int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0)), "srun")
        world = int(env["SLURM_NTASKS"])
        nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", hardware.nodes)))
        local = str(world // nodes)
    else:
        found = None

    if found is None:
        if hardware.nodes > 1:
            raise CifarLabError(
                f"trainer.num_nodes={hardware.nodes} needs torchrun or srun to start each node."
            )
        return None
    per_node = int(local) if local else max(world // hardware.nodes, 1)
    if world > 1 and hardware.strategy in ("dp", "cpu-multiprocess"):
        raise CifarLabError(
            f"{found.started_by} started {world} processes, which needs trainer.strategy=ddp."
        )
    if world != hardware.processes or (world > 1 and per_node != hardware.devices):
        alone = ", or trainer.launcher=local to start them from this one" if world == 1 else ""
        raise CifarLabError(
            f"{found.started_by}'s world size is {world}, with {per_node} a node, but "
            f"trainer.devices={hardware.devices} and trainer.num_nodes={hardware.nodes} make "
            f"{hardware.processes}. Use trainer.devices={per_node} "
            f"trainer.num_nodes={world // per_node}{alone}."
        )
    return found if world > 1 else None


def _started_by_srun() -> bool:
    """A batch script and an interactive shell have Slurm's variables too, but are not ranks."""
    env = os.environ
    in_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if env.get("SLURM_JOB_NAME") == "interactive":  # salloc's name, which its steps inherit
        interactive = env.get("SLURM_STEP_ID", _SALLOC_SHELL) == _SALLOC_SHELL
    else:
        interactive = "SLURM_PTY_PORT" in env or env.get("SLURM_JOB_NAME") == "bash"
    return "SLURM_NTASKS" in env and "SLURM_PROCID" in env and not (in_batch_script or interactive)
