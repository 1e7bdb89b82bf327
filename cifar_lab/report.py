"""Compare runs: which settings differ, whether the scores do, and what each setting costs."""

import argparse

from cifar_lab import console
from cifar_lab.files import user_path
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.reports.page import write_figures, write_html
from cifar_lab.runs.reports.paper import write_latex, write_markdown, write_spreadsheet
from cifar_lab.runs.reports.terminal import as_text

_OUTPUTS = {
    "csv": (write_spreadsheet, "FILE", "write every column, unrounded"),
    "latex": (write_latex, "FILE", "write a table for a paper"),
    "markdown": (write_markdown, "FILE", "write the same table in Markdown"),
    "html": (write_html, "FILE", "write one page with the tables, plots and error analysis"),
    "figures": (write_figures, "DIR", "write the plots as PDF files"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m cifar_lab.report", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a run, or a folder with runs at any depth")
    add("--metric", default="test_accuracy", help="a figure or a column; default: %(default)s")
    add("--baseline", metavar="'KEY=VALUE ...'", help="such as name=fast90; default: the first")
    for flag, (_, metavar, meaning) in _OUTPUTS.items():
        add(f"--{flag}", type=user_path, metavar=metavar, help=meaning)
    options = parser.parse_args()
    with console.short_errors():
        comparison = compare(load_runs(*options.paths), options.metric, options.baseline)
        console.answer(as_text(comparison))
        for flag, (write, _, _) in _OUTPUTS.items():
            if path := getattr(options, flag):
                write(comparison, path)
                console.say(f"Wrote {path}")


if __name__ == "__main__":
    main()
