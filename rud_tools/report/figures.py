"""A study's figures: its learning curves, and its scores against each hyperparameter that varies."""

import collections
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from rud_tools.report import comparisons, labels, plotting, stats, style
from rud_tools.report.groups import RunGroup, group_by_env
from rud_tools.report.plotting import Colors, FigureInfo


class Score(NamedTuple):
    prefix: str  # of its figures' files
    name: str
    of: Callable[[RunGroup, int], np.ndarray]  # each run's score, up to a number of steps


Series = dict[str, list[RunGroup]]  # groups that differ in one setting alone, by what they have in common
CURVES = [("curves", "Learning curves", "return_mean"), ("success", "Success rate", "success_rate")]
SCORES = [
    Score("setting", "Final score", RunGroup.get_final_scores),
    Score("curve_mean", "Mean over the curve", RunGroup.get_curve_means),
]


def plot_study_figures(
    groups: list[RunGroup], out: Path, smooth: int, colors: Colors, plain: bool = False
) -> list[FigureInfo]:
    figure_infos = []
    for name, title, metric in CURVES:
        if panels := group_by_env([group for group in groups if len(group.get_curves(metric)[0])]):
            style.save_figure(plotting.plot_curves(title, metric, panels, smooth, colors), out, name, plain)
            figure_infos.append(FigureInfo(name, title))
    env_labels = group_by_env([group for group in groups if group.finished])
    for setting in sorted({name for group in groups for name in get_plotted_args(group)}):
        lines = {env_label: build_series(setting, own) for env_label, own in env_labels.items()}
        if not any(lines.values()):
            continue
        for score in SCORES:
            name = f"{score.prefix}_" + re.sub(r"\W", "_", setting, flags=re.ASCII)[:80]
            title = f"{score.name} against {setting}"
            levels = {
                env_label: get_parent_scores(setting, score, lines[env_label], own)
                for env_label, own in env_labels.items()
            }
            legends = {env_label: [*own, *levels[env_label]] for env_label, own in lines.items() if own}
            figure, all_axes = plotting.create_figure(title, legends)
            for env_label, axes in all_axes.items():
                plot_scores(axes, setting, score, lines[env_label], levels[env_label])
            plotting.add_caption(figure, "Point: mean over seeds. Bar: its 95% interval, from three seeds on.")
            style.save_figure(figure, out, name, plain)
            figure_infos.append(FigureInfo(name, title))
    return figure_infos


def get_plotted_args(group: RunGroup) -> dict[str, Any]:
    return group.hyperparameters | ({"fixed_frames": group.fixed_frames} if group.is_rud else {})


def build_series(setting: str, groups: list[RunGroup]) -> Series:
    """Return the series of groups that differ only in `setting`, and have the same length."""
    matching = collections.defaultdict(list)
    for group in groups:
        others = {name: value for name, value in get_plotted_args(group).items() if name != setting}
        if setting in get_plotted_args(group):
            length = 0 if setting == "total_timesteps" else group.length
            matching[group.algorithm, group.code, length, labels.canonicalize_value(others)].append(group)
    lines = [own for own in matching.values() if len(own) > 1]
    shown = [get_plotted_args(own[0]) | {setting: None, "code": own[0].code} for own in lines]
    named = {}
    for own, hyperparameters in zip(lines, shown, strict=True):
        candidates = [
            other for line, other in zip(lines, shown, strict=True) if line[0].algorithm == own[0].algorithm
        ]
        differing = labels.format_args(
            {name: hyperparameters.get(name, labels.MISSING) for name in labels.find_varying_keys(candidates)}
        )
        frames = f"T = {own[0].length}" if len({line[0].length for line in lines}) > 1 else ""
        text = ", ".join(filter(None, [own[0].name, differing, frames]))
        label = labels.rename_label(text, own[0].renames)
        if label == text and any(group.label != group.default_label for group in own):
            label = " / ".join(group.label for group in own)
        named[label] = own
    return named


def get_parent_scores(
    setting: str, score: Score, lines: Series, groups: list[RunGroup]
) -> dict[str, stats.Estimate]:
    """Return the parent's score for each series, if only the fork has `setting`."""
    return {
        f"{parent.label}, at {own[0].length:,} steps": stats.estimate_mean(score.of(parent, own[0].length))
        for own in lines.values()
        for parent in comparisons.find_parent_groups(own[0], groups)
        if setting not in get_plotted_args(parent) and parent.length >= own[0].length and not own[0].released
    }


def plot_scores(
    axes: Axes, setting: str, score: Score, lines: Series, levels: dict[str, stats.Estimate]
) -> None:
    """Plot the scores at equally spaced positions, because a grid's values are often unevenly spaced."""
    found = [get_plotted_args(group)[setting] for own in lines.values() for group in own]
    values = {labels.canonicalize_value(value): value for value in found}
    are_numbers = all(isinstance(value, int | float) for value in values.values())
    order = sorted(values, key=lambda key: values[key] if are_numbers else (len(key), key))
    colors = style.generate_line_colors()
    for rank, (label, own) in enumerate(lines.items()):
        positions = {
            order.index(labels.canonicalize_value(get_plotted_args(group)[setting])): group for group in own
        }
        scores = np.array(
            [stats.estimate_mean(score.of(positions[x], positions[x].length)) for x in sorted(positions)]
        )
        shift = 0.3 * (rank - (len(lines) - 1) / 2) / len(lines)  # so that no bar hides another
        xs = np.array(sorted(positions)) + shift
        color = next(colors)
        axes.plot(
            xs, scores[:, 0], "o-", color=color, linewidth=1.2, label=textwrap.fill(label, plotting.LABEL_WIDTH)
        )
        axes.vlines(xs, scores[:, 1], scores[:, 2], color=color, linewidth=1)
    for (label, level), color in zip(levels.items(), colors, strict=False):
        axes.axhline(level.value, color=color, linestyle="--", label=textwrap.fill(label, plotting.LABEL_WIDTH))
        axes.axhspan(level.low, level.high, color=color, alpha=0.1, linewidth=0)
    axes.set_xticks(range(len(order)), [textwrap.fill(labels.shorten_value(values[key]), 12) for key in order])
    axes.set(xlabel=labels.shorten_value(setting), ylabel=score.name, xlim=(-0.5, len(order) - 0.5))
    plotting.add_legend(axes)
