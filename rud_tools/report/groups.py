"""Grouping the runs that differ only in their seed, and labelling the groups by their differences."""

import collections
import dataclasses
import functools
import math
from typing import Any

import numpy as np
import pandas as pd

from rud_tools.report import labels, paper
from rud_tools.report.env_labels import build_env_labels
from rud_tools.runs import provenance, releases, scripts
from rud_tools.runs.provenance import RELEASED
from rud_tools.runs.reader import RunRecord, summarize_warnings

# Runs that differ only in these are pooled, and in whatever else their script lets change as they resume.
NON_GROUPING_ARGS = {
    "seed",
    "eval_frequency",
    "eval_episodes",
    "run_dir",
    "exp_name",
    "threads",
    "cuda",
    "cuda_graphs",
}
NON_GROUPING_ARGS |= {"checkpoint_seconds", "track", "wandb_project_name", "wandb_entity", "allow_env_change"}
INIT_FROM_PREFIX = "init_from."  # begins the name of a setting of the run that --init-from named


@dataclasses.dataclass(eq=False)
class RunGroup:
    env_id: str
    env_kwargs: str
    env_label: str  # its label
    algorithm: str  # a released algorithm, or the name of a fork's script
    fixed_frames: int | None
    hyperparameters: dict[str, Any]  # the other flags that affect results
    runs: list[RunRecord]  # one for each seed: the finished ones or, if there are none, the unfinished
    variant: str = ""  # its differences from the other groups of its family
    code: str = RELEASED
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    excluded_runs: list[RunRecord] = dataclasses.field(default_factory=list)
    failed: int = 0  # seeds that ended in an error, and so are in no score
    renames: dict[str, str] = dataclasses.field(default_factory=dict)  # from --label
    is_shorter_run: bool = False  # whether a group with the same flags has longer runs

    @property
    def released(self) -> bool:
        return self.code == RELEASED

    @property
    def name(self) -> str:
        usual = paper.ALGORITHM_NAMES.get(self.algorithm, self.algorithm.upper().replace("_", "-"))
        return usual if self.released else self.algorithm

    @property
    def parent(self) -> str:
        """The ALGORITHM of the script, which a fork inherits from the script that it copied."""
        return self.runs[0].config["algorithm"]

    @property
    def family(self) -> str:
        """The algorithm without RUD. Labels show the hyperparameters that vary within a family."""
        return self.parent.removeprefix("rud_")

    @property
    def is_rud(self) -> bool:
        return "fixed_frames" in self.runs[0].config["args"]

    @property
    def uses_paper_block_size(self) -> bool:
        return not self.is_rud or self.fixed_frames == paper.get_fixed_frames(self.parent, self.env_id)

    @functools.cached_property
    def is_paper_baseline(self) -> bool:
        expected = self.defaults | paper.get_baseline_args(self.env_id)
        method_group = self.released and self.algorithm == "td3" and paper.is_paper_env(self.env_id)
        return method_group and all(value == expected.get(name) for name, value in self.hyperparameters.items())

    @functools.cached_property
    def matches_paper_config(self) -> bool:
        """Whether this is a method and an environment of the paper with its flags, at any F and length."""
        usual = self.is_paper_baseline or not self.non_default_args.keys() - {"total_timesteps"}
        is_paper_env = paper.is_paper_env(self.env_id) and self.env_kwargs == "{}" and not self.from_training
        return self.released and self.algorithm in paper.ALGORITHM_NAMES and is_paper_env and usual

    @property
    def from_training(self) -> bool:
        return self.runs[0].config["args"].get("eval_episodes") == 0

    @property
    def label(self) -> str:
        return labels.rename_label(self.default_label, self.renames)

    @property
    def default_label(self) -> str:
        frames = f"F = {self.fixed_frames}" if self.is_rud else ""
        length = f"T = {self.length}" if self.is_shorter_run else ""
        return ", ".join(filter(None, [self.name, frames, self.variant, length]))

    @property
    def seeds(self) -> str:
        counts = {"failed": self.failed, "warned": sum(bool(run.warnings) for run in self.runs)}
        remarks = ", ".join(f"{count} {argument}" for argument, count in counts.items() if count)
        return f"{len(self.runs)} ({remarks})" if remarks else str(len(self.runs))

    @property
    def finished(self) -> bool:
        return self.runs[0].finished

    @property
    def length(self) -> int:
        return min(run.length for run in self.runs)

    @functools.cached_property
    def non_default_args(self) -> dict[str, Any]:
        """The hyperparameters that differ from the script's defaults."""
        own = {
            name: value for name, value in self.hyperparameters.items() if not name.startswith(INIT_FROM_PREFIX)
        }
        return {name: value for name, value in own.items() if value != self.defaults.get(name, labels.MISSING)}

    @property
    def non_default_summary(self) -> str:
        return labels.format_args(self.non_default_args)

    @functools.cached_property
    def eval_interval(self) -> int | None:
        """The steps over which q_change is measured, or None if the runs do not agree on it."""
        windows = {get_eval_interval(run) for run in self.runs}
        return windows.pop() if len(windows) == 1 else None

    def get_final_scores(self, length: int, metric: str = "return_mean") -> np.ndarray:
        return np.array([run.compute_final_mean(metric, length) for run in self.runs])

    def get_curve_means(self, length: int) -> np.ndarray:
        return np.array([run.compute_curve_mean(length) for run in self.runs])

    def get_curves(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which every run has a value, and the values, with a row for each run."""
        steps = np.unique(np.concatenate([run.steps for run in self.runs]))
        if metric == "q_change":
            steps = steps[1:][np.diff(steps) == self.eval_interval]
        values = np.array([run.interpolate_metric(metric, steps) for run in self.runs])
        known = ~np.isnan(values).any(axis=0)
        return steps[known], values[:, known]


def get_eval_interval(run: RunRecord) -> int | None:
    differences = collections.Counter(np.diff(run.steps).tolist())
    return differences.most_common(1)[0][0] if differences else None


def group_runs(runs: list[RunRecord], pool_code: bool = False) -> tuple[list[RunGroup], list[str]]:
    """Return the groups in display order, and a message for each run that is excluded or has warnings."""
    if not runs:
        return [], []
    messages: list[str] = []
    runs = [truncate_to_last_finished(run, messages) for run in runs]
    for run in runs:
        if run.warnings:
            messages.append(f"Warning from {run.run_dir}: {summarize_warnings(run.warnings)}")

    table = pd.DataFrame(identify_code(runs, pool_code, messages), columns=["algorithm", "code"])
    table["run"] = runs
    table["env_label"] = build_env_labels(runs, pool_code, messages)
    groups = []
    for (algorithm, code_id), same_code in table.groupby(["algorithm", "code"], sort=False):
        defaults = merge_defaults(list(same_code.run), algorithm, code_id)
        keys = same_code.run.apply(get_hyperparameters, defaults=defaults).map(labels.canonicalize_value)
        for (env_label, _), rows in same_code.groupby(["env_label", keys], sort=False):
            group = build_group(list(rows.run), env_label, algorithm, code_id, defaults)
            messages += deduplicate_seeds(group)
            groups += split_by_timesteps(group)
    if groups:
        label_variants(groups)
    return sorted(groups, key=get_display_order), messages


def merge_defaults(runs: list[RunRecord], algorithm: str, code_id: str) -> dict[str, Any]:
    """Return the defaults of one code. Older runs lack newer flags, and format 1 recorded no defaults."""
    defaults = scripts.extract_default_args(scripts.get_script_path(algorithm)) if code_id == RELEASED else {}
    for run in reversed(runs):
        defaults |= run.config.get("defaults", {})
    return defaults


def build_group(
    runs: list[RunRecord], env_label: str, algorithm: str, code_id: str, defaults: dict[str, Any]
) -> RunGroup:
    hyperparameters = get_hyperparameters(runs[0], defaults)
    has_blocks = runs[0].config["algorithm"] not in paper.ALGORITHMS_WITHOUT_BLOCKS
    return RunGroup(
        env_id=hyperparameters.pop("env_id"),
        env_kwargs=hyperparameters.pop("env_kwargs"),
        fixed_frames=hyperparameters.pop("fixed_frames", 1 if has_blocks else None),
        hyperparameters=hyperparameters,
        env_label=env_label,
        algorithm=algorithm,
        code=code_id,
        defaults=defaults,
        runs=runs,
    )


def get_display_order(group: RunGroup) -> tuple:
    released_names = list(releases.RELEASE_HASHES)
    rank = released_names.index(group.algorithm) if group.algorithm in released_names else len(released_names)
    return group.env_label, rank, group.algorithm, group.variant, group.fixed_frames or 0


def get_hyperparameters(run: RunRecord, defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that affect a run's results. A flag that it did not record has its default."""
    config = run.config
    # PPO's total_timesteps is a hyperparameter, because its learning rate depends on it.
    free = config.get("may_change", [] if config["algorithm"] == "ppo" else ["total_timesteps"])
    given = defaults | config["args"]
    hyperparameters = {name: given[name] for name in sorted(given.keys() - NON_GROUPING_ARGS - set(free))}
    # Up to format 3, --bf16 rounded between the hidden layers on any processor. Now it only permits rounding.
    old_until = run.length if config["format"] < 4 else (config.get("migrated") or {}).get("step", 0)
    if hyperparameters.get("bf16") is True and old_until:
        hyperparameters["bf16"] = "old" if old_until >= run.length else f"old until step {old_until}"
    if config.get("env_changed_at"):  # The earlier part of its curve is from another environment.
        hyperparameters["env_changed_at"] = config["env_changed_at"]
    return hyperparameters | get_init_from_args(config.get("source"))


def get_init_from_args(source: dict[str, Any] | None) -> dict[str, Any]:
    """Describe the source of --init-from by its hyperparameters, and not by its path or its seed."""
    if not source:
        return {}
    own = {
        name: value
        for name, value in source["args"].items()
        if name not in [*NON_GROUPING_ARGS, "total_timesteps"]
    }
    own |= get_init_from_args(source["source"])
    name = f"{scripts.parse_script_name(source['script'])} at {source['step']:,} steps"
    return {"init_from": name} | {INIT_FROM_PREFIX + name: value for name, value in own.items()}


def truncate_to_last_finished(run: RunRecord, messages: list[str]) -> RunRecord:
    """If a run has an unfinished extension, return the run as it was when it last finished."""
    length = run.config.get("finished_at", 0)
    if run.finished or not 0 < length <= run.length:
        return run
    reason = f" It failed: {run.error_message}" if run.error_message else ""
    messages.append(
        f"Counted at {length:,} steps, because its extension has not finished: {run.run_dir}.{reason}"
    )
    config = run.config | {"args": run.config["args"] | {"total_timesteps": length}}
    kept = run.steps <= length
    metrics = {name: row[kept] for name, row in run.metrics.items()}
    return RunRecord(run.run_dir, config, run.steps[kept], metrics, warnings=run.warnings)


def identify_code(runs: list[RunRecord], pool_code: bool, messages: list[str]) -> list[tuple[str, str]]:
    """Return a name and a code id for each run. A code id has one name, whatever its files were called."""
    names: dict[tuple[str, str], str] = {}
    code_keys = []
    for run in runs:
        algorithm = run.config["algorithm"]
        code_id = provenance.get_run_code_id(run.run_dir, run.config, run.length if run.finished else math.inf)
        name = algorithm if code_id == RELEASED else provenance.get_script_name(run.config)
        if run.config.get("overrides"):
            name = str(run.config["args"]["exp_name"]).removesuffix("_continuous")
        code_keys.append((names.setdefault((algorithm, code_id), name), code_id))
    if not pool_code:
        return code_keys
    pooled = {}
    for name in dict(code_keys):
        codes = sorted({code_id for other, code_id in code_keys if other == name})
        pooled[name] = RELEASED if RELEASED in codes else " and ".join(codes)
        if len(codes) > 1:
            messages.append(f"Pooled by --pool-code: runs of {name} with the codes {', '.join(codes)}.")
    return [(name, pooled[name]) for name, _ in code_keys]


def deduplicate_seeds(group: RunGroup) -> list[str]:
    """Keep one run of each seed: a finished one if there is one, and the longest of those."""
    messages = []
    seeds: dict[int, RunRecord] = {}
    for run in sorted(group.runs, key=lambda run: (not run.finished, -run.length)):
        seed = run.config["args"]["seed"]
        planned = run.config["args"]["total_timesteps"]
        if run.finished and np.isnan(run.compute_final_mean("return_mean", run.length)):
            messages.append(
                f"Left out: {run.run_dir} has no return in its last tenth, in which no episode ended."
            )
            continue
        if not run.finished:
            state = "Failed" if run.error_message else "Unfinished"
            location = f"{run.run_dir}, at {run.length:,} of {planned:,} steps"
            messages.append(f"{state}, so in no score: {location}. {run.error_message}".strip())
        if seeds.setdefault(seed, run) is not run:
            messages.append(f"Counted once: {run.run_dir} repeats seed {seed} of {seeds[seed].run_dir}.")
    selected = [seeds[seed] for seed in sorted(seeds)]
    counted = [run for run in selected if run.finished] or selected
    group.excluded_runs = [run for run in group.runs if run not in counted]
    group.runs = counted
    group.failed = sum(bool(run.error_message) and not run.finished for run in selected)
    return messages


def split_by_timesteps(group: RunGroup) -> list[RunGroup]:
    """Split finished runs by their length, so that a short run cannot truncate the others' curves."""
    lengths = collections.defaultdict(list)
    for run in group.runs:
        lengths[run.length if run.finished else 0].append(run)
    longest, *shorter = sorted(lengths, reverse=True) or [0]
    trials = [
        dataclasses.replace(group, runs=lengths[n], excluded_runs=[], failed=0, is_shorter_run=True)
        for n in shorter
    ]
    return [dataclasses.replace(group, runs=lengths[longest]), *trials] if group.runs else []


def label_variants(groups: list[RunGroup]) -> None:
    """Label each group by the hyperparameters that vary in its family, or that some runs of its script lack."""
    table = pd.DataFrame(
        [{k: labels.canonicalize_value(x) for k, x in group.hyperparameters.items()} for group in groups]
    )
    candidates = pd.DataFrame([(g.family, g.algorithm, g.code, g.is_paper_baseline) for g in groups])
    family, algorithm, code_id, is_baseline = (candidates[column] for column in candidates)
    varies = table.mask(is_baseline, axis=0).groupby(family).transform("nunique") > 1
    missing = table.isna().groupby([algorithm, code_id]).transform("any")
    has_other_versions = code_id.groupby(algorithm).transform("nunique") > 1
    for index, group in enumerate(groups):
        differing = {}
        for name, value in group.hyperparameters.items():
            is_off = (value is False or value is None) and group.defaults.get(name, True) is value
            if (missing[name][index] and not name.startswith(INIT_FROM_PREFIX)) or (
                varies[name][index] and not is_off
            ):
                differing[name] = value
        parts = ["the paper's baseline" if group.is_paper_baseline else labels.format_args(differing)]
        if not group.released and (has_other_versions[index] or group.algorithm in releases.RELEASE_HASHES):
            parts.insert(0, f"code {group.code}")
        group.variant = ", ".join(filter(None, parts))


def group_by_env(groups: list[RunGroup]) -> dict[str, list[RunGroup]]:
    env_labels = collections.defaultdict(list)
    for group in groups:
        env_labels[group.env_label].append(group)
    return dict(env_labels)


def select_main_groups(groups: list[RunGroup]) -> list[RunGroup]:
    """Where the paper's F was run, omit the other values of F except the baseline F = 1."""
    covered = {
        (group.env_label, group.algorithm, group.variant) for group in groups if group.uses_paper_block_size
    }
    return [
        g
        for g in groups
        if g.uses_paper_block_size
        or g.fixed_frames == 1
        or (g.env_label, g.algorithm, g.variant) not in covered
    ]
