"""The command `evaluate`: a trained model on its own test set, or on other labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cifar_lab import console
from cifar_lab.config.plan import within_limit
from cifar_lab.config.targets.trust import outside_code
from cifar_lab.data.dataset import Contents, Dataset, Split, content_order, official_name
from cifar_lab.data.load import load_again, read_for_testing
from cifar_lab.data.readers import options_of
from cifar_lab.data.readers.class_names import are_numbers, match_classes
from cifar_lab.data.splits import seen_test_images
from cifar_lab.errors import CifarLabError
from cifar_lab.files import user_path
from cifar_lab.inference.on_device import ModelOnDevice
from cifar_lab.runs import Run
from cifar_lab.runs.ancestry import credited, inherited_in, trained_on
from cifar_lab.runs.identity import run_of
from cifar_lab.runs.migration import UNKNOWN
from cifar_lab.runs.model import TrainedModel
from cifar_lab.runs.predictions import Predictions
from cifar_lab.runs.scoring import Metrics, build_metrics, scores_of
from cifar_lab.runs.user_code import digest_of
from cifar_lab.text import format_table, plural

# Rounding may move this share of the loss, and the images whose two best logits are this close.
_ROUNDING = {"full": 0.01, "half": 0.05}


@dataclass(frozen=True)
class Images:
    """Labelled images for one model."""

    split: Split
    numbers: NDArray[np.int64]
    """The model's number for each of the split's classes."""
    what: str
    notices: tuple[str, ...]
    seen: NDArray[np.bool_] | None = None
    """For images from elsewhere: which of them the model was trained on."""

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.numbers[self.split.labels]

    def digest(self, classes: Sequence[str]) -> str:
        """The same at any size, in any layout, and in any order of the classes."""
        names = [official_name(classes[label]) for label in self.labels]
        return digest_of(sorted(zip(self.split.contents.tolist(), names, strict=True)))

    def unseen(self, limit: int | None) -> "Images":
        """At most so many of them, as a fair sample that is the same for every model."""
        if self.seen is None:  # a run's own stand in such an order
            return replace(self, split=self.split[:limit])
        if self.seen.all():
            raise CifarLabError("It was trained on every one of these images. Give it others.")
        order = self.split.contents.argsort(kind="stable")
        notices = (*self.notices, *["Those are left out."] * bool(self.seen.any()))
        return Images(
            self.split[order[~self.seen[order]][:limit]], self.numbers, self.what, notices
        )


class Reader:
    """It keeps what it has read last, as a sweep's runs mostly have the same data."""

    def __init__(self, trust_code: bool = False) -> None:
        self.trust_code = trust_code
        self._own: dict[object, Dataset] = {}
        self._other: dict[object, Contents] = {}
        self._told: set[str] = set()

    def images(self, model: TrainedModel, root: str | None = None, whole: bool = False) -> Images:
        """Those at `root`, or else the test images that the run scored."""
        config, seen = model.config, None
        if root is None:
            dataset = self.own(model)
            split, classes, notices = dataset.test, dataset.classes, dataset.notices
            limit = 1.0 if whole else config.trainer.limit_test_batches
            split = split[: within_limit(limit, len(split), config.evaluation.batch_size) or None]
            what = f"test images of {dataset.description}"
            if count := seen_test_images(dataset):
                notices += (f"The {dataset.seen.trained_on} {count:,} of the test images.",)
        else:
            if (key := (root, options_of(config.data, True, model.white))) not in self._other:
                path = user_path(root).absolute()
                self._other = {key: read_for_testing(path, config.data, model.white)}
            contents = self._other[key]
            if not (labelled := contents.test or contents.train):
                raise CifarLabError(f"{root} holds no labelled images. Check the path.")
            seen, remarks = _seen_by(model, labelled, root, self.trust_code)
            split, classes, notices = labelled, contents.classes, (*contents.notices, *remarks)
            what = f"{'test images' if contents.test else 'images, which are all'} of {root}"
        numbers = class_numbers(classes, model, root)
        if _lack_names(classes, model):
            named = _numbered(model.classes)
            notices += (f"The labels are numbers, and are taken to mean: {named}.",)
        return Images(split, numbers, what, notices, seen)

    def own(self, model: TrainedModel) -> Dataset:
        data, earlier = model.config.data, credited(inherited_in(model.record), model.config)
        key = (repr(data), repr(model.fingerprint), model.classes, earlier.keys.tobytes())
        if key not in self._own:
            self._own.clear()
            with model.own_code(self.trust_code, "data"):
                self._own[key] = load_again(data, model.fingerprint, None, self.trust_code, earlier)
        return self._own[key]

    def tell_once(self, heading: str, notices: Sequence[str] = ()) -> None:
        for text in (heading, *notices):
            if text not in self._told:
                self._told.add(text)
                (console.say if text is heading else console.notice)(text)


def evaluate(
    model: TrainedModel,
    data_root: str | None = None,
    tta: str | None = None,
    whole: bool = False,
    trust_code: bool = False,
) -> Predictions:
    """By default, repeat the run's own test: its data, its limit and its test-time augmentation."""
    images = Reader(trust_code).images(model, data_root, whole)
    on_device = ModelOnDevice(model, tta or model.config.evaluation.tta)
    console.say(f"{on_device}, on {len(images.split):,} {images.what}")
    for text in (*images.notices, *on_device.hardware.notices):
        console.notice(text)
    return replace(on_device.predictions(images.split, images.numbers), seen=images.seen)


def check_repeat(model: TrainedModel, found: Predictions) -> None:
    """Refuse a score of a run's final weights on its own test images that is not the run's."""
    if (directory := run_of(model.checkpoint)) is None:
        return
    run, steps = Run(directory), model.steps
    summary = run.summary
    is_same_test = (summary.get("steps"), summary.get("test_images")) == (steps, len(found.labels))
    if not (summary.get("status") == "finished" and is_same_test and summary["test_loss"]):
        return
    is_on_cpu = summary["hardware"]["accelerator"] == "cpu"  # a GPU rounds fp32 to TF32
    is_full = summary["precision"].startswith(("32", "64")) and is_on_cpu
    rounding, scores = _ROUNDING["full" if is_full else "half"], found.scores()
    second, best = np.sort(found.logits, 1)[:, -2:].T
    close_calls = np.mean(best - second <= rounding * np.abs(found.logits).max(1))
    is_as_accurate = abs(scores["accuracy"] - summary["test_accuracy"]) <= close_calls + 1e-9
    if is_as_accurate and np.isclose(scores["loss"], summary["test_loss"], rounding, 1e-3):
        return
    raise CifarLabError(
        f"This gives {scores['accuracy']:.2%} and a loss of {scores['loss']:.4f}, but the run "
        f"itself scored {summary['test_accuracy']:.2%} and {summary['test_loss']:.4f}. "
        + _likely_cause(run)
    )


def class_numbers(classes: Sequence[str], model: TrainedModel, origin: object) -> np.ndarray:
    """The model's for each class. Another copy may number them differently, or have no names."""
    own, found = model.classes, match_classes(classes, model.classes)
    if _lack_names(classes, model):
        found = [*(numbers := [int(name) for name in classes])]
        if min(numbers) != 0 or max(numbers) >= len(own):
            raise CifarLabError(
                f"{origin} has the labels {min(numbers)} to {max(numbers)}, and the model's "
                f"{len(own)} classes have names, which count from 0: {_numbered(own)}. "
                "Give the classes' names as the labels, or in an array called classes."
            )
    if unknown := [name for name, number in zip(classes, found, strict=True) if number is None]:
        raise CifarLabError(
            f"{origin} has classes that the model lacks, such as {unknown[0]}. "
            f"Use data with the model's classes: {', '.join(own[:10])}."
        )
    return np.array(found)


def own_metrics(model: TrainedModel, trust_code: bool) -> Metrics:
    """The run's `metrics`. Scores do not depend on them, so without trust they are left out."""
    if not trust_code and any(outside_code(model.config.model_dump(include={"metrics"}))):
        console.notice(
            f"For the run's own metrics ({', '.join(model.config.metrics)}), add --trust-code."
        )
        return {}
    with model.own_code(trust_code, "metrics"):
        return build_metrics(model.config, len(model.classes))


def evaluation_text(predictions: Predictions, metrics: Metrics | None = None) -> str:
    """Images that the model was trained on are scored apart, and last."""
    if (seen := predictions.seen) is None or not seen.any():
        return _text(predictions, metrics)
    apart = f"On the {plural(int(seen.sum()), 'image')} that it was trained on"
    apart += f", the accuracy is {predictions.correct[seen].mean():.2%}."
    if seen.all():
        return f"No image is new to the model, so there is no held-out score.\n{apart}"
    unseen = f"On the {plural(int((~seen).sum()), 'image')} that the model was not trained on:"
    return f"{unseen}\n{_text(predictions[~seen], metrics)}\n{apart}"


def evaluation_rows(predictions: Predictions, metrics: Metrics) -> list[list[object]]:
    rows: list[list[object]] = [["figure", "class", "value"]]
    seen = np.zeros(len(predictions.labels), bool) if predictions.seen is None else predictions.seen
    if not seen.all():
        unseen = predictions[~seen]
        rows += [[name, "", value] for name, value in scores_of(unseen, metrics).items()]
        rows += [["accuracy", *pair] for pair in unseen.accuracy_by_class().items()]
    if seen.any():
        rows.append(["seen_images", "", int(seen.sum())])
        rows.append(["seen_accuracy", "", float(predictions.correct[seen].mean())])
    return rows


def _text(predictions: Predictions, metrics: Metrics | None) -> str:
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


def _likely_cause(run: Run) -> str:
    identity = run.identity
    if UNKNOWN in identity.code.values():
        return "It kept no copy of its code, which has probably changed since. Restore that code."
    if identity.code or identity.libraries:
        return (
            "Probably its code/ was edited, a file or library that its code uses has changed, the "
            "model is random in eval mode, or its module scored in a test_step of its own."
        )
    return "Probably its checkpoint was replaced, or a library has changed. Compare the versions."


def _seen_by(
    model: TrainedModel, split: Split, origin: str, trust_code: bool
) -> tuple[NDArray[np.bool_], list[str]]:
    """Which of the images the model was trained on, and notices."""
    known = trained_on("this model", model.record, origin, trust_code)
    seen, notices = known.among(split), list(known.doubts("these"))
    if seen.any() and model.record["data"]["description"] in ("CIFAR-10", "CIFAR-100"):
        _, fingerprint = content_order(split.images, split.labels, len(model.classes))
        seen &= fingerprint != model.fingerprint["test"]  # that test set stays as published
    if seen.any():
        notices.append(f"The model was trained on {known.in_words(split)}.")
    return seen, notices


def _lack_names(classes: Sequence[str], model: TrainedModel) -> bool:
    return are_numbers(classes) and not any(map(str.isdecimal, model.classes))


def _numbered(classes: Sequence[str]) -> str:
    pairs = [f"{number} {name}" for number, name in enumerate(classes[:10])]
    return ", ".join(pairs + ["and so on"] * (len(classes) > 10))
