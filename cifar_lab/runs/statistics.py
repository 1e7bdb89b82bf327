"""Means and differences over seeds, with 95% intervals from Student's t."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

ALPHA = 0.05
POWER = 0.8
"""The chance with which `seeds_needed` seeds would show a difference that is real."""
MOST_SEEDS = 1000


@dataclass(frozen=True)
class Estimate:
    """What one value cannot tell is NaN."""

    n: int
    mean: float
    deviation: float = math.nan
    standard_error: float = math.nan
    degrees_of_freedom: float = math.nan
    paired: bool = False

    @property
    def low(self) -> float:
        return self.interval()[0]

    @property
    def high(self) -> float:
        return self.interval()[1]

    def interval(
        self, comparisons: int = 1, limits: tuple[float, float] | None = None
    ) -> tuple[float, float]:
        """By Bonferroni's correction, so many such intervals all hold with a chance of 95%."""
        margin = _critical_t(self.degrees_of_freedom, comparisons) * self.standard_error
        low, high = self.mean - margin, self.mean + margin
        # A user's "accuracy" may count to 100, and is then no share.
        if limits and not math.isnan(margin) and limits[0] <= self.mean <= limits[1]:
            return max(low, limits[0]), min(high, limits[1])
        return low, high

    def p_value(self, comparisons: int = 1) -> float:
        """Two-sided, for a true mean of 0."""
        from scipy.special import stdtr

        if self.standard_error == 0:
            return float(self.mean == 0)
        tail = stdtr(self.degrees_of_freedom, -abs(self.mean) / self.standard_error)
        return min(2 * float(tail) * comparisons, 1.0)


def estimate(values: Sequence[float], paired: bool = False) -> Estimate:
    n = len(values)
    if n < 2:
        return Estimate(n, fmean(values) if n else math.nan, paired=paired)
    deviation = stdev(values)
    return Estimate(n, fmean(values), deviation, deviation / math.sqrt(n), n - 1, paired)


def difference(scores: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate:
    """Scores by seed, less the baseline's: paired with two shared seeds or more, else Welch's."""
    shared = sorted(scores.keys() & baseline.keys())
    if len(shared) >= 2:
        return estimate([scores[seed] - baseline[seed] for seed in shared], paired=True)
    sides = [estimate(list(side.values())) for side in (scores, baseline)]
    n, gap = min(side.n for side in sides), sides[0].mean - sides[1].mean
    if n < 2:
        return Estimate(n, gap)
    error, freedom = _combined([(side.deviation, side.n) for side in sides])
    return Estimate(n, gap, standard_error=error, degrees_of_freedom=freedom)


def seeds_needed(
    scores: Mapping[int, float], baseline: Mapping[int, float], comparisons: int = 1
) -> float:
    """Seeds a side that would show the difference, were it and the noise just as they seem.

    This is the t test's power analysis. Beyond MOST_SEEDS the answer is infinity.
    """
    from scipy.special import nctdtr

    gap = difference(scores, baseline)
    if math.isnan(gap.standard_error):
        return math.nan
    if gap.standard_error == 0:
        return 2 if gap.mean else math.inf
    sides = [gap] if gap.paired else [estimate(list(s.values())) for s in (scores, baseline)]

    def is_enough(n: int) -> bool:
        error, freedom = _combined([(side.deviation, n) for side in sides])
        missed = nctdtr(freedom, abs(gap.mean) / error, _critical_t(freedom, comparisons))
        return not missed > 1 - POWER  # SciPy gives NaN far out in the tail

    counts = range(2, MOST_SEEDS + 1)
    place = bisect_left(counts, True, key=is_enough)
    return counts[place] if place < len(counts) else math.inf


def _combined(samples: Sequence[tuple[float, int]]) -> tuple[float, float]:
    """From deviations and sizes, the standard error and Welch's degrees of freedom."""
    variance = sum(deviation**2 / n for deviation, n in samples)
    if variance == 0:
        return 0.0, 1.0
    shares = sum((deviation**2 / n / variance) ** 2 / (n - 1) for deviation, n in samples)
    return math.sqrt(variance), 1 / shares


def _critical_t(degrees_of_freedom: float, comparisons: int) -> float:
    from scipy.special import stdtrit  # late, to keep `import cifar_lab.runs` quick

    return float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2 / comparisons))
