"""Imported by the fork server alone, to prepare it.

A signal to the whole process group must not kill it: it reports the children's exit statuses.
"""

import atexit
import gc
import os
import signal

from cifar_lab.parallel.signals import STOP_SIGNALS

_INHERITED = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}


def _restore_signals() -> None:
    for number, handler in _INHERITED.items():
        signal.signal(number, signal.SIG_IGN if handler == signal.SIG_IGN else signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_signals)
# Should an import ask about CUDA, it must not start the driver, which does not survive a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
gc.disable()  # it would only slow the imports that follow
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(os._exit, 0)  # unloading torch takes seconds, and nobody waits for its result
