"""Measuring memory, and explaining its lack."""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from cifar_lab.config.plan import Plan
from cifar_lab.console import format_bytes
from cifar_lab.data.dataset import SIDE
from cifar_lab.errors import CifarLabError
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.checkpointing import scratch_buffers
from cifar_lab.parallel.launcher import MEMORY_ADVICE
from cifar_lab.training.host_memory import host_memory

_SAFE_SHARE = 2 / 3  # the backward pass, the weights and torch itself need the rest


def activation_bytes(network: nn.Module, images: Tensor) -> int:
    """What one forward pass holds for backward, counting each storage once and no weights."""
    held: dict[int, Tensor] = {}

    def record(tensor: Tensor) -> None:
        held[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0))
    with scratch_buffers(network), torch.enable_grad(), hooks:
        network(images)
        for tensor in (*network.parameters(), *network.buffers()):
            held.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in held.values())


def least_activation_bytes(network: nn.Module, plan: Plan) -> int:
    """What this machine's devices hold together at the least, scaled up from a few images."""
    if plan.hardware.winograd:  # the kernels keep less than torch's layers
        network = copy.deepcopy(network).to(memory_format=torch.channels_last)
        use_winograd(network)
    with torch.random.fork_rng(devices=[]):
        two, three = (activation_bytes(network, torch.zeros(n, 3, SIDE, SIDE)) for n in (2, 3))
    in_fp32 = (three - two) * plan.micro_batch * plan.hardware.devices
    return in_fp32 * plan.hardware.bytes_per_activation // 4


def check_host_memory(network: nn.Module, plan: Plan) -> tuple[str, ...]:
    """Refuse a run that cannot fit, and return a notice for one that may not.

    A GPU raises an error when it is full. A host freezes, or kills the process without a word.
    """
    if plan.hardware.gpus:
        return ()
    host, plain = host_memory(), replace(plan, hardware=replace(plan.hardware, winograd=False))
    if least_activation_bytes(network, plain) <= _SAFE_SHARE * host.available:
        return ()  # without building the kernels, which belongs on the run's clock
    needed = least_activation_bytes(network, plan)
    claim = f"The activations alone need {format_bytes(needed)}, and this machine or job has"
    if needed > host.total + psutil.swap_memory().total and not plan.config.dry_run:
        raise CifarLabError(f"{claim} {format_bytes(host.total)} of memory. {MEMORY_ADVICE}")
    if needed > _SAFE_SHARE * host.available:
        return (f"{claim} {format_bytes(host.available)} free. {MEMORY_ADVICE}",)
    return ()


def reset_peak_memory(gpus: Iterable[int]) -> None:
    for gpu in gpus:
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(gpu)
    with suppress(OSError):  # Linux alone can forget an earlier run's peak
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes(gpus: tuple[int, ...]) -> int:
    """This process's peak: in CUDA's allocator on its fullest GPU, or else its resident size."""
    if gpus:
        return max(torch.cuda.max_memory_allocated(gpu) for gpu in gpus)
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise CifarLabError(f"Out of memory. {MEMORY_ADVICE}") from error
        raise


def is_out_of_memory(error: BaseException) -> bool:
    known_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known_type or any(words in str(error) for words in ("can't allocate", "bad_alloc"))
