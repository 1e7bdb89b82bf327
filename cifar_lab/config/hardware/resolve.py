"""What the hardware settings come to on this machine."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch

from cifar_lab.config.hardware.accelerators import CPU, CUDA, MPS, Accelerator
from cifar_lab.config.hardware.host import (
    keeping_freed_memory,
    return_freed_memory,
    threads_each,
    usable_cores,
)
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.errors import CifarLabError
from cifar_lab.kernels.amx import has_amx
from cifar_lab.kernels.library import has_compiler, suits_this_cpu
from cifar_lab.text import plural

_FULL_SPELLING = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_DTYPES = {"32": torch.float32, "64": torch.float64, "bf16": torch.bfloat16, "16": torch.float16}
MAX_CPU_PROCESSES = 256
_NO_COMPILER = (
    "No C compiler was found, so convolutions run slower than they could. "
    "Install gcc, or set trainer.winograd=false"
)


@dataclass(frozen=True)
class Hardware:
    gpus: tuple[int, ...]
    """Indices of this node's GPUs in use; empty on a CPU."""
    devices: int
    nodes: int
    strategy: Literal["single", "ddp", "dp", "cpu-multiprocess"]
    precision: str
    threads: int
    device_name: str
    notices: tuple[str, ...] = ()
    winograd: bool = False
    amx: bool = False
    compile: bool = False
    channels_last: bool = True
    accelerator: Accelerator = CPU
    build_seconds: float = 0.0
    """Spent on building the kernels before the run's clock was started, which adds them."""

    def device(self, local_rank: int = 0) -> torch.device:
        return torch.device(self.accelerator.name, *self.gpus[local_rank : local_rank + 1])

    def own_gpus(self, local_rank: int) -> tuple[int, ...]:
        """Those that one process works on."""
        return self.gpus if self.strategy == "dp" else self.gpus[local_rank : local_rank + 1]

    @property
    def local_processes(self) -> int:
        return self.processes // self.nodes

    @property
    def processes(self) -> int:
        return self.devices * self.nodes if self.strategy in ("ddp", "cpu-multiprocess") else 1

    @property
    def workers(self) -> int:
        """How many optimizer steps are under way at once."""
        return self.devices if self.strategy == "cpu-multiprocess" else 1

    @property
    def devices_per_step(self) -> int:
        return self.devices * self.nodes // self.workers

    @property
    def compute_dtype(self) -> torch.dtype:
        return _DTYPES[self.precision.partition("-")[0]]

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.precision.endswith("mixed") else self.compute_dtype

    def autocast(self) -> AbstractContextManager[Any]:
        """For passes outside a Trainer."""
        is_mixed = self.weight_dtype != self.compute_dtype
        return (
            torch.autocast(self.accelerator.name, self.compute_dtype) if is_mixed else nullcontext()
        )


def resolve_hardware(trainer: TrainerConfig) -> Hardware:
    accelerator, why_this = _choose_accelerator(trainer)
    on_gpu = accelerator is not CPU
    gpus = choose_gpus(trainer, accelerator.count()) if on_gpu else ()
    devices = len(gpus) or _cpu_processes(trainer)
    strategy = trainer.strategy
    if strategy in ("dp", "cpu-multiprocess") and trainer.num_nodes > 1:
        raise CifarLabError(f"trainer.num_nodes={trainer.num_nodes} needs trainer.strategy=ddp.")
    if not on_gpu and trainer.sync_batchnorm:
        raise CifarLabError("trainer.sync_batchnorm needs GPUs. Set it to false on a CPU.")
    if trainer.sync_batchnorm and strategy == "dp":
        raise CifarLabError("trainer.sync_batchnorm needs trainer.strategy=ddp.")
    if trainer.compile is True and strategy == "dp" and len(gpus) > 1:
        raise CifarLabError(
            "trainer.compile cannot follow dp's replicas. Use trainer.strategy=ddp."
        )
    if not on_gpu and trainer.ddp.backend == "nccl":
        raise CifarLabError("trainer.ddp.backend=nccl needs GPUs. Use gloo or auto on a CPU.")

    first = gpus[0] if gpus else 0
    compiles, why_uncompiled = _choose_compiling(trainer, accelerator, first)
    # The kernels are channels-last, and torch.compile cannot see into them.
    winograd = trainer.winograd and trainer.channels_last and not compiles
    winograd = winograd and not on_gpu and suits_this_cpu()
    precision, notices = choose_precision(trainer, accelerator, accelerator.has_bf16(first))
    # On most networks the kernels in fp32 beat torch's bf16, even on AMX's matrix units.
    if trainer.precision == "auto" and winograd and has_compiler():
        precision = "32-true"
    winograd = winograd and precision == "32-true"
    if winograd and not has_compiler():
        winograd, notices = False, (*notices, _NO_COMPILER)
    several = devices * trainer.num_nodes > 1
    return Hardware(
        gpus=gpus,
        devices=devices,
        nodes=trainer.num_nodes,
        strategy=("ddp" if several else "single") if strategy == "auto" else strategy,
        precision=precision,
        threads=trainer.threads or threads_each(1 if strategy == "dp" else devices),
        device_name=accelerator.device_name(first),
        notices=notices + why_this + why_uncompiled,
        winograd=winograd,
        amx=winograd and trainer.amx and has_amx(),
        compile=compiles,
        channels_last=trainer.channels_last and accelerator.gains_from_channels_last,
        accelerator=accelerator,
    )


@contextmanager
def tuned(config: TrainerConfig, hardware: Hardware) -> Iterator[None]:
    """Set torch's and glibc's global switches for a run, and put them back afterwards."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(hardware.threads)
        # The Trainer sets these two and leaves them set.
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        deterministic = torch.are_deterministic_algorithms_enabled()
        undo.callback(torch.use_deterministic_algorithms, deterministic)
        undo.enter_context(hardware.accelerator.tuned(config.tf32))
        if config.keep_memory and not hardware.gpus:
            undo.enter_context(keeping_freed_memory())
        elif not hardware.gpus:
            return_freed_memory()
        yield


def _choose_accelerator(trainer: TrainerConfig) -> tuple[Accelerator, tuple[str, ...]]:
    """It comes with a notice, if the choice may surprise."""
    asked, hogwild = trainer.accelerator, trainer.strategy == "cpu-multiprocess"
    if hogwild and asked not in ("auto", "cpu"):
        raise CifarLabError("trainer.strategy=cpu-multiprocess runs on CPUs. For GPUs, use ddp.")
    if hogwild or asked == "cpu":
        return CPU, ()
    gpu = MPS if asked == "mps" or (asked != "cuda" and MPS.count()) else CUDA
    problem = gpu.problem(trainer)
    if problem and asked != "auto":
        raise CifarLabError(f"No GPU can be used: {problem}.")
    if problem:
        return CPU, (f"The run is on the CPU, because {problem}.",)
    if asked == "auto" and gpu is MPS:
        return MPS, ("MPS has not been tested. If it fails, use trainer.accelerator=cpu.",)
    return (gpu if asked != "auto" or gpu.count() else CPU), ()


def _choose_compiling(
    trainer: TrainerConfig, accelerator: Accelerator, index: int
) -> tuple[bool, tuple[str, ...]]:
    if trainer.compile is False:
        return False, ()
    if trainer.compile is True:
        if problem := accelerator.compiling_problem(index):
            raise CifarLabError(f"trainer.compile=true cannot work, because {problem}.")
        return True, ()
    if accelerator is not CUDA:
        problem = "trainer.compile=auto does that on CUDA GPUs alone"
    elif trainer.strategy == "dp":
        problem = "the compiler cannot follow dp's replicas. Use trainer.strategy=ddp"
    elif not (problem := accelerator.compiling_problem(index)):
        return True, ()
    return False, (f"The network is not compiled, because {problem}.",)


def choose_gpus(trainer: TrainerConfig, present: int) -> tuple[int, ...]:
    asked = trainer.devices
    if isinstance(asked, list):
        if len(set(asked)) < len(asked):
            raise CifarLabError(f"trainer.devices={asked} names a GPU twice. List each once.")
        count, highest = len(asked), max(asked)
    else:
        count = asked if isinstance(asked, int) and asked > 0 else max(present, 1)
        highest = count - 1
    if highest < present:
        return tuple(asked) if isinstance(asked, list) else tuple(range(count))
    # The same micro-batches on fewer devices give the same result, BatchNorm included.
    chunks = count * trainer.accumulate_grad_batches
    usable = max(n for n in range(1, max(min(present, count), 1) + 1) if chunks % n == 0)
    raise CifarLabError(
        f"trainer.devices={asked} asks for GPU {highest} (counting from 0), but this machine has "
        f"{plural(present, 'GPU')}. For the same result here, use "
        f"{'' if present else 'trainer.accelerator=cpu '}trainer.devices={usable} "
        f"trainer.accumulate_grad_batches={chunks // usable}"
    )


def choose_precision(
    trainer: TrainerConfig, accelerator: Accelerator, has_bf16: bool
) -> tuple[str, tuple[str, ...]]:
    """Return Lightning's name of the precision to use, and a notice if it is not the one asked."""
    has_fp16 = accelerator.has_fp16
    fastest = "bf16-mixed" if has_bf16 else "16-mixed" if has_fp16 else "32-true"
    if trainer.precision == "auto":
        return fastest if accelerator.gains_from_half else "32-true", ()
    asked = _FULL_SPELLING.get(trainer.precision, trainer.precision)
    lacking = not {"16": has_fp16, "bf16": has_bf16}.get(asked.partition("-")[0], True)
    if not lacking or trainer.emulate_precision:
        return asked, ()
    device = "CPU" if accelerator is CPU else "GPU"
    return fastest, (f"{trainer.precision} is not native to this {device}, so {fastest} is used.",)


def _cpu_processes(trainer: TrainerConfig) -> int:
    if isinstance(trainer.devices, list):
        raise CifarLabError(
            f"trainer.devices={trainer.devices} lists GPUs, but this run is on a CPU. "
            f"Use trainer.devices={len(trainer.devices)}"
        )
    if trainer.devices == "auto" or trainer.devices == -1:
        return usable_cores() if trainer.strategy == "cpu-multiprocess" else 1
    if trainer.devices > MAX_CPU_PROCESSES:
        raise CifarLabError(
            f"trainer.devices={trainer.devices} would start that many processes on "
            f"{plural(usable_cores(), 'core')}. Use trainer.accumulate_grad_batches instead."
        )
    return trainer.devices
