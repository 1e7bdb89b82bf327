"""Run directories: what they hold, what a run is known by, and their analysis.

Importing this brings in neither Lightning nor torch. The plots are in `cifar_lab.runs.plots`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cifar_lab.runs.predictions import average_predictions
from cifar_lab.runs.run import Run, load_run

if TYPE_CHECKING:
    from cifar_lab.runs.analysis.audit import Audit, audit_labels
    from cifar_lab.runs.analysis.comparison import Comparison, compare
    from cifar_lab.runs.analysis.table import load_runs
    from cifar_lab.runs.reports.paper import as_latex, as_markdown

__all__ = [
    "Audit",
    "Comparison",
    "Run",
    "as_latex",
    "as_markdown",
    "audit_labels",
    "average_predictions",
    "compare",
    "load_run",
    "load_runs",
]
_NEED_PANDAS = {
    "Audit": "analysis.audit",
    "Comparison": "analysis.comparison",
    "as_latex": "reports.paper",
    "as_markdown": "reports.paper",
    "audit_labels": "analysis.audit",
    "compare": "analysis.comparison",
    "load_runs": "analysis.table",
}


def __getattr__(name: str) -> Any:
    """Every command imports this package, and most have no use for pandas."""
    if name not in _NEED_PANDAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_PANDAS[name]}"), name)
