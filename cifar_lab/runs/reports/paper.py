"""A comparison as one table: in LaTeX or Markdown for a paper, or unrounded in a CSV file."""

import re
from pathlib import Path

from cifar_lab.files import write_atomically, write_csv
from cifar_lab.runs.analysis.comparison import Comparison
from cifar_lab.runs.analysis.notes import ON_SEEDS_NEEDED
from cifar_lab.runs.reports import cells
from cifar_lab.text import printable

_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "`": r"\textasciigrave{}",
    # The line break before a row would take these for its arguments.
    "[": "{[}",
    "*": "{*}",
}
_ACCENTED = set(map(chr, range(0xC0, 0x17F))) - set("ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų")
"""What pdfLaTeX sets without a package. Any other letter would stop it."""


def write_latex(comparison: Comparison, path: Path) -> None:
    write_atomically(path, as_latex(comparison).encode())


def write_markdown(comparison: Comparison, path: Path) -> None:
    write_atomically(path, as_markdown(comparison).encode())


def write_spreadsheet(comparison: Comparison, path: Path) -> None:
    table = comparison.table.astype(object)
    write_csv(path, [table.columns, *table.where(table.notna(), "").to_numpy()])


def as_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package, under comments from which to write its caption."""
    labels, results = cells.labels(comparison), cells.results_for_paper(comparison)
    left, right = cells.as_rows(labels), cells.as_rows(results)
    rows = [[*map(_latex_text, left[0] + right[0])]] + [
        [*map(_latex_text, names), *map(_latex_number, numbers)]
        for names, numbers in zip(left[1:], right[1:], strict=True)
    ]
    head, *body = [" & ".join(row) + r" \\" for row in rows]
    lines = [f"% {printable(text, str.isascii)}" for text in _remarks(comparison)]
    lines += [rf"\begin{{tabular}}{{{'l' * len(labels)}{'r' * len(results)}}}"]
    lines += [r"\hline", head, r"\hline", *body, r"\hline"]
    corrected = f"corrected for {comparison.comparisons} comparisons (Bonferroni)"
    if ways := [
        way for way in (corrected * (comparison.comparisons > 1), comparison.stopping) if way
    ]:
        remark = f"Intervals are {' and '.join(ways)}."
        lines.append(rf"\multicolumn{{{len(rows[0])}}}{{l}}{{\footnotesize {remark}}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])


def as_markdown(comparison: Comparison) -> str:
    labels, results = cells.labels(comparison), cells.results_for_paper(comparison)
    left, right = cells.as_rows(labels), cells.as_rows(results)
    rows = [
        [*map(_markdown_text, left[0] + right[0])],
        ["---"] * len(labels) + ["---:"] * len(results),
        *([*map(_markdown_text, a), *b] for a, b in zip(left[1:], right[1:], strict=True)),
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([table, *map(_markdown_text, _remarks(comparison))]) + "\n"


def _remarks(comparison: Comparison) -> list[str]:
    return [
        f"Table: {cells.heading(comparison)}",
        "A mean is followed by its standard deviation. FLOPs are of one image's forward pass.",
        *(f"Note: {note}" for note in comparison.notes if note != ON_SEEDS_NEEDED),
    ]


def _latex_text(text: str) -> str:
    text = printable(text, lambda character: character.isascii() or character in _ACCENTED)
    return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in text))  # -- is a dash


def _latex_number(cell: str) -> str:
    if cell == cells.MISSING:
        return "--"
    return re.sub(r"[-+]", r"$\g<0>$", cell).replace("±", r"$\pm$")


def _markdown_text(text: str) -> str:
    """With what GitHub adds: tables, formulas, mentions, emoji and bare links."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))
