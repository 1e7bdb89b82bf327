"""Label image files of any size and mode. Unreadable files are named, and the rest go on."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

from cifar_lab import console
from cifar_lab.config.schema import Views
from cifar_lab.errors import CifarLabError
from cifar_lab.files import writing_csv
from cifar_lab.inference.options import model_parser


def main() -> None:
    parser = model_parser("predict", __doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="images, or folders to search")
    add("--csv", type=Path, metavar="FILE", help="write the table here, in place of printing it")
    add("--top", type=int, default=1, metavar="K", help="give the K likeliest classes")
    add("--tta", choices=get_args(Views), default="none", help="test-time augmentation")
    options = parser.parse_args()
    failures = 0

    def on_error(error: CifarLabError) -> None:
        nonlocal failures
        failures += 1
        console.complain(str(error))

    def print_row(row: Iterable[object]) -> None:
        console.answer("\t".join(map(str, row)), is_last=False)

    with console.short_errors():
        from cifar_lab.inference.labelling import label_files
        from cifar_lab.runs.model import load_model

        model = load_model(options.run, options.weights, options.trust_code)
        if not 1 <= options.top <= len(model.classes):
            raise CifarLabError(
                f"--top must be from 1 to {len(model.classes)}, the model's classes."
            )
        endings = ["", *(f"_{place}" for place in range(2, options.top + 1))]
        with writing_csv(options.csv) if options.csv else nullcontext(print_row) as write_row:
            write_row(
                ["path", *(name + end for end in endings for name in ("label", "confidence"))]
            )
            for path, guesses in label_files(
                model, options.paths, on_error, options.top, options.tta
            ):
                write_row([str(path), *(x for name, p in guesses for x in (name, round(p, 4)))])
        if failures:
            raise CifarLabError(f"{console.plural(failures, 'path')} could not be labelled.")


if __name__ == "__main__":
    main()
