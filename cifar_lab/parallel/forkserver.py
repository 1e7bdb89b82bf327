"""Imported by the fork server alone, to make it outlast the signals that stop a run.

A signal to the whole process group must not kill it: it reports the children's exit statuses.
"""

import atexit
import gc
import os
import signal


def _handle_stop_signals(handler: signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


_handle_stop_signals(signal.SIG_IGN)
os.register_at_fork(after_in_child=lambda: _handle_stop_signals(signal.SIG_DFL))
gc.disable()  # it would only slow the imports that follow
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(os._exit, 0)  # unloading torch takes seconds, and nobody waits for its result
