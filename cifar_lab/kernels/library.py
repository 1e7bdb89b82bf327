"""kernels.c, built on first use by the system's C compiler, and kept in the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from cifar_lab.errors import CifarLabError
from cifar_lab.files import cache_folder, write_atomically
from cifar_lab.kernels.matrices import matrices

_FLAGS = ["-O3", "-mavx2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared"]
_PROBE = "#include <string.h>\n#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }"


def suits_this_cpu() -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_avx2 and platform.system() == "Linux"


def has_compiler() -> bool:
    return _works(_compiler())


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


@functools.cache
def library(tile: int) -> ctypes.CDLL:
    source = _constants(tile) + Path(__file__).with_name("kernels.c").read_text()
    key = hashlib.sha256(repr((source, _compiler(), _FLAGS, platform.libc_ver())).encode())
    kept = kernel_folder() / f"{key.hexdigest()[:24]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        if complaint := _compile(_compiler(), source, built):
            raise CifarLabError(
                f"{_compiler()} cannot build the Winograd kernels: {complaint}\n"
                "Set CC to GCC 8 or later, or use trainer.winograd=false"
            )
        with suppress(CifarLabError):  # without a cache, each run builds its own
            write_atomically(kept, built.read_bytes())
        return ctypes.CDLL(str(built))


def _compiler() -> str:
    return os.environ.get("CC") or "cc"


@functools.cache
def _works(compiler: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "probe.so")
        try:
            # Loading fails where the temporary folder forbids programs.
            return not _compile(compiler, _PROBE, built) and bool(ctypes.CDLL(str(built)))
        except (OSError, ValueError):
            return False


def _compile(compiler: str, source: str, target: Path) -> str | None:
    """Return the compiler's complaint, if it failed."""
    command = [*shlex.split(compiler), *_FLAGS, "-x", "c", "-", "-o", str(target)]
    # In its own session, so that Ctrl-C stops the run in order and not through the compiler.
    done = subprocess.run(
        command, input=source, capture_output=True, text=True, start_new_session=True
    )
    return (done.stderr.strip()[:300] or "it gave no reason") if done.returncode else None


def _constants(tile: int) -> str:
    def literal(matrix: np.ndarray) -> str:
        return str(matrix.tolist()).replace("[", "{").replace("]", "}")

    own = matrices(tile)
    return (
        f"#define TILE {tile}\n"
        f"#define IN_MATRIX {literal(own.input)}\n"
        f"#define IN_TRANSPOSED {literal(own.input.T)}\n"
        f"#define OUT_MATRIX {literal(own.output)}\n"
        f"#define OUT_TRANSPOSED {literal(own.output.T)}\n"
    )
