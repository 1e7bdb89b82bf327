import math

import numpy as np
import pytest
from scipy import stats

from cifar_lab.runs import compare, load_runs, plots
from cifar_lab.runs.reports.terminal import as_text
from cifar_lab.runs.statistics import difference, estimate, seeds_needed


@pytest.mark.parametrize("n", [2, 3, 10])
def test_statistics_are_scipys(n):
    a, b = np.random.RandomState(n).normal(0.9, [[0.01], [0.03]], (2, n))
    for found, expected in (
        (estimate(a), stats.ttest_1samp(a, 0)),
        (difference(dict(enumerate(a)), dict(reversed(list(enumerate(b))))), stats.ttest_rel(a, b)),
        (
            difference(dict(enumerate(a)), dict(enumerate(b, 50))),
            stats.ttest_ind(a, b, equal_var=False),
        ),
    ):
        assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval(0.95)))
        assert found.interval(5) == pytest.approx(tuple(expected.confidence_interval(0.99)))
        assert found.p_value(5) == pytest.approx(min(5 * expected.pvalue, 1))
    assert estimate(a).deviation == pytest.approx(stats.tstd(a))


@pytest.mark.parametrize("first_seed", [0, 50], ids=["paired", "unpaired"])
def test_with_no_true_effect_one_corrected_report_in_twenty_misleads(first_seed):
    reports, others = 600, 8
    misled = {1: 0, others: 0}
    for base, *groups in np.random.RandomState(0).normal(0.9, 0.01, (reports, others + 1, 4)):
        gaps = [difference(dict(enumerate(g, first_seed)), dict(enumerate(base))) for g in groups]
        for count in misled:
            misled[count] += any(math.prod(gap.interval(count)) > 0 for gap in gaps)
    assert 0.01 < misled[others] / reports < 0.06
    assert misled[1] / reports > 0.18


@pytest.mark.parametrize(("effect", "seeds"), [(0.2, 199), (0.5, 34), (0.8, 15), (0.01, math.inf)])
def test_pairs_needed_are_the_fewest_with_that_power_by_scipy(effect, seeds):
    assert (
        seeds_needed(dict(enumerate(effect + np.array([-1, 0, 1]))), dict.fromkeys(range(3), 0))
        == seeds
    )
    sizes = np.array([seeds - 1, seeds] if math.isfinite(seeds) else [1000, 10**5])
    power = stats.nct.sf(stats.t.ppf(0.975, sizes - 1), sizes - 1, effect * sizes**0.5)
    assert power[0] < 0.8 < power[1]


@pytest.mark.parametrize("comparisons", [1, 6])
@pytest.mark.parametrize("paired", [True, False])
def test_the_seeds_needed_show_a_real_difference_four_times_in_five(paired, comparisons):
    scores, baseline = np.array([0.890, 0.905, 0.92]), np.array([0.895, 0.9, 0.896])
    n = seeds_needed(
        dict(enumerate(scores, 0 if paired else 50)), dict(enumerate(baseline)), comparisons
    )
    random = np.random.RandomState(0)

    def again(values):
        return random.normal(values.mean(), values.std(ddof=1), (n, 4000))

    if paired:
        tests = stats.ttest_1samp(again(scores - baseline), 0)
    else:
        tests = stats.ttest_ind(again(scores), again(baseline), equal_var=False)
    assert (tests.pvalue < 0.05 / comparisons).mean() == pytest.approx(0.81, abs=0.025)


def test_a_verdict_that_would_stand_alone_is_noise_among_several(copy, tmp_path):
    base, better = [0.80, 0.85, 0.90], [0.806, 0.86, 0.913]
    for lr, by_seed in enumerate([base, better, base, base], 1):
        for seed, score in enumerate(by_seed):
            copy({"optimizer.lr": lr, "seed": seed}, test_accuracy=score)
    runs = load_runs(tmp_path)
    alone, among = compare(runs[runs["optimizer.lr"] <= 2]), compare(runs)
    assert (alone.table["verdict"][1], among.table["verdict"][1]) == ("higher", "within noise")
    low, high = stats.ttest_rel(better, base).confidence_interval(1 - 0.05 / 3)
    shown = f"{100 * low:+.2f} to {100 * high:+.2f}  within noise  3      5\n"
    assert shown in as_text(among)
    assert "corrected for 3 comparisons" in " ".join(among.notes)
    assert alone.notes == []
    assert list(among.table["seeds_needed"][2:]) == [math.inf] * 2


def test_intervals_stay_within_0_and_100_percent(copy, tmp_path):
    for lr, by_seed in enumerate([(0.02, 0.4), (0.99, 0.7)], 1):
        for seed, score in enumerate(by_seed):
            copy({"optimizer.lr": lr, "seed": seed}, test_accuracy=score, test_loss=score)
    runs = load_runs(tmp_path)
    comparison = compare(runs)
    assert as_text(comparison).count("0.00 to 100.00") == 2
    assert "-100.00 to +100.00" in as_text(comparison)
    drawn = np.concatenate([line.get_xdata() for line in plots.metric(comparison).axes[0].lines])
    assert (drawn.min(), drawn.max()) == (0, 100)
    assert compare(runs, "test_loss").table["high"].min() > 1
