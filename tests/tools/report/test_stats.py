"""The statistics, against SciPy's tests and values known in closed form."""

import numpy as np
import pytest
from scipy import stats as scipy_stats

from rud_tools.report import stats
from rud_tools.report.aggregates import compute_iqm, estimate_metric

FIRST, SECOND = np.array([1.0, 2, 3, 4, 5]), np.array([0.0, 2, 10])


def test_t_interval_matches_table():
    margin = 2.776445 * np.sqrt(2.5 / 5)
    assert stats.estimate_mean(FIRST) == pytest.approx((3, 3 - margin, 3 + margin))


@pytest.mark.parametrize("level", [0.95, 0.9875])
def test_welchs_interval_equals_scipys(level):
    expected = scipy_stats.ttest_ind(FIRST, SECOND, equal_var=False).confidence_interval(level)
    assert stats.estimate_difference(FIRST, SECOND, level) == pytest.approx((-1, *expected))


def test_equal_seeds_give_interval_of_no_width():
    assert stats.estimate_difference(np.full(3, 1000.0), np.full(5, 990.0)) == (10, 10, 10)


@pytest.mark.parametrize("seeds", [1, 2])
def test_one_or_two_seeds_give_no_interval(seeds):
    few = FIRST[:seeds]
    for estimate in (
        stats.estimate_mean(few),
        stats.estimate_difference(FIRST, few),
        estimate_metric(compute_iqm, [FIRST, few]),
    ):
        assert str(estimate).endswith("(no interval)")


def test_probability_of_improvement_counts_ties_as_half():
    assert stats.compute_probability_of_improvement(FIRST, SECOND) == (5 + 3.5 + 0) / 15
    assert stats.compute_probability_of_improvement(np.ones(3), np.ones(3)) == 0.5


def test_one_seed_on_side_gives_no_probability_of_improvement():
    assert np.isnan(stats.compute_probability_of_improvement(FIRST, SECOND[:1]))


@pytest.mark.parametrize(
    ("scale", "text"), [(1000, "3,000 (1,037 to 4,963)"), (1e-5, "0.0000300 (0.0000104 to")]
)
def test_small_scores_keep_their_significant_digits(scale, text):
    assert str(stats.estimate_mean(FIRST * scale)).startswith(text)


@pytest.mark.parametrize(
    ("n", "m", "spread"), [(3, 3, 1), (3, 3, 2), (3, 3, 30), (5, 5, 1), (3, 20, 0.3), (5, 3, 0)]
)
def test_detectable_difference_is_found_four_times_in_five(n, m, spread):
    first, second = (scipy_stats.zscore(np.arange(seeds), ddof=1) for seeds in (n, m))
    rng, gap = np.random.default_rng(0), stats.compute_minimum_detectable_effect(first, spread * second)
    test = stats.run_welch_test(rng.normal(gap, 1, (n, 40_000)), rng.normal(0, spread, (m, 40_000)))
    assert (test.pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.007)
