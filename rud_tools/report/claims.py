"""The paper's claims, each tested against the runs by a fixed rule."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rud_tools.report import paper, stats
from rud_tools.report.comparisons import find_paper_baselines
from rud_tools.report.groups import RunGroup

MARGIN = 0.05
REWARD_THRESHOLDS = {"InvertedPendulum": 950, "InvertedDoublePendulum": 9100}  # Gymnasium's reward_threshold
Q_CHANGE_FROM = 300_000
MATCHED_BASELINE = "TD3"
PAPER_BASELINE = "the paper's baseline"
RULES = """\
Each rule uses the 95% Welch interval of a difference in final scores (or in `q_std`), at a million steps.
Whatever is neither supported nor contradicted is inconclusive, as is all that rests on fewer than three seeds.

| Claim | Supported if | Contradicted if |
|---|---|---|
| beats; is lower | the interval lies on the claimed side of 0 | it lies on the other side |
| both do well | each final score's interval lies above Gymnasium's `reward_threshold` | one lies below it |
| does not beat | it reaches down to 0, and up to at most 5% of the baseline's mean | it lies above 0 |
| worst seed beats best | that is so, and the interval lies above 0 | the interval lies below 0 |
| best F | that F beats each of the other four | another beats it, at a level corrected for four tries |
| most F beat TD3 | three of the five do | TD3 beats three of the five |

With no true difference, an interval misses 0 about once in twenty. No line is corrected for the others.
Shorter runs give the difference so far and no verdict. Steadiness and the fall of `q_change` get numbers only.

Each claim against TD3 stands twice. *TD3* differs from RUD-TD3 only in F, and so shows what the blocks do.
*The paper's baseline* also has another learning rate, batch size and warm-up. The DDPG of the paper's Figure 2
is *Baselines' DDPG*, and that of its Figure 3 is *DDPG*.
"""


class Finding(NamedTuple):
    verdict: str
    evidence: str


class Claim(NamedTuple):
    env_label: str
    statement: str
    verdict: str
    evidence: str = ""
    frames: str = ""
    seeds: str = ""
    baseline: str = ""  # which TD3, in a claim against TD3


# A rule gets the group that the claim is about, its baselines, and their common length.
Rule = Callable[[RunGroup, list[RunGroup], int], Finding]


def get_verdict(supported: bool, contradicted: bool) -> str:
    return "contradicted" if contradicted else "supported" if supported else "inconclusive"


def estimate_score_difference(
    method_group: RunGroup, other: RunGroup, length: int, level: float = 0.95
) -> stats.Estimate:
    return stats.estimate_difference(
        method_group.get_final_scores(length), other.get_final_scores(length), level
    )


def check_higher_mean(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    difference = estimate_score_difference(method_group, others[0], length)
    return Finding(get_verdict(difference.low > 0, difference.high < 0), f"difference {difference}")


def check_both_solved(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    """Test both methods against Gymnasium's reward_threshold, because the paper does not define "well"."""
    scores = [stats.estimate_mean(group.get_final_scores(length)) for group in (method_group, others[0])]
    threshold = REWARD_THRESHOLDS[paper.get_env_name(method_group.env_id)]
    outcome = get_verdict(
        all(score.low > threshold for score in scores), any(score.high < threshold for score in scores)
    )
    return Finding(outcome, f"{scores[0]} and {scores[1]}, against a threshold of {threshold:,}")


def check_no_higher_mean(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    difference = estimate_score_difference(method_group, others[0], length)
    margin = MARGIN * abs(others[0].get_final_scores(length).mean())
    return Finding(get_verdict(difference.high <= margin, difference.low > 0), f"difference {difference}")


def check_min_exceeds_max(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    difference = estimate_score_difference(method_group, others[0], length)
    worst = method_group.get_final_scores(length).min()
    best = others[0].get_final_scores(length).max()
    evidence = f"worst {worst:,.0f} against best {best:,.0f}; difference {difference}"
    return Finding(get_verdict(worst > best and difference.low > 0, difference.high < 0), evidence)


def check_best_block_size(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    comparison_count = len(paper.SWEEP_FIXED_FRAMES) - 1
    differences = {
        other.fixed_frames: estimate_score_difference(method_group, other, length) for other in others
    }
    is_outperformed = any(
        estimate_score_difference(method_group, other, length, 1 - 0.05 / comparison_count).high < 0
        for other in others
    )
    evidence = "; ".join(f"minus F = {frames}: {difference}" for frames, difference in differences.items())
    return Finding(
        get_verdict(
            sum(difference.low > 0 for difference in differences.values()) == comparison_count, is_outperformed
        ),
        evidence,
    )


def check_most_block_sizes(baseline: RunGroup, sweep: list[RunGroup], length: int) -> Finding:
    differences = {
        method_group.fixed_frames: estimate_score_difference(method_group, baseline, length)
        for method_group in sweep
    }
    wins = sum(difference.low > 0 for difference in differences.values())
    losses = sum(difference.high < 0 for difference in differences.values())
    evidence = "; ".join(f"F = {frames}: {difference}" for frames, difference in differences.items())
    return Finding(
        get_verdict(wins > len(paper.SWEEP_FIXED_FRAMES) / 2, losses > len(paper.SWEEP_FIXED_FRAMES) / 2),
        evidence,
    )


def check_lower_q_std(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    above = stats.estimate_difference(
        method_group.get_final_scores(length, "q_std"), others[0].get_final_scores(length, "q_std")
    )
    if np.isnan(above.value):
        return Finding("inconclusive", "the runs hold no q_std")
    return Finding(get_verdict(above.high < 0, above.low > 0), f"difference {above}")


def compare_variability(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    def format_seed_std(group: RunGroup) -> str:
        return f"{group.get_final_scores(length).std(ddof=1):,.0f}" if len(group.runs) > 1 else "none"

    def format_eval_change(group: RunGroup) -> str:
        late = [
            run.metrics["return_mean"][(2 * run.steps >= length) & (run.steps <= length)] for run in group.runs
        ]
        moves = np.concatenate([np.abs(np.diff(returns)) for returns in late])
        return f"{moves.mean():,.0f}" if len(moves) else "none"

    return Finding(
        "no verdict",
        f"standard deviation of final scores {format_seed_std(method_group)} "
        f"against {format_seed_std(others[0])}; "
        "mean move between evaluations in the second half "
        f"{format_eval_change(method_group)} against {format_eval_change(others[0])}",
    )


def compare_q_change(method_group: RunGroup, others: list[RunGroup], length: int) -> Finding:
    if method_group.eval_interval is None or method_group.eval_interval != others[0].eval_interval:
        return Finding("no verdict", "not comparable: the evaluations are not equally far apart")

    def format_q_change(group: RunGroup) -> str:
        steps, values = group.get_curves("q_change")
        tenths = {end: (10 * steps > 9 * end) & (steps <= end) for end in (min(Q_CHANGE_FROM, length), length)}
        parts = [f"{values[:, tenth].mean():.3g} at {end:,}" for end, tenth in tenths.items() if tenth.any()]
        return " and ".join(parts) or "none"

    return Finding("no verdict", f"{format_q_change(method_group)} against {format_q_change(others[0])}")


def evaluate_claim(statement: str, rule: Rule, method_group: RunGroup, others: list[RunGroup]) -> Claim:
    involved = [method_group, *others]
    length = min(paper.TOTAL_TIMESTEPS, *(group.length for group in involved))
    outcome, evidence = rule(method_group, others, length)
    if length < paper.TOTAL_TIMESTEPS:
        outcome = "not run at full length"
    seeds = ", ".join(group.seeds for group in involved)
    return Claim(
        method_group.env_label, statement, outcome, evidence, f"{length:,}", seeds, get_td3_variant(involved)
    )


def get_td3_variant(involved: list[RunGroup]) -> str:
    for td3 in (group for group in involved if group.algorithm == "td3"):
        return PAPER_BASELINE if td3.is_paper_baseline else MATCHED_BASELINE
    return ""


def select_paper_groups(groups: list[RunGroup]) -> list[RunGroup]:
    return [group for group in groups if group.matches_paper_config and not group.is_shorter_run]


def evaluate_claims(groups: list[RunGroup]) -> Iterator[Claim]:
    """Yield a row for each claim, environment and baseline."""
    groups = select_paper_groups(groups)

    def find_baseline_sets(algorithm: str, method_group: RunGroup) -> list[list[RunGroup]]:
        return [[other] for other in find_paper_baselines(method_group, algorithm, groups)]

    def sweep(method_group: RunGroup) -> list[list[RunGroup]]:
        candidates = [
            group
            for group in groups
            if group.algorithm == "rud_td3" and group.env_label == method_group.env_label
        ]
        others = [
            group
            for group in candidates
            if group is not method_group and group.fixed_frames in paper.SWEEP_FIXED_FRAMES
        ]
        return [others] if others else []

    td3, ddpg, ppo, baselines_ddpg = (
        functools.partial(find_baseline_sets, x) for x in ("td3", "ddpg", *paper.ALGORITHMS_WITHOUT_BLOCKS)
    )
    clear_wins = ["Ant", "InvertedDoublePendulum"]
    table: list[tuple[str, list[str], str, Callable[[RunGroup], list[list[RunGroup]]], Rule]] = [
        ("RUD-TD3 beats TD3", paper.LOCOMOTION_ENVS, "rud_td3", td3, check_higher_mean),
        ("RUD-TD3 beats DDPG", paper.LOCOMOTION_ENVS, "rud_td3", ddpg, check_higher_mean),
        ("RUD-TD3 beats Baselines' DDPG", paper.LOCOMOTION_ENVS, "rud_td3", baselines_ddpg, check_higher_mean),
        ("RUD-TD3 beats PPO", paper.LOCOMOTION_ENVS, "rud_td3", ppo, check_higher_mean),
        ("RUD-TD3 is steadier than TD3", paper.LOCOMOTION_ENVS, "rud_td3", td3, compare_variability),
        ("RUD-TD3 and TD3 both do well", paper.PENDULUM_ENVS, "rud_td3", td3, check_both_solved),
        ("RUD-DDPG beats DDPG", [*clear_wins, "Hopper", "HalfCheetah"], "rud_ddpg", ddpg, check_higher_mean),
        ("RUD-DDPG does not beat DDPG", ["Walker2d"], "rud_ddpg", ddpg, check_no_higher_mean),
        ("RUD-DDPG's worst seed beats DDPG's best", clear_wins, "rud_ddpg", ddpg, check_min_exceeds_max),
        ("The best F is 2500", ["HalfCheetah", "Walker2d"], "rud_td3", sweep, check_best_block_size),
        ("The best F is 1250", ["Hopper", "Ant"], "rud_td3", sweep, check_best_block_size),
        ("Most F beat TD3", ["HalfCheetah", "Ant"], "td3", sweep, check_most_block_sizes),
        ("RUD-TD3's q_std is lower late in training", paper.Q_FIGURE_ENVS, "rud_td3", td3, check_lower_q_std),
        (
            "RUD-TD3's q_change falls less after 300,000 steps",
            paper.Q_FIGURE_ENVS,
            "rud_td3",
            td3,
            compare_q_change,
        ),
    ]
    for statement, env_labels, algorithm, find_baselines, rule in table:
        for env_label in env_labels:
            subjects = [
                g for g in groups if g.algorithm == algorithm and paper.get_env_name(g.env_id) == env_label
            ]
            lines = [
                evaluate_claim(statement, rule, method_group, others)
                for method_group in subjects
                if method_group.uses_paper_block_size
                for others in find_baselines(method_group)
            ]
            for baseline in (
                (MATCHED_BASELINE, PAPER_BASELINE) if find_baselines is td3 or algorithm == "td3" else ("",)
            ):
                if all(line.baseline != baseline for line in lines):
                    lines.append(Claim(env_label, statement, "not run", baseline=baseline))
            yield from sorted(lines, key=lambda line: line.baseline == PAPER_BASELINE)
