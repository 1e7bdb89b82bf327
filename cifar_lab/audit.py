"""Rank the likeliest wrong labels: of training images by a sweep over folds, or of test images."""

import argparse
import itertools
from pathlib import Path

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import Run, audit_files, load_runs
from cifar_lab.runs.suspects import audit
from cifar_lab.runs.text import printable

_ROWS_PRINTED = 10


def main() -> None:
    parser = argparse.ArgumentParser("python -m cifar_lab.audit", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a run, or a folder with runs at any depth")
    add("--split", choices=["train", "test"], help="default: train if the runs have folds")
    add("--csv", type=Path, metavar="FILE", help="write all suspects")
    add("--html", type=Path, metavar="FILE", help="write a page with their pictures")
    add("--keep", type=Path, metavar="FILE", help="list the other images, for data.subset")
    add("--data", metavar="PATH", help="the runs' data, if it has moved")
    add("--trust-code", action="store_true", help="let the runs import their data._target_")
    options = parser.parse_args()
    with console.short_errors():
        runs, held_out = _chosen_runs(options.paths, options.split)
        if options.keep and not held_out:
            raise CifarLabError(
                "--keep is for training images, since no setting changes a test set."
            )
        found = audit(runs, runs[0].load_dataset(options.data, options.trust_code), held_out)
        heading = (
            f"{console.plural(len(found.rows), 'suspect')} among {len(found.checked):,} of the "
            f"{len(found.split):,} {'training' if held_out else 'test'} images, by "
            f"{console.plural(len(runs), 'run')}."
        )
        first = itertools.islice(audit_files.table_rows(found), _ROWS_PRINTED + 1)
        table = console.format_table([[printable(str(cell)) for cell in row] for row in first])
        console.answer(f"{heading}\n{audit_files.CAVEAT}\n\n{table}")
        if options.csv:
            audit_files.write_csv(found, options.csv)
        if options.html:
            audit_files.write_html(found, options.html, heading)
        if options.keep:
            audit_files.write_kept(found, options.keep)


def _chosen_runs(paths: list[str], split: str | None) -> tuple[list[Run], bool]:
    """The finished ones that can speak for the split, and whether that is the training images."""
    table = load_runs(*paths)
    runs = [Run(path) for path in table["path"][table["status"] == "finished"]]
    if not runs:
        raise CifarLabError(f"There is no finished run in {', '.join(paths)}. Check the path.")
    folds = [run for run in runs if run.config["data"].get("folds")]
    held_out = split == "train" or (split is None and bool(folds))
    if held_out and not folds:
        raise CifarLabError(
            "Training labels are judged by runs that held those images out. "
            "Sweep over them: -m data.folds=3 data.fold=0,1,2"
        )
    chosen = folds if held_out else runs
    if left_out := len(table) - len(chosen):
        console.notice(f"Left out {console.plural(left_out, 'run')}: unfinished, or without folds.")
    return chosen, held_out


if __name__ == "__main__":
    main()
