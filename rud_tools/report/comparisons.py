"""Selecting the baseline with which each group is compared."""

from rud_tools import ToolError
from rud_tools.report import labels
from rud_tools.report.groups import RunGroup, group_by_env

Pair = tuple[RunGroup, RunGroup]
# The baseline of each released script. A fork's baseline is its parent.
PARENTS = {"rud_td3": "td3", "rud_ddpg": "ddpg", "rud_td3_parallel": "rud_td3"}


def has_same_hyperparameters(group: RunGroup, other: RunGroup) -> bool:
    """Return True if the groups agree on the hyperparameters that both have."""
    return all(other.hyperparameters.get(name, value) == value for name, value in group.hyperparameters.items())


def differs_only_in_defaults(group: RunGroup, other: RunGroup) -> bool:
    """Return True if the groups differ only in defaults, which a fork may have changed on purpose."""
    return all(
        other.hyperparameters.get(name, value) == value
        or not (name in group.non_default_args or name in other.non_default_args)
        for name, value in group.hyperparameters.items()
    )


def find_parent_groups(group: RunGroup, groups: list[RunGroup]) -> list[RunGroup]:
    """Return the groups of the released parent script that have this group's hyperparameters and F."""
    name = PARENTS.get(group.algorithm) if group.released else group.parent
    candidates = [
        other
        for other in groups
        if other.released and (other.env_label, other.algorithm) == (group.env_label, name)
    ]
    candidates = [other for other in candidates if not other.is_rud or other.fixed_frames == group.fixed_frames]
    settable = [other for other in candidates if other.non_default_args.keys() <= group.hyperparameters.keys()]
    found = [other for other in settable if has_same_hyperparameters(group, other)]
    found = found or [other for other in settable if differs_only_in_defaults(group, other)]
    if group.matches_paper_config:
        found += [other for other in candidates if other.is_paper_baseline and other not in found]
    return found


def find_baselines(group: RunGroup, groups: list[RunGroup]) -> list[RunGroup]:
    """Return the groups of the same script with F = 1, and those of its parent."""
    own = [
        other
        for other in groups
        if (other.env_label, other.algorithm, other.code) == (group.env_label, group.algorithm, group.code)
    ]
    classical = [other for other in own if other.fixed_frames == 1 != group.fixed_frames]
    return [
        other for other in classical if other.hyperparameters == group.hyperparameters
    ] + find_parent_groups(group, groups)


def find_paper_baselines(group: RunGroup, algorithm: str, groups: list[RunGroup]) -> list[RunGroup]:
    """Return the groups of `algorithm` on the same environment, with the paper's configuration."""
    others = [other for other in groups if (other.algorithm, other.env_label) == (algorithm, group.env_label)]
    return [other for other in others if other.matches_paper_config and group.matches_paper_config]


def format_labels(groups: list[RunGroup]) -> str:
    return "; ".join(dict.fromkeys(group.label for group in groups))


def find_groups_by_label(label: str, groups: list[RunGroup]) -> list[RunGroup]:
    """Return the group of each environment that has this label, or the only one that has it as a prefix."""
    selected = []
    for env_label, own in group_by_env(groups).items():
        found = [
            group
            for group in own
            if any(labels.has_label_prefix(x, label) for x in (group.label, group.default_label))
        ]
        found = [
            g for g in found if any(labels.has_label_prefix(label, x) for x in (g.label, g.default_label))
        ] or found
        if len(found) > 1:
            raise ToolError(f"--baseline fits several groups on {env_label}: {format_labels(found)}.")
        selected += found
    if not selected:
        raise ToolError(f"--baseline '{label}' is none of the finished groups: {format_labels(groups)}.")
    return selected


def build_comparisons(groups: list[RunGroup], baseline_label: str | None = None) -> list[Pair]:
    if baseline_label is None:
        return [
            (method_group, other) for method_group in groups for other in find_baselines(method_group, groups)
        ]
    selected = {group.env_label: group for group in find_groups_by_label(baseline_label, groups)}
    return [
        (method_group, selected[method_group.env_label])
        for method_group in groups
        if selected.get(method_group.env_label, method_group) is not method_group
    ]
