"""Means and differences over seeds, with 95% intervals.

An interval is Student's, widened where the seeds happen to agree more closely than their outcomes
on single images let one expect (Jordan, arXiv 2304.01910).
"""

import math
from bisect import bisect_left
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy.special import nctdtr, stdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
"""The chance with which `seeds_needed` seeds would show a difference that is real."""
MOST_SEEDS = 1000
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Estimate:
    """What the values cannot tell is NaN."""

    n: int
    mean: float
    deviation: float = math.nan
    standard_error: float = math.nan
    degrees_of_freedom: float = math.nan
    noise: float = 0.0
    """The standard error that single images show. Being from many, it has a normal interval."""
    pairs: int = 0

    @property
    def low(self) -> float:
        return self.interval()[0]

    @property
    def high(self) -> float:
        return self.interval()[1]

    def interval(
        self, comparisons: float = 1, limits: tuple[float, float] | None = None
    ) -> tuple[float, float]:
        """By Bonferroni's correction, so many such intervals all hold with a chance of 95%."""
        if math.isnan(self.standard_error):
            return math.nan, math.nan
        margin = max(_critical_t(freedom, comparisons) * error for error, freedom in self._errors)
        low, high = self.mean - margin, self.mean + margin
        # A user's "accuracy" may count to 100, and is then no share.
        if limits and limits[0] <= self.mean <= limits[1]:
            return max(low, limits[0]), min(high, limits[1])
        return low, high

    def p_value(self, comparisons: int = 1) -> float:
        """Two-sided, for a true mean of 0."""
        if math.isnan(self.standard_error):
            return math.nan
        tails = [stdtr(df, -abs(self.mean) / error) for error, df in self._errors if error]
        return min(2 * float(max(tails)) * comparisons, 1.0) if tails else float(self.mean == 0)

    @property
    def _errors(self) -> list[tuple[float, float]]:
        return [(self.standard_error, self.degrees_of_freedom), (self.noise, math.inf)]


@dataclass(frozen=True)
class Sample:
    """A figure of one group by seed, with what else is known of its noise."""

    scores: Mapping[int, float]
    outcomes: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    """Where a score is a mean over images, each image's part, in one order for all seeds."""
    images: bytes = b""
    """Equal for two samples whose outcomes are of the same images in the same order."""
    bound: float = 0.0
    """The most variance that independent images can give a score. It stands in for outcomes."""
    exact: bool = False
    """The figure is counted and not measured, so equal values mean that it has no noise."""

    def estimate(self) -> Estimate:
        found = estimate(list(self.scores.values()))
        if found.n < 2:
            return found
        return _with_error(found, [self._term(1 / found.n)], self.exact)

    def of_seeds(self, seeds: Container[int]) -> "Sample":
        scores = {seed: score for seed, score in self.scores.items() if seed in seeds}
        outcomes = {seed: each for seed, each in self.outcomes.items() if seed in seeds}
        return replace(self, scores=scores, outcomes=outcomes)

    def _term(self, weight: float) -> "_Term":
        variance, noise = _variance(list(self.scores.values())), self.bound
        if self.outcomes:
            by_image = np.var(list(self.outcomes.values()), axis=0, ddof=1, dtype=float)
            shown = float(by_image.sum()) / len(by_image) ** 2
            noise = shown if shown or variance else noise
        return _Term(weight, variance, noise, len(self.scores) - 1)


@dataclass(frozen=True)
class _Term:
    """One part of an estimate's variance: `weight` times that of a single value."""

    weight: float
    variance: float
    noise: float
    freedom: int


def estimate(values: Sequence[float]) -> Estimate:
    """From the values alone."""
    n = len(values)
    if n < 2:
        return Estimate(n, fmean(values) if n else math.nan)
    deviation = math.sqrt(_variance(values))
    return Estimate(n, fmean(values), deviation, deviation / math.sqrt(n), n - 1)


def difference(sample: Sample, baseline: Sample) -> Estimate:
    """The difference of the means of all runs.

    With m and n runs, k of whose seeds are shared, its variance is
    (k var(a - b) + (n - k) var(a) + (m - k) var(b)) / mn. That is the paired test's if all seeds
    are shared, and Welch's if none is.
    """
    m, n = len(sample.scores), len(baseline.scores)
    gap = estimate([*sample.scores.values()]).mean - estimate([*baseline.scores.values()]).mean
    if min(m, n) < 2:
        return Estimate(min(m, n), gap)
    pairs = _pairs(sample, baseline)
    k = len(pairs.scores)
    parts = [(pairs, k), (sample, n - k), (baseline, m - k)]
    terms = [part._term(count / (m * n)) for part, count in parts if count]
    found = _with_error(Estimate(min(m, n), gap, pairs=k), terms, sample.exact)
    if m != n and not k:  # Welch's would be too many where the smaller group varies more (Hsu)
        return replace(found, degrees_of_freedom=found.n - 1)
    return found


def seeds_needed(sample: Sample, baseline: Sample, comparisons: float = 1) -> float:
    """Seeds a side that would show the difference, were it and the noise just as they seem.

    This is the t test's power analysis. Beyond MOST_SEEDS the answer is infinity.
    """
    gap = difference(sample, baseline)
    if math.isnan(gap.standard_error):
        return math.nan
    sides = [_pairs(sample, baseline)] if gap.pairs == gap.n else [sample, baseline]
    variances = [max(term.variance, term.noise) for term in (side._term(1) for side in sides)]
    if not any(variances):
        return 2 if gap.mean else math.inf

    def is_enough(n: int) -> bool:
        freedom = _freedom([(variance, n - 1) for variance in variances])
        effect = abs(gap.mean) / math.sqrt(sum(variances) / n)
        missed = nctdtr(freedom, effect, _critical_t(freedom, comparisons))
        return not missed > 1 - POWER  # SciPy gives NaN far out in the tail

    counts = range(2, MOST_SEEDS + 1)
    place = bisect_left(counts, True, key=is_enough)
    return counts[place] if place < len(counts) else math.inf


def _pairs(a: Sample, b: Sample) -> Sample:
    """The differences within shared seeds. One pair says nothing of their spread."""
    shared = sorted(a.scores.keys() & b.scores.keys())
    if len(shared) < 2:
        return Sample({})
    scores = {seed: a.scores[seed] - b.scores[seed] for seed in shared}
    if a.outcomes and b.outcomes and a.images == b.images:
        outcomes = {seed: a.outcomes[seed] - b.outcomes[seed] for seed in shared}
        return Sample(scores, outcomes, bound=a.bound + b.bound)
    return Sample(scores, bound=a._term(1).noise + b._term(1).noise)


def _with_error(found: Estimate, terms: list[_Term], exact: bool) -> Estimate:
    error = math.sqrt(sum(term.weight * term.variance for term in terms))
    noise = math.sqrt(sum(term.weight * term.noise for term in terms))
    if not (error or noise or exact):  # equal by chance, for all we know
        return replace(found, standard_error=math.nan)
    # A small group that happens to agree must not borrow the large one's degrees of freedom, so
    # they are at most those of equal variances.
    freedom = min(
        _freedom([(term.weight * term.variance, term.freedom) for term in terms], found.pairs > 0),
        _freedom([(term.weight, term.freedom) for term in terms], found.pairs > 0),
    )
    return replace(found, standard_error=error, degrees_of_freedom=freedom, noise=noise)


def _variance(values: Sequence[float]) -> float:
    """0 for values that differ by rounding alone, as 0.3 - 0.2 and 0.2 - 0.1 do."""
    variance = float(np.var(values, ddof=1))
    return 0.0 if math.sqrt(variance) <= _ROUNDING * max(map(abs, values)) else variance


def _freedom(parts: Sequence[tuple[float, int]], first_overlaps: bool = False) -> float:
    """Satterthwaite's degrees of freedom for a sum of variances, each with its own.

    The pairs' variance comes from runs that the groups' variances use too, so they err together.
    It gets the covariance that a part of a sample has with the whole.
    """
    total = sum(variance for variance, _ in parts)
    spread = sum(variance**2 / own for variance, own in parts)
    if first_overlaps:
        spread += 2 * parts[0][0] * sum(variance / own for variance, own in parts[1:])
    return total**2 / spread if spread else 1.0


def _critical_t(degrees_of_freedom: float, comparisons: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2 / comparisons))
