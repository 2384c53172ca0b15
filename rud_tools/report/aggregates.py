"""Aggregate metrics over environments, after Agarwal et al. (arXiv 2108.13264)."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats as scipy_stats

from rud_tools.report import stats
from rud_tools.report.comparisons import Pair
from rud_tools.report.groups import RunGroup
from rud_tools.report.methods import group_by_method

RESAMPLE_COUNT = 5000
PROBABILITY_METRIC = "probability_of_improvement"
METRIC_TITLES = {
    "iqm": "Interquartile mean",
    "mean": "Mean",
    "median": "Median",
    PROBABILITY_METRIC: "Probability of improvement",
}
COLUMNS = ["method", "metric", "baseline", "value", "low", "high", "environments", "runs"]


# Each metric takes one array of scores for each environment, with the runs along the last axis.


def compute_iqm(*scores: np.ndarray) -> np.ndarray:
    return scipy_stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def compute_mean(*scores: np.ndarray) -> np.ndarray:
    return np.mean([env_scores.mean(axis=-1) for env_scores in scores], axis=0)


def compute_median(*scores: np.ndarray) -> np.ndarray:
    return np.median([env_scores.mean(axis=-1) for env_scores in scores], axis=0)


def compute_improvement_probability(*scores: np.ndarray) -> np.ndarray:
    """`scores` alternates between the method and its baseline. A tie counts as half."""
    probabilities = []
    for method_scores, baseline_scores in zip(scores[::2], scores[1::2], strict=True):
        signs = np.sign(method_scores[..., :, None] - baseline_scores[..., None, :])
        probabilities.append((signs.mean(axis=(-2, -1)) + 1) / 2)
    return np.mean(probabilities, axis=0)


METRICS = {"iqm": compute_iqm, "mean": compute_mean, "median": compute_median}


def estimate_metric(metric: Callable[..., np.ndarray], scores: list[np.ndarray]) -> stats.Estimate:
    """Return a metric with its 95% stratified bootstrap interval, which resamples runs within each array."""
    value = float(metric(*scores))
    if min(map(len, scores)) < stats.MIN_SEEDS:
        return stats.Estimate(value)
    result = scipy_stats.bootstrap(
        scores, lambda *samples, axis: metric(*samples), n_resamples=RESAMPLE_COUNT, method="percentile", rng=0
    )
    return stats.Estimate(value, *result.confidence_interval)


def normalize_scores(scores: list[np.ndarray]) -> list[np.ndarray]:
    """Scale all methods' scores on one environment: 1 is the best run, and 0 is zero or the worst run below."""
    minimum = min(0, *(method_scores.min() for method_scores in scores))
    maximum = max(method_scores.max() for method_scores in scores)
    return [(method_scores - minimum) / (maximum - minimum or 1) for method_scores in scores]


@dataclasses.dataclass
class Benchmark:
    """The methods and the environments that are aggregated. It is empty unless two environments qualify."""

    groups: dict[str, list[RunGroup]]  # for each method, a group for each environment
    exclusions: list[str]  # what was left out, and why

    def describe_envs(self) -> str:
        first_method = next(iter(self.groups.values()))
        return ", ".join(f"{group.env_label} at {group.length:,} steps" for group in first_method)

    def get_normalized_scores(self) -> dict[str, list[np.ndarray]]:
        by_env = [
            normalize_scores([group.get_final_scores(group.length) for group in env_groups])
            for env_groups in zip(*self.groups.values(), strict=True)
        ]
        return {
            method: [env_scores[index] for env_scores in by_env] for index, method in enumerate(self.groups)
        }


def select_benchmark(finished_groups: list[RunGroup]) -> Benchmark:
    """Select the methods that have several environments, and the environments that all have at one length."""
    groups = [group for group in finished_groups if not group.is_shorter_run and not group.from_training]
    methods = {
        label: {group.env_label: group for group in own} for label, own in group_by_method(groups).items()
    }
    exclusions = [f"{label} has only {min(by_env)}" for label, by_env in methods.items() if len(by_env) == 1]
    methods = {label: by_env for label, by_env in methods.items() if len(by_env) > 1}
    if not methods:
        return Benchmark({}, [])

    env_labels = []
    for env_label in dict.fromkeys(group.env_label for group in groups):
        missing_methods = [label for label, by_env in methods.items() if env_label not in by_env]
        lengths = sorted({by_env[env_label].length for by_env in methods.values() if env_label in by_env})
        if missing_methods:
            exclusions.append(f"{env_label} has no finished run of {' or '.join(missing_methods)}")
        elif len(lengths) > 1:
            exclusions.append(
                f"{env_label} has runs of {' and '.join(f'{steps:,}' for steps in lengths)} steps"
            )
        else:
            env_labels.append(env_label)
    if len(env_labels) < 2:
        return Benchmark({}, exclusions)
    return Benchmark(
        {label: [by_env[env] for env in env_labels] for label, by_env in methods.items()}, exclusions
    )


def build_aggregate_table(benchmark: Benchmark, comparisons: list[Pair]) -> pd.DataFrame:
    """Return a row for each method and metric. A baseline counts if it is the method's on every environment."""
    scores = benchmark.get_normalized_scores()
    rows = []
    for method, groups in benchmark.groups.items():
        counts = [len(groups), sum(len(group.runs) for group in groups)]
        for name, metric in METRICS.items():
            rows.append([method, name, "", *estimate_metric(metric, scores[method]), *counts])
        for baseline, baseline_groups in benchmark.groups.items():
            if set(zip(groups, baseline_groups, strict=True)) <= set(comparisons):
                alternating = [
                    own for pair in zip(scores[method], scores[baseline], strict=True) for own in pair
                ]
                estimate = estimate_metric(compute_improvement_probability, alternating)
                rows.append([method, PROBABILITY_METRIC, baseline, *estimate, *counts])
    return pd.DataFrame(rows, columns=COLUMNS)
