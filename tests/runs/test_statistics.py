import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import plots
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.statistics import Sample, difference, estimate, seeds_needed
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.predictions import write_predictions
from cifar_lab.runs.reports.terminal import as_text


def seeded(scores, first_seed=0):
    return Sample(dict(enumerate(scores, first_seed)))


@pytest.mark.parametrize("n", [2, 3, 10])
def test_statistics_are_scipys(n):
    a, b = np.random.RandomState(n).normal(0.9, [[0.01], [0.03]], (2, n))
    for found, expected in (
        (estimate(a), stats.ttest_1samp(a, 0)),
        (difference(seeded(a), Sample(dict(reversed(list(enumerate(b)))))), stats.ttest_rel(a, b)),
        (
            difference(seeded(a), seeded(b, 50)),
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
        gaps = [difference(seeded(g, first_seed), seeded(base)) for g in groups]
        for count in misled:
            misled[count] += any(math.prod(gap.interval(count)) > 0 for gap in gaps)
    assert 0.01 < misled[others] / reports < 0.06
    assert misled[1] / reports > 0.18


@pytest.mark.parametrize(("effect", "seeds"), [(0.2, 199), (0.5, 34), (0.8, 15), (0.01, math.inf)])
def test_pairs_needed_are_the_fewest_with_that_power_by_scipy(effect, seeds):
    assert seeds_needed(seeded(effect + np.array([-1, 0, 1])), seeded([0, 0, 0])) == seeds
    sizes = np.array([seeds - 1, seeds] if math.isfinite(seeds) else [1000, 10**5])
    power = stats.nct.sf(stats.t.ppf(0.975, sizes - 1), sizes - 1, effect * sizes**0.5)
    assert power[0] < 0.8 < power[1]


@pytest.mark.parametrize("comparisons", [1, 6])
@pytest.mark.parametrize("paired", [True, False])
def test_the_seeds_needed_show_a_real_difference_four_times_in_five(paired, comparisons):
    scores, baseline = np.array([0.890, 0.905, 0.92]), np.array([0.895, 0.9, 0.896])
    n = seeds_needed(seeded(scores, 0 if paired else 50), seeded(baseline), comparisons)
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
    shown = f"{100 * low:+.2f} to {100 * high:+.2f} within noise 3 5 "
    assert shown in " ".join(as_text(among).split())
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


def simulated(random, seeds, images, shared=0.0, spreads=(0, 0), effect=0.0):
    """Two arms' samples. An image is right where its ease and a run's luck with it add up above 0.

    `shared` is the part of the luck that comes with the seed. `spreads` move whole runs, in units
    of the images' noise, and leave each image's chance as it was.
    """
    ease = np.linspace(-1.5, 5.5, images)
    count = max(map(max, seeds)) + 1
    common, samples = random.standard_normal((count, images + 1), np.float32), []
    for own, spread, gain in zip(seeds, spreads, (effect, 0), strict=True):
        luck = random.standard_normal((len(own), images + 1), np.float32)
        luck = shared**0.5 * common[own] + (1 - shared) ** 0.5 * luck
        whole = 1.6 * spread / images**0.5
        right = ease + gain + (luck[:, 1:] + whole * luck[:, :1]) / math.hypot(1, whole) > 0
        scores, outcomes = (dict(zip(own, x, strict=True)) for x in (right.mean(1), 1.0 * right))
        samples.append(Sample(scores, outcomes, bound=right.mean() * (1 - right.mean()) / images))
    return samples


DESIGNS = {
    "2 pairs": (range(2), range(2)),
    "3 pairs": (range(3), range(3)),
    "10 pairs": (range(10), range(10)),
    "3 and 3, none shared": (range(3), range(3, 6)),
    "3 and 3, 2 shared": (range(3), range(1, 4)),
    "2 among 10": (range(2), range(10)),
    "10 and 8, 2 shared": (range(10), range(8, 16)),
}


@pytest.mark.parametrize("seeds", DESIGNS.values(), ids=DESIGNS)
@pytest.mark.parametrize(("images", "reports"), [(60, 100), (10_000, 25)])
def test_with_no_true_effect_at_most_one_verdict_in_twenty_is_false(seeds, images, reports):
    random, false = np.random.default_rng(0), []
    for shared in (0, 0.7):
        for spreads in ((0, 0), (1, 0)):
            gaps = (
                difference(*simulated(random, seeds, images, shared, spreads))
                for _ in range(reports)
            )
            false += [gap.low > 0 or gap.high < 0 for gap in gaps]
    assert np.mean(false) <= 0.05
    assert difference(*simulated(random, seeds, 10_000, effect=2)).low > 0


@pytest.mark.parametrize("count", [3, 10])
def test_shared_seeds_are_not_counted_twice_where_whole_runs_vary(count):
    """The two pairs are all the evidence, so the interval is that of two values."""
    gap = difference(seeded([0.3, 0.5]), seeded([0.1] * count))
    expected = stats.ttest_1samp([0.2, 0.4], 0).confidence_interval()
    assert (gap.low, gap.high) == pytest.approx(tuple(expected))


def test_a_small_group_that_varies_more_gives_no_more_false_verdicts():
    runs = np.random.RandomState(0).normal(size=(2000, 5))  # by Welch's, 7.7% would be false
    gaps = [difference(seeded(4 * each[:2]), seeded(each[2:], 50)) for each in runs]
    assert np.mean([gap.low > 0 or gap.high < 0 for gap in gaps]) <= 0.05


def test_partly_shared_seeds_use_every_run():
    random = np.random.RandomState(0)
    base, other = random.normal(0.897, 0.001, 10), random.normal(0.876, 0.001, 8)
    other[:2] = base[8:] + 0.01
    other[2:] -= 0.01
    gap = difference(seeded(other, 8), seeded(base))
    assert (gap.mean, gap.pairs) == (pytest.approx(other.mean() - base.mean()), 2)
    assert gap.high < 0


def test_the_variance_with_partly_shared_seeds_is_that_of_the_difference():
    random = np.random.RandomState(0)
    runs = random.normal(size=(2000, 1, 7)) + random.normal(0, [[0.3], [1]], (2000, 2, 7))
    gaps = [difference(seeded(a[:6]), seeded(b[3:], 3)) for a, b in runs]
    claimed = np.mean([gap.standard_error**2 for gap in gaps])
    assert claimed == pytest.approx(np.var([gap.mean for gap in gaps]), rel=0.08)


@pytest.fixture
def tied(copy, original):
    """Two groups whose pairs all differ by one image. The second's rows are in another order."""
    real, random = original.predictions, np.random.RandomState(0)
    count, found = len(real.labels), {}
    for lr in (1, 2):
        for seed in range(3):
            right = random.permutation(count) < 20 + lr
            said = np.eye(10, dtype=np.float32)[np.where(right, real.labels, real.labels - 1)]
            order = np.arange(count)[:: 1 if lr == 1 else -1]
            rows = {"labels": real.labels[order], "source_index": real.source_index[order]}
            predictions = replace(real, logits=said[order], logits_tta=said[order], **rows)
            figures = {f"test_{key}": value for key, value in predictions.scores().items()}
            path = copy({"optimizer.lr": lr, "seed": seed}, val_accuracy=lr / 4, **figures)
            write_predictions(path, predictions)
            found[path] = right
    return found


@pytest.mark.parametrize("metric", ["test_accuracy", "test_accuracy_tta", "test_loss"])
def test_equal_differences_have_the_noise_of_the_predictions(tied, tmp_path, metric):
    a, b = np.reshape(list(tied.values()), (2, 3, -1)) * 1.0  # a mistake adds 1 to the loss too
    row = compare(load_runs(tmp_path), metric).table.iloc[1]
    for outcomes, width in ((b - a, "difference_"), (b, "")):
        error = (outcomes.var(0, ddof=1).sum() / a.shape[1] ** 2 / 3) ** 0.5
        expected = 2 * stats.norm.ppf(0.975) * error
        assert row[f"{width}high"] - row[f"{width}low"] == pytest.approx(expected, rel=1e-4)
    assert (row["verdict"], row["corrected_p"] > 0.05) == ("within noise", True)
    assert row["seeds_needed"] > 50


def test_without_predictions_an_accuracy_has_the_binomial_noise(tied, tmp_path):
    for path in list(tied)[::3]:
        (path / "predictions.npz").unlink()
    runs = load_runs(tmp_path)
    for metric, count in (("test_accuracy", 31), ("val_accuracy", 23)):
        table = compare(runs, metric).table
        error = sum(stats.binom.var(count, table["mean"]) / count**2 / 3) ** 0.5
        margin = table["difference_high"][1] - table["difference"][1]
        assert margin == pytest.approx(1.96 * error, rel=0.05)


def test_a_column_of_the_users_compares_and_only_counts_are_exact(tied, tmp_path):
    runs = load_runs(tmp_path).copy()
    for name in ("test_shift", "my score", "model.size", "mean"):
        table = compare(runs.assign(**{name: [1, 2, 3, 11, 12, 14]}), name).table
        assert (list(table["n"]), table["verdict"][1]) == ([3, 3], "higher")
        assert table["difference"][1] == pytest.approx(31 / 3)
    equal = [0.1, 0.2, 0.3, 0.2, 0.3, 0.4]
    for name, verdict in (("test_shift", "cannot tell"), ("parameters", "higher")):
        assert compare(runs.assign(**{name: equal}), name).table["verdict"][1] == verdict
    with pytest.raises(CifarLabError, match="holds high"):
        compare(runs.assign(shift="high"), "shift")
    with pytest.raises(CifarLabError, match="no metric"):
        compare(runs, "optimizer.lr")
