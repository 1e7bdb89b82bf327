"""Score a trained model, or with --as each run of a sweep, and store the results for reports."""

import argparse
import os
import re
from dataclasses import replace
from typing import get_args

import numpy as np

from cifar_lab import console
from cifar_lab.config.schema import Views
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path, write_csv
from cifar_lab.imports import quick_imports
from cifar_lab.inference.options import load_models, model_parser
from cifar_lab.runs import Run, average_predictions
from cifar_lab.runs.directory import SUMMARY_FILE, holds_run
from cifar_lab.runs.evaluations import Question, check_name
from cifar_lab.text import plural, shell_line

_PATHS_SHOWN = 4
_MORE = (
    "further runs, to score them as an ensemble; with --as or --scorer, any folders of runs, and "
    "the scorer's arguments as key=value"
)


def main() -> None:
    parser = model_parser("evaluate", __doc__)
    add = parser.add_argument
    add("more", nargs="*", metavar="RUN", help=_MORE)
    add("--as", dest="name", metavar="NAME", help="score each run alone, and store that as NAME")
    add("--scorer", metavar="SCORER", help="accuracy, pgd, ood, temperature, or your module.name")
    add("--limit", type=int, metavar="N", help="with --as or --scorer: score at most N images")
    add("--replace", action="store_true", help="score again, whatever is stored under NAME")
    add("--data", metavar="PATH", help="any labelled images, or CIFAR-10-C; default: the run's")
    add("--tta", choices=get_args(Views), help="test-time augmentation; default: the run's")
    add("--whole", action="store_true", help="ignore the run's trainer.limit_test_batches")
    add("--csv", type=user_path, metavar="FILE", help="also write the figures here")
    options = parser.parse_intermixed_args()
    with console.short_errors():
        if options.replace and options.name is None:
            raise CifarLabError("--replace needs the name of an evaluation. Add --as NAME.")
        if options.limit is not None and options.limit < 1:
            raise CifarLabError("--limit must be 1 or more.")
        is_alone = (options.name, options.scorer, options.limit) != (None, None, None)
        _evaluate_each(options) if is_alone else _evaluate(options)


def _evaluate_each(options: argparse.Namespace) -> None:
    if options.name is not None:
        check_name(options.name)
    typed, name = [options.run, *options.more], options.scorer or "accuracy"
    words = [w for w in typed if re.match(r"\w+=", w) and not os.path.isdir(w)]  # noqa: PTH112
    if words and name == "accuracy":
        raise CifarLabError(f"{words[0]} is no directory. Arguments are for another --scorer.")
    if options.tta and name != "accuracy":
        raise CifarLabError(f"{name} gets the plain model. Leave out --tta.")
    if options.data and not user_path(options.data).exists():
        raise CifarLabError(f"--data {options.data} does not exist. Check the path.")
    runs, unreadable = _finished_runs(paths := [word for word in typed if word not in words])
    with quick_imports():
        from cifar_lab.inference.calling import Scorer
        from cifar_lab.inference.each_run import Asking
        from cifar_lab.inference.evaluation import Reader

    scorer = None if name == "accuracy" else Scorer(name, words)
    question = Question(
        scorer=scorer.name if scorer else name,
        arguments=scorer.arguments if scorer else {},
        data=str(user_path(options.data).absolute()) if options.data else None,
        **{key: getattr(options, key) for key in ("weights", "tta", "whole", "limit")},
    )
    asking = Asking(question, scorer, Reader(options.trust_code), options.name, options.replace)
    found = {run: results for run, results in asking.of_each(runs) if results}
    if found and options.csv:
        keys = [*dict.fromkeys(key for results in found.values() for key in results)]
        rows = ([str(run.path), *map(found[run].get, keys)] for run in runs if run in found)
        write_csv(options.csv, [["path", *keys], *rows])
    if found and options.name:
        metric = f"{options.name}/{next(iter(next(iter(found.values()))))}"
        where = paths if len(paths) <= _PATHS_SHOWN else ["PATHS"]
        command = shell_line("python", "-m", "cifar_lab.report", *where, "--metric", metric)
        console.answer(f"To compare: {command}")
    if failures := len(runs) - len(found) + unreadable:
        raise CifarLabError(f"{plural(failures, 'run')} could not be scored.")


def _finished_runs(paths: list[str]) -> tuple[list[Run], int]:
    """Those at or below the paths, and the number of those that cannot be read."""
    from cifar_lab.runs.analysis.table import find_runs  # late, as it needs pandas

    found = {run.resolve(): Run(run) for path in paths for run in find_runs(user_path(path))}
    runs, unreadable = [], 0
    for run in found.values():
        try:
            if run.status == "finished":
                runs.append(run)
            else:
                console.notice(f"{run.path} is left out, as its status is {run.status}.")
        except CifarLabError as error:
            unreadable += 1
            console.complain(str(error))
    if not runs:
        raise CifarLabError(f"There is no finished run in {', '.join(paths) or 'the command'}.")
    return runs, unreadable


def _evaluate(options: argparse.Namespace) -> None:
    def show(text: str, rows: list[list[object]]) -> None:
        console.answer(text)
        if options.csv:
            write_csv(options.csv, rows)

    for path in map(user_path, (options.run, *options.more)):
        if not holds_run(path) and any(path.glob(f"*/{SUMMARY_FILE}")):
            raise CifarLabError(
                f"{path} is a folder of runs. To score each alone, add --as NAME. For an ensemble, "
                "name its runs."
            )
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
