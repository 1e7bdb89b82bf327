"""What all plots share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.runs.summary import is_share

if TYPE_CHECKING:
    import pandas


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def axis_of(name: str) -> tuple[int, str]:
    """The factor and the label with which a column or a figure is drawn."""
    return (100, literal(f"{name} (%)")) if is_share(name) else (1, literal(name))


def check_columns(columns: Iterable[str], metrics: "pandas.DataFrame") -> None:
    known = list(metrics.dropna(axis=1, how="all").columns)
    for column in columns:
        if column not in known:
            raise CifarLabError(
                f"There are no values of {column}.{did_you_mean(column, known)} "
                f"The columns are: {', '.join(known)}."
            )


def literal(text: str) -> str:
    """Matplotlib would typeset what stands between two dollar signs."""
    return text.replace("$", r"\$")
