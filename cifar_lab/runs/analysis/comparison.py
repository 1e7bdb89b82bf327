"""Is B better than A, or is that noise, and what does it cost?"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray

from cifar_lab.config.settings import flatten
from cifar_lab.errors import CifarLabError, did_you_mean
from cifar_lab.runs.analysis import arms, notes
from cifar_lab.runs.analysis.evaluated import by_evaluation, on_stale
from cifar_lab.runs.analysis.groups import Group, group_runs, sort_key
from cifar_lab.runs.analysis.rounds import Rule, on_stopping, rule_of, with_origins
from cifar_lab.runs.analysis.sequential import FIRST_LOOK, overall_p, strictness
from cifar_lab.runs.analysis.statistics import Estimate, Sample, difference, seeds_needed
from cifar_lab.runs.analysis.table import figure_columns, setting_columns
from cifar_lab.runs.identity import DEFAULTS
from cifar_lab.runs.metrics import COSTS, FIGURES, TUNED_BY, is_share, lower_is_better
from cifar_lab.runs.predictions import Predictions, average_predictions, read_predictions
from cifar_lab.runs.run import Run
from cifar_lab.text import plural

_EXACT = (
    "parameters",
    "flops",
    "steps",
    "planned_steps",
    "test_images",
    "activation_bytes",
    "sparsity",
)
_OF_ENSEMBLES = ("test_accuracy", "test_accuracy_tta", "test_loss", "test_calibration_error")
_ACCURACIES = {
    "test_images": ("test_accuracy", "test_accuracy_tta", "test_top5", "test_curve/accuracy"),
    "val_images": ("val_accuracy", "best_val_accuracy", "val/accuracy", "val_top5", "val/top5"),
}
_BY_IMAGE: dict[str, Callable[[Predictions], NDArray[Any]]] = {
    "test_accuracy": lambda found: found.correct,
    "test_accuracy_tta": lambda found: found.best_logits.argmax(1) == found.labels,
    "test_top5": lambda found: (found.logits > found.true_logits[:, None]).sum(1) < 5,
    "test_loss": lambda found: np.logaddexp.reduce(found.logits, axis=1) - found.true_logits,
}
"""The figures that are a mean over the test images, and each image's part in them."""


@dataclass(frozen=True)
class Comparison:
    metric: str
    groups: list[Group]
    baseline: Group
    notes: list[str]
    x: str | None = None
    """The setting over which the reports draw each arm as a curve."""

    @property
    def settings(self) -> list[str]:
        """The settings that tell the groups apart; `name` stands for many that change at once."""
        return list(self.baseline.settings)

    @property
    def table(self) -> pandas.DataFrame:
        return pandas.DataFrame(self._rows)

    @cached_property
    def comparisons(self) -> int:
        """The number of differences with an interval, for which the verdicts are corrected."""
        compared = [g for g in self.groups if not math.isnan(self._gap(g).standard_error)]
        # Leaving arms of a sequential sweep out of a report must not undo its correction.
        return max([len(compared), *(r.comparisons for r in filter(None, map(rule_of, compared)))])

    @cached_property
    def stopping(self) -> str:
        """What a heading must add about the intervals; nothing if the seeds were fixed."""
        return "widened for seed=auto's stopping" if any(map(rule_of, self.groups)) else ""

    def interval(self, group: Group) -> tuple[float, float]:
        """The 95% interval of a group's mean."""
        limits = (0, 1) if is_share(self.metric) else None
        return self._sample(group).estimate().interval(_strictness(rule_of(group), 1), limits)

    def leading(self, count: int) -> list[Group]:
        """The baseline and the best of the others, in the table's order."""
        sign = 1 if lower_is_better(self.metric) else -1
        scores = [
            -math.inf if group is self.baseline else sign * group.estimate(self.metric).mean
            for group in self.groups
        ]
        return [self.groups[index] for index in sorted(np.argsort(scores, kind="stable")[:count])]

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        return [self._row(group) for group in self.groups]

    @cached_property
    def _samples(self) -> dict[int, tuple[Sample, float]]:
        return {id(group): _sample_of(group, self.metric) for group in self.groups}

    def _sample(self, group: Group) -> Sample:
        return self._samples[id(group)][0]

    def _gap(self, group: Group) -> Estimate:
        if group is self.baseline or group.scored_on != self.baseline.scored_on:
            return Estimate(0, math.nan)
        own, base = self._sample(group), self._sample(self.baseline)
        if not (rule_of(group) and rule_of(self.baseline)):
            return difference(own, base)
        # The boundary is that of the paired test, and the baseline's further seeds came later.
        gap = difference(own.of_seeds(base.scores), base.of_seeds(own.scores))
        return gap if gap.n >= FIRST_LOOK else Estimate(gap.n, gap.mean)

    def _row(self, group: Group) -> dict[str, Any]:
        own, gap = group.estimate(self.metric), self._gap(group)
        limits, count = (-1, 1) if is_share(self.metric) else None, max(self.comparisons, 1)
        rule = rule_of(group) or rule_of(self.baseline)
        (low, high), alone = self.interval(group), gap.interval(_strictness(rule, 1), limits)
        corrected = gap.interval(_strictness(rule, count), limits)
        p = overall_p(gap.p_value(), rule.max_seeds, count) if rule else gap.p_value(count)
        verdict, needed = self._verdict(group, *corrected), math.nan
        if verdict == "within noise" and rule and rule.asked(self.metric, self.baseline):
            # It stopped as soon as it was settled, so any further correction tends to undo that.
            then = self._verdict(group, *gap.interval(_strictness(rule, rule.comparisons)))
            verdict = f"{then} in its sweep" if rule_of(group) and then != verdict else verdict
        if verdict == "within noise":
            samples = self._sample(group), self._sample(self.baseline)
            needed = seeds_needed(*samples, _strictness(rule, count))
        speeds = [g.estimate("images_per_second").mean for g in (group, self.baseline)]
        row = (
            group.settings
            | {"n": own.n, "mean": own.mean, "deviation": own.deviation}
            | {"low": low, "high": high, "difference": gap.mean}
            | {"difference_low": alone[0], "difference_high": alone[1]}
            | {"pairs": gap.pairs, "verdict": verdict}
            | {figure: group.estimate(figure).mean for figure in ("test_accuracy_tta", *COSTS)}
            | {"speed_up": speeds[0] / speeds[1], "precision": group.rows["precision"].iloc[0]}
            | {"corrected_low": corrected[0], "corrected_high": corrected[1]}
            | {"corrected_p": p, "seeds_needed": needed}
            | {"ensemble": self._samples[id(group)][1], "name": group.name}
            | {key: group.estimate(key).mean for key in ("parameters", "flops", "sparsity")}
        )
        row |= group.facts
        row |= {"max_seeds": rule.max_seeds if rule else math.nan} if self.stopping else {}
        return row | {key: value for key, value in group.differing.items() if key not in row}

    def _verdict(self, group: Group, low: float, high: float) -> str:
        if group is self.baseline:
            return "baseline"
        if group.scored_on != self.baseline.scored_on:
            return "other data"
        if math.isnan(low):
            return "cannot tell"
        rule = rule_of(group)
        if rule and rule.metric == self.metric and max(-low, high) < rule.negligible:
            return "negligible"
        return "higher" if low > 0 else "lower" if high < 0 else "within noise"


def compare(
    runs: pandas.DataFrame,
    metric: str = "test_accuracy",
    baseline: str | None = None,
    *,
    x: str | None = None,
    tune: str | Sequence[str] = (),
    tune_by: str = TUNED_BY[0],
) -> Comparison:
    """Group a table from `load_runs` over seeds.

    `metric` is a figure of the summary, NAME/KEY of a stored evaluation, a column of numbers that
    you added to the table, or a column of metrics.csv, whose last value counts.
    `baseline` is such as "name=fast90 optimizer.lr=0.1"; by default it is the first group.
    `x` is a setting over which to draw curves. `tune` is one or several, of which each arm keeps
    only the values that are best by the validation figure `tune_by`.
    """
    finished = runs[runs["status"] == "finished"].sort_values("started", kind="stable")
    left_out = notes.left_out(runs[runs["status"] != "finished"])
    if finished.empty:
        raise CifarLabError("\n".join(["There is no finished run to compare.", *left_out]))
    finished = finished.reset_index(drop=True)
    values = _values(finished, metric)
    finished, of_copies = with_origins(finished, values)
    if metric in setting_columns(finished):  # a user's column, such as `loss`, splits no group
        finished = finished.drop(columns=metric)
    groups, of_grouping = group_runs(finished.copy())  # the copy joins pandas' many blocks
    groups = [replace(group, rows=group.rows.assign(**{metric: values})) for group in groups]
    groups, of_tuning = arms.tuned(groups, tune, tune_by) if tune else (groups, [])
    groups, of_scoring = by_evaluation(groups, metric)
    x = None if x is None else arms.axis_called(x, groups)
    told = [*of_tuning, *of_scoring, *notes.on_missing(groups, metric), *left_out, *of_grouping]
    comparison = Comparison(metric, groups, _baseline(groups, baseline), told, x)
    comparison.notes.extend(notes.on_names(groups, comparison.baseline))
    comparison.notes.extend(notes.on_trained_weights(groups))
    comparison.notes.extend(notes.on_folds(groups, metric))
    comparison.notes.extend(notes.on_statistics(comparison.comparisons, comparison.table))
    comparison.notes.extend([*on_stopping(groups, metric, comparison.comparisons), *of_copies])
    comparison.notes.extend(notes.cautions(groups, metric))
    return comparison


def _strictness(rule: Rule | None, comparisons: int) -> float:
    return strictness(rule.max_seeds, comparisons) if rule else comparisons


def _values(runs: pandas.DataFrame, metric: str) -> pandas.Series:
    """The table holds the summaries' figures and the user's. Others are read from each run."""
    opened = [Run(path) for path in runs["path"]]
    is_setting = metric in setting_columns(runs) and (
        metric in DEFAULTS or any(metric in flatten(run.config) for run in opened)
    )
    if metric in runs and not is_setting:
        values = pandas.to_numeric(runs[metric], errors="coerce").astype(float)
        if (wrong := runs[metric][runs[metric].notna() & ~np.isfinite(values)]).size:
            raise CifarLabError(
                f"The column {metric} holds {wrong.iloc[0]}. Compare one of finite numbers."
            )
        return values
    values = pandas.Series([run.figure(metric) for run in opened])
    if is_setting or (metric not in FIGURES and values.isna().all()):
        columns = (c for run in opened for c in run.metrics.dropna(axis=1, how="all").columns[2:])
        known = list(dict.fromkeys([*figure_columns(runs), *columns]))
        raise CifarLabError(
            f"There is no metric {metric}.{did_you_mean(metric, known)} "
            f"The choices are: {', '.join(known)}.{on_stale(opened, metric)}"
        )
    return values


def _baseline(groups: list[Group], wanted: str | None) -> Group:
    if wanted is None:
        began = {r.began: g for g in groups if (r := rule_of(g)) and r.asked(r.metric, g)}
        return began[max(began)] if began else groups[0]
    # A name may hold spaces, so a term ends only where the next key begins.
    terms = [term.partition("=") for term in re.split(r"\s+(?=[\w.-]+=)", wanted.strip())]

    def matches(group: Group, key: str, _equals: str, value: str) -> bool:
        known = group.differing | {"name": group.name}
        own = known.get(key, known.get(f"{key}.name"))
        return own is not None and sort_key(own) == sort_key(value)

    found = [group for group in groups if wanted in (group.label, group.name)]
    found = found or [group for group in groups if all(matches(group, *term) for term in terms)]
    if len(found) != 1:
        labels = "".join(f"\n  {group.label}" for group in found or groups)
        raise CifarLabError(
            f"The baseline {wanted} matches {plural(len(found), 'group')}. Name one of:{labels}"
        )
    return found[0]


def _sample_of(group: Group, metric: str) -> tuple[Sample, float]:
    """The sample and the ensemble's score. Each run's predictions are read once, in turn."""
    scores = group.by_seed(metric)
    if len(scores) < 2:
        return Sample(scores), math.nan
    sample = Sample(scores, bound=_binomial_variance(group, metric), exact=metric in _EXACT)
    outcomes: dict[int, NDArray[np.float32]] = {}
    images: set[bytes] = set()

    def members() -> Iterator[Predictions]:
        for seed, path in zip(group.rows["seed"], group.rows["path"], strict=True):
            found = read_predictions(path)
            if metric in _BY_IMAGE and seed in scores and np.isfinite(found.logits).all():
                order = found.source_index.argsort(kind="stable")  # another size, another order
                outcomes[seed] = _BY_IMAGE[metric](found)[order].astype(np.float32)
                images.add(found.source_index[order].tobytes())
            yield found

    unread, score = members(), math.nan
    if metric in _OF_ENSEMBLES:
        with suppress(CifarLabError):  # the summaries compare without predictions.npz
            ensemble = average_predictions(unread)
            if np.isfinite(ensemble.logits).all():
                score = ensemble.scores().get(metric.removeprefix("test_"), math.nan)
    with suppress(CifarLabError):
        for _ in unread if metric in _BY_IMAGE else ():
            pass
    if len(outcomes) == len(scores) and len(images) == 1:
        sample = replace(sample, outcomes=outcomes, images=images.pop())
    if outcomes and not sample.bound:
        sample = replace(sample, bound=fmean(one.var() / len(one) for one in outcomes.values()))
    return sample, score


def _binomial_variance(group: Group, metric: str) -> float:
    """Of an accuracy, as if every image were equally hard, which gives the most. Otherwise 0."""
    key = next((key for key, names in _ACCURACIES.items() if metric in names), None)
    summary = group.runs[0].summary
    count = (summary["data"] | summary).get(key)
    if group.evaluation and metric.endswith(("accuracy", "accuracy_tta")):
        count = group.evaluation.images
    mean = group.estimate(metric).mean
    if not count or not 0 <= mean <= 1:
        return 0.0
    share = (mean * count + 1) / (count + 2)  # 100% on a few images is no certainty
    return float(share * (1 - share) / count)
