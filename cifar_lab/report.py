"""Compare runs: which settings differ, whether the scores do, and what each setting costs."""

import argparse
from pathlib import Path

from cifar_lab import console
from cifar_lab.runs import compare, load_runs
from cifar_lab.runs.report import as_text, write_csv, write_html


def main() -> None:
    parser = argparse.ArgumentParser("python -m cifar_lab.report", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a run, or a folder with runs at any depth")
    add(
        "--metric",
        default="test_accuracy",
        help="a summary's figure or a column; default: %(default)s",
    )
    add("--baseline", metavar="'KEY=VALUE ...'", help="the group to compare with; default: first")
    add("--html", type=Path, metavar="FILE", help="write one page with the tables and plots")
    add("--csv", type=Path, metavar="FILE", help="write the table")
    options = parser.parse_args()
    with console.short_errors():
        comparison = compare(load_runs(*options.paths), options.metric, options.baseline)
        console.answer(as_text(comparison))
        for path, write in ((options.csv, write_csv), (options.html, write_html)):
            if path:
                write(comparison, path)
                console.say(f"Wrote {path}")


if __name__ == "__main__":
    main()
