"""Score a trained model: accuracy, loss, calibration, and accuracy by class."""

import argparse
from dataclasses import replace
from typing import get_args

import numpy as np

from cifar_lab import console
from cifar_lab.config.schema import Views
from cifar_lab.files import user_path, write_csv
from cifar_lab.inference.options import load_models, model_parser
from cifar_lab.runs import average_predictions


def main() -> None:
    parser = model_parser("evaluate", __doc__)
    add = parser.add_argument
    add("more", nargs="*", metavar="RUN", help="further runs, to score them as an ensemble")
    add("--data", metavar="PATH", help="any labelled images, or CIFAR-10-C; default: the run's")
    add("--tta", choices=get_args(Views), help="test-time augmentation; default: the run's")
    add("--whole", action="store_true", help="ignore the run's trainer.limit_test_batches")
    add("--csv", type=user_path, metavar="FILE", help="also write the figures here")
    options = parser.parse_intermixed_args()
    with console.short_errors():
        _evaluate(options)


def _evaluate(options: argparse.Namespace) -> None:
    def show(text: str, rows: list[list[object]]) -> None:
        console.answer(text)
        if options.csv:
            write_csv(options.csv, rows)

    models = load_models([options.run, *options.more], options)
    from cifar_lab.inference import corruptions, evaluation

    if options.data and (found := corruptions.find_corruptions(user_path(options.data))):
        scores = corruptions.score_corruptions(models, *found, options.tta or "none")
        return show(corruptions.corruption_text(scores), corruptions.corruption_rows(scores))
    metrics = evaluation.own_metrics(models[0], options.trust_code)
    arguments = (options.data, options.tta, options.whole, options.trust_code)
    members = [evaluation.evaluate(model, *arguments) for model in models]
    if not options.data and options.weights == "final":
        for model, member in zip(models, members, strict=True):
            evaluation.check_repeat(model, member)
    result = average_predictions(members) if options.more else members[0]
    if options.data:  # an image is seen if any member was trained on it
        seen = [member.seen for member in members if member.seen is not None]
        result = replace(result, seen=np.any(seen, axis=0))
    text = evaluation.evaluation_text(result, metrics)
    if options.more:
        text = f"The mean probabilities of {len(models)} runs score:\n{text}"
    show(text, evaluation.evaluation_rows(result, metrics))


if __name__ == "__main__":
    main()
