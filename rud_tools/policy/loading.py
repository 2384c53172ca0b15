"""A trained policy as a function from the environment's raw observation to its action."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rud_tools import ToolError
from rud_tools.policy import envs, spaces
from rud_tools.runs import provenance, scripts
from rud_tools.runs.files import load_tensors
from rud_tools.runs.reader import read_config, read_evaluations


@dataclasses.dataclass
class Policy:
    """Maps one raw observation to one action, in the environment's units, shape and bounds."""

    script: ModuleType
    config: dict[str, Any]
    args: Any
    actor: torch.nn.Module  # from the wrapped observation to an action in [-1, 1]
    observation_space: gym.Space
    action_space: gym.Space

    def __call__(self, observation: Any) -> np.ndarray:
        observation = spaces.match_observation_keys(self.observation_space, observation)
        for path, space in spaces.iter_leaf_spaces(self.observation_space):
            shape = space.shape and np.shape(spaces.get_by_path(observation, path))
            if shape != space.shape:
                raise ToolError(f"{spaces.format_path(path)} must have the shape {space.shape}, not {shape}.")
        base_env, env = self._wrapped
        base_env.observation = observation
        base_env.actions = []
        with scripts.reraise_as_tool_error():
            obs, _ = env.reset()
            if not np.isfinite(obs).all():
                raise ToolError("the observation holds a NaN or an infinity.")
            env.step(envs.predict_action(self.actor, obs))
        return base_env.actions[0]

    @functools.cached_property
    def _wrapped(self) -> tuple[envs.StubEnv, gym.Env]:
        """A stub under the script's own wrappers, which must be stateless."""
        base_env = envs.StubEnv(self.observation_space, self.action_space)
        env: Any = envs.wrap_stub_env(self.script, self.args, base_env)
        sampler = copy.deepcopy(self.observation_space)
        sampler.seed(0)
        observations = [sampler.sample() for _ in range(4)]
        actions = np.random.default_rng(0).uniform(-1, 1, (4, *env.action_space.shape)).astype(np.float32)
        in_one_episode = []
        alone = []
        base_env.observation = observations[-1]
        env.reset()
        for base_env.observation, action in zip(observations, actions, strict=True):
            in_one_episode.append(np.append(env.step(action)[0], base_env.actions[-1]))
        for base_env.observation, action in zip(observations, actions, strict=True):
            obs = np.array(env.reset()[0])
            env.step(action)
            alone.append(np.append(obs, base_env.actions[-1]))
        if len(base_env.actions) != 2 * len(actions) or not np.array_equal(in_one_episode, alone):
            raise ToolError(
                "this script's wrappers remember earlier steps or repeat actions, so one observation does "
                "not decide one action. Run policy.actor in policy.make_env() instead."
            )
        return base_env, env

    def make_env(self) -> gym.Env:
        """Create the environment, with the script's wrappers."""
        return self.make_recorded_env(self.args)[0]

    def make_recorded_env(
        self, args: Any, allow_different_env: bool = False
    ) -> tuple[gym.Env, envs.StepRecorder]:
        """Create an environment with the run's spaces or, with `allow_different_env`, with their shapes."""
        env, base_env = envs.make_recorded_env(self.script, args)
        with contextlib.ExitStack() as cleanup_stack:
            cleanup_stack.enter_context(env)
            if allow_different_env:
                actual = spaces.format_shapes(self.observation_space, self.action_space)
                other = spaces.format_shapes(base_env.observation_space, base_env.action_space)
                if actual != other:
                    raise ToolError(
                        f"the policy of {self.args.env_id} has {actual}, but {args.env_id} has {other}."
                    )
            else:
                spaces.check_spaces_unchanged(self.config, base_env)
            cleanup_stack.pop_all()
        return env, base_env


def load(run_dir: str | os.PathLike, *, best: bool = False, script: str | os.PathLike | None = None) -> Policy:
    """Load a run's latest or best policy. `script` is the file with its code, if that is not installed."""
    run_dir = Path(run_dir)
    config = read_config(run_dir)
    step, _ = read_eval_result(run_dir, best)
    weights = load_tensors(get_policy_path(run_dir, best, step).absolute())
    module = scripts.load_module(
        provenance.find_run_script(run_dir, config, Path(script) if script else None, step)
    )
    args = scripts.read_args(module, run_dir)
    base_env: gym.Env
    with torch.random.fork_rng([]), contextlib.chdir("."):
        try:
            base_env = envs.StubEnv(
                *(spaces.deserialize_space(config["spaces"][name]) for name in ("observation", "action"))
            )
            env = envs.wrap_stub_env(module, args, base_env)
        except (KeyError, AttributeError):  # The record, or the fake, lacks something that the environment has.
            env, base_env = envs.make_recorded_env(module, args)
            env.close()
            spaces.check_spaces_unchanged(config, base_env)
        sizes = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        actor = module.Agent(args, *sizes, torch.device("cpu")).actor.eval()
    try:
        actor.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        raise ToolError(f"the policy in {run_dir} does not fit this run's actor:\n{error}") from error
    return Policy(module, config, args, actor, base_env.observation_space, base_env.action_space)


def read_eval_result(run_dir: Path, best: bool) -> tuple[float, float]:
    """Return the step and the return of the latest or best evaluation, or (inf, nan) without eval.csv."""
    try:
        steps, metrics = read_evaluations(run_dir, [])
    except ToolError:
        return math.inf, math.nan
    # best.pt starts afresh when the environment's behavior changes.
    is_candidate = ~np.isnan(metrics["return_mean"]) & (
        steps > (read_config(run_dir).get("env_changed_at") or -1)
    )
    index = np.where(is_candidate, metrics["return_mean"], -np.inf).argmax() if best else -1
    return steps[index], metrics["return_mean"][index]


def get_policy_path(run_dir: Path, best: bool, step: float) -> Path:
    """Return the path of the policy. Format 1 has no best.pt, but its latest policy may be its best."""
    if not best:
        return run_dir / "policy.pt"
    if (run_dir / "best.pt").exists() or step == math.inf:
        return run_dir / "best.pt"
    if step != read_eval_result(run_dir, best=False)[0]:
        raise ToolError(
            f"{run_dir} has no best.pt: the policy of step {step:,} was not kept. Leave out --best."
        )
    return run_dir / "policy.pt"
