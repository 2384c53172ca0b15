"""A script's wrappers around a recorded environment, or around a stub."""

import random
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from rud_tools.runs import scripts


class StubEnv(gym.Env):
    """A stub that returns its `observation` attribute, and records the actions."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.observation: Any = None
        self.actions: list[np.ndarray] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.observation, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.actions.append(action)
        return self.observation, 0.0, False, False, {}


class StepRecorder(gym.Wrapper):
    """Counts returns with the current script's Monitor, and keeps the last observation and action."""

    def __init__(self, base_env: gym.Env) -> None:
        self.base_env = base_env
        self.monitor = scripts.import_main_script().Monitor(base_env)
        super().__init__(self.monitor)

    def reset(self, **options: Any) -> Any:
        self.observation, info = self.env.reset(**options)
        return self.observation, info

    def step(self, action: np.ndarray) -> Any:
        self.action = action
        self.observation, *rest = self.env.step(action)
        return self.observation, *rest


def apply_script_wrappers(script: ModuleType, args: Any, base_env_factory: Callable[[Any], gym.Env]) -> gym.Env:
    """Call the script's make_env, with the base environment that `base_env_factory` creates."""
    with scripts.reraise_as_tool_error():
        if hasattr(script, "make_base_env"):
            return script.make_env(args, base_env_factory)

        # Up to format 4, make_env had no such parameter.
        def make_base_env(*_args: Any, **_kwargs: Any) -> gym.Env:
            patch.stop()  # The factory may call gym.make itself.
            return base_env_factory(args)

        patch = mock.patch.object(gym, "make", make_base_env)
        patch.start()
        try:
            return script.make_env(args)
        finally:
            patch.stop()


def wrap_stub_env(script: ModuleType, args: Any, base_env: StubEnv) -> gym.Env:
    mujoco = scripts.import_main_script().mujoco
    warning_handler = mujoco.get_mju_user_warning()  # make_env replaces the handler of load's caller.
    try:
        return apply_script_wrappers(script, args, lambda _: base_env)
    finally:
        mujoco.set_mju_user_warning(warning_handler)


def make_recorded_env(script: ModuleType, args: Any) -> tuple[gym.Env, StepRecorder]:
    """Return the real environment under the script's wrappers, and the recorder between the two."""
    recorders = []

    def make_recorder(args: Any) -> gym.Env:
        recorders.append(StepRecorder(scripts.import_main_script().make_base_env(args)))
        return recorders[0]

    return apply_script_wrappers(script, args, make_recorder), recorders[0]


def set_random_seed(seed: int) -> None:
    """Seed the global RNGs, from which an environment may draw."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def predict_action(actor: torch.nn.Module, obs: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return actor(torch.as_tensor(obs)[None])[0].numpy()


def run_episode(actor: torch.nn.Module, env: gym.Env, recorder: StepRecorder, seed: int) -> dict[str, Any]:
    """Run an episode as an evaluation during training does, and return its statistics."""
    return scripts.import_main_script().run_eval_episode(actor, env, recorder.monitor, seed)


def install_mujoco_warning_handler() -> None:
    """Keep MuJoCo from writing MUJOCO_LOG.TXT, and ignore the deprecation of the -v4 environments."""
    warnings.filterwarnings("ignore", message=".*is out of date|MuJoCo.*deprecated")
    scripts.import_main_script().mujoco.set_mju_user_warning(
        scripts.import_main_script().MUJOCO_WARNINGS.append
    )
