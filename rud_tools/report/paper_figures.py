"""The paper's five figures, from the groups that have its configuration."""

from pathlib import Path
from typing import NamedTuple

from rud_tools.report import paper, plotting, style
from rud_tools.report.groups import RunGroup, group_by_env, select_main_groups
from rud_tools.report.plotting import Colors, FigureInfo


class FigureSpec(NamedTuple):
    name: str
    title: str
    metric: str
    algorithms: list[str]
    env_names: list[str]  # those that the paper shows
    sweep: bool = False
    close_up: bool = False  # each panel ends where RUD does


TD3_ALGORITHMS = ["rud_td3", "td3"]
PAPER_ENVS = paper.LOCOMOTION_ENVS + paper.PENDULUM_ENVS
FIGURE_2 = [*TD3_ALGORITHMS, "ddpg", "baselines_ddpg", "ppo"]
FIGURE_SPECS = [
    FigureSpec("figure1", "Figure 1: the spread of Q", "q_std", TD3_ALGORITHMS, paper.Q_FIGURE_ENVS),
    FigureSpec(
        "figure1_clip_bias",
        "Beside Figure 1: what the minimum subtracts",
        "clip_bias",
        TD3_ALGORITHMS,
        paper.Q_FIGURE_ENVS,
    ),
    FigureSpec("figure2", "Figure 2: RUD-TD3 and the baselines", "return_mean", FIGURE_2, PAPER_ENVS),
    FigureSpec("figure3", "Figure 3: RUD on DDPG", "return_mean", ["rud_ddpg", "ddpg"], PAPER_ENVS[:5]),
    FigureSpec(
        "figure4",
        "Figure 4: the block length F",
        "return_mean",
        TD3_ALGORITHMS,
        paper.LOCOMOTION_ENVS,
        sweep=True,
    ),
    FigureSpec("figure5", "Figure 5: the change in Q", "q_change", TD3_ALGORITHMS, paper.Q_FIGURE_ENVS),
]
# A million steps of a baseline would squeeze shorter runs of RUD into a corner of Figure 2.
CLOSE_UP = FIGURE_SPECS[2]._replace(
    name="figure2_close_up", title="Figure 2, as far as RUD-TD3 has run", env_names=[], close_up=True
)


def plot_paper_figures(
    groups: list[RunGroup], out: Path, smooth: int, colors: Colors, plain: bool = False
) -> list[FigureInfo]:
    groups = [group for group in groups if group.matches_paper_config]
    figure_infos = []
    for plan in [*FIGURE_SPECS, CLOSE_UP] if groups else []:
        selected = [
            group
            for group in (groups if plan.sweep else select_main_groups(groups))
            if group.algorithm in plan.algorithms
        ]
        shown = [group for group in selected if len(group.get_curves(plan.metric)[0])]
        missing = find_missing_groups(plan, selected)
        reason = "equal windows of q_change" if plan.metric == "q_change" else f"values of {plan.metric}"
        missing += [
            f"{group.env_label}: {group.label} has no {reason}" for group in selected if group not in shown
        ]
        panels = group_by_env(shown)
        if plan.sweep:
            panels = {
                env_label: own
                for env_label, own in panels.items()
                if len({g.fixed_frames for g in own if g.is_rud}) > 1
            }
        if plan.close_up and not any(
            g.length > plotting.get_max_rud_step(own) for own in panels.values() for g in own
        ):
            continue
        if panels:
            figure = plotting.plot_curves(plan.title, plan.metric, panels, smooth, colors, plan.close_up)
            style.save_figure(figure, out, plan.name, plain)
        figure_infos.append(FigureInfo(plan.name, plan.title, bool(panels), tuple(missing)))
    return figure_infos


def find_missing_groups(plan: FigureSpec, groups: list[RunGroup]) -> list[str]:
    missing = []
    for env_label in plan.env_names:
        own = [group for group in groups if paper.get_env_name(group.env_id) == env_label]
        absent = [
            paper.ALGORITHM_NAMES[name] for name in plan.algorithms if all(g.algorithm != name for g in own)
        ]
        if plan.sweep and "RUD-TD3" not in absent:
            absent += [
                f"F = {frames}"
                for frames in paper.SWEEP_FIXED_FRAMES
                if all(g.fixed_frames != frames for g in own)
            ]
        if absent:
            missing.append(f"{env_label}: {', '.join(absent)}")
    return missing
