"""Environments with slow steps, for the benchmark of parallel collection."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


class LatencyEnv(gym.Env):
    """An environment with HalfCheetah's spaces, whose step only sleeps or busy-waits."""

    observation_space = gym.spaces.Box(-1, 1, (17,))
    action_space = gym.spaces.Box(-1, 1, (6,))

    def __init__(self, min_seconds: float, max_seconds: float, busy_wait: bool = False) -> None:
        self.min_seconds = min_seconds
        self.max_seconds = max_seconds
        self.busy_wait = busy_wait

    def observe(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 17).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        seconds = self.np_random.uniform(self.min_seconds, self.max_seconds)
        if self.busy_wait:
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        else:
            time.sleep(seconds)
        return self.observe(), -float(np.square(action).mean()), False, False, {}


gym.register(
    "Waits-v0",
    f"{__name__}:LatencyEnv",
    max_episode_steps=100,
    kwargs={"min_seconds": 0.01, "max_seconds": 0.01},
)
gym.register(
    "Varies-v0",
    f"{__name__}:LatencyEnv",
    max_episode_steps=100,
    kwargs={"min_seconds": 0.001, "max_seconds": 0.05},
)
gym.register(
    "Computes-v0",
    f"{__name__}:LatencyEnv",
    max_episode_steps=100,
    kwargs={"min_seconds": 0.01, "max_seconds": 0.01, "busy_wait": True},
)
