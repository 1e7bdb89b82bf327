"""Importing torch and Lightning in about half the time."""

import gc
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from typing import Any

IMPORTED = datetime.now(UTC).isoformat(timespec="milliseconds")
"""A notebook, or a sweep's jobs, go on with cifar_lab as it was then, whatever is edited since."""
_WANTED_BY_LIGHTNING = {
    "__version__": "torchmetrics.__about__",
    "Metric": "torchmetrics.metric",
    "MetricCollection": "torchmetrics.collections",
}


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector from walking, again and again, objects that are here to stay."""
    was_enabled, modules_before = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        with nullcontext() if "torchmetrics" in sys.modules else _deferring_torchmetrics():
            yield
    finally:
        if len(sys.modules) > modules_before:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def _deferring_torchmetrics() -> Iterator[None]:
    """Run the package's __init__ only once more is asked of it than Lightning's base classes.

    It loads every metric, scipy.signal and torchvision, which is a fifth of a run's start.
    """
    spec: Any = importlib.util.find_spec("torchmetrics")
    package = sys.modules["torchmetrics"] = importlib.util.module_from_spec(spec)

    def find(name: str) -> Any:
        if name in _WANTED_BY_LIGHTNING:
            importlib.import_module("torchmetrics.utilities")  # first, as in its own cycle
            return getattr(importlib.import_module(_WANTED_BY_LIGHTNING[name]), name)
        del package.__getattr__
        package.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(package)
        return getattr(package, name)

    vars(package).update(__getattr__=find, _logger=logging.getLogger("torchmetrics"))
    try:
        yield
    finally:
        if "torchmetrics.metric" not in sys.modules:
            del sys.modules["torchmetrics"]
        elif "__getattr__" in vars(package):
            del package.__path__  # so that the import of a submodule must ask as well
