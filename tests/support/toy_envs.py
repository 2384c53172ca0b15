"""Hand-made environments that make a fact about training visible in milliseconds."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence


class Counter(gym.Env):
    """Observes the step within the episode, and pays 1 for each."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, length=3, ending="terminated"):
        self.length, self.ending = length, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count += 1  # in place, as careless environments do
        over = bool(self.count[0] == self.length)
        terminated, truncated = self.ending in ("terminated", "both"), self.ending in ("truncated", "both")
        return self.count, 1.0, over and terminated, over and truncated, {}


class Reach(gym.Env):
    """Pays -(action - observation)^2. Doing nothing earns about -2.1 an episode, and the best policy 0."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))

    def observe(self):
        self.target = self.np_random.uniform(-0.8, 0.8, 1).astype(np.float32)
        return self.target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = -float((action[0] - self.target[0]) ** 2)
        return self.observe(), reward, False, False, {}


class Spaces(gym.Env):
    """Has any of the spaces below, and rejects an action that is not in its own."""

    OBSERVATIONS = {  # noqa: RUF012
        "vector": Box(-1, 1, (2,)),
        "float64": Box(-1, 1, (2,), np.float64),
        "image": Box(0, 255, (2, 3, 1), np.uint8),
        "dict": Dict({"arm": Box(-1, 1, (2, 2)), "mode": Discrete(3)}),
        "sequence": Sequence(Box(-1, 1, (1,))),
    }
    ACTIONS = {  # noqa: RUF012
        "skewed": Box(np.float32([0, -3, -0.4]), np.float32([1, 5, 0.4])),
        "float64": Box(np.array([0.1, -1e-3]), np.array([0.7, 1e6]), dtype=np.float64),
        "matrix": Box(-2, 3, (2, 2)),
        "scalar": Box(-2, 3, ()),
        "pinned": Box(np.float32([1, 0.3]), np.float32([2, 0.3])),
        "unbounded": Box(np.float32([0, 0]), np.float32([1, np.inf])),
        "integer": Box(0, 5, (2,), np.int64),
    }

    def __init__(self, observations="vector", actions="skewed"):
        self.observation_space = copy.deepcopy(self.OBSERVATIONS[observations])  # A space holds a generator.
        self.action_space = self.ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.action = action
        return self.observation_space.sample(), np.float32(np.sum(action)), False, False, {}


class Poisoned(Reach):
    """Its step number `at`, counted over all episodes, evaluations' too, gives a bad reward or observation."""

    def __init__(self, what, value, at):
        self.what, self.value, self.at, self.steps = what, float(value), at, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == self.at:
            return (obs, self.value, *rest) if self.what == "reward" else (obs * self.value, reward, *rest)
        return obs, reward, *rest


for toy, limit in {Counter: None, Reach: 10, Spaces: 4, Poisoned: 10}.items():
    gym.register(f"{toy.__name__}-v0", toy, max_episode_steps=limit, disable_env_checker=True)
gym.register("toys/Reach-v0", Reach, max_episode_steps=10)
