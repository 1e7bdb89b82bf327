"""Child processes that start clean, whatever the caller has done and however it was started.

On Linux they come from multiprocessing's fork server: a freshly spawned interpreter that has
imported the libraries and computed nothing. Ranks and sweep jobs so share one slow import.
"""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from cifar_lab.errors import MEMORY_ADVICE, CifarLabError, Interrupted
from cifar_lab.files import writing
from cifar_lab.parallel.signals import STOP_SIGNALS, StopRequest

POLL_SECONDS = 0.02
_WINDOWS_CTRL_C = 0xC000013A
_PRELOADED = ["cifar_lab.parallel.forkserver", "cifar_lab.training.fit", "cifar_lab.runs.plots"]
_CONTEXT: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def start_importing() -> None:
    """Have all that trains imported in the background, for children that are started later."""
    if _CONTEXT.get_start_method() == "forkserver":
        _find_room_for_socket()
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        multiprocessing.forkserver.ensure_running()


def _find_room_for_socket() -> None:
    """A socket's path may have 107 bytes, and multiprocessing adds 32 to the temporary folder."""
    usual = tempfile.gettempdir()
    if len(os.fsencode(usual)) > 70:
        tempfile.tempdir = "/tmp"
        try:
            multiprocessing.util.get_temp_dir()  # it keeps its first answer
        finally:
            tempfile.tempdir = usual


class Child:
    def __init__(
        self,
        name: str,
        function: str,
        arguments: Mapping[str, Any],
        scratch: Path,
        env: Mapping[str, str],
    ) -> None:
        self.name = name
        self._asked_to_stop = False
        with writing(scratch):
            self._outcome = Path(tempfile.mkdtemp(dir=scratch)) / "outcome"
        order = Order(name, function, dict(arguments), {**os.environ, **env}, self._outcome)
        self._process = _CONTEXT.Process(target=serve, args=(_Listening(), order), name=name)
        with _without_main_module():
            self._process.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def pass_on(self, stop: StopRequest) -> None:
        if stop.signal_number and not self._asked_to_stop and self.exit_code is None:
            self._asked_to_stop = True
            if sys.platform == "win32":
                return  # os.kill would end it unsaved, and Ctrl-C reaches it anyway
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, stop.signal_number)

    def kill(self) -> None:
        if self.exit_code is None:
            self._process.kill()
            self._process.join()

    def ending(self) -> tuple[float, BaseException | None]:
        """When an ended child ended, and its error if any. A silent death counts as earliest."""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return pickle.loads(self._outcome.read_bytes())  # from our child, in a private folder
        code = -signal.SIGINT if self.exit_code == _WINDOWS_CTRL_C else self.exit_code or 0
        if -code in STOP_SIGNALS:  # before it could install its handlers
            return 0.0, Interrupted(-code)
        if code >= 0:
            return 0.0, CifarLabError(f"{self.name} exited with status {code} and no message.")
        message = f"{self.name} was killed by {signal.Signals(-code).name}."
        if -code == signal.SIGKILL:
            message += f" The system does that when memory runs out. {MEMORY_ADVICE}"
        return 0.0, CifarLabError(message)


@contextmanager
def child_processes() -> Iterator[tuple[list[Child], Path]]:
    """A list for children, none of which outlives the block, and a private folder for them."""
    children: list[Child] = []
    with tempfile.TemporaryDirectory(prefix="cifar_lab-") as scratch:
        try:
            yield children, Path(scratch)
        finally:
            for child in children:
                child.kill()


def wait_for_all(children: Sequence[Child], stop: StopRequest) -> None:
    """Return when all have succeeded. Otherwise raise the error that came first."""
    if sys.platform == "win32":
        stop.check()  # they cannot be told of a Ctrl-C from before their start
    while True:
        codes = [child.exit_code for child in children]
        if any(codes) or None not in codes:
            break
        for child in children:
            child.pass_on(stop)
        time.sleep(POLL_SECONDS)
    if any(codes):
        time.sleep(0.05)  # word of the first death may arrive just after that of its victim
    endings = [child.ending() for child in children if child.exit_code is not None]
    for _, error in sorted(endings, key=lambda ending: ending[0]):
        if error is not None:
            raise error


@contextmanager
def _without_main_module() -> Iterator[None]:
    """multiprocessing would run the user's script again in each child, and has no switch for it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class ChildCrashed(RuntimeError):
    """A bug in a child process. The message is that process's traceback."""


@dataclass(frozen=True)
class Order:
    name: str
    function: str
    """module:name of a function that takes a StopRequest and then the `arguments`."""
    arguments: dict[str, Any]
    env: dict[str, str]
    outcome: Path


class _Listening:
    """It arrives as a StopRequest, before the order, whose unpickling may import for seconds."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _listen, ()


def _listen() -> StopRequest:
    stop = StopRequest(supervised=True)
    stop.install()
    return stop


def serve(stop: StopRequest, order: Order) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(order.env)
    failure: BaseException | None = None
    try:
        pkgutil.resolve_name(order.function)(stop, **order.arguments)
    except (Interrupted, CifarLabError) as error:
        failure = error
    except BaseException:
        failure = ChildCrashed(f"{order.name} failed:\n{traceback.format_exc()}")
    with suppress(OSError):
        sys.stdout.flush()
    order.outcome.write_bytes(pickle.dumps((time.time(), failure)))
    if isinstance(failure, Exception):
        os._exit(1)  # an orderly exit could wait for ranks that are waiting for us


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
