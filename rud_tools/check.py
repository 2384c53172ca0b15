"""The check command: test an environment, and give a hint for each problem."""

import contextlib
import os
import re
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.utils.env_checker import check_env

import rud_td3_continuous as script
from rud_tools import ToolError
from rud_tools.policy import envs, spaces

OK = "ok"
NOTE = "note"
WARNING = "warning"
ERROR = "FAULT"
TRAJECTORY_STEPS = 50  # of a trajectory that is compared with another
SCALE_STEPS = 500
HISTORY_STEPS = 3000
MAX_CONSTANT_COUNT = 100
LARGE_OBSERVATION = 100  # as a root mean square
SMALL_OBSERVATIONS = 1e-3
LARGE_REWARD = 1000
SMALL_REWARDS = 0.01
NEW_API_HINT = (
    "Since Gym 0.26, reset(self, *, seed=None, options=None) returns (observation, info), and step returns "
    "(observation, reward, terminated, truncated, info). Change both."
)
OLD_GYM_HINT = f"Write `import gymnasium as gym` there. {NEW_API_HINT}"
NO_REPLAY_MESSAGE = "So an evaluation will end training's episode, and resuming will not be bit-exact."


class Finding(NamedTuple):
    level: str
    message: str
    hint: str = ""


class Trajectory(NamedTuple):
    observations: list[list[float]]
    rewards: list[float]


def check_environment(env_id: tyro.conf.Positional[str], env_kwargs: str = "{}") -> None:
    """Test an environment. The exit status is non-zero if the default flags cannot train on it.

    Args:
        env_id: the Gymnasium id, as for a script's --env-id
        env_kwargs: a JSON object of arguments for gymnasium.make
    """
    envs.install_mujoco_warning_handler()
    levels = []
    for level, message, hint in run_checks(script.Args(env_id=env_id, env_kwargs=env_kwargs)):
        levels.append(level)
        text = f"{message}\nCure: {hint}" if hint else message
        print(f"{level:9}{textwrap.indent(text, ' ' * 9).lstrip()}", flush=True)
        if level == ERROR:  # Each check assumes that the earlier ones passed.
            raise ToolError(f"{env_id} cannot be trained on with the default flags.")
    print(f"{env_id} can be trained on{', with the limits above' if WARNING in levels else ''}.")


def run_checks(args: script.Args) -> Iterator[Finding]:
    try:
        for stage in (
            check_api,
            check_episode,
            check_value_scales,
            check_determinism,
            check_instance_isolation,
            run_gymnasium_checker,
        ):
            with warnings.catch_warnings(action="ignore"):  # The last check prints Gymnasium's warnings.
                found = stage(args)
            yield from found
    except (script.RunError, ToolError) as error:
        if "No module named 'gym'" in str(error) or ("doesn't exist" in str(error) and "gym" in sys.modules):
            yield Finding(
                ERROR,
                "Its module uses the old `gym` package, whose environments Gymnasium lacks.",
                OLD_GYM_HINT,
            )
        yield Finding(ERROR, str(error))
    except Exception:
        yield Finding(ERROR, f"It raised an error.\n{traceback.format_exc().rstrip()}", "Fix the line above.")


def check_api(args: script.Args) -> list[Finding]:
    env, recorder = envs.make_recorded_env(script, args)
    base_env: Any = recorder.base_env
    with env:
        try:
            result = base_env.reset(seed=1)
        except TypeError as error:
            if not re.search("unexpected keyword argument '(seed|options)'", str(error)):
                raise
            result = None
        if not (isinstance(result, tuple) and len(result) == 2):
            return [Finding(ERROR, "reset has the old Gym interface.", NEW_API_HINT)]
        found = [
            Finding(
                OK,
                f"Observations: {format_space(base_env.observation_space)}. "
                f"Actions: {format_space(base_env.action_space)}.",
            )
        ]
        found += check_observation_shapes(base_env, result[0])
        found += check_action_ranges(base_env.action_space)
        found += check_time_limits(base_env)
        try:
            middle = (base_env.action_space.low + base_env.action_space.high) / 2
            _, reward, _, _, _ = base_env.step(middle.astype(base_env.action_space.dtype))
        except ValueError as error:
            if "expected 5, got 4" not in str(error):
                raise
            return [*found, Finding(ERROR, "step has the old Gym interface.", NEW_API_HINT)]
        if np.asarray(reward, object).size != 1 or isinstance(reward, dict):
            message = f"Its reward is not one number, but {reward!r}."
            return [*found, Finding(ERROR, message, "Return a sum of its parts, with weights if need be.")]
        found += check_buffer_memory(args, *map(gym.spaces.flatdim, (env.observation_space, env.action_space)))
        try:
            base_env.reset(seed=2**32 - 1)
        except Exception as error:
            message = f"reset takes a small seed, but not one of 32 bits, which the scripts give ({error!r})."
            found.append(
                Finding(ERROR, message, "Pass on `seed % 2**31`. docs/environments.md shows a wrapper.")
            )
    return found


def check_action_ranges(space: gym.spaces.Box) -> list[Finding]:
    fixed_dimensions = np.flatnonzero(space.low == space.high).tolist()
    if not fixed_dimensions:
        return []
    level = ERROR if len(fixed_dimensions) == space.low.size else WARNING
    message = f"Action dimensions {fixed_dimensions} have low == high, so the agent cannot control them."
    return [Finding(level, message, "Give each its bounds. A MuJoCo actuator takes them from its ctrlrange.")]


def check_time_limits(env: gym.Env) -> list[Finding]:
    """A factory that calls gym.make adds a TimeLimit of its own, below the registered one."""
    wrappers = [
        wrapper for wrapper in script.get_wrapper_chain(env) if isinstance(wrapper, gym.wrappers.TimeLimit)
    ]
    limits = [wrapper._max_episode_steps for wrapper in wrappers]
    if not limits or limits[0] == min(limits):
        return []
    message = (
        f"max_episode_steps is {limits[0]}, but an inner TimeLimit ends episodes after {min(limits)} steps."
    )
    return [Finding(WARNING, message, "In the factory, call gym.make with max_episode_steps=-1.")]


def format_space(space: gym.Space) -> str:
    return textwrap.shorten(str(space), 200)


def check_buffer_memory(args: script.Args, obs_dim: int, action_dim: int) -> list[Finding]:
    needed = 4 * args.buffer_size * (2 * obs_dim + action_dim + 2)
    available_bytes = get_total_memory()
    message = f"obs_dim={obs_dim:,} needs a buffer of {needed / 1e9:,.0f} GB, and the memory is "
    message += f"{available_bytes / 1e9:.0f} GB."
    hint = "Lower --buffer-size, or observe less. The networks would take an image as one long vector."
    return [Finding(ERROR, message, hint)] if needed > available_bytes else []


def get_total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_observation_shapes(base_env: gym.Env, observation: Any) -> Iterator[Finding]:
    hint = "Make observation_space describe what reset and step return."
    for path, space in spaces.iter_leaf_spaces(base_env.observation_space):
        name = spaces.format_path(path)
        try:
            part = spaces.get_by_path(observation, path)
        except (KeyError, IndexError, TypeError):
            yield Finding(ERROR, f"The observation has no {name}.", hint)
            continue
        if space.shape is not None and np.shape(part) != space.shape:
            level = WARNING if np.size(part) == np.prod(space.shape) else ERROR
            yield Finding(
                level, f"{name} has the shape {np.shape(part)}, but its space declares {space.shape}.", hint
            )


def check_episode(args: script.Args) -> list[Finding]:
    """Run one episode of an untrained policy, as a run's first evaluation does."""
    env, recorder = envs.make_recorded_env(script, args)
    with env:
        envs.set_random_seed(1)
        sizes = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        score = envs.run_episode(script.Agent(args, *sizes, torch.device("cpu")).actor, env, recorder, 1)
    found = [
        Finding(OK, f"An untrained policy has a return of {score['return']:.6g} in {score['length']:,} steps.")
    ]
    if not any(isinstance(layer, gym.wrappers.TimeLimit) for layer in script.get_wrapper_chain(env)):
        message = (
            f"It declares no time limit. An episode of {script.MAX_EVAL_EPISODE_STEPS:,} steps stops the run."
        )
        found.append(
            Finding(NOTE, message, """If one might, pass --env-kwargs '{"max_episode_steps": 1000}'.""")
        )
    return found


def collect_trajectory(
    env: gym.Env, seed: int = 1, steps: int = TRAJECTORY_STEPS, other: gym.Env | None = None
) -> Trajectory:
    """Run an episode of seeded random actions. If `other` is given, step it between those steps."""
    size = (steps, gym.spaces.flatdim(env.action_space))
    envs.set_random_seed(seed)
    seen = Trajectory([env.reset(seed=seed)[0].tolist()], [])
    other_needs_reset = True
    for action in np.random.default_rng(seed).uniform(-1, 1, size).astype(np.float32):
        if other is not None:
            with script.fork_rng(seed + 1):  # as if each instance had its own global RNGs
                if other_needs_reset:
                    other.reset(seed=seed + 1)
                other_needs_reset = any(other.step(-action)[2:4])
        observation, reward, terminated, truncated, _ = env.step(action)
        seen.observations.append(observation.tolist())
        seen.rewards.append(float(reward))
        if terminated or truncated:
            break
    return seen


def check_value_scales(args: script.Args) -> list[Finding]:
    """Check that observations and rewards have a scale near 1, which the default hyperparameters assume."""
    trajectories: list[Trajectory] = []
    with script.make_env(args) as env:
        while (steps := sum(len(seen.rewards) for seen in trajectories)) < SCALE_STEPS:
            trajectories.append(collect_trajectory(env, len(trajectories), SCALE_STEPS - steps))
    observations = np.concatenate([seen.observations for seen in trajectories])
    rewards = np.abs(np.concatenate([seen.rewards for seen in trajectories]))
    sizes = np.sqrt((observations**2).mean(axis=0))
    found = []
    hint = "Scale by these measured constants, with the wrapper in docs/environments.md."

    if sizes.max() > LARGE_OBSERVATION or 0 < sizes.max() < SMALL_OBSERVATIONS:
        message = f"Observation {sizes.argmax()} has a scale of {sizes.max():,.6g}. Learning needs about 1."
        if observations.shape[1] > MAX_CONSTANT_COUNT:
            # All dimensions share one mean and std, as pixels do.
            observations = observations.reshape(-1, 1)
        spread = observations.std(axis=0)
        constants = {"OBS_MEAN": observations.mean(axis=0), "OBS_STD": np.where(spread > 0, spread, 1)}
        lines = [f"{name} = [{', '.join(f'{x:.7g}' for x in values)}]" for name, values in constants.items()]
        found.append(Finding(WARNING, message, "\n".join([hint, *lines])))
    if rewards.max() > LARGE_REWARD or 0 < rewards.max() < SMALL_REWARDS:
        typical = rewards[rewards > 0].mean()
        message = f"Its rewards have a scale of {typical:,.3g}. Learning needs about 1."
        found.append(Finding(WARNING, message, f"{hint}\nREWARD_SCALE = {1 / typical:.3g}"))
    return found or [Finding(OK, "Its observations and rewards have workable scales.")]


def check_determinism(args: script.Args) -> list[Finding]:
    with script.make_env(args) as env:
        first = collect_trajectory(env)
        second = collect_trajectory(env)
        third = collect_trajectory(env)
    with script.make_env(args) as env:
        new_instance_trajectory = collect_trajectory(env)
    if first != new_instance_trajectory:
        message = f"Two new instances give different episodes for one seed. {NO_REPLAY_MESSAGE}"
        hint = "Draw every random number from self.np_random, after super().reset(seed=seed)."
    elif first != second == third:
        message = "An instance's first episode differs from its later ones. Resuming will not be bit-exact."
        hint = "Reset it once where it is made. docs/environments.md shows how."
    elif first != second:
        description = "rewards" if first.observations == second.observations else "observations"
        message = f"Its {description} depend on earlier episodes, including evaluations. {NO_REPLAY_MESSAGE}"
        hint = "Let reset clear all state. If it keeps running statistics, scale by constants instead."
    elif has_cross_episode_state(args):
        message = (
            "Some episodes depend on those before, as if reset kept some state. Resuming will not be bit-exact."
        )
        hint = "Let reset clear all state. Until then, a run warns if it sees a replay differ."
    else:
        return [Finding(OK, "It is deterministic, so resuming is bit-exact.")]
    return [Finding(WARNING, message, hint)]


def has_cross_episode_state(args: script.Args) -> bool:
    """Return True if a sequence of long episodes gives other results in the reverse order."""
    trajectories: list[Trajectory] = []
    with script.make_env(args) as env:
        while sum(len(seen.rewards) for seen in trajectories) < HISTORY_STEPS and len(trajectories) < 20:
            trajectories.append(collect_trajectory(env, len(trajectories), HISTORY_STEPS // 3))
    with script.make_env(args) as env:
        backwards = [
            collect_trajectory(env, seed, HISTORY_STEPS // 3) for seed in reversed(range(len(trajectories)))
        ]
    return backwards[::-1] != trajectories


def check_instance_isolation(args: script.Args) -> list[Finding]:
    """Check that two instances share no state, which only the parallel script requires."""
    only_parallel = "That matters only for --num-envs, and then only if it holds across processes."
    with script.make_env(args) as env:
        alone = collect_trajectory(env)
    with script.make_env(args) as env:
        if collect_trajectory(env) != alone:
            return []
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(script.make_env(args))
        try:
            other = stack.enter_context(script.make_env(args))
        except Exception as error:
            return [Finding(NOTE, f"Only one instance can be open at a time ({error!r}). {only_parallel}")]
        if collect_trajectory(env, other=other) != alone:
            return [Finding(NOTE, f"Its instances share one simulator. {only_parallel}")]
    return [Finding(OK, "Its instances share no state.")]


def run_gymnasium_checker(args: script.Args) -> list[Finding]:
    env, recorder = envs.make_recorded_env(script, args)
    with env, warnings.catch_warnings(record=True, action="always") as caught:
        try:
            check_env(recorder.base_env, skip_render_check=True, skip_close_check=True)
            checker_messages = []
        except Exception as error:
            checker_messages = [" ".join(f"{type(error).__name__}: {error}".split())]
    checker_messages += [re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught or []]
    # The scripts rescale actions, accept any observation bounds, and expect a wrapped environment.
    harmless = "infinity|normalized space|different from the unwrapped|out of date"
    relevant = [text for text in dict.fromkeys(checker_messages) if not re.search(harmless, text)]
    found = [Finding(NOTE, f"Gymnasium's checker: {text}") for text in relevant]
    return found or [Finding(OK, "Gymnasium's checker finds nothing that matters here.")]
