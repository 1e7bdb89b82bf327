"""Intervals that hold although the number of seeds was chosen by looking at them.

Every look, from the third seed to the last allowed, is a t test at one stricter level, such that
all looks together err as rarely as a single test (Pocock, 1977). The intervals at that level hold
at all looks at once, and so wherever a sweep stops (Jennison and Turnbull's repeated intervals).
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from cifar_lab.runs.analysis.statistics import ALPHA

FIRST_LOOK = 3
"""Two seeds have one degree of freedom, which settles next to nothing."""
_PATHS = 200_000


def strictness(max_seeds: int, comparisons: int) -> float:
    """The number of comparisons for which to correct each look, so that the whole sweep holds."""
    allowed = ALPHA / comparisons
    # Two standard errors fewer than are allowed, so that the simulation errs on the safe side.
    rank = math.floor(max(math.sqrt(allowed * _PATHS) - 1, 0) ** 2) - 1
    level = _least_p_values(max_seeds)[rank] if rank >= 0 else 0
    return ALPHA / max(float(level), allowed / _looks(max_seeds))


def overall_p(p: float, max_seeds: int, comparisons: int) -> float:
    """From one look's p-value. It is below 5% just where the interval excludes zero."""
    if math.isnan(p):
        return p
    rank = np.searchsorted(_least_p_values(max_seeds), p) if p < ALPHA else _PATHS
    simulated = (math.sqrt(rank + 1) + 1) ** 2 / _PATHS
    return min(min(simulated, p * _looks(max_seeds)) * comparisons, 1.0)


def _looks(max_seeds: int) -> int:
    return max_seeds - FIRST_LOOK + 1


@cache
def _least_p_values(max_seeds: int) -> NDArray[np.float64]:
    """In rising order, the least p-value of any look in each of many sweeps with nothing to find.

    Pocock's tables suppose a known variance, which a few seeds are far from giving.
    """
    random = np.random.RandomState(0)  # whose numbers no release of NumPy changes
    total, squares, least = np.zeros(_PATHS), np.zeros(_PATHS), np.ones(_PATHS)
    for n in range(1, max_seeds + 1):
        value = random.standard_normal(_PATHS)
        total, squares = total + value, squares + value**2
        if n >= FIRST_LOOK:
            t = np.abs(total) * np.sqrt((n - 1) / (n * squares - total**2))
            far = t > -stdtrit(n - 1, ALPHA / 2)  # the tail is slow to compute, so only these
            least[far] = np.minimum(least[far], 2 * stdtr(n - 1, -t[far]))
    return np.sort(least)
