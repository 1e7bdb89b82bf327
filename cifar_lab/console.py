"""What a person reads: the terminal, and the run's log beside it."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import Progress, ProgressColumn

from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.files import writing


class _Lossy:
    """A run must go on and save when its terminal, its pipe or its output's disk is gone."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            _drop_unwritten(self._stream)


class _Terminal(Console):
    @property
    def file(self) -> IO[str]:
        return cast(IO[str], _Lossy(super().file))

    @file.setter
    def file(self, stream: IO[str]) -> None:
        self._file = stream


def _drop_unwritten(stream: IO[str]) -> None:
    """Python would fail on it again at exit. The stream stays, since a full disk may recover."""
    with suppress(OSError), Path(os.devnull).open("w") as nowhere:
        own = os.dup(number := stream.fileno())
        os.dup2(nowhere.fileno(), number)
        stream.flush()
        os.dup2(own, number)
        os.close(own)


# Markup is off so that users' names and paths are printed as they are.
terminal = _Terminal(
    markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
)
_log_files: list[Path] = []


def say(text: str, style: str | None = None) -> None:
    terminal.print(text, style=style)
    log(text)


def answer(text: str, is_last: bool = True) -> None:
    """Print what a command was run for. Unlike what it says on the way, this must arrive."""
    try:
        print(text, flush=True)
    except OSError as error:
        _drop_unwritten(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has seen enough
            raise CifarLabError(f"Cannot write the output: {error.strerror}.") from None
        if not is_last:
            raise


def notice(text: str) -> None:
    say(f"Note: {text}", style="yellow")


def aside(text: str) -> None:
    """A notice from a command whose output is a table, which it must stay out of."""
    _Lossy(sys.stderr).write(f"Note: {text}\n")


def complain(text: str) -> None:
    _Lossy(sys.stderr).write(f"Error: {text}\n")


def log(text: str) -> None:
    """Write to the log alone."""
    stamp = datetime.now().isoformat(sep=" ", timespec="seconds")
    for path in _log_files[-1:]:
        with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{stamp} {line}\n" for line in text.splitlines())


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    _log_files.append(path)
    try:
        yield
    finally:
        _log_files.pop()


@contextmanager
def muted(mute: bool = True) -> Iterator[None]:
    before, terminal.quiet = terminal.quiet, terminal.quiet or mute
    try:
        yield
    finally:
        terminal.quiet = before


def progress_bar(*columns: str | ProgressColumn, enabled: bool = True) -> Progress:
    """A bar that leaves no trace, and draws nothing unless the output is a terminal."""
    return Progress(
        *columns,
        console=terminal,
        transient=True,
        refresh_per_second=2,
        disable=not (enabled and terminal.is_terminal),
    )


@contextmanager
def short_errors() -> Iterator[None]:
    """Give a command its exit status, and a message in place of an expected traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except CifarLabError as error:
        complain(str(error))
        sys.exit(1)
    except Interrupted as stop:
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _drop_unwritten(sys.stdout)
        sys.exit(1)
