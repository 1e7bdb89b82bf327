"""Search with Optuna. It is told validation figures alone."""

import itertools
import math
import sqlite3
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import optuna
from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from optuna import distributions
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import NullPool

from cifar_lab import console
from cifar_lab.config.schema import Config
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import Run
from cifar_lab.runs.identity import Identity
from cifar_lab.runs.metrics import TUNED_BY, lower_is_better
from cifar_lab.runs.migration import earlier_job_names
from cifar_lab.runs.user_code import Code
from cifar_lab.sweeps.jobs import Placing, SweepJob, check_each, make_job
from cifar_lab.sweeps.space import Space
from cifar_lab.text import plural, shell_line

STUDY_FILE = "study.db"
_STUDY = "cifar_lab"
_REPLACES = "replaces"
_ANY_CLASSES = 100  # which way a metric points does not depend on them
_Execute = Callable[[Sequence[SweepJob], int], None]


@dataclass(frozen=True)
class _Arm:
    """One of the things that a search compares. Each is tuned alone, with an equal budget."""

    values: dict[str, str]
    config: Config
    spans: dict[str, Any]

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.values.items()]

    def study_name(self, number: int) -> str:
        name = f"{_STUDY}[{' '.join(sorted(self.overrides))}]" if self.values else _STUDY
        return name if number == 1 else f"{name}-{number}"


def check_search(space: Space, base: Config) -> int:
    """Refuse what cannot be searched, and any end of a range that its setting does not allow.

    It returns the number of trials in all.
    """
    if "seed" in space.varied:
        raise CifarLabError("A search over seed would only find noise. Leave the seed fixed.")
    arms, tried = _arms(space, base, base.search.space), []
    for arm in arms:
        if arm.config.data.val_size == 0 or arm.config.trainer.limit_val_batches == 0:
            raise CifarLabError(
                "A search needs validation images, since it never selects on the test set. "
                "Set data.val_size=5000, and leave trainer.limit_val_batches above 0."
            )
        _direction(arm.config)
        for key, span in arm.spans.items():
            values = getattr(span, "choices", None) or (span.low, span.high)
            tried += [[*arm.overrides, f"{key}={value}"] for value in values]
    check_each(lambda more: space.loader.compose([*space.fixed, *more]).config, tried, "value")
    return len(arms) * arms[0].config.search.trials


def run_search(space: Space, base: Config, sweep_dir: Path, execute: _Execute) -> str:
    """Run the trials that remain, and return each arm's best one in words."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    placing, versions, metric = Placing(sweep_dir), dict[str, str](), base.search.metric

    def search(arm: _Arm, earlier_trials: int) -> optuna.Study:
        def jobs_of(trials: Sequence[FrozenTrial]) -> list[SweepJob]:
            swept = [arm.values | {k: _spell(v) for k, v in t.params.items()} for t in trials]
            return placing.place([make_job(space.loader, space.fixed, one) for one in swept])

        def figures(trials: Sequence[FrozenTrial]) -> Iterator[tuple[FrozenTrial, float | None]]:
            jobs = jobs_of(trials)
            for file, digest in (pair for job in jobs for pair in job.identity.code.items()):
                if versions.setdefault(file, digest) != digest:
                    raise CifarLabError(f"{file} changed during the search. Repeat the command.")
            execute(jobs, earlier_trials + len(_trials(study, arm.spans)) - len(trials))
            for trial, job in zip(trials, jobs, strict=True):
                yield trial, _figure(job, metric) if job.status == "finished" else None

        newest = _newest(storage, arm)
        study = _open_study(storage, newest, sweep_dir, arm)
        told = jobs_of(study.get_trials(states=[TrialState.COMPLETE]))
        if stale := next(filter(None, (job.stale for job in told)), None):
            console.say(f"Beginning a new study, and keeping the earlier one: {'; '.join(stale)}.")
            study = _open_study(storage, newest + 1, sweep_dir, arm)
        # As in a grid, what failed runs again: the cause may have been a full disk.
        failed = [trial for trial in _trials(study, arm.spans) if trial.state == TrialState.FAIL]
        for trial, value in figures(failed) if failed else ():
            if value is not None:  # Optuna never changes a trial that has ended
                mark = {_REPLACES: trial.number}
                again = optuna.create_trial(
                    params=trial.params, distributions=arm.spans, value=value, user_attrs=mark
                )
                study.add_trial(again)
        while running := _next_trials(study, arm.config, arm.spans):
            for trial, value in figures(running):
                state = TrialState.FAIL if value is None else TrialState.COMPLETE
                study.tell(trial.number, value, state)
        return study

    with _database(sweep_dir / STUDY_FILE) as storage:
        arms = _arms(space, base, {*base.search.space, *_searched_before(storage)})
        share = arms[0].config.search.trials
        had = [
            len(_trials(_open_study(storage, _newest(storage, arm), sweep_dir, arm), arm.spans))
            for arm in arms
        ]
        if max(had) > max(share, min(had)):
            raise CifarLabError(
                f"One arm has had {max(had)} trials, and every arm must get as many. "
                f"Set search.trials={max(had) * len(arms)}."
            )
        if len(arms) > 1:
            over = ", ".join(arms[0].values)
            console.say(f"Each of the {len(arms)} arms of {over} gets {plural(share, 'trial')}.")
        bests = [_best(search(arm, place * share), arm) for place, arm in enumerate(arms)]
    if not any(bests):
        raise CifarLabError(f"No trial gave a {metric}. See the errors above.")
    lines = [
        best or f"No trial of {shell_line(*arm.overrides)} gave a {metric}."
        for arm, best in zip(arms, bests, strict=True)
    ]
    if len(arms) > 1 and arms[0].spans:
        by = _summary_key(metric)
        words = [str(sweep_dir), "--tune", ",".join(arms[0].spans)]
        words += ["--tune-by", by] if by in TUNED_BY[1:] else []
        lines.append(f"To compare: python -m cifar_lab.report {shell_line(*words)}")
    return "\n".join(lines)


def _arms(space: Space, base: Config, searched: Container[str]) -> list[_Arm]:
    points = space.arms(searched)
    spans = {key: _distribution(space, key) for key in space.varied if key not in points[0]}
    share = base.search.model_copy(update={"trials": math.ceil(base.search.trials / len(points))})
    arms = []
    for values in points:
        config = space.loader.compose([*space.fixed, *map("=".join, values.items())]).config
        arms.append(_Arm(values, config.model_copy(update={"search": share}), spans))
    return arms


def _newest(storage: RDBStorage, arm: _Arm) -> int:
    names = optuna.get_all_study_names(storage)
    return next(number for number in itertools.count(1) if arm.study_name(number + 1) not in names)


def _searched_before(storage: RDBStorage) -> list[str]:
    """A list that a study has been choosing from stays in it, so that the study can go on."""
    if _STUDY not in optuna.get_all_study_names(storage):
        return []
    asked = optuna.load_study(study_name=_STUDY, storage=storage).user_attrs.get("question", {})
    return list(asked.get("space", ()))


def _best(study: optuna.Study, arm: _Arm) -> str | None:
    if not study.get_trials(states=[TrialState.COMPLETE]):
        return None
    found = [f"{key}={_spell(value)}" for key, value in study.best_params.items()]
    return (
        f"Best {arm.config.search.metric} of {plural(len(_trials(study, arm.spans)), 'trial')}: "
        f"{study.best_value:.4f} (optimistic, being the best). Its overrides:\n"
        + shell_line(*arm.overrides, *found)
    )


def _trials(study: optuna.Study, spans: dict[str, Any]) -> list[FrozenTrial]:
    """Without those that were run again, or whose values were never all written."""
    trials = study.get_trials(deepcopy=False)
    replaced = {trial.user_attrs.get(_REPLACES) for trial in trials}
    return [t for t in trials if t.number not in replaced and t.params.keys() == spans.keys()]


def _next_trials(study: optuna.Study, base: Config, spans: dict[str, Any]) -> list[FrozenTrial]:
    """Those that a kill left running, and new ones, up to `sweep.jobs`."""
    while True:
        trials = _trials(study, spans)
        running = [trial for trial in trials if trial.state == TrialState.RUNNING]
        if len(running) >= base.sweep.jobs or len(trials) >= base.search.trials:
            return running
        # A seed for each trial makes a continued study go on as an unbroken one would.
        study.sampler = optuna.samplers.TPESampler(seed=base.search.seed + len(trials))
        study.ask(spans)


@contextmanager
def _database(path: Path) -> Iterator[RDBStorage]:
    """The path stays out of the URL, where `?` and `%20` would mean something else."""
    opening = {"creator": lambda: sqlite3.connect(path.absolute()), "poolclass": NullPool}
    try:
        yield RDBStorage("sqlite://", engine_kwargs=opening)
    except (SQLAlchemyError, StorageInternalError) as error:
        cause: BaseException = error
        while cause.__cause__:  # SQLite's own words
            cause = cause.__cause__
        raise CifarLabError(
            f"Cannot use {path}: {cause}. Check the free space and the permissions, and repeat "
            "the command. If the file is damaged, move it away first."
        ) from error


def _figure(job: SweepJob, metric: str) -> float | None:
    summary, key = Run(job.directory).summary, _summary_key(metric)
    if key not in summary:
        known = [name for name in summary if name.startswith(("val_", "best_val_"))]
        raise CifarLabError(
            f"search.metric={metric} was not logged in validation. "
            f"The choices are: {', '.join(known)}."
        )
    return summary[key]


def _summary_key(metric: str) -> str:
    return metric.replace("val/", "val_", 1)


def _direction(base: Config) -> Literal["minimize", "maximize"]:
    metric, name = base.search.metric, _summary_key(base.search.metric).partition("val_")[2]
    built_in = ("accuracy", "loss", "calibration_error")
    may_log_more = base.trainer.callbacks or base.module != Config().module
    if name not in (*built_in, *base.metrics) and not may_log_more:
        known = [f"val_{each}" for each in (*built_in, *base.metrics)]
        raise CifarLabError(
            f"There is no search.metric {metric}. The choices are: {', '.join(known)}."
        )
    if base.search.direction != "auto":
        return base.search.direction
    higher = not lower_is_better(name) if name in built_in else None
    if name in base.metrics:
        from cifar_lab.runs.scoring import build_metrics

        higher = getattr(build_metrics(base, _ANY_CLASSES)[name], "higher_is_better", None)
    if higher is None:
        raise CifarLabError(
            f"Is more {metric} better, or less? Set search.direction to maximize or minimize."
        )
    return "maximize" if higher else "minimize"


def _open_study(storage: RDBStorage, number: int, sweep_dir: Path, arm: _Arm) -> optuna.Study:
    base, spans = arm.config, arm.spans
    study = optuna.create_study(
        storage=storage,
        study_name=arm.study_name(number),
        direction=_direction(base),
        load_if_exists=True,
    )
    identity = Identity.of(base, Code())
    question = {
        "settings": identity.settings_hash(without=identity.files),
        "metric": base.search.metric,
        "space": {key: distributions.distribution_to_json(span) for key, span in spans.items()},
    }
    asked = study.user_attrs.get("question", question)
    if asked["settings"] in earlier_job_names(base):
        question["settings"] = asked["settings"]
    if study.direction.name.lower() != _direction(base) and asked["metric"] == question["metric"]:
        raise CifarLabError(f"The study in {sweep_dir} was begun in the other search.direction.")
    if changed := [part for part in question if asked[part] != question[part]]:
        raise CifarLabError(
            f"The study in {sweep_dir} was begun with other {' and '.join(changed)}. "
            "Repeat its command, or choose another hydra.sweep.dir."
        )
    study.set_user_attr("question", question)
    return study


def _distribution(space: Space, key: str) -> distributions.BaseDistribution:
    sweep: Any = space.varied[key].value()
    try:
        if isinstance(sweep, IntervalSweep):
            ends: Any = (sweep.start, sweep.end)
            whole = all(type(end) is int for end in ends)  # as from int(interval(a, b))
            kind = distributions.IntDistribution if whole else distributions.FloatDistribution
            return kind(ends[0], ends[1], log="log" in sweep.tags)
        if isinstance(sweep, RangeSweep) and isinstance(steps := sweep.range(), range) and steps:
            return distributions.IntDistribution(min(steps), max(steps), step=abs(steps.step))
    except ValueError as error:
        raise CifarLabError(f"The range of {key} is not usable: {error}") from error
    return distributions.CategoricalDistribution(space.values(key))


def _spell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
