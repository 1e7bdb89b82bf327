"""Ctrl-C, SIGTERM, a hang-up and Slurm's warnings as a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from cifar_lab.errors import Interrupted

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))
_ALWAYS_HEARD = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self, supervised: bool = False, defers_handlers: bool = False) -> None:
        """A supervised process may hear one Ctrl-C twice, so it leaves counting to its parent.

        With `defers_handlers`, the caller's own, such as submitit's that requeues, wait until the
        run is saved. Otherwise they keep their signals, except for SIGINT and SIGTERM.
        """
        self.signal_number = 0
        self._supervised, self._defers_handlers = supervised, defers_handlers
        self._heard: set[int] = set()

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)  # nohup's SIG_IGN stands
                is_ours = self._defers_handlers if callable(handler) else handler == signal.SIG_DFL
                if is_ours or number in _ALWAYS_HEARD:
                    signal.signal(number, self._receive)

    def check(self) -> None:
        if self.signal_number:
            raise Interrupted(self.signal_number)

    @contextmanager
    def listening(self, at_once: bool = True) -> Iterator["StopRequest"]:
        """Unless `at_once`, it is up to the block to `install`."""
        before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        if at_once:
            self.install()
        try:
            yield self
        finally:
            if threading.current_thread() is threading.main_thread():
                for number, handler in before.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                for number, handler in before.items():
                    if number in self._heard and number not in _ALWAYS_HEARD and callable(handler):
                        handler(number, None)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if self.signal_number and number == signal.SIGINT and not self._supervised:
            raise Interrupted(number)
        self.signal_number = self.signal_number or number
        self._heard.add(number)
