"""Process-wide settings for speed, undone afterwards for the sake of a notebook's other work."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from cifar_lab.config.hardware import Hardware
from cifar_lab.config.schema.trainer import TrainerConfig

# From glibc's malloc.h, with their defaults.
_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD = -1, 128 * 1024
_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD = -3, 128 * 1024
_M_MMAP_MAX, _DEFAULT_MMAP_MAX = -4, 65536


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """By default glibc hands each large activation back to the kernel, and faults it in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        libc.malloc_trim(0)


def return_freed_memory() -> None:
    """Or else glibc raises its threshold, and tensors of up to 32 MB leave holes in the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)


@contextmanager
def tuned(config: TrainerConfig, hardware: Hardware) -> Iterator[None]:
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
