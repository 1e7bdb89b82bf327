"""Scoring a trained model on labelled images."""

from collections.abc import Sequence

import numpy as np

from cifar_lab import console
from cifar_lab.config.plan import within_limit
from cifar_lab.config.trust import outside_code
from cifar_lab.data.dataset import Split, official_name
from cifar_lab.data.load import load_again, read_for_testing
from cifar_lab.data.readers.tables import label_name, numbering
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.inference.scoring import Scorer
from cifar_lab.runs.predictions import Predictions
from cifar_lab.runs.scoring import Metrics, build_metrics, scores_of
from cifar_lab.runs.trained_model import TrainedModel
from cifar_lab.text import format_table, plural


def evaluate(
    model: TrainedModel,
    data_root: str | None = None,
    tta: str | None = None,
    whole: bool = False,
    trust_code: bool = False,
) -> Predictions:
    """By default, repeat the run's own test: its data, its limit and its test-time augmentation."""
    config = model.config
    if data_root is None:
        dataset = load_again(config.data, model.fingerprint, trust_code=trust_code)
        split, classes, notices = dataset.test, dataset.classes, dataset.notices
        limit = 1.0 if whole else config.trainer.limit_test_batches
        split = split[: within_limit(limit, len(split), config.evaluation.batch_size) or None]
        what = f"test images of {dataset.description}"
    else:
        contents = read_for_testing(user_path(data_root).absolute(), config.data)
        if not (labelled := contents.test or contents.train):
            raise CifarLabError(f"{data_root} holds no labelled images. Check the path.")
        split, classes, notices = labelled, contents.classes, contents.notices
        what = f"{'test images' if contents.test else 'images, which are all'} of {data_root}"
    scorer = Scorer(model, tta or config.evaluation.tta)
    numbers = class_numbers(classes, model, data_root)
    console.say(f"{introduction(scorer)}, on {len(split):,} {what}")
    for text in (*notices, *scorer.hardware.notices):
        console.notice(text)
    return predictions_for(scorer, split, numbers)


def introduction(scorer: Scorer) -> str:
    model = scorer.model
    steps = plural(model.steps, "step")
    name = model.config.name or model.config.model.name
    return f"{name} after {steps}, in {scorer.hardware.precision}"


def predictions_for(scorer: Scorer, split: Split, class_numbers: np.ndarray) -> Predictions:
    size = scorer.model.config.evaluation.batch_size
    with console.progress_bar() as bar:
        starts = bar.track(range(0, len(split), size), description="Testing")
        batches = [scorer(split.images[start : start + size]) for start in starts]
    plain, augmented = zip(*batches, strict=True)
    logits_tta = None if augmented[0] is None else np.concatenate(augmented)
    labels, classes = class_numbers[split.labels], scorer.model.classes
    return Predictions(np.concatenate(plain), labels, split.index, classes, logits_tta)


def class_numbers(classes: Sequence[str], model: TrainedModel, origin: object) -> np.ndarray:
    """The model's for each class. Another copy may number them differently, or have no names."""
    numbers = numbering([*map(official_name, model.classes)])
    if not any(map(str.isdecimal, model.classes)) and all(map(str.isdecimal, classes)):
        numbers = {str(number): number for number in range(len(model.classes))}
    found = [numbers.get(official_name(name), numbers.get(label_name(name))) for name in classes]
    if unknown := [name for name, number in zip(classes, found, strict=True) if number is None]:
        raise CifarLabError(
            f"{origin} has classes that the model lacks, such as {unknown[0]}. "
            f"Use data with the model's classes: {', '.join(model.classes[:10])}."
        )
    return np.array(found)


def own_metrics(model: TrainedModel, trust_code: bool) -> Metrics:
    """The run's `metrics`. Scores do not depend on them, so without trust they are left out."""
    if not trust_code and any(outside_code(model.config.model_dump(include={"metrics"}))):
        console.notice(
            f"For the run's own metrics ({', '.join(model.config.metrics)}), add --trust-code."
        )
        return {}
    return build_metrics(model.config, len(model.classes))


def evaluation_text(predictions: Predictions, metrics: Metrics | None = None) -> str:
    scores, correct = scores_of(predictions, metrics or {}), predictions.correct
    rows = [("Accuracy", f"{scores['accuracy']:.2%} ({correct.sum():,} of {len(correct):,})")]
    if "accuracy_tta" in scores:
        rows.append(("With test-time augmentation", f"{scores['accuracy_tta']:.2%}"))
    rows += [
        ("Loss", f"{scores['loss']:.4f}"),
        ("Expected calibration error", f"{scores['calibration_error']:.2%} (15 bins)"),
        *((name, f"{scores[name]:.4g}") for name in metrics or ()),
        ("Accuracy by class", ""),
        *((f"  {name}", f"{share:.2%}") for name, share in predictions.accuracy_by_class().items()),
    ]
    return format_table(rows)


def evaluation_rows(predictions: Predictions, metrics: Metrics) -> list[list[object]]:
    overall = [[name, "", value] for name, value in scores_of(predictions, metrics).items()]
    by_class = [["accuracy", *pair] for pair in predictions.accuracy_by_class().items()]
    return [["figure", "class", "value"], *overall, *by_class]
