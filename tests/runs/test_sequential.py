import numpy as np
import pytest
from scipy import stats

from benchmarks.stopping import decide, scores, share_false
from cifar_lab.runs.analysis.sequential import overall_p, strictness
from cifar_lab.runs.analysis.statistics import Sample, difference

SWEEPS = 10_000
LIMIT = 0.05 + 2 * (0.05 * 0.95 / SWEEPS) ** 0.5  # two standard errors of the simulation


@pytest.mark.parametrize("shared", [0, 0.5])
@pytest.mark.parametrize("effects", [[0], [0] * 4])
def test_false_findings_stay_at_five_percent_over_the_whole_sweep(effects, shared):
    runs = scores(effects, shared, SWEEPS)
    assert 0.03 < share_false(decide(runs)[0], effects) < LIMIT
    assert share_false(decide(runs, naive=True)[0], effects) > 0.15


def test_a_real_difference_is_rarely_called_negligible():
    effects = [1.5, -1.5, 0, 0]
    verdicts, _ = decide(scores(effects, 0.5, SWEEPS), negligible=1.5)
    assert share_false(verdicts, effects, negligible=1.5) < 0.05
    assert (verdicts[:, 2:] == "negligible").mean() > 0.25


@pytest.mark.parametrize("floor", [0, 1])
@pytest.mark.parametrize(("effect", "most"), [(2, 6), (4, 4)])
def test_clear_effects_are_settled_in_few_seeds(effect, most, floor):
    verdicts, seeds = decide(scores([effect], 0.5, SWEEPS), floor)
    assert seeds.mean() <= most
    assert (verdicts == "higher").mean() > 0.99


def test_the_simulation_decides_by_the_reports_intervals():
    runs = scores([0, 1.5], 0.5, 40)
    for (base, *arms), verdicts, seeds in zip(runs, *decide(runs, floor=0.8), strict=True):
        for arm, verdict, count in zip(arms, verdicts, seeds, strict=True):
            for n in range(3, count + 1):
                pair = (Sample(dict(enumerate(s[:n])), bound=0.8**2 / 2) for s in (arm, base))
                low, high = difference(*pair).interval(strictness(12, 2))
                found = "higher" if low > 0 else "lower" if high < 0 else "within noise"
                assert found == (verdict if n == count else "within noise")


def test_the_level_lies_between_one_look_and_bonferronis_and_agrees_with_the_p_value():
    assert strictness(3, 4) == pytest.approx(4)
    for comparisons in (1, 4, 100, 10_000):
        level = 0.05 / strictness(12, comparisons)
        assert 0.05 / comparisons / 10 * 0.999 < level < 0.05 / comparisons / 4
        below, above = (overall_p(level * by, 12, comparisons) for by in (0.99, 1.01))
        assert below <= 0.05 < above


def test_the_level_holds_for_scipys_t_test():
    runs = np.random.default_rng(7).standard_normal((SWEEPS, 6))
    least = np.min([stats.ttest_1samp(runs[:, :n], 0, axis=1).pvalue for n in range(3, 7)], 0)
    assert 0.044 < (least < 0.05 / strictness(6, 1)).mean() < LIMIT
