"""What all plots share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure

from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.runs.metrics import is_share
from cifar_lab.text import printable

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
    return _drawable(text).replace("$", r"\$")


def short(text: str, length: int) -> str:
    """`literal`, without the middle of a text that would leave the plot no room."""
    text, half = _drawable(text), length // 2
    return literal(text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}")


def _drawable(text: str) -> str:
    """A character that the fonts lack would be a box and a warning, so it is spelled out."""
    if text.isascii():
        return printable(text)
    families = (font_manager.FontProperties(family=[family]) for family in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    return printable(text, lambda c: any(font.get_char_index(ord(c)) for font in fonts))
