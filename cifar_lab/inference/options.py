"""The arguments by which `evaluate`, `predict` and `export` name their models."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from cifar_lab.errors import CifarLabError
from cifar_lab.imports import quick_imports
from cifar_lab.runs.directory import Weights

if TYPE_CHECKING:
    from cifar_lab.runs.model import TrainedModel


def model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m cifar_lab.{command}", description=description)
    parser.add_argument("run", metavar="RUN", help="a run directory or a checkpoint")
    parser.add_argument(
        "--weights",
        choices=get_args(Weights),
        default="final",
        help="final (the default) is what the run scored: averaged if it averages, else last; "
        "best is by validation",
    )
    parser.add_argument(
        "--trust-code", action="store_true", help="let the run import the classes of your own"
    )
    return parser


def load_models(runs: Sequence[str | Path], options: argparse.Namespace) -> "list[TrainedModel]":
    """One model, or the members of an ensemble."""
    with quick_imports():
        from cifar_lab.runs.model import load_model

    models = [load_model(run, options.weights, options.trust_code) for run in runs]
    for run, model in zip(runs, models, strict=True):
        model.require_classifier()
        if model.classes != models[0].classes:
            raise CifarLabError(f"{run} has other classes than {runs[0]}. Leave one of them out.")
    return models
