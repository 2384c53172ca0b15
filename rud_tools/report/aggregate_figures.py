"""The figures over environments: the aggregate metrics, and the performance profiles."""

import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats as scipy_stats

from rud_tools.report import plotting, stats, style
from rud_tools.report.aggregates import METRIC_TITLES, PROBABILITY_METRIC, Benchmark
from rud_tools.report.plotting import Colors, FigureInfo

PROFILE_THRESHOLDS = np.linspace(0, 1, 201)


def plot_aggregate_figures(
    benchmark: Benchmark, table: pd.DataFrame, out: Path, colors: Colors, plain: bool
) -> list[FigureInfo]:
    if not benchmark.groups:
        return []
    first_groups = [groups[0] for groups in benchmark.groups.values()]
    styles = plotting.assign_line_styles({"": first_groups}, colors)
    line_styles = {method: styles[groups[0]] for method, groups in benchmark.groups.items()}

    figure_infos = [
        FigureInfo("aggregates", "Aggregate metrics"),
        FigureInfo("performance_profile", "Performance profile"),
    ]
    figures = [plot_aggregates(table, line_styles), plot_profiles(benchmark, line_styles)]
    for info, figure in zip(figure_infos, figures, strict=True):
        figure.suptitle(info.title)
        caption = (
            f"Normalized final scores on {benchmark.describe_envs()}, with 95% stratified bootstrap intervals."
        )
        figure.supxlabel(textwrap.fill(caption, round(17 * figure.get_figwidth())), fontsize=7.5)
        style.save_figure(figure, out, info.name, plain)
    return figure_infos


def plot_aggregates(table: pd.DataFrame, line_styles: dict[str, dict]) -> Figure:
    metric_tables = table.groupby("metric", sort=False)
    height = 1.5 + 0.4 * metric_tables.size().max()
    figure = Figure(figsize=(1.5 + 3 * len(metric_tables), height), layout="constrained")
    for axes, (metric, rows) in zip(figure.subplots(1, len(metric_tables)), metric_tables, strict=True):
        positions = np.arange(len(rows))
        colors = [line_styles[method]["color"] for method in rows.method]
        axes.hlines(positions, rows.low, rows.high, colors=colors, linewidth=10, alpha=0.5)
        axes.scatter(rows.value, positions, color="black", marker="|", s=150, zorder=3)

        tick_labels = rows.method if metric == "iqm" else [""] * len(rows)
        if metric == PROBABILITY_METRIC:
            tick_labels = rows.method + " over " + rows.baseline
            axes.axvline(0.5, color="gray", linestyle="--", linewidth=0.8)
            axes.set_xlim(-0.02, 1.02)
        axes.set_yticks(positions, [textwrap.fill(label, 28) for label in tick_labels])
        axes.set(title=METRIC_TITLES[str(metric)], ylim=(len(rows) - 0.5, -0.5))
    return figure


def compute_profile(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the fraction of runs above each threshold, averaged over environments."""
    return np.mean([np.less.outer(PROFILE_THRESHOLDS, own).mean(axis=axis) for own in scores], axis=0)


def plot_profiles(benchmark: Benchmark, line_styles: dict[str, dict]) -> Figure:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for method, scores in benchmark.get_normalized_scores().items():
        line_style = line_styles[method]
        axes.plot(PROFILE_THRESHOLDS, compute_profile(*scores), label=textwrap.fill(method, 35), **line_style)
        if min(map(len, scores)) >= stats.MIN_SEEDS:
            result = scipy_stats.bootstrap(
                scores, compute_profile, n_resamples=1000, method="percentile", rng=0
            )
            low, high = result.confidence_interval
            axes.fill_between(PROFILE_THRESHOLDS, low, high, color=line_style["color"], alpha=0.12, linewidth=0)
    axes.set(xlabel="Normalized final score", ylabel="Fraction of runs above that score", xlim=(0, 1))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
