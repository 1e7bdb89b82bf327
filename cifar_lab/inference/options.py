"""The arguments by which every command names a model."""

import argparse


def model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m cifar_lab.{command}", description=description)
    parser.add_argument("run", metavar="RUN", help="a run directory or a checkpoint")
    parser.add_argument(
        "--weights",
        choices=["final", "last", "best", "averaged"],
        default="final",
        help="final (the default) is what the run scored: averaged if it averages, else last; "
        "best is by validation",
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="let the run import the classes of your own"
    )
    return parser
