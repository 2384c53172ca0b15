"""Scores and comparisons, as the tables of report.md."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from rud_tools.report import stats
from rud_tools.report.aggregates import METRIC_TITLES, PROBABILITY_METRIC
from rud_tools.report.comparisons import Pair
from rud_tools.report.groups import RunGroup
from rud_tools.report.methods import group_by_method

Rows = list[dict[str, str]]


class Comparison(NamedTuple):
    length: int
    final: stats.Estimate
    detectable: float
    curve: stats.Estimate
    probability: float


def build_score_table(groups: list[RunGroup]) -> Rows:
    successes = [group.get_final_scores(group.length, "success_rate") for group in groups]
    reported = any(np.isfinite(rates).any() for rates in successes)
    return [
        {
            "Environment": group.env_label,
            "Method": group.label,
            "Seeds": group.seeds,
            "Steps": f"{group.length:,}",
            "Final score (95% interval)": str(stats.estimate_mean(group.get_final_scores(group.length))),
            "Mean over the curve": str(stats.estimate_mean(group.get_curve_means(group.length))),
            **({"Success rate": format_success_rate(rates)} if reported else {}),
            "Hyperparameters": group.non_default_summary or "defaults",
        }
        for group, rates in zip(groups, successes, strict=True)
    ]


def format_success_rate(rates: np.ndarray) -> str:
    known = rates[~np.isnan(rates)]
    partly = f" (only {len(known)} of the seeds report it)" * (len(known) < len(rates))
    return f"{known.mean():.2f}{partly}" if len(known) else ""


def get_final_scores(method_group: RunGroup, baseline: RunGroup) -> tuple[int, np.ndarray, np.ndarray]:
    length = min(method_group.length, baseline.length)
    return length, method_group.get_final_scores(length), baseline.get_final_scores(length)


def compare_groups(method_group: RunGroup, baseline: RunGroup) -> Comparison:
    length, first, second = get_final_scores(method_group, baseline)
    curve = stats.estimate_difference(method_group.get_curve_means(length), baseline.get_curve_means(length))
    probability = stats.compute_probability_of_improvement(first, second)
    return Comparison(
        length,
        stats.estimate_difference(first, second),
        stats.compute_minimum_detectable_effect(first, second),
        curve,
        probability,
    )


def build_comparison_table(pairs: list[Pair]) -> Rows:
    rows = []
    for method_group, baseline in pairs:
        found = compare_groups(method_group, baseline)
        rows.append(
            {
                "Environment": method_group.env_label,
                "Method": method_group.label,
                "Baseline": baseline.label,
                "Seeds": f"{method_group.seeds}, {baseline.seeds}",
                "Steps": f"{found.length:,}",
                "Difference (95% interval)": str(found.final),
                "Detectable": stats.format_number(found.detectable),
                "Difference over the curve": str(found.curve),
                "Probability of improvement": "none"
                if np.isnan(found.probability)
                else f"{found.probability:.2f}",
            }
        )
    return rows


def format_aggregate_rows(table: pd.DataFrame) -> Rows:
    rows = []
    for method, method_rows in table.groupby("method", sort=False):
        row = {"Method": str(method)}
        probabilities = []
        for entry in method_rows.to_dict("records"):
            estimate = stats.Estimate(entry["value"], entry["low"], entry["high"])
            if entry["metric"] == PROBABILITY_METRIC:
                probabilities.append(f"{estimate} over {entry['baseline']}")
            else:
                row[METRIC_TITLES[entry["metric"]]] = str(estimate)
        rows.append(row | {METRIC_TITLES[PROBABILITY_METRIC]: "; ".join(probabilities)})
    return rows


def build_benchmark_table(groups: list[RunGroup]) -> list[list[str]]:
    """Return a header, and a row for each environment and length with each method's final score."""
    methods = group_by_method(groups)
    rows = [["Environment", "Steps", *methods]]
    for env_label, length in dict.fromkeys((group.env_label, group.length) for group in groups):
        row = [env_label, f"{length:,}"]
        for method_groups in methods.values():
            matches = [
                group for group in method_groups if (group.env_label, group.length) == (env_label, length)
            ]
            row.append("; ".join(map(format_mean_std, matches)))
        rows.append(row)
    return rows


def format_mean_std(group: RunGroup) -> str:
    """Format the mean and the sample standard deviation of the final scores, and the number of seeds."""
    final_scores = group.get_final_scores(group.length)
    numbers = [final_scores.mean(), final_scores.std(ddof=1)] if len(final_scores) > 1 else [final_scores[0]]
    magnitude = max(map(abs, numbers))
    return " ± ".join(stats.format_number(number, magnitude) for number in numbers) + f" (n = {group.seeds})"
