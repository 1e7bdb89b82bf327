"""Imported by the fork server alone, to prepare it.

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
# Should an import ask about CUDA, it must not start the driver, which does not survive a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
gc.disable()  # it would only slow the imports that follow
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(os._exit, 0)  # unloading torch takes seconds, and nobody waits for its result
