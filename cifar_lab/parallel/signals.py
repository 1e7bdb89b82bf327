"""Ctrl-C and SIGTERM as a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from cifar_lab.errors import Interrupted

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self, supervised: bool = False) -> None:
        """A supervised process may hear one Ctrl-C twice, so it leaves counting to its parent."""
        self.signal_number = 0
        self._supervised = supervised

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                signal.signal(number, self._receive)

    def check(self) -> None:
        if self.signal_number:
            raise Interrupted(self.signal_number)

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        before = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        self.install()
        try:
            yield self
        finally:
            if threading.current_thread() is threading.main_thread():
                for number, handler in before.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if self.signal_number and number == signal.SIGINT and not self._supervised:
            raise Interrupted(number)
        self.signal_number = self.signal_number or number
