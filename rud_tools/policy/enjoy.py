"""The enjoy command: evaluate a trained policy or record a video, on its own or a changed environment."""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from rud_tools import ToolError
from rud_tools.policy import envs
from rud_tools.policy.loading import Policy, load, read_eval_result
from rud_tools.policy.video import load_renderer, record_video, select_tracking_camera
from rud_tools.runs import scripts
from rud_tools.runs.files import write_atomic


def evaluate_saved_policy(
    run_dir: tyro.conf.Positional[Path],
    episodes: int = 10,
    seed: int = 0,
    video: Path | None = None,
    seconds: float = 20.0,
    width: int = 480,
    best: bool = False,
    script: Path | None = None,
    env_id: str | None = None,
    env_kwargs: str | None = None,
    out: Path | None = None,
) -> None:
    """Print the return of a run's latest policy over fresh episodes, without noise.

    Args:
        run_dir: a run directory of any of the scripts
        episodes: the number of episodes
        seed: the seed of the episodes, none of which training or its evaluations used
        video: an .mp4 or .gif file in which to record the first episode
        seconds: the maximum simulated time to record
        width: the video's width in pixels
        best: take the policy of the best evaluation, and measure it afresh
        script: the file with the run's code, if that is not installed; it is executed
        env_id: evaluate on this environment, which must have the same shapes, and without the run's env_kwargs
        env_kwargs: a JSON object of arguments for gymnasium.make, which replace the run's of the same names
        out: a .csv file, to get a row for each episode
    """
    if episodes < 1 or seed < 0 or not 0 < seconds < math.inf or width < 16:
        raise ToolError(
            "--episodes must be at least 1, --seed at least 0, --seconds above 0 and --width at least 16."
        )
    validate_output_paths(video, out)
    if video:
        load_renderer()
    envs.install_mujoco_warning_handler()
    working_directory = Path.cwd()  # now, because the environment may change it
    step, recorded_return = read_eval_result(run_dir, best)
    policy = load(run_dir, best=best, script=script)
    args = override_env_args(policy.args, env_id, env_kwargs)
    allow_different_env = env_id is not None or env_kwargs is not None
    seeds = [int(np.random.SeedSequence([seed, *b"enjoy", i]).generate_state(1)[0]) for i in range(episodes)]

    # One instance runs all episodes, as in an evaluation during training.
    envs.set_random_seed(0)
    env, base_env = policy.make_recorded_env(args, allow_different_env)
    with env, scripts.reraise_as_tool_error():
        scores = [envs.run_episode(policy.actor, env, base_env, episode_seed) for episode_seed in seeds]
    print(f"{args.env_id}: {format_summary(scores)}")
    if base_env.action_space != policy.action_space:
        print(f"Its actions were rescaled from {policy.action_space} to {base_env.action_space}.")
    if not math.isnan(recorded_return):
        print(f"The run itself scored {recorded_return:.6g} on {policy.args.env_id}, at step {step:,}.")
    if "working_folder" in policy.config:
        print(f"Its working directory was {policy.config['working_folder']}; this is {working_directory}.")

    if out:
        write_episode_csv(working_directory / out, seeds, scores)
        print(f"Wrote {out}")
    if video:
        args = override_env_args(args, None, '{"render_mode": "rgb_array"}')
        envs.set_random_seed(0)
        with make_rendering_env(policy, args, allow_different_env) as env, scripts.reraise_as_tool_error():
            if "camera_" not in args.env_kwargs:
                select_tracking_camera(env)
            record_video(policy.actor, env, seeds[0], working_directory / video, seconds, width)
        print(f"Wrote {video}")


def make_rendering_env(policy: Policy, args: Any, allow_different_env: bool) -> gym.Env:
    try:
        return policy.make_recorded_env(args, allow_different_env)[0]
    except (ToolError, TypeError) as error:
        if not re.search("keyword argument 'render_mode'|takes no arguments", str(error)):
            raise
        raise ToolError(f"{args.env_id} does not render: its constructor takes no render_mode.") from error


def validate_output_paths(video: Path | None, out: Path | None) -> None:
    if video and video.suffix.lower() not in (".mp4", ".gif"):
        raise ToolError(f"--video must end in .mp4 or .gif, not {video.name}.")
    if out and (out.suffix.lower() != ".csv" or out.name == "eval.csv"):
        raise ToolError(f"--out must end in .csv, and not be a run's eval.csv: {out.name}.")


def override_env_args(args: Any, env_id: str | None, env_kwargs: str | None) -> Any:
    kept = json.loads(args.env_kwargs) if env_id in (None, args.env_id) else {}
    with scripts.reraise_as_tool_error():
        kwargs = kept | scripts.import_main_script().parse_env_kwargs(env_kwargs or "{}")
    return dataclasses.replace(args, env_id=env_id or args.env_id, env_kwargs=json.dumps(kwargs))


def format_summary(scores: list[dict[str, Any]]) -> str:
    returns = np.array([score["return"] for score in scores])
    successes = [score["success"] for score in scores]
    line = f"return {returns.mean():.6g} +- {returns.std():.5g} over {len(scores)} episodes"
    if set(successes) != {None}:
        line += f", success rate {successes.count(True) / len(scores):.2f}"
    return line


def write_episode_csv(path: Path, seeds: list[int], scores: list[dict[str, Any]]) -> None:
    lines = ["episode,seed,return,length,success\n"]
    reports_success = any(score["success"] is not None for score in scores)
    for episode, (seed, score) in enumerate(zip(seeds, scores, strict=True)):
        success = int(bool(score["success"])) if reports_success else ""
        lines.append(f"{episode},{seed},{score['return']},{score['length']},{success}\n")
    write_atomic(path, "".join(lines))
