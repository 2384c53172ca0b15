"""Labelling each run's environment, so that runs of different environments are never pooled."""

import json

import numpy as np
import pandas as pd

from rud_tools.report import labels
from rud_tools.runs import scripts
from rud_tools.runs.reader import RunRecord

FROM_TRAINING = "training episodes"
PROBE_TOLERANCE = 1e-6  # relative, as in the scripts' do_probes_differ
# Each format hashed the source in its own way, so hashes are compared only within a column.
HASH_COLUMNS = {3: "format 3 environment code", 4: "format 4 environment code", 5: "environment code"}


def build_env_labels(runs: list[RunRecord], pool_code: bool, messages: list[str]) -> list[str]:
    """Return each run's env_id, followed by whatever distinguishes it from other runs with that id."""
    args = pd.DataFrame([run.config["args"] for run in runs])
    env_keys = [args.env_id, args.env_kwargs]
    metadata = pd.DataFrame(map(get_env_metadata, runs))  # A value that was not recorded splits no group.
    for _, same_id in args.groupby(env_keys):
        metadata.loc[same_id.index, "behavior"] = cluster_probes([runs[index] for index in same_id.index])

    splits = metadata.groupby(env_keys).transform("nunique").gt(1)
    poolable_columns = splits.columns.drop("spaces")
    if pool_code:
        splits[poolable_columns] = False
    if names := sorted(name for name in poolable_columns if splits[name].any()):
        messages.append(f"Kept apart: runs that differ in {', '.join(names)}. --pool-code pools them.")

    all_kwargs = args.env_kwargs.map(json.loads)
    varying_keys = {
        env_id: labels.find_varying_keys(list(kwargs)) for env_id, kwargs in all_kwargs.groupby(args.env_id)
    }
    env_labels = []
    for index, (env_id, kwargs) in enumerate(zip(args.env_id, all_kwargs, strict=True)):
        shown = {
            key: json.dumps(kwargs[key], ensure_ascii=False) for key in varying_keys[env_id] if key in kwargs
        }
        remarks = [labels.format_args(shown)] if shown else []
        differences = metadata.loc[index, splits.loc[index]].fillna("unrecorded")
        remarks += [f"{name} {value}" for name, value in differences.items()]
        if runs[index].config["args"].get("eval_episodes") == 0:
            remarks.append(FROM_TRAINING)
        env_labels.append(f"{env_id} ({', '.join(remarks)})" if remarks else env_id)
    return env_labels


def get_env_metadata(run: RunRecord) -> dict[str, str | None]:
    """Return what determines the rewards of a run's environment, other than its id and arguments."""
    config = run.config
    metadata: dict[str, str | None] = {"behavior": None}
    for label, library in [("Gymnasium", "gymnasium"), ("MuJoCo", "mujoco")]:
        history = [*config.get("earlier_versions", []), config.get("versions", {})]
        metadata[label] = " then ".join(dict.fromkeys(str(own[library]) for own in history if own.get(library)))
    metadata["spaces"] = hash_json(config["spaces"]) if config["format"] >= 4 and "spaces" in config else None
    if config["format"] in HASH_COLUMNS:
        metadata[HASH_COLUMNS[config["format"]]] = str(config.get("environment") or "")[:8]
    return {name: value or None for name, value in metadata.items()}


def hash_json(value: object) -> str:
    return scripts.hash_text(json.dumps(value, sort_keys=True))[:8]


def cluster_probes(runs: list[RunRecord]) -> list[str | None]:
    """Name each run's cluster of equal probes. A run without a probe joins its hash's only cluster."""
    centers: list[list[float]] = []
    clusters: dict[RunRecord, str] = {}
    clusters_by_hash: dict[str | None, set[str]] = {}
    for run in runs:
        if probe := run.config.get("env_probe"):
            matches = [center for center in centers if np.allclose(center, probe, rtol=PROBE_TOLERANCE, atol=0)]
            if not matches:
                centers.append(probe)
            clusters[run] = hash_json(matches[0] if matches else probe)
            clusters_by_hash.setdefault(run.config.get("environment"), set()).add(clusters[run])

    only_clusters = {key: min(names) for key, names in clusters_by_hash.items() if len(names) == 1}
    return [clusters.get(run) or only_clusters.get(run.config.get("environment")) for run in runs]
