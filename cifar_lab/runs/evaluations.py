"""RUN/evaluations: the answers to questions that were put to a run after it had finished."""

import json
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from cifar_lab.errors import CifarLabError
from cifar_lab.files import reading, write_atomically
from cifar_lab.runs.directory import FORMAT_VERSION, Weights, checkpoint_path
from cifar_lab.runs.user_code import digest_of

EVALUATIONS = "evaluations"
_FILE = "evaluation.json"
_NAME = re.compile(r"\w([\w.+-]{0,58}[\w+-])?")
# A report would take the first ones for columns of metrics.csv, and Windows the rest for devices.
_RESERVED = re.compile(r"train|val|test_curve|(?i:(con|prn|aux|nul|com\d|lpt\d)(\..*)?)")


class Question(BaseModel, frozen=True):
    """What the command asked. An evaluation's name stands for one question."""

    scorer: str
    arguments: dict[str, Any] = {}
    weights: Weights = "final"
    tta: str | None = None
    whole: bool = False
    limit: int | None = None
    data: str | None = None
    """The path of other images than the run's test set."""

    def __str__(self) -> str:
        words = [f"{key}={_short(v)}" for key, v in self.arguments.items() if v is not None]
        options = self.model_dump(exclude={"scorer", "arguments"}, exclude_defaults=True)
        flags = (f"--{key}" if v is True else f"--{key} {v}" for key, v in options.items())
        return " ".join([self.scorer, *words, *flags])


class Scored(BaseModel, frozen=True):
    """The state of the run that was scored."""

    steps: int
    started: str | None
    tensors: str | None

    @classmethod
    def now(cls, run: Path, summary: Mapping[str, Any], weights: Weights) -> "Scored":
        tensors = _tensors_in(checkpoint_path(run, "best" if weights == "best" else "last"))
        return cls(steps=summary["steps"], started=summary.get("started"), tensors=tensors)

    def is_still(self, now: "Scored") -> bool:
        """Deleting a run's checkpoints, to save space, leaves its results as they are."""
        is_same = self.tensors == now.tensors if now.tensors else self.started == now.started
        return is_same and self.steps == now.steps


class StoredEvaluation(BaseModel, frozen=True):
    format_version: Annotated[int, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    question: Question
    results: dict[str, Annotated[float, Field(allow_inf_nan=False)]] = {}
    images: int
    """How many were scored."""
    data: str
    """The digest of those images and their labels."""
    code: dict[str, str] = {}
    """The digests of a user's scorer, and the versions of the libraries that it is from."""
    files: dict[str, str] = {}
    """The digests of what the arguments name."""
    run: Scored

    @property
    def identity(self) -> str:
        """The same for the same scorer, arguments and images, wherever their files lie."""
        asked = self.question
        arguments = {key: _plain(value) for key, value in asked.arguments.items()} | self.files
        parts = [asked.scorer, self.code, arguments, asked.weights, asked.tta, self.data]
        return digest_of(json.dumps(parts, sort_keys=True))

    @property
    def description(self) -> str:
        return f"{self.question}, on {self.images:,} images"


def check_name(name: str) -> None:
    if _RESERVED.fullmatch(name):
        raise CifarLabError(f"The name {name} is reserved. Give --as another one.")
    if not _NAME.fullmatch(name):
        raise CifarLabError(
            f"{name!r} cannot name an evaluation. Give --as up to 60 letters, digits and "
            "underscores, with . + or - between them."
        )


def read_evaluation(run: Path, name: str) -> StoredEvaluation | None:
    """Whether it is stale or not."""
    path = run / EVALUATIONS / name / _FILE
    with reading(path):
        try:
            return StoredEvaluation.model_validate(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except ValueError:
            raise CifarLabError(
                f"{path} is damaged, or is from a newer cifar_lab. Choose another name, or add "
                "--replace."
            ) from None


def write_evaluation(run: Path, name: str, evaluation: StoredEvaluation) -> None:
    check_name(name)
    folder = run / EVALUATIONS / name
    if not folder.resolve().is_relative_to(run.resolve()):
        raise CifarLabError(f"{folder} leads out of the run's directory. Remove that link.")
    text = json.dumps(evaluation.model_dump(), indent=2)
    write_atomically(folder / _FILE, f"{text}\n".encode())


def current_evaluations(run: Path, summary: Mapping[str, Any]) -> dict[str, StoredEvaluation]:
    """Those that can be read, and that are of the weights which the run has now."""
    found = {}
    for name in stored_names(run) if summary.get("status") == "finished" else ():
        with suppress(CifarLabError):
            stored = read_evaluation(run, name)
            if stored and stored.run.is_still(Scored.now(run, summary, stored.question.weights)):
                found[name] = stored
    return found


def stored_names(run: Path) -> list[str]:
    return sorted(path.parent.name for path in run.glob(f"{EVALUATIONS}/*/{_FILE}"))


def _tensors_in(checkpoint: Path) -> str | None:
    """By the archive's own checksums, so that a report need not read any weights."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return digest_of([part.CRC for part in archive.infolist() if "/data/" in part.filename])
    except FileNotFoundError:
        return None
    except (OSError, zipfile.BadZipFile):
        return "unreadable"


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _short(value: Any) -> str:
    """Sizes of perturbations are known as so many 255ths."""
    is_small = isinstance(value, float) and 0 < value < 0.1
    return f"{value * 255:g}/255" if is_small and value == round(value * 255) / 255 else str(value)
