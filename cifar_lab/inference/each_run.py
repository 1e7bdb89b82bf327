"""`evaluate --as` and `--scorer`: one question, put to each run alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from cifar_lab import console
from cifar_lab.errors import CifarLabError, explaining_memory_errors
from cifar_lab.inference import corruptions
from cifar_lab.inference.calling import BUILT_IN, FatalError, Scorer, digest_of_path
from cifar_lab.inference.evaluation import Images, Reader, check_repeat, evaluate, own_metrics
from cifar_lab.inference.on_device import ModelOnDevice
from cifar_lab.runs import Run
from cifar_lab.runs.evaluations import (
    Question,
    Scored,
    StoredEvaluation,
    read_evaluation,
    stored_names,
    write_evaluation,
)
from cifar_lab.runs.identity import targets_of
from cifar_lab.runs.metrics import is_share
from cifar_lab.runs.migration import UNKNOWN
from cifar_lab.runs.model import TrainedModel, load_model
from cifar_lab.runs.scoring import scores_of
from cifar_lab.runs.user_code import digest_of
from cifar_lab.text import plural, printable

Results = dict[str, float]
_SHOWN = 6


@dataclass
class Asking:
    question: Question
    scorer: Scorer | None
    """None for `accuracy`, which scores as the run did."""
    reader: Reader
    name: str | None = None
    """Without one, nothing is stored."""
    replaces: bool = False

    def of_each(self, runs: Sequence[Run]) -> Iterator[tuple[Run, Results | None]]:
        """A run that fails is named and gets None, and the others go on."""
        # Those that have the name come first, so that a clash shows before anything is written.
        ordered = sorted(runs, key=lambda run: self.name not in stored_names(run.path))
        for run in ordered:
            self._stored(run)
        for number, run in enumerate(ordered, 1):
            title = f"[{number}/{len(runs)}] {printable(str(run.path))}"
            try:
                with explaining_memory_errors():
                    results, remark = self._answer(run)
            except FatalError:
                raise
            except CifarLabError as error:
                console.complain(f"{title}: {error}")
                yield run, None
            else:
                console.say(f"{title}: {_in_words(results)}{remark}")
                yield run, results

    def _answer(self, run: Run) -> tuple[Results, str]:
        state = Scored.now(run.path, run.summary, self.question.weights)  # before they are read
        model = load_model(run.path, self.question.weights, self.reader.trust_code)
        if not self.scorer or self.scorer.name in BUILT_IN:  # the user's own may need no classes
            model.require_classifier()
        count, data, score = self._task(model)
        old, files = self._stored(run), self.scorer.files if self.scorer else {}
        new = StoredEvaluation(
            question=self.question,
            images=count,
            data=data,
            code=self._code(old),
            files=files,
            run=state,
        )
        # Without --trust-code, the run's own metrics were left out.
        wanted = model.config.metrics if self.reader.trust_code and not self.scorer else {}
        is_whole = old and wanted.keys() <= old.results.keys()
        if old and is_whole and old.identity == new.identity and old.run.is_still(state):
            return old.results, " (stored before)"
        if old and _has_other_inputs(old, new):
            raise self._taken(run, old)
        if UNKNOWN in run.identity.code.values() and targets_of(model.config, ["model", "module"]):
            # It is built from the user's present files, which may be of another network by now.
            final = load_model(run.path, "final", self.reader.trust_code)
            with console.muted():
                check_repeat(final, evaluate(final, trust_code=self.reader.trust_code))
        results = score()
        for key, value in results.items():
            if not math.isfinite(value):
                raise CifarLabError(f"{key} is {value}, which is no result. Nothing was stored.")
        if self.name:
            self._stored(run)  # another command may have taken the name meanwhile
            found = new.model_copy(update={"results": results, "code": self._code(old)})
            write_evaluation(run.path, self.name, found)
        return results, f" (scored again, {_why_again(old, new)})" if old else ""

    def _task(self, model: TrainedModel) -> tuple[int, str, Callable[[], Results]]:
        """The number of images, their digest, and the work, which may turn out to be done."""
        asked = self.question
        if self._corruptions:
            files, labels, digest = self._corruptions
            views, count = asked.tta or "none", corruptions.images_in(labels, asked.limit)
            self.reader.tell_once(f"Scoring {plural(count, 'image')} of each corruption and level")
            score = partial(corruptions.results_of, model, files, labels, views, asked.limit)
            return count, digest_of((digest, count)), score
        images = self.reader.images(model, asked.data, asked.whole).unseen(asked.limit)
        self.reader.tell_once(f"Scoring {len(images.split):,} {images.what}", images.notices)
        if self.scorer:
            score = partial(self.scorer, model, images, self.reader)
            return len(images.split), images.digest(model.classes), score
        return len(images.split), images.digest(model.classes), partial(self._scores, model, images)

    def _scores(self, model: TrainedModel, images: Images) -> Results:
        asked, metrics = self.question, own_metrics(model, self.reader.trust_code)
        on_device = ModelOnDevice(model, asked.tta or model.config.evaluation.tta)
        found = on_device.predictions(images.split, images.numbers)
        if not asked.data and asked.weights == "final":
            check_repeat(model, found)
        return scores_of(found, metrics)

    @cached_property
    def _corruptions(self) -> tuple[list[Path], Path, list[tuple[str, str]]] | None:
        found = self.question.data and corruptions.find_corruptions(Path(self.question.data))
        if not found:
            return None
        if self.scorer:
            raise FatalError("Corruptions are scored by their accuracy. Leave out --scorer.")
        files, labels = found
        return files, labels, [(file.name, digest_of_path(file)) for file in (*files, labels)]

    def _code(self, old: StoredEvaluation | None) -> dict[str, str]:
        """Which files a scorer reads shows only as it runs, so those of last time are looked up."""
        if self.scorer is None:
            return {}
        code = self.scorer.code
        return code.digests | code.libraries | code.inputs_among(old.code if old else ())

    def _stored(self, run: Run) -> StoredEvaluation | None:
        """What the run has under the name, which must answer the same question."""
        if self.name is None or self.replaces:
            return None
        old = read_evaluation(run.path, self.name)
        files = self.scorer.files if self.scorer else {}
        if old and _apart_from(old.question, files) != _apart_from(self.question, files):
            raise self._taken(run, old)
        return old

    def _taken(self, run: Run, old: StoredEvaluation) -> FatalError:
        return FatalError(
            f"In {run.path}, the name {self.name} is taken by another evaluation: "
            f"{printable(old.description)}. Choose another name, or add --replace."
        )


def _apart_from(question: Question, files: dict[str, str]) -> Question:
    """Without its paths. Files may move, so only their content can tell."""
    arguments = question.arguments | dict.fromkeys(files)
    return question.model_copy(update={"arguments": arguments, "data": bool(question.data)})


def _has_other_inputs(old: StoredEvaluation, new: StoredEvaluation) -> bool:
    """Other content in the same place makes a result stale. Elsewhere, it is another question."""
    was, now = old.question, new.question
    changed = (key for key, digest in new.files.items() if old.files.get(key) != digest)
    has_other_file = any(was.arguments.get(key) != now.arguments[key] for key in changed)
    return has_other_file or (old.data != new.data and was.data != now.data)


def _why_again(old: StoredEvaluation, new: StoredEvaluation) -> str:
    if not old.run.is_still(new.run):
        return "as its weights have changed"
    if old.identity == new.identity:
        return "for its own metrics"
    return "as the scorer's code has changed" if old.code != new.code else "as the data has changed"


def _in_words(results: Results) -> str:
    words = [f"{k} {v:.2%}" if is_share(k) else f"{k} {v:.4g}" for k, v in results.items()]
    more = len(words) - _SHOWN
    return ", ".join(words[:_SHOWN]) + (f" and {more} more" if more > 0 else "")
