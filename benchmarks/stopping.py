"""How often `seed=auto` finds what is not there, and how many seeds it takes, by simulation.

python -m benchmarks.stopping [--sweeps 200000]

A run's score is normal, with a deviation of 1, in which the effects are given. With pairing, half
of its variance comes from the seed and is common to all arms, so that the difference within a seed
also has a deviation of 1. Without, the arms are independent. The noise floor is the whole noise,
or unknown. A sweep counts as false if any arm ends as higher, lower or negligible and is not.
"""

import argparse
import math

import numpy as np
from scipy.special import stdtrit

from cifar_lab.runs.analysis.sequential import FIRST_LOOK, strictness
from cifar_lab.runs.analysis.statistics import ALPHA

MAX_SEEDS = 12


def scores(effects: list[float], shared: float, sweeps: int, seed: int = 1) -> np.ndarray:
    """By sweep, arm and seed. The baseline comes first, and `shared` is the arms' correlation."""
    random = np.random.default_rng(seed)
    own = random.standard_normal((sweeps, len(effects) + 1, MAX_SEEDS))
    common = random.standard_normal((sweeps, 1, MAX_SEEDS))
    means = np.array([0, *effects])[:, None]
    return means + math.sqrt(shared) * common + math.sqrt(1 - shared) * own


def decide(
    runs: np.ndarray, floor: float = 0, negligible: float = 0, naive: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """By sweep and arm, the verdict and the seeds. A test holds this to the sweep's decisions."""
    gaps = runs[:, 1:] - runs[:, :1]
    arms, most = gaps.shape[1:]
    quantile = 1 - ALPHA / 2 / (arms if naive else strictness(most, arms))
    verdicts, seeds = np.full(gaps.shape[:2], "within noise"), np.full(gaps.shape[:2], most)
    for n in range(most, FIRST_LOOK - 1, -1):  # the earliest look has the last word
        mean, deviation = gaps[..., :n].mean(2), gaps[..., :n].std(2, ddof=1)
        widths = stdtrit(n - 1, quantile) * deviation, stdtrit(math.inf, quantile) * floor
        margin = np.maximum(*widths) / math.sqrt(n)
        ends = {"higher": mean > margin, "lower": mean < -margin}
        for verdict, where in (ends | {"negligible": abs(mean) + margin < negligible}).items():
            verdicts[where], seeds[where] = verdict, n
    return verdicts, seeds


def share_false(verdicts: np.ndarray, effects: list[float], negligible: float = 0) -> float:
    true = np.array(effects)
    wrong = {"higher": true <= 0, "lower": true >= 0, "negligible": abs(true) >= negligible}
    return float(np.any([(verdicts == v) & w for v, w in wrong.items()], axis=(0, 2)).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=200_000)
    sweeps = parser.parse_args().sweeps
    print(
        "| Pairing | Noise floor | False, 2 arms | False, 5 arms | With ordinary intervals "
        "| Seeds for 1 deviation | For 2 | For 4 |\n" + "|---" * 8 + "|"
    )
    for shared in (0.5, 0):
        for floor in (0, math.sqrt(2 * (1 - shared))):
            null = [[0.0], [0.0] * 4]
            false = [
                share_false(decide(scores(e, shared, sweeps), floor, naive=naive)[0], e)
                for naive in (False, True)
                for e in null
            ]
            seeds = [decide(scores([e], shared, sweeps), floor)[1].mean() for e in (1, 2, 4)]
            print(
                f"| {'With' if shared else 'Without'} | {'Known' if floor else 'Unknown'} "
                "| {:.1%} | {:.1%} | {:.1%} and {:.1%} ".format(*false)
                + "| {:.1f} | {:.1f} | {:.1f} |".format(*seeds)
            )


if __name__ == "__main__":
    main()
