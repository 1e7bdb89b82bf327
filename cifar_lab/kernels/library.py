"""The C files, built on first use by the system's compiler, and kept in the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cifar_lab.console import notice
from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, write_atomically

SOURCES = Path(__file__).with_name("c")
_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared", "-pipe")
_PROBE = '#include <math.h>\n#include "vectors.h"\n#include "threads.h"\n'
_DIGEST_BYTES = 32
_failed_compilers: set[str] = set()
_libc = functools.cache(platform.libc_ver)


class Target(NamedTuple):
    lanes: int
    """Floats in a vector. Channels must be a multiple of it."""
    registers: int
    flags: tuple[str, ...]


AVX2 = Target(8, 16, ("-mavx2", "-mfma"))
AVX512 = Target(16, 32, ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"))
HALF_AVX512 = AVX512._replace(lanes=8)
NEON = Target(4, 32, ())


@functools.cache
def targets() -> tuple[Target, ...]:
    """What this machine runs, widest first."""
    if platform.system() != "Linux":
        return ()
    if platform.machine() == "aarch64":
        return (NEON,)
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX2": (AVX2,), "AVX512": (AVX512, HALF_AVX512)}.get(capability, ())


def target_for(*channels: int) -> Target | None:
    for target in targets():
        if not any(count % target.lanes for count in channels):
            return target
    return None


def compiler() -> str:
    return os.environ.get("CC") or "cc"


def flags(target: Target) -> tuple[str, ...]:
    return (*_FLAGS, *target.flags, f"-DLANES={target.lanes}", f"-DREGISTERS={target.registers}")


def compile_library(program: str, source: str, target: Target, path: Path) -> None:
    """Raise OSError if the compiler is missing or fails, and ValueError if its name is garbled."""
    arguments = [*flags(target), f"-I{SOURCES}", "-x", "c", "-", "-o", str(path), "-lm"]
    # In its own session, so that Ctrl-C stops the run in order and not through the compiler.
    done = subprocess.run(
        [*shlex.split(program), *arguments],
        input=source,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines() or ["it gave no reason"]
        raise OSError(next((line for line in lines if "error" in line), lines[0])[:200])


def suits_this_cpu() -> bool:
    return bool(targets()) and _thread_starter() is not None


def has_compiler() -> bool:
    return _works(compiler())


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


@functools.cache
def library(name: str, target: Target, prelude: str = "") -> ctypes.CDLL | None:
    """c/NAME.c, after `prelude`. None, with one notice for them all, if it cannot be built."""
    try:
        loaded = _load(compiler(), name, target, prelude)
    except (OSError, ValueError) as error:
        if compiler() not in _failed_compilers:
            _failed_compilers.add(compiler())
            notice(_explained(error))
        return None
    if hasattr(loaded, "start_threads"):
        ctypes.c_void_p.in_dll(loaded, "start_threads").value = _thread_starter()
    return loaded


def failure_to_build(name: str, target: Target, prelude: str) -> str | None:
    """Build now what `library` will be asked for, and return a notice if that fails."""
    try:
        _load(compiler(), name, target, prelude)
    except (OSError, ValueError) as error:
        return _explained(error)
    return None


def call(kernel: Callable[..., object], sizes: ctypes.Structure, *arguments: object) -> None:
    """Tensors go as their addresses, and empty ones as null. The kernels check nothing."""
    passed = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments]
    kernel(ctypes.byref(sizes), *passed)


def _explained(error: Exception) -> str:
    return (
        f"{compiler()} cannot build the CPU kernels, so torch's slower ones are used ({error}). "
        "Set CC to gcc or clang, or set trainer.winograd=false"
    )


@functools.cache
def _load(program: str, name: str, target: Target, prelude: str) -> ctypes.CDLL:
    source = f'{prelude}#include "{name}.c"\n'
    key = repr((source, _sources(), program, flags(target), platform.machine(), _libc()))
    kept = kernel_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    with suppress(OSError):
        # Loading a file that was cut short kills the process, so each ends with its own digest.
        content = kept.read_bytes()
        if content == _with_digest(content[:-_DIGEST_BYTES]):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        compile_library(program, source, target, built)
        loaded = ctypes.CDLL(str(built))
        with suppress(CifarLabError):  # without a cache, each run builds its own
            write_atomically(kept, _with_digest(built.read_bytes()))
        return loaded


def _with_digest(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


@functools.cache
def _sources() -> tuple[str, ...]:
    return tuple(path.read_text() for path in sorted(SOURCES.glob("*.[ch]")))


@functools.cache
def _thread_starter() -> int | None:
    """The address of GOMP_parallel in the OpenMP runtime that torch is linked to."""
    with suppress(OSError, AttributeError):
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    return None


@functools.cache
def _works(program: str) -> bool:
    with suppress(OSError, ValueError, IndexError), tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "probe.so")
        compile_library(program, _PROBE, targets()[0], built)
        return bool(ctypes.CDLL(str(built)))  # fails where the temporary folder forbids programs
    return False
