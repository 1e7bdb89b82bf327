"""Rank the likeliest wrong labels: of training images by a sweep over folds, or of test images."""

import argparse

from cifar_lab import console
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.runs.analysis.audit import audit_labels
from cifar_lab.runs.reports.suspects import as_text, write_kept, write_page, write_suspects

_OUTPUTS = {
    "csv": (write_suspects, "write all suspects"),
    "html": (write_page, "write a page with their pictures"),
    "keep": (write_kept, "list the other images, for data.subset"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m cifar_lab.audit", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a run, or a folder with runs at any depth")
    add("--split", choices=["train", "test"], help="default: train if the runs have folds")
    for flag, (_, meaning) in _OUTPUTS.items():
        add(f"--{flag}", type=user_path, metavar="FILE", help=meaning)
    add("--data", metavar="PATH", help="the runs' data, if it has moved")
    add("--trust-code", action="store_true", help="let the runs import their data._target_")
    options = parser.parse_args()
    with console.short_errors():
        audit = audit_labels(
            *options.paths,
            split=options.split,
            data_root=options.data,
            trust_code=options.trust_code,
        )
        if options.keep and audit.split == "test":
            raise CifarLabError("--keep is for training images, as no setting changes a test set.")
        console.answer(as_text(audit))
        for flag, (write, _) in _OUTPUTS.items():
            if path := getattr(options, flag):
                write(audit, path)
                console.say(f"Wrote {path}")


if __name__ == "__main__":
    main()
