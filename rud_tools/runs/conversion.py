"""Converting one run for the current script, and checking that the script can resume the result."""

import contextlib
import copy
import io
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from rud_tools.runs import formats, provenance, scripts
from rud_tools.runs.files import load_tensors, write_atomic
from rud_tools.runs.reader import FORMAT_VERSION, read_evaluations

UNKNOWN_PROBE = [0, 0.0, 0.0]  # differs from every real probe, which has at least one episode


class DryRunResult(NamedTuple):
    env_config: dict[str, Any]  # the entries of config.json that describe the environment as it is now
    replay_differs: bool
    monitor: Any  # after the replay; None for the parallel script


def convert_run(
    script: ModuleType, run_dir: Path, old_config: dict[str, Any], old: dict[str, Any], is_confirmed: bool
) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Return the new config.json, the new state, and whether the environment's behavior has changed."""
    args = scripts.rebuild_args(script, old_config["args"])  # A new flag gets its default.
    state = convert_state(script, args, run_dir, old) | {"source_code": script.SCRIPT_SOURCE}

    current_config = script.build_run_config(args)
    config = current_config | {"script": f"{provenance.get_script_name(old_config)}_continuous.py"} | old_config
    for key in ("format", "args", "defaults", "may_change", "script_hash", "overrides"):
        config[key] = current_config[key]
    config.pop("code", None)
    config["migrated"] = (
        old["migrated"] if old["format"] >= 4 else {"format": old["format"], "step": old["step"]}
    )
    config.setdefault("route", "default")
    config.setdefault("device", "cpu")

    has_source_changed = False
    if old.get("environment"):
        with contextlib.chdir("."), script.make_env(args) as env:
            has_source_changed = formats.hash_env(env, args.env_id, old["format"]) not in (
                None,
                old["environment"],
            )
    if has_source_changed and not is_confirmed:
        raise script.RunError("the environment's source has changed. Undo that, or pass --script.")

    should_probe = old["env_probe"] if old["format"] == FORMAT_VERSION else args.eval_episodes
    result = dry_run_resume(script, state | config | {"args": config["args"] | old["args"]}, should_probe)
    # Formats 1 and 2 did not record the episode's end and return.
    if old["format"] < 3 and state["env"]["episode_count"]:
        state["env"]["needs_reset"] = result.monitor.episode_done
        state["env"]["episode_return"] = result.monitor.episode_stats["return"]

    # A run from before format 5 has no probe, so the replay of its last episode stands in for one.
    if old["format"] == FORMAT_VERSION:
        has_behavior_changed = script.do_probes_differ(old["env_probe"], result.env_config["env_probe"])
    else:
        has_behavior_changed = has_source_changed and result.replay_differs
    config |= result.env_config
    if has_behavior_changed:  # The run keeps its old identity, so that the script rejects it too.
        config["environment"] = old["environment"]
        config["env_sources"] = old.get("env_sources", {old["environment"]: "an earlier version"})
        config["env_probe"] = old.get("env_probe", UNKNOWN_PROBE)
    return config, state, has_behavior_changed


def convert_state(script: ModuleType, args: Any, run_dir: Path, old: dict[str, Any]) -> dict[str, Any]:
    if old["format"] == FORMAT_VERSION:
        return dict(old)
    episode = old["episode"] if old["format"] < 3 else old["episodes"].get("workers", [old["episodes"]])[0]
    agent = script.Agent(args, len(episode["obs"]), episode["actions"].shape[1], torch.device("cpu"))
    state = old
    if old["format"] < 3:
        state = formats.convert_v1_v2_to_v3(state, agent, load_latest_policy(run_dir, old))
    if old["format"] < 4:
        state = formats.convert_v3_to_v4(state)
    return formats.convert_v4_to_v5(state, agent)


def load_latest_policy(run_dir: Path, checkpoint: dict[str, Any]) -> Any:
    """Return the contents of policy.pt, unless it is from an evaluation after the checkpoint."""
    if not ((run_dir / "policy.pt").exists() and (run_dir / "eval.csv").exists()):
        return None
    steps, _ = read_evaluations(run_dir, [])
    return load_tensors(run_dir / "policy.pt") if steps[-1] == checkpoint["evaluations"][-1]["step"] else None


def count_deterministic_envs(env_state: dict[str, Any]) -> int:
    return sum(state["is_deterministic"] for state in env_state.get("workers", [env_state]))


def dry_run_resume(script: ModuleType, checkpoint: dict[str, Any], should_probe: bool) -> DryRunResult:
    """Let the script load `checkpoint` in a temporary directory, and stop it before its next step."""
    results = []

    def inspect_run(run: Any) -> None:
        state = run.state_dict()  # raises RunError if it could not be saved again
        replay_differs = count_deterministic_envs(state["env"]) < count_deterministic_envs(checkpoint["env"])
        monitor = copy.copy(run.env.monitor) if hasattr(run.env, "monitor") else None
        env_config = run.env.get_metadata() | {"env_probe": run.env.probe_env() if should_probe else None}
        results.append(DryRunResult(env_config, replay_differs, monitor))
        raise script.EarlyStop

    # The larger total_timesteps makes the script load a finished run too.
    args = checkpoint["args"] | {"cuda": False, "track": False, "total_timesteps": checkpoint["step"] + 1}
    trial_checkpoint: dict[str, Any] = checkpoint | {"args": args, "cuda_rng_state": [], "env_probe": None}
    trial_checkpoint.pop("env_sources", None)  # The caller compares the environments.
    with contextlib.ExitStack() as exit_stack:
        run_dir = exit_stack.enter_context(tempfile.TemporaryDirectory())
        write_atomic(Path(run_dir, "checkpoint.pt"), trial_checkpoint)
        exit_stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        exit_stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        script.RUN_HOOKS.append(inspect_run)
        exit_stack.callback(script.RUN_HOOKS.remove, inspect_run)
        script.train(scripts.rebuild_args(script, args | {"run_dir": run_dir}))
    if not results:
        raise script.RunError("its train() starts no run.")
    return results[0]
