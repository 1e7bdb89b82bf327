"""Scoring a trained model on a test set."""

import numpy as np

from cifar_lab import console
from cifar_lab.config.plan import within_limit
from cifar_lab.config.trust import outside_code
from cifar_lab.data.dataset import Dataset
from cifar_lab.data.load import load_again, load_dataset
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.scoring import Scorer
from cifar_lab.runs.model import TrainedModel
from cifar_lab.runs.predictions import Predictions
from cifar_lab.runs.scoring import Metrics, build_metrics, scores_of


def evaluate(
    model: TrainedModel, data_root: str | None = None, tta: str | None = None, whole: bool = False
) -> Predictions:
    """By default, repeat the run's own test: its data, its limit and its test-time augmentation."""
    config = model.config
    if data_root is None:
        dataset = load_again(config.data, model.fingerprint)
    else:
        dataset = load_dataset(config.data.model_copy(update={"name": "folder", "root": data_root}))
    size, count = config.evaluation.batch_size, len(dataset.test)
    if data_root is None and not whole:
        count = within_limit(config.trainer.limit_test_batches, count, size) or count
    labels = _labels_by_name(dataset, model)[:count]
    scorer = Scorer(model, tta or config.evaluation.tta)
    console.say(
        f"{config.model.name} after {console.plural(model.steps, 'step')}, in "
        f"{scorer.hardware.precision}, on {count:,} test images of {dataset.description}"
    )
    for text in (*dataset.notices, *scorer.hardware.notices):
        console.notice(text)
    with console.progress_bar() as bar:
        starts = bar.track(range(0, count, size), description="Testing")
        batches = [
            scorer(dataset.test.images[start : min(start + size, count)]) for start in starts
        ]
    plain, augmented = zip(*batches, strict=True)
    logits_tta = None if augmented[0] is None else np.concatenate(augmented)
    index = dataset.test_source_index[:count]
    return Predictions(np.concatenate(plain), labels, index, model.classes, logits_tta)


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
        *((f"  {name}", f"{share:.2%}") for name, share in predictions.accuracy_by_class().items()),
    ]
    return console.format_table(rows)


def _labels_by_name(dataset: Dataset, model: TrainedModel) -> np.ndarray:
    """Another copy may number its classes differently."""
    numbers = {name: number for number, name in enumerate(model.classes)}
    if unknown := [name for name in dataset.classes if name not in numbers]:
        raise CifarLabError(
            f"{dataset.origin} has classes that the model lacks, such as {unknown[0]}. "
            f"Use data with the model's classes: {', '.join(model.classes[:10])}."
        )
    return np.array([numbers[name] for name in dataset.classes])[dataset.test.labels]
