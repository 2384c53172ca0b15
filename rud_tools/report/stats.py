"""Statistics over seeds."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, stats

MIN_SEEDS = 3  # for an interval
QUANTILE_COUNT = 200


class Estimate(NamedTuple):
    """A value and its interval. Without one, low and high are NaN, so every comparison with them is false."""

    value: float
    low: float = np.nan
    high: float = np.nan

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "none"
        value, low, high = (format_number(number, float(np.nanmax(np.abs(self)))) for number in self)
        return f"{value} (no interval)" if np.isnan(self.low) else f"{value} ({low} to {high})"


def format_number(number: float, size: float | None = None) -> str:
    """Format `number` with the decimals that give a number of magnitude `size` three significant digits."""
    size = abs(number) if size is None else size
    if math.isnan(size):
        return "none"
    digits = max(2 - math.floor(math.log10(size)), 0) if size else 0
    return f"{number:z,.{digits}f}" if digits < 10 else f"{number:z.2e}"


def estimate_mean(scores: np.ndarray) -> Estimate:
    """Return the mean, with its 95% t interval."""
    value = scores.mean()
    if len(scores) < MIN_SEEDS:
        return Estimate(value)
    if not np.ptp(scores):
        return Estimate(value, value, value)
    with warnings.catch_warnings(action="ignore"):  # about scores that are nearly equal
        return Estimate(value, *stats.t.interval(0.95, len(scores) - 1, value, stats.sem(scores)))


def run_welch_test(first: np.ndarray, second: np.ndarray) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about a side whose scores are all equal
        return stats.ttest_ind(first, second, equal_var=False)


def estimate_difference(first: np.ndarray, second: np.ndarray, level: float = 0.95) -> Estimate:
    """Return the difference of the means, with Welch's interval."""
    difference = first.mean() - second.mean()
    if min(len(first), len(second)) < MIN_SEEDS:
        return Estimate(difference)
    if not (np.ptp(first) or np.ptp(second)):
        return Estimate(difference, difference, difference)
    return Estimate(difference, *run_welch_test(first, second).confidence_interval(level))


def compute_minimum_detectable_effect(first: np.ndarray, second: np.ndarray) -> float:
    """Return the smallest true difference that Welch's test would detect with a power of 0.8."""
    if min(len(first), len(second)) < MIN_SEEDS or np.isnan([*first, *second]).any():
        return math.nan
    n = len(first)
    m = len(second)
    a, b = (x.var(ddof=1) / len(x) for x in (first, second))
    if not a + b:
        return 0.0
    # Welch's test takes its degrees of freedom from the ratio of the sample variances, which follows an F
    # distribution. Given that ratio, its statistic is a multiple of a noncentral t.
    ratio = stats.f.ppf((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT, n - 1, m - 1)
    freedom = (a * ratio + b) ** 2 / ((a * ratio) ** 2 / (n - 1) + b**2 / (m - 1))
    multiple = np.sqrt((a * ratio + b) / (a + b) * (n + m - 2) / ((n - 1) * ratio + m - 1))
    threshold = stats.t.ppf(0.975, freedom) * multiple
    shift = optimize.brentq(lambda x: stats.nct.sf(threshold, n + m - 2, x).mean() - 0.8, 2, 8, xtol=1e-4)
    return shift * math.sqrt(a + b)


def compute_probability_of_improvement(first: np.ndarray, second: np.ndarray) -> float:
    """Return P(first > second) over pairs of runs, with ties as half. It needs two seeds on each side."""
    if min(len(first), len(second)) < 2:
        return math.nan
    return float(stats.mannwhitneyu(first, second, method="asymptotic").statistic) / (len(first) * len(second))
