"""Compare runs: which settings differ, whether the scores do, and what each setting costs."""

import argparse

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.metrics import TUNED_BY
from cifar_lab.runs.reports.listing import list_runs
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
_METRICS = "a figure, a column, or NAME/KEY of a stored evaluation"
_TUNE = "show each arm at the value that is best on validation; several go as A,B"


def main() -> None:
    parser = argparse.ArgumentParser("python -m cifar_lab.report", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a run, or a folder with runs at any depth")
    add("--metric", default="test_accuracy", help=f"{_METRICS}; default: %(default)s")
    add("--baseline", metavar="'KEY=VALUE ...'", help="such as name=fast90; default: the first")
    add(
        "--x", metavar="SETTING", help="draw each arm as a curve over this number, or over sparsity"
    )
    add("--tune", metavar="SETTING", action="append", default=[], help=_TUNE)
    add("--tune-by", metavar="FIGURE", default=TUNED_BY[0], help=f"one of {', '.join(TUNED_BY)}")
    add("--list", action="store_true", help="show every run with its state, and compare nothing")
    for flag, (_, metavar, meaning) in _OUTPUTS.items():
        add(f"--{flag}", type=user_path, metavar=metavar, help=meaning)
    options = parser.parse_args()
    given = {key for key, value in vars(options).items() if value != parser.get_default(key)}
    with console.short_errors():
        if "tune_by" in given and not options.tune:
            raise CifarLabError("--tune-by needs a setting to tune. Add --tune SETTING.")
        if options.list:
            if others := sorted(given - {"paths", "list"}):
                raise CifarLabError(f"--list compares nothing, so leave out --{others[0]}.")
            console.answer(list_runs(*map(user_path, options.paths)))
            return
        tune = [setting.strip() for typed in options.tune for setting in typed.split(",")]
        design = {"x": options.x, "tune": tune, "tune_by": options.tune_by}
        comparison = compare(load_runs(*options.paths), options.metric, options.baseline, **design)
        console.answer(as_text(comparison))
        for flag, (write, _, _) in _OUTPUTS.items():
            if path := getattr(options, flag):
                write(comparison, path)
                console.say(f"Wrote {path}")
        if options.x and not (options.html or options.figures):
            console.say("To draw the curves, add --html FILE or --figures DIR.")


if __name__ == "__main__":
    main()
