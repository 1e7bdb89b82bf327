"""Label image files of any size and mode. Unreadable files are named, and the rest go on."""

import argparse
import itertools
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

import numpy as np

from cifar_lab import console
from cifar_lab.config.schema import Views
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path, writing_atomically, writing_csv
from cifar_lab.inference.options import load_models, model_parser
from cifar_lab.runs.directory import CHECKPOINTS
from cifar_lab.text import plural


def main() -> None:
    parser = model_parser("predict", __doc__)
    add = parser.add_argument
    paths = "further runs for an ensemble, and then images, or folders to search"
    add("paths", nargs="+", type=user_path, metavar="PATH", help=paths)
    add(
        "--csv",
        type=user_path,
        metavar="FILE",
        help="write the table here, in place of printing it",
    )
    add("--top", type=int, default=1, metavar="K", help="give the K likeliest classes")
    add("--tta", choices=get_args(Views), default="none", help="test-time augmentation")
    add("--features", type=user_path, metavar="FILE", help="write those before the head, as .npz")
    options = parser.parse_args()
    with console.short_errors():
        _predict(options)


def _predict(options: argparse.Namespace) -> None:
    more = list(itertools.takewhile(_is_run, options.paths[:-1]))
    if more and options.features:
        raise CifarLabError("The features of different runs do not match. Give --features one run.")
    models = load_models([options.run, *more], options)
    from cifar_lab.inference.labelling import label_files

    if not 1 <= options.top <= (classes := len(models[0].classes)):
        raise CifarLabError(f"--top must be from 1 to {classes}, the model's classes.")
    failures = 0

    def on_error(error: CifarLabError) -> None:
        nonlocal failures
        failures += 1
        console.complain(str(error))

    images, features = options.paths[len(more) :], []
    old = [file for file in (options.csv, options.features) if file and file.is_file()]
    if old and (absent := next((path for path in images if not path.exists()), None)):
        raise CifarLabError(
            f"{absent} does not exist, so {old[0]} is left as it is. Check the path."
        )
    labels = label_files(models, images, on_error, options.top, options.tta, bool(options.features))
    if (first := next(labels, None)) is None:
        kept = " Nothing was written." if options.csv or options.features else ""
        raise CifarLabError(f"No image could be labelled.{kept}")
    endings = ["", *(f"_{place}" for place in range(2, options.top + 1))]
    with writing_csv(options.csv) if options.csv else nullcontext(_print_row) as write_row:
        write_row(["path", *(name + end for end in endings for name in ("label", "confidence"))])
        for path, guesses, own in itertools.chain([first], labels):
            write_row([str(path), *(x for name, p in guesses for x in (name, round(p, 4)))])
            features += [] if own is None else [(str(path), own)]
    if features:
        with writing_atomically(options.features) as file:
            paths, rows = zip(*features, strict=True)
            np.savez(file, paths=paths, features=rows)
    if failures:
        raise CifarLabError(f"{plural(failures, 'path')} could not be labelled.")


def _is_run(path: Path) -> bool:
    return path.suffix == ".ckpt" or any((path / CHECKPOINTS).glob("*.ckpt"))


def _print_row(row: Iterable[object]) -> None:
    console.answer("\t".join(map(str, row)), is_last=False)


if __name__ == "__main__":
    main()
