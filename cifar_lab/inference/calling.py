"""A scorer function, ours or a user's: finding it, checking its arguments, and calling it."""

import copy
import inspect
import json
import math
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from numpy.typing import NDArray
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from cifar_lab import console
from cifar_lab.config.targets import Signature, Target
from cifar_lab.data.dataset import Split
from cifar_lab.data.file_names import files_below, is_image_name
from cifar_lab.data.load import read_for_testing
from cifar_lab.data.randomness import keeping_random_states, seed_generators
from cifar_lab.data.readers import Options, options_of
from cifar_lab.data.readers.arrays import read_without_labels
from cifar_lab.data.readers.image_stack import ImageStack, gather
from cifar_lab.data.splits import data_record, select
from cifar_lab.errors import CifarLabError, did_you_mean, explaining_memory_errors, reason_of
from cifar_lab.files import user_path
from cifar_lab.inference import scorers
from cifar_lab.inference.evaluation import Images, Reader
from cifar_lab.inference.on_device import hardware_for
from cifar_lab.runs import Run
from cifar_lab.runs.evaluations import Scored
from cifar_lab.runs.identity import run_of
from cifar_lab.runs.metrics import is_share
from cifar_lab.runs.model import TrainedModel, UnitRangeModel
from cifar_lab.runs.user_code import Code, digest_of, digest_of_file
from cifar_lab.text import plural

BUILT_IN: dict[str, Any] = {
    "pgd": scorers.pgd,
    "ood": scorers.ood,
    "temperature": scorers.temperature,
}
_CALL = "scorer(model, images, labels, **arguments)"
_ROUNDING = 1e-4  # by which a sum of batches' shares may pass 1


class FatalError(CifarLabError):
    """It would be the same for every run, so the others are not tried."""


class Scorer:
    def __init__(self, name: str, words: Sequence[str]) -> None:
        """`words` are its arguments, as key=value."""
        if name not in BUILT_IN and not re.search("[.:]", name):
            raise CifarLabError(
                f"There is no scorer {name}.{did_you_mean(name, ['accuracy', *BUILT_IN])} Choose "
                f"accuracy, {', '.join(BUILT_IN)}, or a function of yours as module.name."
            )
        self.name, self.code = name.replace(":", "."), Code.find([] if name in BUILT_IN else [name])
        given = dict(map(_parsed, words))
        paths = {key: path for key, value in given.items() if (path := _path_in(value))}
        self.files = {key: digest_of_path(path) for key, path in paths.items()}
        self.code.named = [path.resolve() for path in paths.values()]
        with self._in_use():
            self._function = Signature(BUILT_IN[name]) if name in BUILT_IN else _users(name)
        self.arguments = self._checked(given)
        """With a built-in scorer's defaults, so that spelling one out asks the same question."""
        self._outliers: dict[Options, NDArray[np.uint8]] = {}
        if "outliers" in given and "outliers" not in paths:
            raise CifarLabError(f"outliers={given['outliers']} does not exist. Check the path.")

    def __call__(self, model: TrainedModel, images: Images, reader: Reader) -> dict[str, float]:
        device, size = hardware_for(model).device(), model.config.evaluation.batch_size

        def pixels(stored: NDArray[np.uint8]) -> Tensor:
            return torch.from_numpy(stored).to(device).permute(0, 3, 1, 2).contiguous() / 255

        def pair(split: Split, labels: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
            return pixels(split.images), torch.tensor(labels, device=device)

        arguments = copy.deepcopy(self.arguments)
        if "validation" in self._function.parameters:
            arguments["validation"] = pair(*_validation(model, images.split, reader))
        if "outliers" in arguments:
            if (way := options_of(model.config.data, True, model.white)) not in self._outliers:
                self._outliers = {way: _unlabelled(user_path(arguments["outliers"]), model)}
            arguments["outliers"] = pixels(self._outliers[way])
        # With frozen weights, only a pass that is asked for the images' gradient builds a graph.
        plain = UnitRangeModel(model, size).to(device).requires_grad_(False)
        with self._in_use(), keeping_random_states():
            seed_generators(0, device)  # every run meets the same noise
            found = self._function.callee(plain, *pair(images.split, images.labels), **arguments)
        return _numbers(self.name, found)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """An error is told by its line in the user's code, as it may come again for every run."""
        try:
            with self.code.in_use(), explaining_memory_errors():
                yield
        except CifarLabError:
            raise
        except Exception as error:
            own = {str(source.path) for source in self.code.sources.values()}
            frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in own]
            place = f" in {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
            raise CifarLabError(
                f"{self.name} failed{place}: {type(error).__name__}: {reason_of(error)}."
            ) from error

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        function = self._function
        try:
            first = inspect.signature(function.callee).bind_partial(*"123").arguments
        except (TypeError, ValueError):
            raise CifarLabError(f"{self.name} cannot be called as {_CALL}.") from None
        own = {k: p for k, p in function.parameters.items() if k not in (*first, "validation")}
        for key, value in given.items():
            if key not in own and (not function.takes_any or key in function.parameters):
                raise CifarLabError(
                    f"{self.name} has no argument {key}.{did_you_mean(key, own)} "
                    f"It has: {', '.join(own) or 'none'}."
                )
            if self.name in BUILT_IN and key != "outliers":
                try:
                    given[key] = TypeAdapter(own[key].annotation).validate_python(value)
                except ValidationError as error:
                    hint = " Pixels run from 0 to 1, as in 8/255." * (key == "epsilon")
                    raise CifarLabError(
                        f"{key}={value}: {error.errors()[0]['msg']}.{hint}"
                    ) from None
        for key in function.required:
            if key in own and key not in given:
                value = "PATH" if key == "outliers" else "VALUE"
                raise CifarLabError(f"{self.name} needs an argument. Add {key}={value}.")
        defaults = {k: p.default for k, p in own.items()}
        return (defaults if self.name in BUILT_IN else {}) | given


def digest_of_path(path: Path) -> str:
    """A file by its content, a folder by its files, and a run by its weights."""
    if path.is_file():
        return digest_of_file(path)
    if run_of(path):
        return digest_of(Scored.now(path, Run(path).summary, "final").tensors)
    files = files_below(path)
    return digest_of([(file.relative_to(path).as_posix(), digest_of_file(file)) for file in files])


def _users(name: str) -> Signature:
    try:
        return Target(name, "scorer")
    except CifarLabError as error:
        raise CifarLabError(str(error).replace("scorer._target_=", "--scorer ")) from None


def _parsed(word: str) -> tuple[str, Any]:
    """The value as in a config file, or a fraction such as 8/255."""
    key, _, text = word.partition("=")
    if key == "outliers":
        return key, text
    if fraction := re.fullmatch(r"(\d+(?:\.\d+)?)/([1-9]\d*)", text):
        return key, float(fraction[1]) / int(fraction[2])
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        return key, json.loads(json.dumps(parsed["value"]))  # as it will be stored
    except (OmegaConfBaseException, yaml.YAMLError, TypeError):
        raise CifarLabError(f"Cannot read {word}. Put quotes inside it around text.") from None


def _path_in(value: object) -> Path | None:
    """Text such as `.` or `/` is more likely meant as text than as all the files below it."""
    path = user_path(value) if isinstance(value, str) else Path()
    try:
        return path if path.name not in ("", "..") and (path.is_file() or path.is_dir()) else None
    except (OSError, ValueError):
        return None


def _validation(
    model: TrainedModel, scored: Split, reader: Reader
) -> tuple[Split, NDArray[np.int64]]:
    """Without any that are being scored, as --data may hold the run's own."""
    selection = select(model.config.data, dataset := reader.own(model))
    if not len(selection.val):
        raise CifarLabError(
            "It held out no validation images, and nothing is fitted on the test set. "
            "Train with data.val_size above 0."
        )
    if data_record(dataset, selection).get("selection") != model.record["data"].get("selection"):
        raise CifarLabError(
            "Its settings now select other validation images than it had. Restore the files of "
            "its data.labels and data.subset."
        )
    rows = selection.val[~np.isin(dataset.train.contents[selection.val], scored.contents)]
    if not len(rows):
        raise CifarLabError(
            "Its validation images are among those to be scored, and nothing is fitted on the "
            "test set. Give --data other images."
        )
    doubts = [*dataset.seen.doubts("the validation images")]
    if count := dataset.seen.among(dataset.train)[rows].sum():
        doubts.append(f"The {dataset.seen.trained_on} {count:,} of the validation images.")
    reader.tell_once(f"Validating on {plural(len(rows), 'image')}", doubts)
    return dataset.train[rows], selection.labels[rows]


def _unlabelled(root: Path, model: TrainedModel) -> NDArray[np.uint8]:
    """A data set's test images, or else all image files below a folder, or an array of images."""
    options = options_of(model.config.data, True, model.white)
    try:
        contents = read_for_testing(root, model.config.data, model.white)
    except CifarLabError as error:
        if files := [*filter(is_image_name, files_below(root) if root.is_dir() else [root])]:
            named = [(file, str(file), 0) for file in files]
            fill = partial(ImageStack.decode_split, sources=named, count=len(files), name="test")
            contents = gather(fill, len(files), (), options, root)
        elif root.suffix.lower() in (".npy", ".npz"):
            contents = read_without_labels(root, options)
        else:
            raise FatalError(str(error).replace("--data at", "outliers at images,")) from error
    if not (split := contents.test or contents.train):
        raise FatalError(f"{root} holds no images. Check the path.")
    for text in (f"The outliers are {plural(len(split), 'image')} of {root}.", *contents.notices):
        console.notice(text)
    return split.images


def _numbers(name: str, found: object) -> dict[str, float]:
    if not (isinstance(found, Mapping) and found):
        raise FatalError(
            f"{name} must return a dictionary of numbers, such as {{'accuracy': 0.5}}, and "
            f"returned {'an empty one' if isinstance(found, Mapping) else type(found).__name__}."
        )
    numbers = {}
    for key, value in found.items():
        if not (isinstance(key, str) and key and key.isprintable()):
            raise FatalError(f"{name} must name its results by plain text, and gave {key!r}.")
        is_array = isinstance(value, Tensor | np.ndarray | np.generic)
        number = value.item() if is_array and math.prod(value.shape) == 1 else value
        if not isinstance(number, Real):
            kind = f"shape {tuple(value.shape)}" if is_array else type(value).__name__
            raise FatalError(f"{name} must give one number for {key}, and gave {kind}.")
        numbers[key] = float(number)
        if is_share(key) and (numbers[key] < 0 or numbers[key] > 1 + _ROUNDING):
            raise FatalError(
                f"{name} gave {numbers[key]:g} for {key}, and reports take a key that ends so for "
                "a fraction from 0 to 1. Return that, or choose another key."
            )
    return numbers
