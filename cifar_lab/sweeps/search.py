"""Search with Optuna. It is told validation figures alone."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import optuna
from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from optuna import distributions
from optuna.trial import TrialState

from cifar_lab import console
from cifar_lab.config.schema import Config
from cifar_lab.errors import CifarLabError
from cifar_lab.runs import Run
from cifar_lab.sweeps.jobs import SweepJob, config_hash, make_job
from cifar_lab.sweeps.space import Space

STUDY_FILE = "study.db"


def check_search(space: Space, base: Config) -> None:
    """Refuse what cannot be searched, and any end of a range that its setting does not allow."""
    if "seed" in space.varied:
        raise CifarLabError("A search over seed would only find noise. Leave the seed fixed.")
    if base.data.val_size == 0 or base.trainer.limit_val_batches == 0:
        raise CifarLabError(
            "A search needs validation images, since it never selects on the test set. "
            "Set data.val_size=5000, and leave trainer.limit_val_batches above 0."
        )
    for key in space.varied:
        span: Any = _distribution(space, key)
        for value in getattr(span, "choices", None) or (span.low, span.high):
            space.composer.compose([*space.fixed, f"{key}={value}"])


def run_search(
    space: Space, base: Config, sweep_dir: Path, execute: Callable[[Sequence[SweepJob]], None]
) -> str:
    """Run the trials that remain, and return the best one in words."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    spans = {key: _distribution(space, key) for key in space.varied}
    study = _open_study(sweep_dir, base, spans)
    while True:
        # Trials that a kill left running go first.
        while len(trials := study.get_trials(states=[TrialState.RUNNING])) < base.sweep.jobs:
            if len(study.trials) >= base.search.trials:
                break
            # A seed for each trial makes a continued study go on as an unbroken one would.
            study.sampler = optuna.samplers.TPESampler(seed=base.search.seed + len(study.trials))
            study.ask(spans)
        if not trials:
            break
        swept = [{key: _spell(value) for key, value in trial.params.items()} for trial in trials]
        jobs = [make_job(space.composer, space.fixed, values, sweep_dir) for values in swept]
        execute(jobs)
        for trial, job in zip(trials, jobs, strict=True):
            finished = job.status == "finished"
            value = Run(job.directory).summary[base.search.metric] if finished else None
            state = TrialState.FAIL if value is None else TrialState.COMPLETE
            study.tell(trial.number, value, state)

    if not study.get_trials(states=[TrialState.COMPLETE]):
        raise CifarLabError(f"No trial gave a {base.search.metric}. See the errors above.")
    best = shlex.join(f"{key}={_spell(value)}" for key, value in study.best_params.items())
    return (
        f"Best {base.search.metric} of {console.plural(len(study.trials), 'trial')}: "
        f"{study.best_value:.4f} (optimistic, being the best). Its overrides:\n{best}"
    )


def _open_study(sweep_dir: Path, base: Config, spans: dict[str, Any]) -> optuna.Study:
    study = optuna.create_study(
        storage=f"sqlite:///{(sweep_dir / STUDY_FILE).absolute()}",
        study_name="cifar_lab",
        direction="minimize" if base.search.metric == "val_loss" else "maximize",
        load_if_exists=True,
    )
    question = {
        "settings": config_hash(base),
        "metric": base.search.metric,
        "space": {key: distributions.distribution_to_json(span) for key, span in spans.items()},
    }
    asked = study.user_attrs.get("question", question)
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
