"""RUD-TD3: the Regularly Updated Deterministic policy gradient (Han et al., arXiv 2007.00169).

TD3 updates after every frame, so early transitions are replayed far more often than late ones.
RUD does the same number of updates, but in blocks:

    repeat until T frames:
        for F frames:
            act with the policy frozen, and store the transition
        for F updates:
            sample a minibatch from the whole buffer, and update

    python rud_td3_continuous.py --env-id Ant-v4 --fixed-frames 1250
    python rud_td3_continuous.py --help
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.13,<3", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2.4,<3",
#     "tyro>=1,<2", "tensorboard>=2.21,<3", "tqdm>=4.66,<5", "filelock>=3.25",
# ]
# ///

import array
import ast
import collections
import contextlib
import copy
import csv
import dataclasses
import hashlib
import inspect
import io
import itertools
import json
import math
import os
import random
import re
import signal
import sys
import time
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import filelock
import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.serialization import safe_globals
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "rud_td3"


@dataclasses.dataclass
class Args:
    """Train an agent on a task with continuous actions."""

    # Annotated[type, least, most] gives a flag its range. The most, or both ends, may be left out.
    env_id: str = "Hopper-v4"
    """the Gymnasium id: Name-v0, namespace/Name-v0 or module:Name-v0"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gymnasium.make"""
    seed: Annotated[int, 0] = 1
    """the seed from which every random number of the run derives"""
    total_timesteps: Annotated[int, 1] = 1_000_000
    """T, the number of frames to collect"""
    fixed_frames: Annotated[int, 1] = 1250
    """F, the length of a block: F frames with the policy frozen, then F updates"""
    learning_starts: Annotated[int, 0] = 10_000
    """this many first frames have uniform actions and get no update"""
    hidden_sizes: Annotated[tuple[int, ...], 1, 100_000] = (400, 300)
    """the widths of the hidden layers of the actor and of each critic"""
    batch_size: Annotated[int, 1, 1_000_000] = 256
    """N, the number of transitions in a minibatch"""
    buffer_size: Annotated[int, 1] = 1_000_000
    """the number of transitions that the replay buffer holds"""
    gamma: Annotated[float, 0, 1] = 0.99
    """the discount factor"""
    tau: Annotated[float, 1e-12, 1] = 0.005
    """the share of the way that a target network moves towards its network"""
    learning_rate: Annotated[float, 0] = 3e-4
    """Adam's rate, for the actor and the critics"""
    exploration_noise: Annotated[float, 0] = 0.1
    """the standard deviation of the noise on actions taken, in half action ranges"""
    policy_noise: Annotated[float, 0] = 0.2
    """the standard deviation of the noise on target actions"""
    noise_clip: Annotated[float, 0] = 0.5
    """the bound on the noise on target actions"""
    policy_frequency: Annotated[int, 1] = 2
    """the actor and the targets move once in this many updates"""
    eval_frequency: Annotated[int, 1] = 5000
    """frames between evaluations"""
    eval_episodes: Annotated[int, 0, 100_000] = 10
    """episodes, without noise, in an evaluation; 0 reports training's own episodes instead"""
    exp_name: str = Path(__file__).stem
    """a label, used in the name of a new run folder"""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); a folder that holds a run continues it"""
    init_from: str | None = None
    """a run folder whose networks this new run starts from"""
    checkpoint_seconds: Annotated[float, 0] = 120.0
    """seconds between checkpoints; 0 saves at every chance"""
    threads: Annotated[int, 1, 1024] = min(torch.get_num_threads(), 4)
    """CPU threads for PyTorch"""
    cuda: bool = True
    """use a GPU if there is one"""
    bf16: bool = False
    """multiply between hidden layers in bfloat16 during updates, which is faster on CPUs that have it"""
    track: bool = False
    """send the settings and TensorBoard's scalars to Weights & Biases"""
    wandb_project_name: str = "rud"
    """the project there"""
    wandb_entity: str | None = None
    """the team or user there"""


# The flags that may change when a run continues. Remove the length if a schedule of yours depends on it.
MAY_CHANGE = {"exp_name", "threads", "cuda", "checkpoint_seconds", "total_timesteps"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity"}


class Batch(NamedTuple):
    obs: Tensor  # (N, obs_dim)
    action: Tensor  # (N, action_dim), in [-1, 1]
    reward: Tensor  # (N, 1)
    next_obs: Tensor  # (N, obs_dim)
    not_terminal: Tensor  # (N, 1)


class ReplayBuffer:
    """A ring of transitions. Each is one row, so that a minibatch is one gather."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1]
        self.rows = allocate(capacity, sum(self.widths), device)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(
        self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool
    ) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [not terminated]], dtype=np.float32)
        self.rows[self.added % len(self.rows)] = torch.from_numpy(row)
        self.added += 1

    def sample(self, batch_size: int) -> Batch:
        indices = torch.randint(len(self), (batch_size,), device=self.rows.device)
        return Batch(*self.rows.index_select(0, indices).split(self.widths, dim=1))

    def state_dict(self) -> dict[str, Any]:
        # Through NumPy, because torch.save of a slice would write the unfilled rows too.
        filled = torch.from_numpy(self.rows[: len(self)].cpu().numpy())
        return vars(self) | {"rows": filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows[: len(state["rows"])] = state["rows"]
        vars(self).update(state, rows=self.rows)


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    """Linear layers with ReLUs between them. The ends stay float32: bfloat16 cannot tell 300 from 301."""
    inner_linear = Bf16Linear if args.bf16 else nn.Linear
    layers = [nn.Linear(inputs, args.hidden_sizes[0]), nn.ReLU(inplace=True)]
    for before, after in itertools.pairwise(args.hidden_sizes):
        layers += [inner_linear(before, after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(args.hidden_sizes[-1], outputs))


class Actor(nn.Module):
    """The policy mu(s), with actions in [-1, 1]."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(obs_dim, action_dim, args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()


class Critic(nn.Module):
    """Two estimates of the value Q(s, a), each of shape (N, 1)."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.first = mlp(obs_dim + action_dim, 1, args)
        self.second = mlp(obs_dim + action_dim, 1, args)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        pair = torch.cat([obs, action], dim=1)
        return self.first(pair), self.second(pair)

    def q1(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.first(torch.cat([obs, action], dim=1))


@torch.no_grad()
def soft_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    """target <- (1 - tau) target + tau network"""
    for target_weight, weight in zip(target.parameters(), network.parameters(), strict=True):
        target_weight.lerp_(weight, tau)


class Agent(nn.Module):
    """TD3 (Fujimoto et al., arXiv 1802.09477)."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.action_dim, self.device = args, action_dim, device
        self.actor = Actor(obs_dim, action_dim, args).to(device)
        self.critic = Critic(obs_dim, action_dim, args).to(device)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critic = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), lr=args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=args.learning_rate, fused=True)
        self.updates = 0
        self.losses: dict[str, Tensor] = {}  # Tensors, since reading a number would stall a GPU.

    def random_action(self) -> np.ndarray:
        return torch.empty(self.action_dim).uniform_(-1, 1).numpy()

    @torch.no_grad()
    def explore(self, obs: np.ndarray) -> np.ndarray:
        action = self.actor(torch.as_tensor(obs, device=self.device)).cpu()
        noise = self.args.exploration_noise * torch.randn_like(action)
        return (action + noise).clamp(-1, 1).numpy()

    def target_action(self, next_obs: Tensor) -> Tensor:
        """The target policy's action, blurred so that a narrow false peak of Q is worth little."""
        action = self.target_actor(next_obs)
        noise = self.args.policy_noise * torch.randn_like(action)
        return (action + noise.clamp(-self.args.noise_clip, self.args.noise_clip)).clamp(-1, 1)

    @torch.no_grad()
    def target_q(self, batch: Batch) -> Tensor:
        """y = r + gamma min(Q1'(s', a'), Q2'(s', a')). The minimum counters overestimation."""
        next_q1, next_q2 = self.target_critic(batch.next_obs, self.target_action(batch.next_obs))
        return batch.reward + self.args.gamma * batch.not_terminal * torch.min(next_q1, next_q2)

    def update(self, batch: Batch) -> None:
        # Both critics regress on the same target.
        target_q = self.target_q(batch)
        q1, q2 = self.critic(batch.obs, batch.action)
        q1_loss = nn.functional.mse_loss(q1, target_q)
        q2_loss = nn.functional.mse_loss(q2, target_q)
        critic_loss = q1_loss + q2_loss
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()
        self.losses.update(qf1_values=q1, qf2_values=q2, qf1_loss=q1_loss, qf2_loss=q2_loss)
        self.updates += 1

        # The delay lets the critics settle before the actor trusts them.
        if self.updates % self.args.policy_frequency == 0:
            # The deterministic policy gradient: climb Q1(s, mu(s)).
            actor_loss = -self.critic.q1(batch.obs, self.actor(batch.obs)).mean()
            self.actor_optimizer.zero_grad()
            actor_loss.backward(inputs=list(self.actor.parameters()))  # and no gradients for the critic
            self.actor_optimizer.step()
            self.losses.update(actor_loss=actor_loss)

            soft_update(self.target_actor, self.actor, self.args.tau)
            soft_update(self.target_critic, self.critic, self.args.tau)


def train(args: Args) -> Path:
    """Start or continue the run that `args` describes, and return its folder."""
    with Setup(args) as setup, Episodes(make_env(args), args.seed) as env:
        agent = Agent(args, env.obs_dim, env.action_dim, setup.device)
        buffer = ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, setup.device)
        run = Run(setup, env, agent, buffer)
        step = run.start()
        obs = env.obs

        while step < args.total_timesteps:
            # Blocks end at the multiples of F, and at T. Episodes carry on across them.
            block_end = min(step - step % args.fixed_frames + args.fixed_frames, args.total_timesteps)
            block = range(step, block_end)

            # Collect F frames with the policy frozen.
            for frame in block:
                if env.over:  # The episode ended, or an evaluation had to end it.
                    obs, _ = env.reset()
                action = agent.random_action() if frame < args.learning_starts else agent.explore(obs)
                next_obs, reward, terminated, _truncated, _ = env.step(action)
                # A time limit is no terminal state: only termination stops the bootstrap.
                buffer.add(obs, action, reward, next_obs, terminated)
                obs = next_obs

            # Do an update for each of those frames, each on a minibatch of its own.
            with product_route(setup.route):
                for frame in block:
                    if frame >= args.learning_starts:
                        agent.update(buffer.sample(args.batch_size))

            step = block_end
            run.record(step)
    return run.folder


def wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """The task as the agent sees it: flat float32 observations, and flat actions in [-1, 1].

    Scores are counted beneath these wrappers, so one that scales rewards changes only what is learnt.
    """
    space: Any = env.action_space

    # Gymnasium's RescaleAction can round past a bound, and fails where low equals high.
    def rescale(action: np.ndarray) -> np.ndarray:
        share = (action.astype(np.float64).reshape(space.shape) + 1) / 2
        scaled = np.clip((1 - share) * space.low + share * space.high, space.low, space.high)
        return np.asarray(scaled, dtype=space.dtype)

    env = gym.wrappers.TransformAction(env, rescale, gym.spaces.Box(-1, 1, (space.low.size,)))
    env = gym.wrappers.FlattenObservation(env)
    flat = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(np.float32), flat)


def diagnose(agent: Agent, previous_critic: Critic, batch: Batch) -> dict[str, float]:
    q = agent.critic.q1(batch.obs, batch.action)
    next_q1, next_q2 = agent.target_critic(batch.next_obs, agent.target_action(batch.next_obs))
    return {
        "q_mean": q.mean().item(),
        "q_std": q.std().item(),
        "q_change": (q - previous_critic.q1(batch.obs, batch.action)).abs().mean().item(),
        "clip_bias": ((next_q1 - next_q2).abs() / 2).mean().item(),
    }


class Diagnostics(nn.Module):
    """What the agent measures about itself at each evaluation. Each name becomes a column of eval.csv."""

    COLUMNS = ("q_mean", "q_std", "q_change", "clip_bias")  # those that are there before they have values

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.previous_critic = copy.deepcopy(agent.critic)

    @torch.no_grad()
    def forward(self, agent: Agent, buffer: ReplayBuffer) -> dict[str, float]:
        values = diagnose(agent, self.previous_critic, buffer.sample(1000)) if len(buffer) else {}
        self.previous_critic.load_state_dict(agent.critic.state_dict())
        return values


class Bf16Linear(nn.Linear):
    """Multiplies in bfloat16 during updates. Acting (one observation) and evaluating (eval mode) do not."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 1 or not self.training:
            return super().forward(x)
        return nn.functional.linear(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()).float()


# ------------------------------------------------------------------------------------------------------------
# The algorithm ends here. The rest is plumbing, which knows no agent and is the same in every script. It
#   - evaluates and saves agent.actor in eval() mode, which must give noise-free actions in [-1, 1];
#   - logs agent.updates, agent.losses and what Diagnostics returns: any names, with tensors or numbers;
#   - saves the buffer's state_dict and the agent's attributes, and refuses by name one that it cannot save;
#   - records every field of Args, and checks its range.
# ------------------------------------------------------------------------------------------------------------

FORMAT = 3  # of the run folder
SOURCE = Path(__file__).read_text(encoding="utf-8-sig")  # now, because the file may be edited while it runs
LONGEST_EPISODE = 100_000  # steps of an evaluation's episode, where the task declares no limit
MUJOCO_WARNINGS: list[str] = []  # They come from C, where an exception would abort the process.

Score = dict[str, Any]  # an episode's return, length and success


class RunError(Exception):
    """A failure whose message tells the user what to do, and so needs no traceback."""


class EndlessEpisode(RunError):
    """A failure that leaves the networks sound, so they are saved before the run stops."""


@contextlib.contextmanager
def explained(what: str, cure: str, kind: Any = Exception) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise RunError(f"{what}: {' '.join(str(error).split())}\n{cure}") from error


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """A seed of its own for each use, so that no two streams of random numbers overlap."""
    return int(np.random.SeedSequence([seed, *purpose.encode(), *counters]).generate_state(1)[0])


def get_generators() -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [np.random.mtrand.get_bit_generator(), random.getstate(), torch.get_rng_state(), on_gpu]


def set_generators(numpy: Any, python: Any, on_cpu: Tensor, on_gpu: list[Tensor]) -> None:
    np.random.mtrand.set_bit_generator(numpy)
    random.setstate(python)
    torch.set_rng_state(on_cpu)
    torch.cuda.set_rng_state_all(on_gpu)


class Generators:
    """Stands in for the global generators within `with`, so that what draws or seeds there disturbs nobody."""

    def __init__(self, seed: int) -> None:
        self.waiting = get_generators()
        np.random.mtrand.set_bit_generator(np.random.MT19937(derive_seed(seed, "numpy")))
        random.seed(derive_seed(seed, "python"))
        torch.manual_seed(seed)
        self.swap()

    def swap(self, *_: object) -> None:
        current = get_generators()
        set_generators(*self.waiting)
        self.waiting = current

    __enter__ = __exit__ = swap


# The simulator ----------------------------------------------------------------------------------------------


def make_env(args: Args) -> gym.Env:
    """The task under the head's wrappers, with a referee between the two."""
    with explained("--env-kwargs must be a JSON object", """For example: '{"max_episode_steps": 500}'."""):
        kwargs = {**json.loads(args.env_kwargs)}
    mujoco.set_mju_user_warning(MUJOCO_WARNINGS.append)
    with Generators(derive_seed(args.seed, "making")), contextlib.ExitStack() as close_if_refused:
        try:
            task = close_if_refused.enter_context(gym.make(args.env_id, **kwargs))
        except (gym.error.Error, ImportError, TypeError) as error:
            if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
                raise  # A fault in the task's own code keeps its traceback.
            raise RunError(
                f"cannot make {args.env_id}: {error}\nCheck --env-id and --env-kwargs. MuJoCo's tasks are -v4 "
                "or -v5. Another module's task is module:Name-v0, with the module on PYTHONPATH."
            ) from error
        space = task.action_space
        if not isinstance(space, gym.spaces.Box) or space.low.dtype.kind != "f":
            raise RunError(f"the task's actions are {space}. Continuous ones are needed: a Box of floats.")
        if not (np.abs([space.low, space.high]) < np.finfo(np.float32).max).all():
            raise RunError("the task has unbounded actions. Give its Box the low and high that it can use.")
        if not task.observation_space.is_np_flattenable:
            raise RunError("the task has observations of no fixed size. Use a Box, or a Dict of them.")
        env = wrap_env(Referee(task), args)
        for layer in layers_of(env):
            has_statistics = any("RunningMeanStd" in type(part).__name__ for part in vars(layer).values())
            if has_statistics and getattr(layer, "update_running_mean", True):
                raise RunError(
                    f"{type(layer).__name__} keeps running statistics, which would change the scores and be "
                    "missing from the saved policy. Scale by constants, or normalise inside the networks."
                )
        close_if_refused.pop_all()
    return env


def layers_of(env: gym.Env) -> list[gym.Env]:
    """An environment, and every one that it wraps or holds."""
    layers = [env]
    for layer in layers:
        layers += [part for part in vars(layer).values() if isinstance(part, gym.Env) and part not in layers]
    return layers


def parts_of(space: gym.spaces.Dict | gym.spaces.Tuple) -> list[tuple[Any, gym.Space]]:
    return list(space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space))


class Referee(gym.Wrapper):
    """Counts the score in the task's own units, and stops at anything that would make it false."""

    def __init__(self, task: gym.Env) -> None:
        super().__init__(task)
        self.score: Score = {}
        self.has_succeeded = False
        self.when = "a step"  # for messages

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self.check(obs, self.observation_space)
        self.score = {"return": 0.0, "length": 0, "success": None}
        self.has_succeeded = False
        return obs, info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not np.isfinite(action).all():
            raise RunError(f"training diverged to NaN by {self.when}. Lower the learning rate.")
        obs, reward, terminated, truncated, info = self.env.step(action)
        while MUJOCO_WARNINGS:
            message = MUJOCO_WARNINGS.pop(0).partition(" Time = ")[0]
            if "unstable" in message:
                raise RunError(f"at {self.when}, MuJoCo reports: {message} Try a shorter time step.")
            if "deprecated" not in message:  # which HalfCheetah's own model draws
                warnings.warn(f"MuJoCo reports: {message}", stacklevel=1)
        if terminated or truncated:  # A task that resets itself keeps the episode's true end in info.
            for key in ("final_obs", "final_observation", "terminal_observation"):
                obs = info.get(key, obs)
        self.check(obs, self.observation_space)
        reward = float(np.asarray(reward).item())
        if not np.isfinite(np.float32(reward)):
            raise RunError(f"the environment gave a NaN or infinite reward at {self.when}.")

        self.score["return"] += reward
        self.score["length"] += 1
        facts = {**info, **(info.get("final_info") or {})}
        if facts.get("success") is not None:  # counts at any step, as in Meta-World
            self.has_succeeded |= bool(torch.as_tensor(facts["success"]).all())
        if facts.get("is_success") is not None:  # counts at the last step, as in Stable-Baselines3
            self.score["success"] = bool(torch.as_tensor(facts["is_success"]).all())
        elif facts.get("success") is not None or self.score["success"] is not None:
            self.score["success"] = self.has_succeeded
        return obs, reward, bool(terminated), bool(truncated), info

    def check(self, obs: Any, space: Any) -> None:
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            for key, part in parts_of(space):
                self.check(obs[key], part)
        elif space.shape is not None:
            values = np.asarray(obs)
            if not np.isfinite(values.astype(np.float32)).all():
                raise RunError(f"the environment gave a NaN or infinite observation at {self.when}.")
            loses_digits = space.dtype.kind != "f" and (values != values.astype(space.dtype)).any()
            if loses_digits or values.size != math.prod(space.shape):
                raise RunError(f"an observation lacks the shape or type of {space}. Declare what it has.")

    def describe_task(self) -> dict[str, Any]:
        observation, action = describe_space(self.observation_space), describe_space(self.action_space)
        return {"spaces": {"observation": observation, "action": action}, "environment": hash_task(self.env)}


def describe_space(space: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": type(space).__name__}
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return facts | {"spaces": [[str(key), describe_space(part)] for key, part in parts_of(space)]}
    for name in ("low", "high", "n", "nvec", "start"):
        if hasattr(space, name):
            words = np.ravel(getattr(space, name)).astype(str)  # as text, because JSON has no infinity
            facts[name] = " ".join(words if len(set(words)) > 1 else words[:1])
    return facts | {"shape": list(space.shape or ()), "dtype": str(space.dtype)}


def statements_of(source: str | bytes) -> list[str]:
    """A file's top-level statements, without comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            texts = [s for s in node.body if isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant)]
            node.body = [statement for statement in node.body if statement not in texts]
    return [ast.unparse(node) for node in tree.body]


def hash_task(task: gym.Env) -> str | None:
    """Of the task's classes that no installed package holds, with what they use from their own files."""
    code = set()
    for cls in {cls for layer in layers_of(task) for cls in type(layer).__mro__}:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
        if file.endswith(".py") and "-packages/" not in file and cls.__module__ not in sys.stdlib_module_names:
            definitions = collections.defaultdict(list)
            for statement in statements_of(Path(file).read_bytes()):
                for name in re.findall(r"(?m)^(?:class |def )(\w+)|^(\w+)(?:: .*)? = ", statement):
                    definitions["".join(name)].append(statement)
            names = [cls.__qualname__.split(".")[0]]
            for name in names:
                for statement in definitions.pop(name, []):
                    code.add(statement)
                    names += re.findall(r"\w+", statement)
    return hashlib.sha256(repr(sorted(code)).encode()).hexdigest() if code else None


class Episodes(gym.Wrapper):
    """Training's simulator. An episode's seed and actions lead it back, after an evaluation or a stop."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.referee = next(layer for layer in layers_of(env) if isinstance(layer, Referee))
        self.describe = self.referee.describe_task
        self.obs_dim = gym.spaces.flatdim(env.observation_space)
        self.action_dim = gym.spaces.flatdim(env.action_space)
        self.run_seed, self.frames, self.started = seed, 0, 0
        self.replays = True  # until a replay leads elsewhere
        self.may_lend = True  # Without replays, an episode must end by itself between two evaluations.
        self.ended: list[Score] = []  # until the run has logged them
        # The latest episode:
        self.over = True
        self.obs = np.zeros(self.obs_dim, np.float32)
        self.actions = array.array("f")
        self.score: Score = {}
        self.generators = Generators(seed)

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        seed = derive_seed(self.run_seed, "episode", self.started)
        self.started += 1
        self.generators = Generators(seed)
        self.referee.when = f"step {self.frames}"
        with self.generators:
            self.obs, info = self.env.reset(seed=seed)
        self.over, self.actions, self.score = False, array.array("f"), self.referee.score
        return self.obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.frames += 1
        self.referee.when = f"step {self.frames}"
        action = np.asarray(action, np.float32)  # as it is kept, and so as it would be replayed
        self.actions.extend(action.tolist())
        with self.generators:
            self.obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            self.over = self.may_lend = True
            self.ended.append(self.score | {"step": self.frames})
        return self.obs, float(reward), terminated, truncated, info

    def evaluate(self, actor: nn.Module, seeds: list[int]) -> list[Score]:
        self.referee.when = f"the evaluation at step {self.frames}"
        scores = [self.play_episode(actor, seed) for seed in seeds]
        if not self.over:
            self.load_state_dict(self.state_dict())
        self.may_lend = self.replays
        return scores

    def play_episode(self, actor: nn.Module, seed: int) -> Score:
        device = next(actor.parameters()).device
        has_limit = any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers_of(self.env))
        with Generators(seed), torch.no_grad():
            obs, _ = self.env.reset(seed=seed)
            while has_limit or self.referee.score["length"] < LONGEST_EPISODE:
                action = actor(torch.as_tensor(obs, device=device)[None])[0]
                obs, _, terminated, truncated, _ = self.env.step(action.cpu().numpy())
                if terminated or truncated:
                    return self.referee.score
        raise EndlessEpisode(
            f"an episode passed {LONGEST_EPISODE:,} steps, and the task declares no limit.\nStart a new run "
            """with --env-kwargs '{"max_episode_steps": 1000}'. --init-from keeps what this one has learnt."""
        )

    def state_dict(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("frames", "started", "replays", "may_lend", "over")}
        actions = torch.tensor(np.array(self.actions)).view(-1, self.action_dim)
        return state | {"actions": actions, "obs": self.obs.tolist(), "return": self.score.get("return")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay the latest episode. If that leads elsewhere, end it, and never replay again."""
        self.frames, self.started, self.replays = state["frames"], state["started"], state["replays"]
        if self.started and self.replays:
            self.frames -= len(state["actions"])
            self.started -= 1
            self.reset()
            for action in state["actions"].numpy():
                if not self.over:
                    self.step(action)
            same_place = (self.frames, self.obs.tolist()) == (state["frames"], state["obs"])
            self.replays = same_place and state["return"] in (None, self.score["return"])
        self.frames, self.may_lend, self.ended = state["frames"], state["may_lend"], []
        self.over = self.over or state["over"] or not self.replays
        if not self.replays:
            warnings.warn(
                "the environment does not repeat an episode given its seed. So an evaluation ends training's "
                "episode, the next waits until one has ended by itself, and a continued run is not exact.",
                stacklevel=1,
            )


# Saving and loading -----------------------------------------------------------------------------------------

CONSTANTS = (Args, type, Path, gym.Space, torch.device, torch.dtype)
NUMPY_GLOBALS: list[Any] = [np.ndarray, np.dtype, *(getattr(np.dtypes, name) for name in np.dtypes.__all__)]
NUMPY_GLOBALS += [np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0]]  # which rebuild arrays and scalars


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside its state_dict, other than constants."""
    own = {name: value for name, value in vars(module).items() if name not in vars(nn.Module())}
    return {name: x for name, x in own.items() if not isinstance(x, CONSTANTS) and not inspect.isroutine(x)}


def stateful_parts(agent: Agent) -> set[str]:
    parts = vars(agent) | dict(agent.named_children())
    return {name for name, part in parts.items() if hasattr(part, "state_dict")}


def state_of(value: Any, name: str) -> Any:
    """A value as data that torch.load(weights_only=True) will take back, with its tensors on the CPU."""
    if hasattr(value, "state_dict"):
        return state_of(value.state_dict(), name)
    if type(value) in (dict, collections.OrderedDict, collections.Counter):
        return type(value)({state_of(key, name): state_of(x, f"{name}.{key}") for key, x in value.items()})
    if type(value) in (list, tuple, set, torch.Size):
        return type(value)(state_of(part, name) for part in value)
    if isinstance(value, Tensor):
        return value.detach().cpu()
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype != object
    if is_numeric or type(value) in (type(None), bool, int, float, str):
        return value
    raise RunError(
        f"a checkpoint cannot hold the {type(value).__name__} in {name}. Use numbers, tensors, arrays, lists, "
        "dicts, the global generators, or an object with state_dict and load_state_dict."
    )


def restore(live: Any, saved: Any) -> Any:
    """The inverse of state_of. It refills `live` where it can, because others may refer to it."""
    if hasattr(live, "load_state_dict"):
        live.load_state_dict(saved)
    elif isinstance(live, Tensor) and isinstance(saved, Tensor):
        live.data = saved.to(live.device)
    elif isinstance(live, dict) and isinstance(saved, dict):
        return type(saved)({key: restore(live.get(key), part) for key, part in saved.items()})
    elif isinstance(live, list | tuple) and type(saved) is type(live) and len(saved) == len(live):
        return type(saved)(map(restore, live, saved))
    else:
        return saved
    return live


def writing(path: Path) -> Any:
    return explained(f"cannot write {path}", "Make room, then run again to continue.", OSError)


def write_file(path: Path, contents: str | dict[str, Any]) -> None:
    """Write text or tensors, so that a stop or a full disk leaves the old file whole. Nothing is no file."""
    if not contents:
        return path.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path), partial.open("wb") as file:
            if isinstance(contents, str):
                file.write(contents.encode(errors="backslashreplace"))
            else:
                torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:  # in which torch.save wraps an OSError
        raise RunError(f"cannot write {path}: {error.__context__}\nMake room, then run again.") from error
    finally:
        partial.unlink(missing_ok=True)


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    with explained(f"{path} is damaged or unreadable", "Restore it."), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load would take a flipped bit in silence
            raise ValueError("a checksum does not match")
    with explained(f"cannot load {path}", "Its checksums match."), safe_globals(NUMPY_GLOBALS):
        checkpoint = torch.load(path, weights_only=True, mmap=True)  # so that the buffer is not held twice
        version = checkpoint["format"]
    if version != FORMAT:
        cure = f"Run: python -m rud_tools migrate {folder}" if version < FORMAT else "Update this script."
        raise RunError(f"{path} has format {version}, and this script reads format {FORMAT}. {cure}")
    return checkpoint


def read_finished(folder: Path, length: int) -> dict[str, Any] | None:
    """The record of a finished run that has no checkpoint. Results without one are never overwritten."""
    names = ["eval.csv", "policy.pt", "best.pt", "config.json", "script.py", "failure.txt", "warnings.txt"]
    if not any((folder / name).exists() for name in names):
        return None
    with explained(f"cannot read the run in {folder}", "Choose another --run-dir."):
        saved = json.loads((folder / "config.json").read_bytes())
        saved |= {name: saved[name] for name in ("format", "algorithm", "args")}
        if not any((folder / name).exists() for name in names[:3]):
            return None  # It stopped before its first result.
        rows = csv.DictReader((folder / "eval.csv").read_text(encoding="utf-8-sig").splitlines())
        saved["step"] = max((int(row["step"]) for row in rows), default=0)
    if saved["step"] < length:
        raise RunError(f"{folder} has results but no checkpoint.pt, so it cannot go on. Use another --run-dir.")
    return saved


def check_same_run(folder: Path, saved: dict[str, Any], config: dict[str, Any]) -> None:
    """One run has one algorithm, one set of settings, one code and one task."""
    if saved["algorithm"] != ALGORITHM:
        raise RunError(f"{folder} is from {saved['algorithm']}, not {ALGORITHM}. Choose another --run-dir.")
    ways_on = "start a new run with --init-from, or see `python -m rud_tools migrate --help`"
    sources = (saved.get("source_code", SOURCE), SOURCE)
    then, now = (statements_of(text.partition("\n# The algorithm ends here")[0]) for text in sources)
    if then != now:
        raise RunError(f"{folder} was made by other code. Continue it with its own script.py, or {ways_on}.")
    old, new = config["defaults"] | saved["args"], dict(config["args"])
    old["env_kwargs"], new["env_kwargs"] = json.loads(old["env_kwargs"]), json.loads(new["env_kwargs"])
    if changed := [name for name in new if name not in MAY_CHANGE and old[name] != new[name]]:
        changes = ", ".join(f"--{name.replace('_', '-')} {old[name]} (now {new[name]})" for name in changed)
        raise RunError(f"{folder} was made with {changes}. Change that back, or choose another --run-dir.")
    for name, space in saved.get("spaces", {}).items():
        if space != config["spaces"][name]:
            raise RunError(f"the task's {name} space has changed.\nWas: {space}\nNow: {config['spaces'][name]}")
    if saved.get("environment") and config["environment"] not in (None, saved["environment"]):
        raise RunError(f"the environment's code has changed since {folder} began. Undo that, or {ways_on}.")


# The run ----------------------------------------------------------------------------------------------------


def check_ranges(args: Args) -> None:
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        bounds = [bound for bound in getattr(hint, "__metadata__", ()) if isinstance(bound, int | float)]
        value = getattr(args, name)
        if bounds and value is not None:
            least, most = bounds if len(bounds) == 2 else (bounds[0], sys.float_info.max)
            numbers = value if isinstance(value, tuple | list) else [value]
            if not numbers or not all(least <= number <= most for number in numbers):
                allowed = f"from {least} to {most}" if len(bounds) == 2 else f"finite and at least {least}"
                raise RunError(f"--{name.replace('_', '-')} must be {allowed}, not {value}.")


def allocate(rows: int, width: int, device: torch.device) -> Tensor:
    with explained(f"cannot allocate a buffer of {rows * width * 4 / 1e9:,.1f} GB", "Lower --buffer-size."):
        return torch.empty(rows, width, device=device)


@contextlib.contextmanager
def product_route(route: str) -> Iterator[None]:
    """On the route "onednn", PyTorch gives float32 matrix products to oneDNN, and not to MKL."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    matmul.fp32_precision = "bf16" if route == "onednn" else before  # This only permits bfloat16: see below.
    try:
        yield
    finally:
        matmul.fp32_precision = before


def is_zen_5() -> bool:
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    return "AuthenticAMD\ncpu family\t: 26\n" in cpuinfo and "avx512_bf16" in cpuinfo


def choose_route(args: Args, device: torch.device) -> str:
    """By rule and never by timing, so that one seed gives one run. oneDNN gains only on large products."""
    batch, widths = vars(args).get("batch_size", 0), vars(args).get("hidden_sizes", [])
    width = min(widths) if len(widths) > 1 else 0
    is_large = width >= 192 and batch >= 32 and batch * width**2 >= 8_000_000
    # With --bf16, only the thin first and last layers are left in float32.
    if vars(args).get("bf16") or not (device.type == "cpu" and is_large and is_zen_5()):
        return "default"
    with Generators(0), product_route("onednn"):
        inputs, weight = torch.randn(batch, widths[0]), torch.randn(widths[1], widths[0])
        product = nn.functional.linear(inputs, weight)
    exact = nn.functional.linear(inputs.double(), weight.double())
    error = (product - exact).norm() / exact.norm()  # about 3e-7 in float32, and 2e-3 in bfloat16
    return "onednn" if error < 1e-5 else "default"


class Setup(contextlib.ExitStack):
    """Prepares this process for a run, and afterwards hands it back as it was."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        check_ranges(args)
        self.args = args
        self.device = torch.device("cpu")
        if args.cuda and torch.cuda.is_available():  # which is also true of a GPU that this build cannot drive
            with explained("cannot use the GPU", "Pass --no-cuda to train on the CPU."):
                self.device = torch.ones(1, device="cuda").add(1).device
        self.route = choose_route(args, self.device)
        self.working_folder = Path.cwd()  # now, because an environment may change it
        self.folder = self.working_folder / (args.run_dir or f"runs/{new_run_name(args)}")
        self.warnings: list[str] = []

    def __enter__(self) -> "Setup":
        self.callback(os.chdir, self.working_folder)
        self.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.args.threads)
        self.enter_context(Generators(derive_seed(self.args.seed, "training")))
        self.enter_context(warnings.catch_warnings(action="always", category=UserWarning))
        warnings.filterwarnings("ignore", message=".*is out of date")  # -v4 is the closest to the paper's tasks
        warnings.showwarning = self.show_warning
        return self

    def show_warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        line = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", str(message)).split())  # without Gymnasium's colours
        if line not in self.warnings and len(self.warnings) < 100:
            tqdm.write(f"warning: {line}", file=sys.stderr)
            self.warnings.append(line)

    def lock_folder(self) -> None:
        with explained(f"cannot write to {self.folder}", "Choose another --run-dir.", (OSError, UnicodeError)):
            str(self.folder).encode()  # as TensorBoard will
            self.folder.mkdir(parents=True, exist_ok=True)
            try:  # The wait outlasts a look by `rud_tools status`.
                self.enter_context(filelock.FileLock(self.folder / ".lock", timeout=1))
            except filelock.Timeout as error:
                raise RunError(f"another process is using {self.folder}. Stop it first.") from error


def new_run_name(args: Args) -> str:
    block = f"__F{vars(args)['fixed_frames']}" if "fixed_frames" in vars(args) else ""
    name = f"{args.env_id}__{args.exp_name}{block}__seed{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
    return re.sub(r"[^\w.-]", "-", f"{name}-{uuid.uuid4().hex[:6]}")


def make_config(setup: Setup) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(setup.args):
        defaults[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    versions = {module.__name__: module.__version__ for module in (torch, gym, mujoco, np)}
    config = {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "args": {name: value for name, value in vars(setup.args).items() if name != "run_dir"},
        "defaults": defaults,
        "may_change": sorted(MAY_CHANGE),
        "script": Path(__file__).name,
        "script_hash": hashlib.sha256(SOURCE.encode()).hexdigest(),
        "versions": versions | {"python": sys.version.split()[0]},
        "device": setup.device.type,
        "route": setup.route,
        "working_folder": setup.working_folder,
        "source": None,  # the run that --init-from named
        "finished_at": 0,  # the length at which it last finished, before an extension
    }
    return json.loads(json.dumps(config, default=lambda x: None if x is dataclasses.MISSING else str(x)))


def to_number(value: Any) -> float:
    return value.detach().float().mean().item() if isinstance(value, Tensor) else float(np.mean(value))


def say(line: str) -> None:
    with tqdm.external_write_mode():
        print(line, flush=True)


class Logs:
    """TensorBoard, Weights & Biases and the progress bar."""

    def __init__(self, setup: Setup, settings: dict[str, Any], step: int, purge_step: int) -> None:
        args, self.folder = setup.args, setup.folder
        table = "|param|value|\n|-|-|"
        for name, value in settings.items():
            text = re.sub(r"[^a-zA-Z0-9 .,-]", lambda match: f"&#{ord(match[0])};", str(value))  # no Markdown
            table += f"\n|{name}|{text}|"
        with writing(self.folder):
            self.writer = SummaryWriter(str(self.folder), purge_step=purge_step)
            setup.push(self.close)
            self.writer.add_text("hyperparameters", table, step)
        self.tracker = None
        if args.track:
            with Generators(0), explained("cannot track", "Run `pip install wandb` and `wandb login`."):
                import wandb

                if not (id_file := self.folder / "wandb-id.txt").exists():
                    write_file(id_file, uuid.uuid4().hex)
                where: Any = {"project": args.wandb_project_name, "entity": args.wandb_entity}
                where |= {"id": id_file.read_text().strip(), "name": self.folder.name, "dir": self.folder}
                tracker = wandb.init(resume="allow", **where)
                self.tracker = setup.enter_context(tracker)
                tracker.config.update(settings, allow_val_change=True)
                tracker.define_metric("*", step_metric="global_step")
        self.bar = tqdm(initial=step, total=args.total_timesteps, unit="step", disable=None)
        setup.enter_context(self.bar)

    def add(self, group: str, step: int, /, **values: Any) -> None:
        scalars = {f"{group}/{name}": to_number(value) for name, value in values.items() if name != "step"}
        with writing(self.folder):
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, step)
        if self.tracker and scalars:
            self.tracker.log(scalars | {"global_step": step})

    def close(self, kind: object, *_: object) -> None:
        """Ctrl-C can jam the writer's queue, and closing would then hang. Each checkpoint has flushed it."""
        if kind is not KeyboardInterrupt:
            with writing(self.folder):
                self.writer.close()


@dataclasses.dataclass
class Results:
    """What a checkpoint holds of eval.csv, policy.pt and best.pt. Those files are never read back."""

    rows: list[dict[str, float]]
    policy: dict[str, Tensor]
    best: dict[str, Tensor]

    def add(self, row: dict[str, float], scores: list[Score], actor: nn.Module) -> None:
        self.policy = {name: tensor.to("cpu", copy=True) for name, tensor in actor.state_dict().items()}
        line = f"step {row['step']:>9,}   no episode has ended"
        if scores:
            returns = np.array([score["return"] for score in scores])
            row.update(return_mean=float(returns.mean()), return_std=float(returns.std()))
            line = f"step {row['step']:>9,}   return {returns.mean():10.6g} +- {returns.std():<10.5g}"
            successes = [score["success"] for score in scores]
            if set(successes) != {None} or any("success_rate" in earlier for earlier in self.rows):
                row["success_rate"] = successes.count(True) / len(successes)
            if all(row["return_mean"] > earlier.get("return_mean", -math.inf) for earlier in self.rows):
                self.best = self.policy
        if self.rows and row["seconds"] > self.rows[-1]["seconds"]:
            frames, seconds = (row[name] - self.rows[-1][name] for name in ("step", "seconds"))
            line += f" {frames / seconds:6.0f} steps/s"
        self.rows.append(row)
        say(line)

    def write(self, folder: Path) -> None:
        write_file(folder / "policy.pt", self.policy)
        write_file(folder / "best.pt", self.best)
        columns = ["step", "updates", "seconds", "return_mean", "return_std", *Diagnostics.COLUMNS]
        columns += [name for row in self.rows for name in row]
        table = csv.DictWriter(text := io.StringIO(), dict.fromkeys(columns), lineterminator="\n")
        table.writeheader()
        table.writerows(self.rows)
        write_file(folder / "eval.csv", text.getvalue())


class Run:
    """Starts or continues a run. Then it logs, evaluates and saves, each when it falls due."""

    logs: Logs  # opened by start, unless the run has finished

    def __init__(self, setup: Setup, env: Any, agent: Agent, buffer: Any = None) -> None:
        self.setup, self.args, self.folder = setup, setup.args, setup.folder
        self.env, self.agent, self.buffer = env, agent, buffer
        self.first_parts = stateful_parts(agent)
        self.diagnostics = Diagnostics(agent)
        self.results = Results([], {}, {})
        self.config = make_config(setup) | env.describe()
        self.training_scores: list[Score] = []  # since the last evaluation
        self.step, self.seconds = 0, 0.0
        self.began_at = self.saved_at = time.monotonic()

    def start(self) -> int:
        """Take the folder, and return the step from which training goes on."""
        length = self.args.total_timesteps
        self.setup.lock_folder()
        has_checkpoint = (self.folder / "checkpoint.pt").exists()
        saved = read_checkpoint(self.folder) if has_checkpoint else read_finished(self.folder, length)
        if saved:
            check_same_run(self.folder, saved, self.config)
            lacks_last_row = has_checkpoint and saved["results"]["rows"][-1]["step"] < length
            if saved["step"] > length or (saved["step"] == length and not lacks_last_row):
                say(f"{self.folder} is already at step {saved['step']}: nothing to do.")
                return saved["step"]
            self.load_checkpoint(saved)
        elif self.args.init_from:
            self.initialise_from(self.setup.working_folder / self.args.init_from)
        if length <= vars(self.args).get("learning_starts", 0):
            self.setup.show_warning("no update will happen: --total-timesteps is not above --learning-starts.")

        processor = "GPU" if self.setup.device.type == "cuda" else "CPU"
        say(f"{'Continuing' if saved else 'Starting'} {self.folder} at step {self.step} on the {processor}")
        write_file(self.folder / "config.json", json.dumps(self.config, indent=2) + "\n")
        write_file(self.folder / "script.py", SOURCE)
        self.write_notes()
        self.setup.push(self.write_notes)
        # TensorBoard hides the events after the checkpoint, which are about to be written again.
        self.logs = Logs(self.setup, self.config["args"], self.step, purge_step=self.step + 1 if saved else 0)
        self.began_at = time.monotonic() - self.seconds
        if not saved or self.step == length:
            self.evaluate()
            self.save_checkpoint()
        self.results.write(self.folder)
        return self.step

    def record(self, step: int) -> None:
        previous, self.step, self.seconds = self.step, step, time.monotonic() - self.began_at
        is_last = step == self.args.total_timesteps
        self.logs.bar.update(step - previous)
        for score in self.env.ended:
            self.logs.add("charts", score["step"], episodic_return=score["return"])
            self.logs.add("charts", score["step"], episodic_length=score["length"])
            self.training_scores.append(score)
        self.env.ended.clear()
        if is_last or step // 100 > previous // 100:
            self.logs.add("charts", step, SPS=step / self.seconds)
            self.logs.add("losses", step, **self.agent.losses)

        is_due = step // self.args.eval_frequency > self.results.rows[-1]["step"] // self.args.eval_frequency
        if is_last or (is_due and self.env.may_lend):
            try:
                self.evaluate()
            except EndlessEpisode:
                self.save_checkpoint()
                raise
            self.results.write(self.folder)
            self.write_notes()
        if is_last or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            self.save_checkpoint()

    def evaluate(self) -> None:
        self.check_finite()
        seed, episodes = self.args.seed, range(self.args.eval_episodes)
        seeds = [derive_seed(seed, "evaluation", self.step, episode) for episode in episodes]
        with Generators(derive_seed(seed, "measuring", self.step)), contextlib.ExitStack() as undo:
            for module in [*self.agent.modules(), *self.diagnostics.modules()]:
                undo.callback(setattr, module, "training", module.training)
            self.agent.eval()
            self.diagnostics.eval()
            scores = self.env.evaluate(self.agent.actor, seeds) if seeds else self.training_scores
            row = {name: to_number(value) for name, value in self.diagnostics(self.agent, self.buffer).items()}
        row.update(step=self.step, updates=self.agent.updates, seconds=self.seconds)
        self.results.add(row, scores, self.agent.actor)
        self.logs.add("eval", self.step, **row)
        self.training_scores = []

    def check_finite(self) -> None:
        values = [*self.agent.state_dict().values(), *self.agent.losses.values()]
        for optimizer in vars(self.agent).values():
            if isinstance(optimizer, torch.optim.Optimizer):  # A moment that overflows freezes its weight.
                values += [state.get("exp_avg_sq", 0) for state in optimizer.state.values()]
        if not all(torch.as_tensor(value).isfinite().all() for value in values):
            raise RunError(f"training diverged to NaN by step {self.step}. Lower the learning rate.")

    def write_notes(self, _kind: object = None, error: object = None, _trace: object = None) -> None:
        """The warnings so far and, as the run closes, the error that stopped it."""
        with contextlib.suppress(RunError):  # A full disk must not hide that error.
            write_file(self.folder / "warnings.txt", "".join(f"{line}\n" for line in self.setup.warnings))
            reason = str(error) if isinstance(error, RunError) else repr(error)
            write_file(self.folder / "failure.txt", f"{reason}\n" if isinstance(error, Exception) else "")

    def save_checkpoint(self) -> None:
        self.check_finite()
        if late := stateful_parts(self.agent) - self.first_parts:
            raise RunError(f"a checkpoint cannot bring back agent.{min(late)}. Make it in Agent.__init__.")
        numpy_state = [np.asarray(part).tolist() for part in np.random.get_state()]
        state = {
            "source_code": SOURCE,
            "step": self.step,
            "seconds": self.seconds,
            "results": vars(self.results),
            "warnings": [line for line in self.setup.warnings if not line.startswith("no update")],
            "training_scores": self.training_scores,
            "networks": state_of(self.agent, "agent"),
            "attributes": state_of(attributes_of(self.agent), "agent"),
            "diagnostics": state_of(self.diagnostics, "diagnostics"),
            "buffer": state_of(self.buffer, "buffer"),
            "episodes": self.env.state_dict(),
            "generators": [numpy_state, *get_generators()[1:]],
        }
        with writing(self.folder):
            self.logs.writer.flush()
        write_file(self.folder / "checkpoint.pt", self.config | state)
        self.saved_at = time.monotonic()

    def load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # What is kept is copied, so that nothing refers to the file, which the next save replaces.
        state: Any = copy.deepcopy(checkpoint | {"buffer": None})
        self.step, self.seconds = state["step"], state["seconds"]
        self.results, self.training_scores = Results(**state["results"]), state["training_scores"]
        self.setup.warnings = list(dict.fromkeys(state["warnings"] + self.setup.warnings))
        self.config |= {name: state[name] for name in ("script", "source", "finished_at")}
        if self.results.rows[-1]["step"] >= state["args"]["total_timesteps"]:
            self.config["finished_at"] = self.step
        with explained("the checkpoint does not fit this agent", "Continue it with the code that made it."):
            self.agent.load_state_dict(state["networks"])
            self.diagnostics.load_state_dict(state["diagnostics"])
            vars(self.agent).update(restore(attributes_of(self.agent), state["attributes"]))
            restore(self.buffer, checkpoint["buffer"])
        self.env.load_state_dict(state["episodes"])
        numpy_state, *others = state["generators"]
        set_generators(np.random.MT19937(), *others)
        np.random.set_state(tuple(numpy_state))

    def initialise_from(self, folder: Path) -> None:
        if not (folder / "checkpoint.pt").is_file():
            raise RunError(f"{folder} has no checkpoint.pt. --init-from needs a run that kept it.")
        source = read_checkpoint(folder)
        cure = "--init-from needs the same networks and --hidden-sizes, and spaces of the same sizes."
        with explained(f"the networks of {folder} do not fit", cure):
            self.agent.load_state_dict(source["networks"])
        self.config["source"] = {name: source[name] for name in ("script", "args", "step", "source")}


def interrupt(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)


def main() -> None:
    # Adam's moments decay into denormal numbers, which are slow. Only threads started later inherit this.
    torch.set_flush_denormal(True)
    args = tyro.cli(Args)
    if not args.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # An optimiser's step would wake any GPU that it can see.
    signal.signal(signal.SIGTERM, interrupt)
    signal.signal(signal.SIGINT, interrupt)
    try:
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:  # The simulator is closed by now. The shell should see the same signal.
        number = stop.args[0] if stop.args else signal.SIGINT
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


if __name__ == "__main__":
    main()
