"""The system's C compiler, and the instructions that it should use."""

import functools
import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

SOURCES = Path(__file__).with_name("c")
_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared", "-pipe")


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
