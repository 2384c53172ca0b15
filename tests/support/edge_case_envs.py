"""Environments with the habits of real simulators. Each departs from PointMassEnv in one way."""

import copy
import ctypes
import os
import random
import signal
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class PointMassEnv(gym.Env):
    """Pays for being near the origin."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode, self.position = render_mode, [0.0]

    def observe(self):
        return np.float32(self.position)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[0] = self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.position[0] += 0.2 * float(np.sum(action))
        return self.observe(), -abs(self.position[0]), False, False, {}


class SharedStateEnv(PointMassEnv):
    world: ClassVar = [0.0]

    def __init__(self):
        self.position = self.world


class UnseededSensorEnv(PointMassEnv):
    """One simulator for all instances, seen through a sensor whose noise ignores reset's seed."""

    def __init__(self):
        self.position = SharedStateEnv.world
        self.sensor = np.random.default_rng(0)

    def observe(self):
        return np.float32(self.position + self.sensor.normal(0, 1e-4, 1))  # far above float32's resolution


class CrossProcessStateEnv(PointMassEnv):
    """Instances in all processes drive one cart, which lives in a file."""

    def __init__(self, noise=0.0, seeded=True):
        super().__init__()
        self.noise, self.seeded = noise, seeded
        self.np_random, self.sensor = np.random.default_rng(0), np.random.default_rng(1)

    def observe(self):
        Path(f"cart-{os.getpid()}").write_text(repr(self.position[0]))
        Path(f"cart-{os.getpid()}").replace("cart")
        return np.float32(self.position + self.sensor.normal(0, self.noise, 1))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed if self.seeded else None)

    def step(self, action):
        self.position[0] = float(Path("cart").read_text())
        return super().step(action)


class CyclicScenarioEnv(PointMassEnv):
    """Each reset takes the next of ten scenarios, with rewards 0, 1, ... 9 at their last step."""

    scenario = -1

    def reset(self, **options):
        self.scenario, self.steps = (self.scenario + 1) % 10, 0
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        return super().step(action)[0], self.scenario * (self.steps == 10), False, False, {}


class RewardShiftEnv(PointMassEnv):
    """A curriculum: after its twelfth episode, every step costs 1 and nothing succeeds."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        is_hard = self.episodes > 12
        return super().step(action)[0], -float(is_hard), False, False, {"is_success": not is_hard}


class ChdirEnv(PointMassEnv):
    """Works in a directory of its own, and never comes back."""

    def __init__(self):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=".", prefix="scratch"))


class GlobalSeedingEnv(PointMassEnv):
    """Has one start, and fixes every global seed at one moment of its life."""

    def __init__(self, when):
        super().__init__()
        self.when = when
        self.reseed("init")

    def reseed(self, moment):
        if moment == self.when:
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(0)

    def reset(self, **options):
        self.reseed("reset")
        self.position[0] = 0.8
        return self.observe(), {}

    def step(self, action):
        self.reseed("step")
        return super().step(action)


class TransientSuccessEnv(PointMassEnv):
    """Reports success at its fifth step alone."""

    def __init__(self, key="success", form="tensor"):
        super().__init__()
        self.key, self.form = key, form

    def reset(self, **options):
        self.steps = 0
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        result, touches = super().step(action)[:4], self.steps == 5
        if self.form == "only then":
            return *result, {self.key: True} if touches else {}
        forms = {"tensor": torch.tensor([touches]), "array": np.array([touches]), "number": int(touches)}
        return *result, {self.key: forms[self.form]}


class RescaledEnv(PointMassEnv):
    """Its rewards are in other units, and a second observation hardly varies from its level."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, reward_scale=1.0, level=0.0):
        super().__init__()
        self.reward_scale, self.level = reward_scale, level

    def observe(self):
        return np.float32([self.position[0], self.level + self.position[0]])

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self.reward_scale, *rest


class IntegerSpaceEnv(PointMassEnv):
    """Declares integers, and shows what they cannot hold."""

    def __init__(self, kind="fraction"):
        super().__init__()
        box = Box(0, 255, (1,), np.uint8)
        self.observation_space, self.shown = {
            "fraction": (box, np.float32([0.5])),
            "overflow": (box, np.array([300])),
            "nested": (Dict({"a": Tuple([Discrete(2), box])}), {"a": (1, np.float32([0.5]))}),
            "whole": (box, np.float32([3.0])),
        }[kind]

    def observe(self):
        return self.shown


class AutoResetEnv(PointMassEnv):
    """Shows its step count. At its fifth step it resets itself, and puts the true last sight in info."""

    def __init__(self, key="final_obs"):
        super().__init__()
        self.key = key

    def reset(self, **options):
        self.position[0] = 0
        return self.observe(), {}

    def step(self, action):
        self.position[0] += 1
        obs = self.observe()
        if self.position[0] < 5:
            return obs, 1.0, False, False, {}
        info = {self.key: obs, "is_success": False, "final_info": {"is_success": True}}
        return self.reset()[0], 1.0, False, True, info


class SubprocessEnv(PointMassEnv):
    """Starts a process, which close() ends. It writes down that process's id, and its own."""

    def __init__(self, pause=0.0):
        super().__init__()
        self.pause = pause
        self.child = subprocess.Popen(["sleep", "120"], start_new_session=True, **SILENT)
        Path(f"server-{os.getpid()}-{self.child.pid}").touch()

    def step(self, action):
        if Path("slow").exists():
            Path("pausing").touch()
            time.sleep(self.pause)
        return super().step(action)

    def close(self):
        self.child.kill()
        self.child.wait()


class HangingEnv(PointMassEnv):
    """Once a file says so, its step hangs in C and holds the interpreter's lock."""

    def __init__(self):
        super().__init__()
        Path(f"worker-{os.getpid()}").touch()

    def step(self, action):
        if Path("hang").exists():
            Path(f"hanging-{os.getpid()}").touch()
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(300)
        return super().step(action)


class ImageObservationEnv(PointMassEnv):
    observation_space = Box(0, 255, (84, 84, 3), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, (84, 84, 3), np.uint8)


class VectorRewardEnv(PointMassEnv):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.float32([reward, 0]), *rest


class CrossEpisodeStateEnv(PointMassEnv):
    """Its world remembers the last episode, which shows only late in the next, as in BipedalWalker."""

    steps = rut = 0

    def reset(self, **options):
        self.steps, self.rut = 0, self.position[0]
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        return super().step(action + 1e-3 * self.rut * (self.steps > 70))


class FileRewardEnv(PointMassEnv):
    """Reads its reward from a file in the working directory."""

    def __init__(self):
        super().__init__()
        self.reward = float(Path("reward.txt").read_text())

    def step(self, action):
        return super().step(action)[0], self.reward, False, False, {}


class WarningEnv(PointMassEnv):
    def step(self, action):
        warnings.warn("the gearbox\nis hot", stacklevel=1)
        return super().step(action)


class FailingConstructorEnv(PointMassEnv):
    def __init__(self):
        assert not self, "the joint is no hinge"


class RandomLatencyEnv(PointMassEnv):
    """Takes a moment of no fixed length, so that workers finish in any order."""

    def step(self, action):
        time.sleep(np.random.default_rng().uniform(0, 0.003))
        return super().step(action)


class SingleInstanceEnv(PointMassEnv):
    taken = False

    def __init__(self):
        if SingleInstanceEnv.taken:
            raise RuntimeError("the rig is in use")
        super().__init__()
        SingleInstanceEnv.taken = True

    def close(self):
        SingleInstanceEnv.taken = False


class GlobalRngEnv(PointMassEnv):
    def __init__(self, rng_name="numpy"):
        super().__init__()
        self.roll = {"numpy": np.random.rand, "python": random.random, "torch": lambda: torch.rand(()).item()}[
            rng_name
        ]
        self.roll()

    def step(self, action):
        return super().step(action + self.roll())


class UnseededEnv(PointMassEnv):
    def step(self, action):
        return super().step(action + np.random.default_rng().random())


class CurriculumEnv(PointMassEnv):
    lessons = 0

    def reset(self, **options):
        self.lessons += 1
        return super().reset(**options)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self.lessons, *rest


class LazyInitEnv(PointMassEnv):
    """Its first episode is a little off, as in PyBullet's walkers, whose first reset loads the world."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 0.01 * (self.resets == 1), *rest


class VariableSpacesEnv(PointMassEnv):
    """Its author changes what the variable CHANGED names."""

    def __init__(self):
        super().__init__()
        changed = os.getenv("CHANGED")
        self.action_space = Box(-1, 3 if changed == "bounds" else 1, (1, 1) if changed == "shape" else (1,))
        seen = Box(-9, 9, (1,)) if changed == "range" else PointMassEnv.observation_space
        self.observation_space = Dict([(key, seen) for key in ("ba" if changed == "keys" else "ab")])

    def observe(self):
        return {"a": super().observe(), "b": np.float32([0])}


class HugeBoundsEnv(PointMassEnv):
    def __init__(self, bound=None):
        self.action_space = Box(0, bound, (1,), np.float64) if bound else Box(np.finfo(np.float32).min, 0, (1,))


class SmallSeedEnv(PointMassEnv):
    def reset(self, *, seed=None, options=None):
        np.int32(seed or 0)
        return super().reset(seed=seed)


class ConnectionErrorEnv(PointMassEnv):
    def step(self, action):
        raise ConnectionResetError


class UnimplementedEnv(PointMassEnv):
    def __init__(self):
        raise NotImplementedError


class OldResetEnv(PointMassEnv):
    def reset(self):
        return self.observe()


class OldStepEnv(PointMassEnv):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class WrongShapeEnv(PointMassEnv):
    observation_space = Box(-np.inf, np.inf, (3,))


class NoFrameRateEnv(PointMassEnv):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": None}
    frames = 0

    def render(self):
        self.frames += 1
        return np.full((32, 32, 3), 20 * self.frames, np.uint8)


class FinalSuccessEnv(PointMassEnv):
    """Succeeds in every episode that starts to the right of the origin, and says so at the end."""

    def __init__(self, key="is_success"):
        super().__init__()
        self.key = key

    def reset(self, **options):
        result = super().reset(**options)
        self.right, self.steps = self.position[0] > 0, 0
        return result

    def step(self, action):
        self.steps += 1
        return (
            self.observe(),
            0.1 * self.right,
            False,
            False,
            {self.key: np.float32(self.right and self.steps == 10)},
        )


class StructuredSpacesEnv(gym.Env):
    """Keys that are not in alphabetical order, and a matrix of skewed actions. It logs what it is given."""

    PARTS: ClassVar = {
        "dict": Dict(
            [
                ("wrist", Box(-9, 9, (2, 2), np.float64)),
                ("elbow", Box(0, 9, (3,))),
                ("gear", Discrete(3, start=1)),
            ]
        ),
        "nested": Dict(
            [("z", Dict([("y", Box(0, 9, (2,), np.uint8)), ("x", MultiBinary(2))])), ("a", Box(-9, 9, ()))]
        ),
        "numbered": Dict([(7, Box(-9, 9, (2,))), (3, Box(-9, 9, (1,)))]),
        "box": Box(-9, 9, (3, 2), np.float64),
        "tuple": Dict({"pair": Tuple([Box(-9, 9, (2,)), Discrete(2)])}),
    }
    action_space = Box(np.float32([[0, -3], [-0.4, 7]]), np.float32([[1, 5], [0.4, 7]]))
    log: ClassVar = []

    def __init__(self, parts="dict"):
        self.observation_space = copy.deepcopy(self.PARTS[parts])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        self.log.append((self.shown, action))
        self.shown = self.observation_space.sample()
        return self.shown, float(action.sum()), False, False, {}


for habit in (PointMassEnv, StructuredSpacesEnv, *PointMassEnv.__subclasses__()):
    gym.register(f"{habit.__name__}-v0", habit, max_episode_steps=10, disable_env_checker=True)
gym.register(
    "NormalizedObservation-v0", lambda: gym.wrappers.NormalizeObservation(PointMassEnv()), max_episode_steps=10
)


class NestedNormalizedEnv(PointMassEnv):
    """Keeps a normalized environment inside itself, out of the chain of wrappers."""

    def __init__(self):
        super().__init__()
        self.inner = gym.wrappers.NormalizeObservation(PointMassEnv())


def make_frozen_normalizer_env():
    env = gym.wrappers.NormalizeObservation(PointMassEnv())
    env.update_running_mean = False
    return env


def make_unstable_mujoco_env():
    """HalfCheetah with a time step so long that MuJoCo's simulation blows up."""
    env = gym.make("HalfCheetah-v4").unwrapped
    env.model.opt.timestep = 0.2
    return env


gym.register("NormalizedReward-v0", lambda: gym.wrappers.NormalizeReward(PointMassEnv()), max_episode_steps=10)
gym.register("NestedNormalizedEnv-v0", NestedNormalizedEnv, max_episode_steps=10)
gym.register("Frozen-v0", make_frozen_normalizer_env, max_episode_steps=10)
gym.register("UnstableMujoco-v0", make_unstable_mujoco_env, max_episode_steps=50)
gym.register("Clipped-v0", lambda: gym.wrappers.ClipAction(PointMassEnv()), max_episode_steps=10)
