"""Figures with a panel for each environment, and learning curves in them."""

import collections
import math
import textwrap
from typing import Any, NamedTuple

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rud_tools.report import style
from rud_tools.report.groups import RunGroup

DASHES: list[Any] = ["-", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (2.5, 1))]
MAX_LEGEND_ENTRIES = 24
LABEL_WIDTH = 58  # characters
AXIS_LABELS = {
    "return_mean": "Evaluation return",
    "success_rate": "Share of episodes that succeed",
    "q_std": "Standard deviation of Q1",
    "clip_bias": "Mean |Q1' - Q2'| / 2",
    "q_change": "Mean |change in Q1|",
}
Colors = dict[tuple[str, str], Any]  # by algorithm and variant


class FigureInfo(NamedTuple):
    name: str
    title: str
    drawn: bool = True
    missing: tuple[str, ...] = ()


def create_figure(title: str, legends: dict[str, list[str]]) -> tuple[Figure, dict[str, Axes]]:
    """Create a panel for each environment, with space below it for its legend. Sizes are in inches.

    The layout is computed, because Matplotlib's search for one takes longer than the drawing.
    """
    columns = 2 if len(legends) == 4 else min(len(legends), 3)
    rows = math.ceil(len(legends) / columns)
    titles = {env_label: textwrap.fill(env_label, 45) for env_label in legends}
    above = 0.2 + 0.18 * max(text.count("\n") + 1 for text in titles.values())
    below = 0.85 + 0.16 * max(count_legend_lines(own) for own in legends.values())
    cell_width = max(4.3, 5.8 / columns)
    cell_height = above + 2.3 + below
    width = columns * cell_width
    height = rows * cell_height + 0.55
    figure = Figure(figsize=(width, height))
    panels = {}
    figure.suptitle(title, y=1 - 0.1 / height)
    for index, env_label in enumerate(legends):
        row, column = divmod(index, columns)
        left = column * cell_width + 0.85
        bottom = height - 0.3 - (row + 1) * cell_height + below
        panels[env_label] = figure.add_axes(
            (left / width, bottom / height, (cell_width - 1.05) / width, 2.3 / height)
        )
        panels[env_label].set_title(titles[env_label], y=1)
    return figure, panels


def count_legend_lines(texts: list[str]) -> int:
    lines = sum(len(textwrap.wrap(text, LABEL_WIDTH)) for text in texts[:MAX_LEGEND_ENTRIES])
    return lines + (len(texts) > MAX_LEGEND_ENTRIES)


def add_legend(axes: Axes) -> None:
    """Add the legend below the panel, where it cannot hide a curve."""
    lines = axes.get_lines()
    title = f"the first {MAX_LEGEND_ENTRIES} of {len(lines)}" if len(lines) > MAX_LEGEND_ENTRIES else None
    shown = lines[:MAX_LEGEND_ENTRIES]
    texts = [str(line.get_label()) for line in shown]
    axes.legend(shown, texts, title=title, loc="upper left", bbox_to_anchor=(-0.12, -0.22), handlelength=3)


def add_caption(figure: Figure, text: str) -> None:
    figure.supxlabel(text, fontsize=7.5, y=0.08 / figure.get_figheight())


def get_max_rud_step(groups: list[RunGroup]) -> float:
    return max((group.length for group in groups if group.is_rud), default=math.inf)


def plot_curves(
    title: str,
    metric: str,
    panels: dict[str, list[RunGroup]],
    smooth: int,
    colors: Colors,
    close_up: bool = False,
) -> Figure:
    legends = {
        env_label: [format_curve_label(group, metric) for group in own] for env_label, own in panels.items()
    }
    figure, all_axes = create_figure(title, legends)
    line_styles = assign_line_styles(panels, colors)
    for env_label, axes in all_axes.items():
        end = get_max_rud_step(panels[env_label]) if close_up else math.inf
        for group in panels[env_label]:
            plot_curve(axes, group, metric, smooth, line_styles[group], end)
        axes.set(xlabel="Environment steps", ylabel=AXIS_LABELS[metric], xlim=(0, None))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        add_legend(axes)
    smoothing = f"Centred moving mean of {smooth} evaluations." if smooth > 1 else "No smoothing."
    add_caption(figure, f"Line: mean over seeds. Band: one standard deviation. {smoothing}")
    return figure


def format_curve_label(group: RunGroup, metric: str) -> str:
    metadata = [f"{len(group.runs)} seed" if len(group.runs) == 1 else f"{len(group.runs)} seeds"]
    if group.failed:
        metadata.append(f"{group.failed} failed")
    if not group.finished:
        metadata.append("unfinished")
    if metric == "q_change":
        metadata.append(f"{group.eval_interval}-frame window")
    return f"{group.label} ({', '.join(metadata)})"


def assign_colors(groups: list[RunGroup]) -> Colors:
    """Assign a color to each variant. The variant nearest a method's defaults gets that method's color."""
    colors: Colors = {}
    usual = dict(style.COLORS)
    extra_colors = style.generate_extra_colors()
    for group in sorted(groups, key=lambda group: (not group.released, len(group.non_default_args))):
        if (key := (group.algorithm, group.variant)) not in colors:
            colors[key] = usual.pop(group.algorithm, None) or next(extra_colors)
    return colors


def assign_line_styles(panels: dict[str, list[RunGroup]], colors: Colors) -> dict[RunGroup, dict[str, Any]]:
    """Give each group its variant's color. Groups of one variant in a panel differ in shade and dashes."""
    shown = [group for groups in panels.values() for group in groups]
    variants = collections.defaultdict(list)
    line_styles = {}
    for group in shown:
        variants[group.algorithm, group.variant].append(group)
    for key, own in variants.items():
        kinds = {group: (group.fixed_frames or 0, group.length * group.is_shorter_run) for group in own}
        ranks = {kind: rank for rank, kind in enumerate(sorted(set(kinds.values())))}
        shades = style.generate_shades(colors[key], len(ranks), alone=len(variants) == 1)
        shares_panel = len(own) > len({group.env_label for group in own})
        for group in own:
            rank = ranks[kinds[group]] if shares_panel else 0
            color = shades[rank] if shares_panel else colors[key]
            line_styles[group] = {"color": color, "linestyle": DASHES[rank % len(DASHES)]}
    return line_styles


def plot_curve(
    axes: Axes, group: RunGroup, metric: str, smooth: int, capture_state: dict[str, Any], end: float = math.inf
) -> None:
    steps, values = group.get_curves(metric)
    seeds = pd.DataFrame(values.T).rolling(smooth, center=True, min_periods=1).mean()
    steps, seeds = steps[steps <= end], seeds[steps <= end]
    mean = seeds.mean(axis=1)
    deviation = seeds.std(axis=1)
    label = textwrap.fill(format_curve_label(group, metric), LABEL_WIDTH)
    axes.plot(steps, mean, label=label, linewidth=1.4, marker="o" if len(steps) == 1 else None, **capture_state)
    axes.fill_between(
        steps, mean - deviation, mean + deviation, color=capture_state["color"], alpha=0.1, linewidth=0
    )
