"""Matching the groups of one method across environments."""

import collections

from rud_tools.report import labels, paper
from rud_tools.report.groups import RunGroup


def group_by_method(groups: list[RunGroup]) -> dict[str, list[RunGroup]]:
    """Return the groups of each method, by its label without any length.

    The paper's F depends on the environment. If the groups that have it span several values, they are one
    method too, and a value of F that adds no other group is omitted.
    """
    groups_by_label = collections.defaultdict(list)
    paper_groups_by_label = collections.defaultdict(list)
    for group in groups:
        groups_by_label[group.label.removesuffix(f", T = {group.length}")].append(group)
        if group.is_rud and group.uses_paper_block_size and paper.is_paper_env(group.env_id):
            paper_groups_by_label[format_paper_label(group)].append(group)

    methods = {
        label: paper_groups
        for label, paper_groups in paper_groups_by_label.items()
        if len({group.fixed_frames for group in paper_groups}) > 1
    }
    merged_groups = {group for paper_groups in methods.values() for group in paper_groups}
    for label, method_groups in groups_by_label.items():
        if not merged_groups.issuperset(method_groups):
            methods[label] = method_groups
    return methods


def format_paper_label(group: RunGroup) -> str:
    label = ", ".join(filter(None, [group.name, "the paper's F", group.variant]))
    renamed_label = labels.rename_label(label, group.renames)
    is_renamed_whole = renamed_label == label and group.label != group.default_label
    return group.label if is_renamed_whole else renamed_label
