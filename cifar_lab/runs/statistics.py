"""Means and differences over seeds, with 95% intervals from Student's t."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Estimate:
    """What one value cannot tell is NaN."""

    n: int
    mean: float
    deviation: float = math.nan
    margin: float = math.nan
    paired: bool = False

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin


def estimate(values: Sequence[float], paired: bool = False) -> Estimate:
    n = len(values)
    if n < 2:
        return Estimate(n, fmean(values) if n else math.nan, paired=paired)
    deviation = stdev(values)
    return Estimate(n, fmean(values), deviation, _t(n - 1) * deviation / math.sqrt(n), paired)


def difference(scores: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate:
    """Scores by seed, less the baseline's: paired with two shared seeds or more, else Welch's."""
    shared = sorted(scores.keys() & baseline.keys())
    if len(shared) >= 2:
        return estimate([scores[seed] - baseline[seed] for seed in shared], paired=True)
    sides = [estimate(list(side.values())) for side in (scores, baseline)]
    n, gap = min(side.n for side in sides), sides[0].mean - sides[1].mean
    if n < 2:
        return Estimate(n, gap)
    variance = sum(side.deviation**2 / side.n for side in sides)
    if variance == 0:
        return Estimate(n, gap, margin=0.0)
    freedom = variance**2 / sum((side.deviation**2 / side.n) ** 2 / (side.n - 1) for side in sides)
    return Estimate(n, gap, margin=_t(freedom) * math.sqrt(variance))


def _t(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # late, to keep `import cifar_lab.runs` quick

    return float(stdtrit(degrees_of_freedom, 0.975))
