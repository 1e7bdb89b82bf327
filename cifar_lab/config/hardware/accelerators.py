"""The kinds of device that a run can be on, each with all that sets it apart."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

from cifar_lab.config.schema.trainer import TrainerConfig


class Accelerator:
    """The CPU. Where a method takes `gpus`, they are those of this process."""

    name = "cpu"
    """torch's and Lightning's."""
    has_fp16 = False
    gains_from_half = True
    """Whether 16 bits are quicker than 32, where it has them."""
    gains_from_channels_last = True

    def count(self) -> int:
        """The GPUs that can be used."""
        return 0

    def problem(self, trainer: TrainerConfig) -> str | None:
        """Why it cannot carry a run, with the remedy."""
        return None

    def compiling_problem(self, index: int) -> str | None:
        """What torch.compile lacks here, with the remedy."""
        usual = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        return _missing_tool("C++", "CXX", usual)

    def device_name(self, index: int) -> str:
        name = platform.processor() or platform.machine()
        with suppress(OSError, StopIteration):
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            name = next(line for line in lines if line.startswith("model name")).split(":", 1)[1]
        return f"{name.strip()} ({torch.backends.cpu.get_cpu_capability()})"

    def has_bf16(self, index: int) -> bool:
        if platform.machine().lower() in ("x86_64", "amd64"):
            return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def capacity(self, gpus: Sequence[int]) -> int:
        """The bytes of the smallest GPU."""
        return 0

    def reset_peak_memory(self, gpus: Sequence[int]) -> None:
        with suppress(OSError):  # Linux alone can forget an earlier run's peak
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory(self, gpus: Sequence[int]) -> int:
        if sys.platform == "linux":
            status = Path("/proc/self/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) * 1024
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def seed(self, index: int, seed: int) -> None:
        """Seed a generator that the device has apart from the CPU's."""

    def keeping_generators(self, gpus: Sequence[int]) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(gpus, device_type=self.name) if gpus else nullcontext()

    def synchronize(self, gpus: Sequence[int]) -> None:
        for gpu in gpus:
            torch.accelerator.synchronize(gpu)

    @contextmanager
    def tuned(self, tf32: bool) -> Iterator[None]:
        yield


class Cuda(Accelerator):
    name = "cuda"
    has_fp16 = True

    def count(self) -> int:
        return gpu_count()

    def problem(self, trainer: TrainerConfig) -> str | None:
        return _gpu_problem() if torch.backends.cuda.is_built() else _unused_card()

    def compiling_problem(self, index: int) -> str | None:
        if torch.cuda.get_device_capability(index)[0] < 7:
            return "Triton needs a GPU of sm_70 or later"
        if find_spec("triton") is None:
            package = "triton-windows" if sys.platform == "win32" else "triton"
            return f"Triton is missing. Install the {package} package that suits this torch"
        # Triton's port to Windows brings a compiler of its own.
        return None if sys.platform == "win32" else _missing_tool("C", "CC", "gcc", "clang")

    def device_name(self, index: int) -> str:
        return torch.cuda.get_device_name(index)

    def has_bf16(self, index: int) -> bool:
        return torch.cuda.get_device_capability(index)[0] >= 8

    def capacity(self, gpus: Sequence[int]) -> int:
        # Asking what is free would leave a context of this process on each GPU.
        return min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)

    def reset_peak_memory(self, gpus: Sequence[int]) -> None:
        torch.cuda.init()
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    def peak_memory(self, gpus: Sequence[int]) -> int:
        return max(torch.cuda.max_memory_allocated(gpu) for gpu in gpus)

    def seed(self, index: int, seed: int) -> None:
        torch.cuda.default_generators[index].manual_seed(seed)

    @contextmanager
    def tuned(self, tf32: bool) -> Iterator[None]:
        """torch has an old and a new set of switches, and reading the old raises if they disagree.

        Setting the old sets both, so that any library can read them.
        """
        cudnn: Any = torch.backends.cudnn
        mkldnn: Any = torch.backends.mkldnn
        with ExitStack() as undo:
            for part in (torch.backends.cuda.matmul, mkldnn.matmul, cudnn.conv, cudnn.rnn):
                undo.callback(setattr, part, "fp32_precision", part.fp32_precision)
            matmul, convolutions = "highest", True  # if they disagree, the old were not set
            with suppress(RuntimeError):
                matmul = torch.get_float32_matmul_precision()
            with suppress(RuntimeError):
                convolutions = cudnn.allow_tf32
            undo.callback(torch.set_float32_matmul_precision, matmul)
            undo.callback(setattr, cudnn, "allow_tf32", convolutions)
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            cudnn.allow_tf32 = tf32
            yield


class Mps(Accelerator):
    name = "mps"
    gains_from_half = False
    gains_from_channels_last = False  # its backward passes are slow, and have been wrong, in it

    def count(self) -> int:
        return int(torch.backends.mps.is_available())

    def problem(self, trainer: TrainerConfig) -> str | None:
        if not self.count():
            return "this machine has no MPS. Use trainer.accelerator=auto"
        if trainer.precision.startswith("64"):
            return "MPS has no float64. For the GPU, use trainer.precision=32"
        is_alone = trainer.devices in (1, "auto", -1, [0]) and trainer.num_nodes == 1
        if not is_alone or trainer.strategy != "auto" or trainer.sync_batchnorm:
            return "MPS is one device. For the GPU, use trainer.devices=1 trainer.strategy=auto"
        return None

    def device_name(self, index: int) -> str:
        return "Apple GPU (MPS)"

    def has_bf16(self, index: int) -> bool:
        return True  # on every macOS that torch supports

    def capacity(self, gpus: Sequence[int]) -> int:
        return torch.mps.recommended_max_memory()

    def peak_memory(self, gpus: Sequence[int]) -> int:
        return torch.mps.driver_allocated_memory()  # its allocator keeps what it has once used

    def seed(self, index: int, seed: int) -> None:
        torch.mps.manual_seed(seed)


CPU, CUDA, MPS = Accelerator(), Cuda(), Mps()
ACCELERATORS = {accelerator.name: accelerator for accelerator in (CPU, CUDA, MPS)}


def gpu_count() -> int:
    return 0 if _gpu_problem() else _driver()[0]


def hide_broken_gpus() -> None:
    _driver()


def too_old(capability: tuple[int, int], built_for: list[str]) -> str | None:
    own = 10 * capability[0] + capability[1]
    oldest = min((int(re.sub(r"\D", "", name)) for name in built_for), default=0)
    if own >= oldest:
        return None
    return (
        f"this torch needs a GPU of sm_{oldest} or later, and the GPU is sm_{own}. "
        "Install a torch for an older CUDA, which supports older GPUs"
    )


def _missing_tool(language: str, variable: str, *usual: str) -> str | None:
    """Compiled code is built into a module of Python's."""
    compilers = [os.environ[variable]] if os.environ.get(variable) else usual
    if not any(shutil.which(name) or shutil.which(name.split()[0]) for name in compilers):
        return f"there is no {language} compiler. Install {compilers[0]}, or set ${variable}"
    scheme = "nt" if sys.platform == "win32" else "posix_prefix"
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return "Python.h is missing. Install Python's headers, such as Debian's python3-dev"
    return None


@functools.cache
def _unused_card() -> str | None:
    """For a torch that cannot see one, as PyPI's for Windows."""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
        if listed.startswith(b"GPU "):
            return (
                "this torch has no CUDA, though the machine has an NVIDIA GPU. Uninstall torch and "
                "torchvision, and install them as https://pytorch.org/get-started/locally says"
            )
    return None


def _gpu_problem() -> str | None:
    """Why a GPU that is present cannot be used, with the remedy."""
    count, problem = _driver()
    if not count or torch.version.hip:
        return problem
    capabilities = [torch.cuda.get_device_capability(index) for index in range(count)]
    return too_old(max(capabilities), torch.cuda.get_arch_list())


@functools.cache
def _driver() -> tuple[int, str | None]:
    """The number of GPUs, by the driver itself, and its complaint if it has one."""
    if not torch.backends.cuda.is_built():
        return 0, None
    # torch.cuda.is_available() asks NVML once Lightning is imported, and that counts any GPU.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch._C._cuda_getDeviceCount()
    if count or not caught:
        return count, None
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or Lightning would touch them even in a CPU run
    said = str(caught[0].message).removeprefix("CUDA initialization: ")
    if "too old" in said:
        return 0, (
            f"the NVIDIA driver is too old for this torch, which is built for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch for an older CUDA"
        )
    return 0, f"CUDA does not start: {re.split(r'[.(]', said)[0].strip()}. Check with nvidia-smi"
