"""A comparison as a CSV file, with every column unrounded."""

import math
from pathlib import Path

from cifar_lab.files import write_csv
from cifar_lab.runs.comparison import Comparison


def write_spreadsheet(comparison: Comparison, path: Path) -> None:
    table = comparison.table
    rows = (["" if _is_missing(x) else x for x in row] for row in table.itertuples(index=False))
    write_csv(path, [table.columns, *rows])


def _is_missing(cell: object) -> bool:
    return isinstance(cell, float) and math.isnan(cell)
