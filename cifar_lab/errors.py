"""The ways in which a command ends early. Any other exception is a bug and keeps its traceback."""

import difflib
import importlib.util
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata

from cifar_lab.text import shell_line

MEMORY_ADVICE = (
    "These use less: trainer.accumulate_grad_batches (try doubling it), "
    "model.gradient_checkpointing=true, trainer.precision=bf16, a smaller evaluation.batch_size, "
    "and on a CPU trainer.keep_memory=false."
)
_OUT_OF_MEMORY = ("OutOfMemoryError", "can't allocate", "bad_alloc", "MPS backend out of memory")


class CifarLabError(Exception):
    """A failure whose message names the cause and the remedy, and needs no traceback."""


class Interrupted(BaseException):
    """A signal stopped the work. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class OutOfTime(Interrupted):
    """`trainer.max_time` has passed. It was asked for, so the command still succeeds."""

    def __init__(self, signal_number: int = 0) -> None:
        super().__init__(signal_number)


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        told = f"{type(error).__name__}: {error}"  # by name, as this module must not wait for torch
        if isinstance(error, MemoryError) or any(words in told for words in _OUT_OF_MEMORY):
            raise CifarLabError(f"Out of memory. {MEMORY_ADVICE}") from error
        raise


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the nearest name; or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case)
    nearest.sort(key=lambda name: sorted(name) != sorted(typed.lower()))  # swapped letters first
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def reason_of(error: BaseException) -> str:
    """The first line of a library's message, to go into a sentence of ours."""
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Fail with the install command unless the modules of an optional extra are present."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CifarLabError(
                f"{purpose} needs {module}, which is not installed. Run: {_install_command(extra)}"
            )


def _install_command(extra: str) -> str:
    """Name the packages and this Python, so that it works from any folder and any shell."""
    try:
        parts = [line.partition(";") for line in metadata.requires("cifar-lab") or ()]
    except metadata.PackageNotFoundError:  # a checkout that was never installed
        wanted = ["--editable", f".[{extra}]"]
    else:
        wanted = [name for name, _, marker in parts if shlex.split(marker)[-1:] == [extra]]
    return shell_line(sys.executable, "-m", "pip", "install", *wanted)
