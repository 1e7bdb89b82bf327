"""The life of a child process: one function, with its outcome left in a file."""

import multiprocessing
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.parallel.signals import StopRequest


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


def serve(order: Order) -> None:
    stop = StopRequest(supervised=True)
    stop.install()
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
