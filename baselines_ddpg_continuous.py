"""OpenAI Baselines' DDPG, the one in Figure 2 of RUD's paper (Han et al., arXiv 2007.00169).

It is far from the original DDPG of ddpg_continuous.py. Its networks are small, it explores with parameter
space noise (Plappert et al., arXiv 1706.01905), and it normalizes observations and rewards.

    repeat until T steps:
        for 100 steps:
            act with this episode's perturbed actor, and store the normalized transition
        adapt the standard deviation of the parameter noise
        for 50 updates:
            sample a minibatch from the whole buffer, and update

    python baselines_ddpg_continuous.py --env-id Hopper-v4
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.13,<3", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2.4,<3",
#     "tyro>=1,<2", "tensorboard>=2.21,<3", "tqdm>=4.66,<5", "filelock>=3.25",
# ]
# ///

import copy
import dataclasses
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

ALGORITHM = "baselines_ddpg"


@dataclasses.dataclass
class Args:
    """Train an agent on an environment with continuous actions."""

    # Annotated[type, minimum, maximum] bounds a flag. The maximum, or both bounds, may be omitted.
    env_id: str = "Hopper-v4"
    """the Gymnasium environment id: Name-v0, namespace/Name-v0 or module:Name-v0"""
    env_kwargs: str = "{}"
    """a JSON object of keyword arguments for gymnasium.make"""
    seed: Annotated[int, 0] = 1
    """the random seed of the run"""
    total_timesteps: Annotated[int, 1] = 1_000_000
    """T, the total number of environment steps"""
    num_steps: Annotated[int, 1] = 100
    """the number of environment steps in a block"""
    num_updates: Annotated[int, 1] = 50
    """the number of updates after each block"""
    hidden_sizes: Annotated[tuple[int, ...], 1, 100_000] = (64, 64)
    """the hidden layer sizes of the actor and of the critic"""
    batch_size: Annotated[int, 1, 1_000_000] = 64
    """N, the number of transitions in a minibatch"""
    buffer_size: Annotated[int, 1] = 1_000_000
    """the capacity of the replay buffer, in transitions"""
    gamma: Annotated[float, 0, 1] = 0.99
    """the discount factor"""
    tau: Annotated[float, 1e-12, 1] = 0.01
    """the target smoothing coefficient: target = (1 - tau) * target + tau * source"""
    actor_learning_rate: Annotated[float, 0] = 1e-4
    """the learning rate of the actor"""
    critic_learning_rate: Annotated[float, 0] = 1e-3
    """the learning rate of the critic"""
    critic_weight_decay: Annotated[float, 0] = 1e-2
    """the L2 weight decay of the critic's hidden weights"""
    parameter_noise: Annotated[float, 0] = 0.2
    """the target action distance of the adaptive parameter noise, and its initial standard deviation"""
    eval_frequency: Annotated[int, 1] = 5000
    """the number of steps between evaluations"""
    eval_episodes: Annotated[int, 0, 100_000] = 10
    """the number of noise-free episodes in an evaluation; 0 reports the returns of training episodes instead"""
    exp_name: str = Path(__file__).stem
    """the experiment name, used in the name of a new run directory"""
    run_dir: str | None = None
    """the run directory (default: a new one under runs/); if it has a checkpoint, the run resumes"""
    init_from: str | None = None
    """a run directory whose networks initialize this new run"""
    allow_env_change: bool = False
    """resume even if the behavior or the source of the environment has changed; applies to one start"""
    checkpoint_seconds: Annotated[float, 0] = 120.0
    """the number of seconds between checkpoints; 0 saves after every iteration"""
    threads: Annotated[int, 1, 1024] = min(torch.get_num_threads(), 4)
    """the number of CPU threads for PyTorch"""
    cuda: bool = True
    """use a GPU if one is available"""
    cuda_graphs: bool = True
    """on a GPU, replay the updates as CUDA graphs: the same results, several times as fast"""
    bf16: bool = False
    """allow reduced matmul precision: TF32 on a GPU, and bfloat16 on a CPU with AMX"""
    track: bool = False
    """log the hyperparameters and TensorBoard's scalars to Weights & Biases"""
    wandb_project_name: str = "rud"
    """the Weights & Biases project name"""
    wandb_entity: str | None = None
    """the Weights & Biases entity (team or user)"""


# The flags that may change when a run resumes. Remove total_timesteps if a schedule depends on it.
RESUME_MUTABLE_ARGS = {"exp_name", "threads", "cuda", "cuda_graphs", "checkpoint_seconds", "total_timesteps"}
RESUME_MUTABLE_ARGS |= {"track", "wandb_project_name", "wandb_entity"}


class Batch(NamedTuple):
    obs: Tensor  # (N, obs_dim)
    action: Tensor  # (N, action_dim), in [-1, 1]
    reward: Tensor  # (N, 1)
    next_obs: Tensor  # (N, obs_dim)
    not_terminated: Tensor  # (N, 1)


class ReplayBuffer:
    """A ring buffer in CPU memory. Each transition is one row, so that sampling a minibatch is one gather."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.device = device
        self.field_sizes = [obs_dim, action_dim, 1, obs_dim, 1]
        gigabytes = capacity * sum(self.field_sizes) * 4 / 1e9
        with reraise_as_run_error(f"cannot allocate {gigabytes:,.1f} GB for --buffer-size {capacity}."):
            self.storage = torch.empty(capacity, sum(self.field_sizes))
        self.num_added = 0

    def __len__(self) -> int:
        return min(self.num_added, len(self.storage))

    def add(
        self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool
    ) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [not terminated]], dtype=np.float32)
        self.storage.numpy()[self.num_added % len(self.storage)] = row
        self.num_added += 1

    def sample(self, batch_size: int) -> Batch:
        rows = self.storage.index_select(0, torch.randint(len(self), (batch_size,)))
        return Batch(*rows.to(self.device, non_blocking=True).split(self.field_sizes, dim=1))


class RunningMeanStd(nn.Module):
    """A running mean and variance, by Welford's algorithm. They start at 0 and 1, with the weight `count`."""

    def __init__(self, size: int, count: float = 1e-4) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(size))
        self.variance: Tensor = nn.Buffer(torch.ones(size))
        self.count: Tensor = nn.Buffer(torch.tensor([count]))

    def update(self, value: Tensor) -> None:
        weight = 1 / self.count.add_(1)
        delta = value - self.mean
        self.mean.add_(weight * delta)
        self.variance.add_(weight * delta**2).mul_(1 - weight)

    def scale(self, value: Tensor) -> Tensor:
        return (value / (self.variance + 1e-8).sqrt()).clamp(-10, 10).float()


class ObservationNormalizer(nn.Module):
    """Baselines normalizes an observation twice: before it is stored, and again as a network's input."""

    def __init__(self, obs_dim: int) -> None:
        super().__init__()
        self.raw = RunningMeanStd(obs_dim)
        self.stored = RunningMeanStd(obs_dim, count=1e-2)

    def normalize_for_buffer(self, raw_obs: Tensor) -> Tensor:
        return self.raw.scale(raw_obs - self.raw.mean)

    def normalize_for_network(self, obs: Tensor) -> Tensor:
        return ((obs - self.stored.mean) / self.stored.variance.clamp(min=0.01).sqrt()).clamp(-5, 5).float()


def create_tanh_mlp(*sizes: int) -> nn.Sequential:
    """Create orthogonally initialized tanh layers, and an output layer with small weights."""
    layers: list[nn.Module] = []
    for in_features, out_features in itertools.pairwise(sizes):
        layer = nn.Linear(in_features, out_features)
        nn.init.orthogonal_(layer.weight, math.sqrt(2))
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.Tanh()]
    nn.init.uniform_(layer.weight, -3e-3, 3e-3)
    return nn.Sequential(*layers[:-1])


class Actor(nn.Module):
    """The deterministic policy mu(s), with actions in [-1, 1]. It saves its observation statistics."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.normaliser = ObservationNormalizer(obs_dim)
        self.net = create_tanh_mlp(obs_dim, *args.hidden_sizes, action_dim).append(nn.Tanh())

    def forward(self, raw_obs: Tensor) -> Tensor:
        return self.net(self.normaliser.normalize_for_network(self.normaliser.normalize_for_buffer(raw_obs)))


class Critic(nn.Module):
    """The Q-function Q(s, a), of shape (N, 1). The action enters at the input layer."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = create_tanh_mlp(obs_dim + action_dim, *args.hidden_sizes, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], dim=1))


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: target = (1 - tau) * target + tau * source."""
    for target_param, param in zip(target.parameters(), source.parameters(), strict=True):
        target_param.lerp_(param, tau)
    for target_buffer, buffer in zip(target.buffers(), source.buffers(), strict=True):
        target_buffer.copy_(buffer)


class Agent(nn.Module):
    """DDPG with the MuJoCo defaults of openai/baselines at ea25b9e."""

    # On a GPU, these are replayed as CUDA graphs. They must not read a global variable that changes.
    CUDA_GRAPH_METHODS = ("update_networks",)

    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.actor = Actor(obs_dim, action_dim, args).to(device)
        self.critic = Critic(obs_dim, action_dim, args).to(device)
        self.target_actor = copy.deepcopy(self.actor.net)
        self.target_critic = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.actor_learning_rate, fused=True)
        params = list(self.critic.parameters())  # each layer's weight, then its bias
        decay_group: Any = {"params": params[:-2:2], "weight_decay": args.critic_weight_decay}
        no_decay_group = {"params": [params[-2], *params[1::2]]}
        self.critic_optimizer = torch.optim.Adam(
            [decay_group, no_decay_group], args.critic_learning_rate, fused=True
        )
        self.update_count = 0
        self.losses: dict[str, Tensor] = {}  # Tensors, because .item() would wait for the GPU.

        # The state of exploration stays on the CPU. The actor gets a copy of the statistics after each block.
        self.perturbed_actor = copy.deepcopy(self.actor.net).cpu().eval()
        self.obs_normalizer = ObservationNormalizer(obs_dim).double()
        self.return_rms = RunningMeanStd(1).double()
        self.discounted_return: Tensor = nn.Buffer(torch.zeros(1, dtype=torch.float64))
        self.param_noise_std: Tensor = nn.Buffer(torch.tensor([args.parameter_noise], dtype=torch.float64))

    @torch.no_grad()
    def create_perturbed_actor(self) -> nn.Module:
        """Return a copy of the actor's network, with Gaussian noise on every weight and bias."""
        network = copy.deepcopy(self.actor.net)
        for param in network.parameters():
            param.add_(torch.randn_like(param), alpha=self.param_noise_std.item())
        return network

    def reset_episode_state(self) -> None:
        self.perturbed_actor.load_state_dict(self.create_perturbed_actor().state_dict())
        self.discounted_return.zero_()

    @torch.no_grad()
    def explore(self, raw_obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the observation as the buffer stores it, and the perturbed actor's action."""
        self.obs_normalizer.raw.update(torch.as_tensor(raw_obs))
        obs = self.obs_normalizer.normalize_for_buffer(torch.as_tensor(raw_obs))
        action = self.perturbed_actor(self.obs_normalizer.normalize_for_network(obs)[None])[0]
        self.obs_normalizer.stored.update(obs)
        return obs.numpy(), action.numpy()

    def normalize_transition(self, reward: float, raw_next_obs: np.ndarray) -> tuple[float, np.ndarray]:
        """Normalize both. The reward is divided by the standard deviation of the discounted return."""
        self.return_rms.update(self.discounted_return.mul_(self.args.gamma).add_(reward))
        next_obs = self.obs_normalizer.normalize_for_buffer(torch.as_tensor(raw_next_obs))
        return self.return_rms.scale(torch.tensor(reward)).item(), next_obs.numpy()

    @torch.no_grad()
    def adapt_param_noise(self, batch: Batch) -> None:
        """Adaptive parameter noise: scale it by 1% towards the target root mean square action distance."""
        normalized_obs = self.actor.normaliser.normalize_for_network(batch.obs)
        distance = (
            (self.create_perturbed_actor()(normalized_obs) - self.actor.net(normalized_obs))
            .square()
            .mean()
            .sqrt()
        )
        self.param_noise_std.mul_(1 / 1.01 if distance > self.args.parameter_noise else 1.01)
        self.losses.update(noise_distance=distance, noise_sigma=self.param_noise_std.clone())

    @torch.no_grad()
    def compute_target_q(self, batch: Batch) -> Tensor:
        """y = r + gamma Q'(s', mu'(s'))"""
        normalized_next_obs = self.actor.normaliser.normalize_for_network(batch.next_obs)
        next_q = self.target_critic(normalized_next_obs, self.target_actor(normalized_next_obs))
        return batch.reward + self.args.gamma * batch.not_terminated * next_q

    def update(self, batch: Batch) -> None:
        self.update_networks(batch)
        self.update_count += 1

    def update_networks(self, batch: Batch) -> None:
        normalized_obs = self.actor.normaliser.normalize_for_network(batch.obs)
        q = self.critic(normalized_obs, batch.action)
        q_loss = nn.functional.mse_loss(q, self.compute_target_q(batch))
        actor_loss = -self.critic(normalized_obs, self.actor.net(normalized_obs)).mean()

        # Both gradients are taken before either step, so the actor's uses the critic before its update.
        self.critic_optimizer.zero_grad()
        self.actor_optimizer.zero_grad()
        q_loss.backward()
        actor_loss.backward(inputs=list(self.actor.parameters()))  # skips the critic's gradients
        self.critic_optimizer.step()
        self.actor_optimizer.step()

        soft_update(self.target_actor, self.actor.net, self.args.tau)
        soft_update(self.target_critic, self.critic, self.args.tau)
        self.losses.update(qf1_values=q, qf1_loss=q_loss, actor_loss=actor_loss)


def train(args: Args, on_evaluation: Callable[[dict], Any] | None = None) -> Path:
    """Start or resume the run that `args` describes, and return its run directory."""
    with open_run(args, on_evaluation) as run:  # `run` creates the environment, evaluates, logs and saves.
        env = run.env
        agent = Agent(args, env.obs_dim, env.action_dim, run.device)
        buffer = ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, run.device)
        global_step = run.start_or_resume(agent, buffer)
        raw_obs = env.last_obs

        while global_step < args.total_timesteps:
            # Collect a block. The last may be short, and an episode may span several blocks.
            block_end = min((global_step // args.num_steps + 1) * args.num_steps, args.total_timesteps)
            for _ in range(global_step, block_end):
                if env.needs_reset:
                    raw_obs, _ = env.reset()
                    agent.reset_episode_state()
                obs, action = agent.explore(raw_obs)
                raw_obs, reward, terminated, _truncated, _ = env.step(action)
                reward, next_obs = agent.normalize_transition(reward, raw_obs)
                # The target bootstraps through a truncation (time limit), but not through a termination.
                buffer.add(obs, action, reward, next_obs, terminated)
            agent.actor.normaliser.load_state_dict(agent.obs_normalizer.state_dict())

            # Adapt the noise, and then update. A short block gets proportionally fewer updates.
            agent.adapt_param_noise(buffer.sample(args.batch_size))
            while agent.update_count < block_end * args.num_updates // args.num_steps:
                agent.update(buffer.sample(args.batch_size))

            global_step = block_end
            run.end_iteration(global_step)
    return run.run_dir


def wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """Give the agent flat float32 observations, and flat actions in [-1, 1]. Returns are counted below this."""
    action_space: Any = env.action_space
    low = action_space.low
    high = action_space.high

    # Gymnasium's RescaleAction can round past a bound, and fails where low equals high.
    def rescale_action(action: np.ndarray) -> np.ndarray:
        fraction = (action.astype(np.float64).reshape(action_space.shape) + 1) / 2
        env_action = np.clip((1 - fraction) * low + fraction * high, low, high)
        return np.asarray(env_action, dtype=action_space.dtype)

    env = gym.wrappers.TransformAction(env, rescale_action, gym.spaces.Box(-1, 1, (low.size,)))
    env = gym.wrappers.FlattenObservation(env)
    observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda obs: obs.astype(np.float32), observation_space)


def compute_diagnostics(agent: Agent, previous_networks: Any, buffer: ReplayBuffer) -> dict[str, Tensor]:
    """Return more columns for eval.csv. `previous_networks` has the networks of the last evaluation."""
    batch = buffer.sample(1000)
    normalized_obs = agent.actor.normaliser.normalize_for_network(batch.obs)
    q = agent.critic(normalized_obs, batch.action)
    return {
        "q_mean": q.mean(),
        "q_std": q.std(),
        "q_change": (q - previous_networks.critic(normalized_obs, batch.action)).abs().mean(),
        "action_saturation": (agent.actor.net(normalized_obs).abs() > 0.999).float().mean(),
    }


# The algorithm ends here. The infrastructure below evaluates, logs and saves, and is the same in every script.

import ast
import contextlib
import copy
import csv
import dis
import functools
import gc
import hashlib
import inspect
import io
import itertools
import json
import os
import random
import re
import signal
import sys
import textwrap
import threading
import time
import traceback
import types
import typing
import warnings
import zipfile
from collections.abc import Callable, Iterator

import filelock
import mujoco
import tyro
from tqdm import tqdm

sys.modules.setdefault("tensorboard.compat.notf", sys)  # Prevents an import of TensorFlow, which crashes Colab.
from torch.utils.tensorboard import SummaryWriter

FORMAT_VERSION = 5  # of the run directory
SCRIPT_SOURCE = Path(__file__).read_text(encoding="utf-8-sig")  # The file may be edited during the run.


# Errors and arguments -----------------------------------------------------------------------------------------


class RunError(Exception):
    """An error whose message names the cause and the fix. The command line prints it without a traceback."""


@contextlib.contextmanager
def reraise_as_run_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise RunError(f"{message}\n{reason}") from error


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def normalize_args(args: Args) -> None:
    """Convert NumPy values in `args` to Python values, and lists to tuples where the default is a tuple."""
    for name, value in vars(args).items():
        if isinstance(value, np.generic):
            setattr(args, name, value.item())
        elif isinstance(value, list | tuple | np.ndarray) and isinstance(getattr(Args, name, None), tuple):
            setattr(args, name, tuple(item.item() if isinstance(item, np.generic) else item for item in value))


def validate_args(args: Args) -> None:
    """Check the types and bounds of `args`, and that the networks fit in memory."""
    for name, hint in typing.get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        bounds = [bound for bound in getattr(hint, "__metadata__", ()) if isinstance(bound, int | float)]
        if bounds:
            validate_number(format_flag(name), value, hint.__origin__, *bounds)
        elif hint in (bool, str) and not isinstance(value, hint | os.PathLike) and name != "env_kwargs":
            raise RunError(f"{format_flag(name)} must be a {hint.__name__}, got {value!r}.")

    # An actor and a critic each have float32 weights, gradients and two Adam moments.
    hidden_sizes = getattr(args, "hidden_sizes", ())
    network_bytes = 2 * 4 * 4 * sum(rows * columns for rows, columns in itertools.pairwise(hidden_sizes))
    if network_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise RunError(f"--hidden-sizes {hidden_sizes} needs {network_bytes / 1e9:,.0f} GB of memory or more.")


def validate_number(flag: str, value: Any, value_type: Any, minimum: float, maximum: float = np.inf) -> None:
    """Check a number, or a sequence of numbers, against Annotated[value_type, minimum, maximum]."""
    item_types = typing.get_args(value_type) or (value_type,)
    if value is None and type(None) in item_types:
        return
    is_sequence = typing.get_origin(value_type) in (tuple, list)
    if is_sequence and not (isinstance(value, tuple | list) and value):
        raise RunError(f"{flag} must be a tuple of one or more numbers, got {value!r}.")

    for number in value if is_sequence else [value]:
        if float in item_types and not isinstance(number, int | float):
            raise RunError(f"{flag} must be a number, got {value!r}.")
        if float not in item_types and type(number) is not int:
            raise RunError(f"{flag} must be an int, got {value!r}.")
        if not minimum <= number <= maximum or number == np.inf:
            raise RunError(f"{flag} must be finite and in [{minimum}, {maximum}], got {value}.")


def parse_env_kwargs(text: str) -> dict[str, Any]:
    with reraise_as_run_error(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', got {text!r}."""):
        return {**json.loads(text)}


# Random number generators -------------------------------------------------------------------------------------


def derive_seed(seed: int, stream_name: str, *indices: int) -> int:
    """Return an independent seed for each combination of the arguments."""
    return int(np.random.SeedSequence([seed, *stream_name.encode(), *indices]).generate_state(1)[0])


def get_rng_state() -> dict[str, Any]:
    """Return the state of the global CPU RNGs, as plain data."""
    return {
        "numpy": [np.asarray(item).tolist() for item in np.random.get_state()],
        "python": random.getstate(),
        "torch": bytes(torch.get_rng_state().numpy()),
    }


def set_rng_state(state: dict[str, Any]) -> None:
    np.random.set_state(tuple(state["numpy"]))
    random.setstate(state["python"])
    torch.set_rng_state(torch.tensor(list(state["torch"]), dtype=torch.uint8))


class IsolatedRng:
    """A private state of the global CPU RNGs, which is active inside each `with` block."""

    def __init__(self, seed: int) -> None:
        self.numpy_generator: np.random.BitGenerator = np.random.MT19937(derive_seed(seed, "numpy"))
        self.python_state = random.Random(derive_seed(seed, "python")).getstate()
        self.torch_state = torch.Generator().manual_seed(seed).get_state()

    def swap_rng_state(self, *_exc_info: object) -> None:
        numpy_generator = np.random.mtrand.get_bit_generator()
        np.random.mtrand.set_bit_generator(self.numpy_generator)
        self.numpy_generator = numpy_generator

        python_state = random.getstate()
        random.setstate(self.python_state)
        self.python_state = python_state

        torch_state = torch.get_rng_state()
        torch.set_rng_state(self.torch_state)
        self.torch_state = torch_state

    __enter__ = swap_rng_state
    __exit__ = swap_rng_state


@contextlib.contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seed the global CPU and CUDA RNGs, and restore them on exit. This is too slow to use at every step."""
    with IsolatedRng(seed), torch.random.fork_rng([0] if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        yield


# The environment ----------------------------------------------------------------------------------------------

MAX_EVAL_EPISODE_STEPS = 100_000  # applies if the environment has no TimeLimit
MAX_FLOAT32 = 3e38
MUJOCO_WARNINGS: list[str] = []  # MuJoCo's callback only appends, because an exception there aborts Python.
EPISODE_BOUNDARY_ERROR = (
    "a wrapper in wrap_env changes terminated or truncated, so episode returns would be incorrect. "
    "Set max_episode_steps in --env-kwargs instead."
)


def make_env(args: Args, base_env_factory: Callable[[Args], gym.Env] | None = None) -> gym.Env:
    """Create `args.env_id`, or call `base_env_factory`. Wrap the result in a Monitor, and apply wrap_env."""
    mujoco.set_mju_user_warning(MUJOCO_WARNINGS.append)
    with fork_rng(derive_seed(args.seed, "making")), contextlib.ExitStack() as cleanup_stack:
        initial_rng_state = get_rng_state()
        base_env = cleanup_stack.enter_context((base_env_factory or make_base_env)(args))
        validate_spaces(base_env)

        monitor = Monitor(base_env)
        monitor.constructor_used_rng = get_rng_state() != initial_rng_state
        env = wrap_env(monitor, args)
        validate_wrappers(env, base_env)
        cleanup_stack.pop_all()
    return env


def make_base_env(args: Args) -> gym.Env:
    try:
        return gym.make(args.env_id, **parse_env_kwargs(args.env_kwargs))
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # The environment's author needs the traceback.
        raise RunError(
            f"cannot create {args.env_id}: {error}\nCheck --env-id and --env-kwargs. MuJoCo's environments are "
            "-v4 or -v5, and a custom one is module:Name-v0, with the module on PYTHONPATH."
        ) from error


def validate_spaces(env: gym.Env) -> None:
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"):
        raise RunError(f"action_space must be a Box of floats, got {space}.")
    if not float(np.abs([space.low, space.high]).max()) < MAX_FLOAT32:
        raise RunError(f"action_space of {env} must be bounded, got {space}. Remove any ClipAction wrapper.")
    if not env.observation_space.is_np_flattenable:
        raise RunError(f"observation_space must have a fixed size, as a Box has, got {env.observation_space}.")


def validate_wrappers(env: gym.Env, base_env: gym.Env) -> None:
    for wrapper in get_wrapper_chain(env):
        if isinstance(wrapper, gym.wrappers.TimeLimit) and wrapper not in get_wrapper_chain(base_env):
            raise RunError(EPISODE_BOUNDARY_ERROR)
        has_running_stats = any("RunningMeanStd" in type(value).__name__ for value in vars(wrapper).values())
        if has_running_stats and getattr(wrapper, "update_running_mean", True):
            raise RunError(f"{type(wrapper).__name__} keeps running statistics. Scale by constants instead.")


def get_wrapper_chain(env: gym.Env) -> list[gym.Env]:
    """Return `env`, and every environment that it wraps or holds in an attribute."""
    chain = [env]
    for wrapper in chain:
        chain += [
            value for value in vars(wrapper).values() if isinstance(value, gym.Env) and value not in chain
        ]
    return chain


def get_subspaces(space: gym.Space) -> list[tuple[Any, gym.Space]]:
    if isinstance(space, gym.spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, gym.spaces.Tuple) else []


class Monitor(gym.Wrapper):
    """Records an episode's unscaled return, length and success, and rejects values that would falsify them."""

    constructor_used_rng = False  # whether the environment's constructor drew from a global RNG

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.validate_observation(obs, self.observation_space)
        self.episode_stats: dict[str, Any] = {"return": 0.0, "length": 0, "success": None}
        self.episode_done = False
        self.any_step_succeeded = False
        return obs, info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not np.isfinite(action).all():
            raise RunError(f"training diverged: the policy returned action={action}. Lower the learning rate.")
        if self.episode_done:
            raise RunError(EPISODE_BOUNDARY_ERROR)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.check_mujoco_warnings()

        self.episode_done = bool(terminated or truncated)
        if self.episode_done:  # An environment that resets itself puts the last observation in info.
            for key in ("final_obs", "final_observation", "terminal_observation"):
                obs = info.get(key, obs)
        self.validate_observation(obs, self.observation_space)
        reward = float(np.asarray(reward).item())
        if not abs(reward) < MAX_FLOAT32:
            raise RunError(f"env.step returned reward={reward}, which is not a finite float32.")

        self.episode_stats["return"] += reward
        self.episode_stats["length"] += 1
        self.record_success({**info, **(info.get("final_info") or {})})
        return obs, reward, bool(terminated), bool(truncated), info

    def record_success(self, info: dict[str, Any]) -> None:
        if info.get("success") is not None:  # Meta-World's convention: any step counts.
            self.any_step_succeeded |= bool(torch.as_tensor(info["success"]).all())
        if info.get("is_success") is not None:  # Stable-Baselines3's convention: the last step counts.
            self.episode_stats["success"] = bool(torch.as_tensor(info["is_success"]).all())
        elif info.get("success") is not None or self.episode_stats["success"] is not None:
            self.episode_stats["success"] = self.any_step_succeeded

    def check_mujoco_warnings(self) -> None:
        while MUJOCO_WARNINGS:
            message = "MuJoCo reports: " + MUJOCO_WARNINGS.pop(0).partition(" Time = ")[0]
            if "unstable" in message:
                raise RunError(f"{message} Reduce the model's timestep.")
            warnings.warn(message, stacklevel=1)

    def validate_observation(self, obs: Any, space: Any) -> None:
        if space.shape is None:
            for key, subspace in get_subspaces(space):
                self.validate_observation(obs[key], subspace)
        elif not np.isfinite(np.float32(obs)).all():
            raise RunError(f"the environment returned observation={obs}, which is not a finite float32.")
        elif space.dtype.kind != "f" and not np.array_equal(obs, np.asarray(obs).astype(space.dtype)):
            raise RunError(f"observation={obs} is not representable in observation_space.dtype={space.dtype}.")


def get_monitor(env: gym.Env) -> Monitor:
    return next(wrapper for wrapper in get_wrapper_chain(env) if isinstance(wrapper, Monitor))


def run_eval_episode(actor: nn.Module, env: gym.Env, monitor: Monitor, seed: int) -> dict[str, Any]:
    """Run one episode without exploration noise, and return its statistics."""
    has_time_limit = any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in get_wrapper_chain(env))
    # oneDNN is disabled because it may reduce precision, and is slow on one observation.
    with IsolatedRng(seed), torch.no_grad(), torch.backends.mkldnn.flags(False, allow_tf32=None):
        obs, _ = env.reset(seed=seed)
        while has_time_limit or monitor.episode_stats["length"] < MAX_EVAL_EPISODE_STEPS:
            action = actor(torch.as_tensor(obs)[None])[0].numpy()
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                if not monitor.episode_done:
                    raise RunError(EPISODE_BOUNDARY_ERROR)
                return monitor.episode_stats
    raise RunError(
        f"an evaluation episode exceeded {MAX_EVAL_EPISODE_STEPS:,} steps. "
        "Start a new run with max_episode_steps in --env-kwargs, and with --init-from."
    )


class ResumableEnv(gym.Wrapper):
    """Restores the training episode, after an evaluation or a restart, by replaying its seed and actions."""

    def __init__(self, args: Args, seed: int) -> None:
        super().__init__(make_env(args))
        self.env_id = args.env_id
        self.run_seed = seed
        self.monitor = get_monitor(self.env)
        self.obs_dim = gym.spaces.flatdim(self.observation_space)
        self.action_dim = gym.spaces.flatdim(self.action_space)

        self.step_count = 0
        self.episode_count = 0
        self.is_deterministic = True  # until a replay differs
        self.can_evaluate = True  # Without replays, an episode must end between two evaluations.
        self.completed_episodes: list[dict[str, Any]] = []  # until they are logged

        self.needs_reset = True
        self.last_obs = np.zeros(self.obs_dim, np.float32)
        self.episode_actions: list[np.ndarray] = []
        self.episode_return = 0.0

    def reset(self, **_kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.episode_count += 1
        self.needs_reset = False
        self.episode_actions = []
        self.last_obs, info = self.reset_current_episode()
        return self.last_obs, info

    def reset_current_episode(self) -> tuple[np.ndarray, dict[str, Any]]:
        seed = derive_seed(self.run_seed, "episode", self.episode_count - 1)
        self.env_rng = IsolatedRng(seed)  # The environment may draw from the global RNGs, or seed them.
        with fork_rng(seed), self.env_rng:
            return self.env.reset(seed=seed)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.step_count += 1
        self.episode_actions.append(np.array(action, np.float32))
        with self.env_rng:
            self.last_obs, reward, terminated, truncated, info = self.env.step(self.episode_actions[-1].copy())
        self.episode_return = self.monitor.episode_stats["return"]

        if terminated or truncated:
            if not self.monitor.episode_done:
                raise RunError(EPISODE_BOUNDARY_ERROR)
            self.needs_reset = True
            self.can_evaluate = True
            self.completed_episodes.append(self.monitor.episode_stats | {"step": self.step_count})
        return self.last_obs, float(reward), terminated, truncated, info

    def evaluate_policy(self, actor: nn.Module, seeds: list[int]) -> list[dict[str, Any]]:
        episodes = [run_eval_episode(actor, self.env, self.monitor, seed) for seed in seeds]
        if not self.needs_reset:
            self.replay_episode()
        self.can_evaluate = self.is_deterministic
        return episodes

    def replay_episode(self) -> None:
        """Replay the current episode. If the result differs, abandon the episode and never replay again."""
        has_episode = self.episode_actions or not self.needs_reset
        if has_episode and self.is_deterministic:
            obs, _ = self.reset_current_episode()
            with self.env_rng:
                for action in self.episode_actions:
                    if not self.monitor.episode_done:
                        obs = self.env.step(action.copy())[0]
            is_same_return = (
                not self.episode_actions or self.episode_return == self.monitor.episode_stats["return"]
            )
            self.is_deterministic = is_same_return and np.array_equal(obs, self.last_obs)
        if not self.is_deterministic:
            self.needs_reset = True
            warnings.warn("the environment is nondeterministic, so resuming is not bit-exact.", stacklevel=1)

    def get_metadata(self) -> dict[str, Any]:
        return get_env_metadata(self.monitor.env, self.env_id)

    def probe_env(self) -> list[float] | None:
        return probe_env(self.monitor)

    def state_dict(self) -> dict[str, Any]:
        episode_actions = np.array(self.episode_actions, np.float32).reshape(-1, self.action_dim)
        return {
            "step_count": self.step_count,
            "episode_count": self.episode_count,
            "is_deterministic": self.is_deterministic,
            "can_evaluate": self.can_evaluate,
            "needs_reset": self.needs_reset,
            "last_obs": self.last_obs.tolist(),
            "episode_actions": torch.tensor(episode_actions),
            "episode_return": self.episode_return,
        }

    def load_state_dict(self, state: dict[str, Any], replay: bool = True) -> None:
        """Restore the counters and the current episode. Without `replay`, a new episode follows instead."""
        self.step_count = state["step_count"]
        self.episode_count = state["episode_count"]
        self.is_deterministic = state["is_deterministic"]
        self.can_evaluate = state["can_evaluate"]
        if not replay:
            return
        self.needs_reset = state["needs_reset"]
        self.last_obs = np.array(state["last_obs"], np.float32)
        self.episode_actions = list(state["episode_actions"].numpy())
        self.episode_return = state["episode_return"]
        self.replay_episode()


# Identifying the environment by its behavior ------------------------------------------------------------------

PROBE_STEP_COUNT = 100
PROBE_RESET_INTERVAL = 20  # Short episodes keep a chaotic simulation from amplifying rounding differences.


def probe_env(monitor: Monitor) -> list[float] | None:
    """Return checksums of a short, fixed rollout, or None if they would not be reproducible."""
    if monitor.constructor_used_rng:  # Then the environment depends on --seed.
        return None
    checksums = run_probe_rollout(monitor)
    return checksums if checksums == run_probe_rollout(monitor) else None


def run_probe_rollout(monitor: Monitor) -> list[float]:
    """Return the episode count, and randomly weighted sums of the rewards and of the observations."""
    rng = np.random.default_rng(0)
    space: Any = monitor.action_space
    episode_count = 0
    reward_checksum = 0.0
    obs_checksum = 0.0
    with fork_rng(0):
        for step in range(PROBE_STEP_COUNT):
            if step % PROBE_RESET_INTERVAL == 0 or monitor.episode_done:
                monitor.reset(seed=episode_count)
                episode_count += 1
            action = np.asarray(rng.uniform(space.low, space.high), space.dtype)
            obs, reward, *_ = monitor.step(action)
            flat_obs = np.asarray(gym.spaces.flatten(monitor.observation_space, obs), np.float64)
            reward_checksum += rng.uniform(0.5, 1.5) * reward
            obs_checksum += float(np.sum(rng.uniform(0.5, 1.5, flat_obs.size) * flat_obs))
    return [episode_count, reward_checksum, obs_checksum]


def do_probes_differ(first: list[float] | None, second: list[float] | None) -> bool:
    """Return True if both probes exist, and differ by more than rounding."""
    return bool(first and second and not np.allclose(first, second, rtol=1e-6, atol=0))


# Identifying code by its source -------------------------------------------------------------------------------


class ImportTimes(dict[str, float]):
    """A finder for sys.meta_path that finds nothing, but records when each module is imported or reloaded."""

    def find_spec(self, name: str, *_args: object) -> None:
        self[name] = time.time()


PROCESS_START_TIME = time.time() - time.thread_time()  # an upper bound
IMPORT_TIMES = ImportTimes()
sys.meta_path.insert(0, typing.cast(Any, IMPORT_TIMES))


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def parse_without_docstrings(source: str | bytes) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not is_docstring(statement)]
    return tree


def normalize_source(source: str | bytes) -> str:
    """Return Python source without its comments, docstrings and formatting."""
    return ast.unparse(parse_without_docstrings(source))


def is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def normalize_algorithm_section(script_source: str) -> str:
    return normalize_source(script_source.partition("\n# The algorithm ends here")[0])


def is_library_module(name: str) -> bool:
    return name.partition(".")[0] in {"gymnasium", *sys.stdlib_module_names}


def get_module_path(name: str) -> Path | None:
    """Return the file of a module, or None for a notebook's namespace."""
    path = getattr(sys.modules.get(name), "__file__", None)
    return Path(path) if path else None


def hash_module(name: str, path: Path) -> str:
    """Hash the source file of a module. Raise RunError if it has an edit that has not been loaded."""
    if name == __name__:
        return hash_text(normalize_algorithm_section(SCRIPT_SOURCE))
    module = sys.modules[name]
    source_hash = hash_text(normalize_source(path.read_bytes()))

    load_time = IMPORT_TIMES.get(name, PROCESS_START_TIME)
    bytecode_path = getattr(module, "__cached__", None) or ""
    if name not in IMPORT_TIMES and not sys.dont_write_bytecode and os.access(bytecode_path, os.W_OK):
        load_time = os.path.getmtime(bytecode_path)  # An import rewrites bytecode that is out of date.

    # The hash is kept on the module's spec, which a reload replaces. So rewriting the same text is no edit.
    spec_attributes = vars(module.__spec__ or module)
    if not load_time < path.stat().st_mtime <= time.time():
        spec_attributes.setdefault("loaded_source_hash", source_hash)
    if spec_attributes.get("loaded_source_hash") != source_hash:
        raise RunError(
            f"{path} was modified after its import. Call importlib.reload({name}), or restart Python."
        )
    return source_hash


class ValueHasher:
    """Hashes values by their contents, so that the hash is the same in every process and directory.

    A class or function counts by its source if a notebook or `source_module` defines it, and else by its name.
    """

    def __init__(self, source_module: str | None = None) -> None:
        self.source_module = source_module
        self.visited: dict[int, object] = {}

    def hash_value(self, value: Any) -> str:
        if isinstance(value, str | os.PathLike):
            return hash_text(Path(value).name if os.path.isabs(value) else str(value))
        if isinstance(value, np.ndarray | Tensor):
            return self.hash_array(value.numpy(force=True) if isinstance(value, Tensor) else value)
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else value
            return hash_text(" ".join(map(self.hash_value, items)))
        if isinstance(value, set | frozenset):
            return hash_text(" ".join(sorted(map(self.hash_value, value))))
        if isinstance(value, int | float | bytes | None):
            return hash_text(repr(value))
        if id(value) in self.visited:
            return ""
        self.visited[id(value)] = value
        return self.hash_value(self.get_contents(value))

    def hash_array(self, array: np.ndarray) -> str:
        if array.dtype.hasobject:
            return self.hash_value(array.tolist())
        return hashlib.sha256(array.tobytes()).hexdigest()

    def get_contents(self, value: Any) -> Any:
        """Return the values that define a function, a class or another object."""
        if inspect.isfunction(value):
            return self.get_function_contents(value)
        if inspect.isclass(value):
            return self.get_class_contents(value)
        if inspect.ismodule(value):
            return value.__name__
        if hasattr(type(value), "to_csv"):  # The repr of a pandas object omits its middle rows.
            return value.to_csv()
        if isinstance(value, types.SimpleNamespace) or not is_library_module(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None) or self.format_value(value)]
        # A partial, a property or a decorated function holds a function in one of these attributes.
        names = ("func", "args", "keywords", "fget", "__func__", "__wrapped__")
        return [getattr(value, name) for name in names if hasattr(value, name)] or self.format_value(value)

    def format_value(self, value: object) -> str:
        with np.printoptions(threshold=sys.maxsize):
            return re.sub(r" at 0x\w+", "", repr(value))

    def counts_by_source(self, definition: Any) -> bool:
        name = definition.__module__ or ""
        return name == self.source_module or not (is_library_module(name) or get_module_path(name))

    def get_class_contents(self, cls: type) -> Any:
        if not self.counts_by_source(cls):
            return cls.__qualname__
        attributes = {name: value for name, value in vars(cls).items() if callable(value) or name[:2] != "__"}
        return [cls.__qualname__, cls.__bases__, attributes]

    def get_function_contents(self, function: types.FunctionType) -> Any:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        contents = [function.__qualname__, function.__defaults__, function.__kwdefaults__, closure]
        if not self.counts_by_source(function):
            return contents

        codes = [function.__code__]
        for code in codes:  # Nested functions and comprehensions have code objects of their own.
            codes += filter(inspect.iscode, code.co_consts)
        instructions = [instruction for code in codes for instruction in dis.get_instructions(code)]
        global_names = [
            instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL"
        ]
        global_values = [function.__globals__.get(name) for name in global_names]
        try:
            source = normalize_source(textwrap.dedent(inspect.getsource(function.__code__)))
        except (OSError, SyntaxError):  # There is no source under `python -c`, or for a lambda inside a call.
            source = str([(step.opname, step.argrepr.partition(" at 0x")[0]) for step in instructions])
        return [contents, global_values, source]


def hash_env_sources(base_env: Any, env_id: str) -> dict[str, str]:
    """Return the hash of the registration and of each file or notebook class that defines `base_env`."""
    spec = gym.spec(base_env.unwrapped.spec.id)
    entry_point: Any = spec.entry_point
    if isinstance(entry_point, str):
        entry_point = gym.envs.registration.load_env_creator(entry_point)
    classes = [cls for wrapper in get_wrapper_chain(base_env) for cls in type(wrapper).__mro__]
    creator = getattr(entry_point, "func", entry_point)  # unwraps a functools.partial

    source_names = {}
    for name in {*env_id.split(":")[:-1], *(definition.__module__ for definition in [*classes, creator])}:
        path = get_module_path(name)
        if path and path.suffix == ".py" and not is_library_module(name):
            source_names[hash_module(name, path)] = f"{path.parent.name}/{path.name}"
    for cls in classes:
        if ValueHasher().counts_by_source(cls):
            source_names[ValueHasher().hash_value(cls)] = f"class {cls.__qualname__}"
        elif is_stale_class(cls):
            raise RunError(
                f"{spec.id} uses {cls} from before its module was reloaded. Call gym.register again."
            )

    registration = [entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers]
    source_names[ValueHasher().hash_value(registration)] = f"the registration of {spec.id}"
    return dict(sorted(source_names.items()))


def is_stale_class(cls: type) -> bool:
    """Return True if the module of `cls` now defines an unrelated class of the same name."""
    current = getattr(sys.modules.get(cls.__module__), cls.__qualname__, cls)
    return inspect.isclass(current) and current.__module__ == cls.__module__ and cls not in current.__mro__


def serialize_space(space: gym.Space) -> dict[str, Any]:
    metadata: dict[str, Any] = {"kind": type(space).__name__}
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        metadata["spaces"] = [[str(key), serialize_space(subspace)] for key, subspace in get_subspaces(space)]
        return metadata
    for name in sorted({"low", "high", "n", "nvec", "start"} & set(dir(space))):
        values = np.ravel(getattr(space, name)).astype(str)  # JSON has no infinity.
        metadata[name] = " ".join(values if len(set(values)) > 1 else values[:1])
    return metadata | {"shape": list(space.shape or ()), "dtype": str(space.dtype)}


def get_env_metadata(base_env: gym.Env, env_id: str) -> dict[str, Any]:
    """Return the entries of config.json that describe the environment's spaces and source."""
    source_names = hash_env_sources(base_env, env_id)
    return {
        "spaces": {
            "observation": serialize_space(base_env.observation_space),
            "action": serialize_space(base_env.action_space),
        },
        "environment": hash_text(" ".join(source_names)),
        "env_sources": source_names,
    }


def find_definitions(names: list[str]) -> dict[str, object]:
    """Return the named globals of this script, and the methods of those that are classes."""
    definitions = {name: globals().get(name) for name in names}
    for name in names:
        if inspect.isclass(definitions[name]):
            for method_name, method in vars(definitions[name]).items():
                if callable(method) or isinstance(method, property | classmethod):
                    definitions[f"{name}.{method_name}"] = method
    return definitions


ALGORITHM_NAMES = re.findall(r"(?m)^(?:class|def) (\w+)", normalize_algorithm_section(SCRIPT_SOURCE))
ORIGINAL_DEFINITIONS = find_definitions(ALGORITHM_NAMES)


def hash_overrides() -> dict[str, str]:
    """Hash each class, method or function of the algorithm section that has been replaced at run time."""
    overrides = {}
    for name, definition in find_definitions(ALGORITHM_NAMES).items():
        if definition is not ORIGINAL_DEFINITIONS.get(name):
            hasher = ValueHasher(source_module=getattr(definition, "__module__", None))
            overrides[name] = hasher.hash_value(definition)
    return overrides


# The run's configuration --------------------------------------------------------------------------------------

UNRECORDED_ARGS = ("run_dir", "allow_env_change")


def build_run_config(args: Args) -> dict[str, Any]:
    """Return the entries of config.json that do not depend on the environment or the device."""
    versions = {module.__name__: module.__version__ for module in (torch, gym, mujoco, np)}
    config = {
        "format": FORMAT_VERSION,
        "algorithm": ALGORITHM,
        "args": {name: value for name, value in vars(args).items() if name not in UNRECORDED_ARGS},
        "defaults": vars(Args()),
        "may_change": sorted(RESUME_MUTABLE_ARGS),
        "script": Path(__file__).name,
        "script_hash": hash_text(SCRIPT_SOURCE),
        "overrides": hash_overrides(),
        "versions": versions | {"python": sys.version},
        "earlier_versions": [],
        "working_folder": Path.cwd(),
        "source": None,
        "migrated": None,
        "finished_at": 0,
        "env_probe": None,
        "env_changed_at": None,
    }
    return json.loads(json.dumps(config, default=str))


def diff_args(saved_args: dict[str, Any], args: dict[str, Any], mutable_names: set[str]) -> list[str]:
    """Describe each flag outside `mutable_names` whose value differs from the saved one."""
    saved_args = saved_args | {"env_kwargs": json.loads(saved_args["env_kwargs"])}
    args = args | {"env_kwargs": json.loads(args["env_kwargs"])}
    return [
        f"{format_flag(name)} {saved_args[name]} (now {value})"
        for name, value in args.items()
        if name not in mutable_names and saved_args.get(name, value) != value
    ]


def check_resume_compatible(run_dir: Path, saved: dict[str, Any], config: dict[str, Any]) -> None:
    """Raise RunError unless the saved run has the algorithm, the flags and the spaces of `config`."""
    if saved.get("stacked_seeds") != config.get("stacked_seeds"):
        raise RunError(
            f"{run_dir} was trained by multiseed. Resume it with: python -m rud_tools resume {run_dir}"
        )

    saved_section = normalize_algorithm_section(saved["source_code"])
    if saved["algorithm"] != ALGORITHM or saved_section != normalize_algorithm_section(SCRIPT_SOURCE):
        raise RunError(
            f"{run_dir} was made by other code than {config['script']}. Resume it with its own script.py, "
            "start a new run with --init-from, or see `python -m rud_tools migrate --help`."
        )
    changed_overrides = saved.get("overrides", {}).items() ^ config["overrides"].items()
    if changed_overrides:
        names = ", ".join(sorted(dict(changed_overrides)))
        raise RunError(f"{run_dir} was made by other code for {names}. Choose another --run-dir.")

    changed_args = ", ".join(diff_args(saved["args"], config["args"], RESUME_MUTABLE_ARGS))
    if changed_args:
        raise RunError(f"{run_dir} was made with {changed_args}. Restore that, or choose another --run-dir.")
    if saved.get("spaces", config["spaces"]) != config["spaces"]:
        raise RunError(
            f"the observation or action space has changed.\nWas: {saved['spaces']}\nNow: {config['spaces']}"
        )


def check_env_compatible(saved: dict[str, Any], config: dict[str, Any], allow_env_change: bool) -> None:
    """Reject an environment whose probe or source differs from the saved one, or warn if that is allowed."""
    if do_probes_differ(saved.get("env_probe"), config["env_probe"]):
        change = (
            f"the environment's behavior has changed (probe {saved['env_probe']}, now {config['env_probe']})"
        )
        hint = (
            "Start a new run with --init-from, or pass --allow-env-change to resume with the old transitions."
        )
        consequence = "The replay buffer holds transitions of the old environment, and best.pt starts afresh."
    elif saved.get("env_sources", config["env_sources"]).keys() != config["env_sources"].keys():
        names = [name for key, name in config["env_sources"].items() if key not in saved["env_sources"]]
        change = f"the environment's source has changed in {', '.join(names or saved['env_sources'].values())}"
        hint = "Undo that, or pass --allow-env-change if it does not affect observations or rewards."
        consequence = "--allow-env-change resumed the run."
    else:
        return
    if not allow_env_change:
        raise RunError(f"{change}. {hint}")
    warnings.warn(f"at step {saved['step']:,}, {change}. {consequence}", stacklevel=1)


def inherit_config(saved: dict[str, Any], config: dict[str, Any]) -> None:
    """Copy the history of a saved run into `config`, and add what has changed since its last start."""
    for key in ("script", "source", "migrated", "finished_at", "env_changed_at", "earlier_versions"):
        config[key] = saved[key]
    if is_complete(saved, saved["args"]["total_timesteps"]):
        config["finished_at"] = saved["step"]
    if do_probes_differ(saved.get("env_probe"), config["env_probe"]):
        config["env_changed_at"] = saved["step"]

    if saved["versions"] != config["versions"]:
        config["earlier_versions"] = [*saved["earlier_versions"], saved["versions"]]
        for name, version in config["versions"].items():
            if saved["versions"].get(name, version) != version:
                print(f"Resuming with {name} {version}; the run last used {saved['versions'][name]}")


# The state of the agent and the buffer ------------------------------------------------------------------------

UNSAVED_TYPES = (Args, type, Path, gym.Space, torch.device, torch.dtype, functools.partial)
BUFFER_KEYS = {"storage": "rows", "num_added": "added", "field_sizes": "widths"}  # attribute: checkpoint key


def walk_attributes(root: object) -> list[tuple[str, Any, Any]]:
    """Return (path, container, key) for each attribute and item that is reachable from `root`."""
    entries: list[tuple[str, Any, Any]] = [("", [root], 0)]
    visited_ids = set()
    for path, container, key in entries:
        value = container[key]
        if id(value) in visited_ids or inspect.isclass(value) or inspect.ismodule(value):
            continue
        visited_ids.add(id(value))
        children = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        for index, child_key in enumerate(children if isinstance(children, dict) else range(len(children))):
            child_name = child_key if isinstance(child_key, str) else index
            entries.append((f"{path}.{child_name}", children, child_key))
    return entries


def find_tensors(root: object) -> list[Tensor]:
    return [container[key] for _, container, key in walk_attributes(root) if isinstance(container[key], Tensor)]


def get_attribute_state(owner: object) -> dict[str, Any]:
    """Return the optimizers, counters and other attributes of `owner`, without networks and constants."""
    module_attributes = vars(nn.Module())
    state = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if name in module_attributes or isinstance(value, UNSAVED_TYPES) or inspect.isroutine(value):
            continue
        if isinstance(value, dict | list | tuple) and name != "losses" and find_tensors(value):
            raise RunError(f"cannot save the tensors in {name}. Use nn.ParameterList or nn.ModuleDict.")
        state[name] = value.state_dict() if hasattr(value, "state_dict") else value
    return state


def set_attribute_state(owner: Any, state: dict[str, Any]) -> None:
    """Restore get_attribute_state's result. Tensors are updated in place, because optimizers refer to them."""
    current_names = get_attribute_state(owner).keys()
    if current_names - state.keys():
        raise RunError(
            f"the checkpoint does not match {type(owner).__name__}: missing keys "
            f"{sorted(current_names - state.keys())}, unexpected keys {sorted(state.keys() - current_names)}."
        )
    for name, saved_value in state.items():
        current_value: Any = vars(owner).get(name)
        if hasattr(current_value, "load_state_dict"):
            current_value.load_state_dict(copy.deepcopy(saved_value))
        elif isinstance(current_value, Tensor) and isinstance(saved_value, Tensor):
            current_value.data = saved_value.to(current_value.device, copy=saved_value is not current_value)
        else:
            setattr(owner, name, copy.deepcopy(saved_value))


def check_agent_finite(agent: Agent) -> None:
    values = {**agent.state_dict(), **agent.losses}
    for path, container, key in walk_attributes(agent):
        if key == "exp_avg_sq":  # Adam's second moment overflows before the weights do.
            values[path[1:]] = container[key]
    for name, value in values.items():
        if not torch.as_tensor(value).isfinite().all():
            raise RunError(f"training diverged: {name} is not finite. Lower the learning rate.")


class LearnerState:
    """Saves and restores the agent, the replay buffer and the global RNGs, including a fork's attributes."""

    def __init__(self, agent: Agent, buffer: Any, device: torch.device) -> None:
        self.agent = agent
        self.buffer = buffer
        self.device = device
        self.initial_stateful_paths = self.find_stateful_paths()

    def find_stateful_paths(self) -> set[str]:
        entries = walk_attributes({"agent": self.agent, "buffer": self.buffer})
        return {path[1:] for path, container, key in entries if hasattr(container[key], "state_dict")}

    def state_dict(self) -> dict[str, Any]:
        check_agent_finite(self.agent)
        new_paths = self.find_stateful_paths() - self.initial_stateful_paths
        if new_paths:
            raise RunError(f"a checkpoint cannot restore {min(new_paths)}. Create it in __init__.")

        buffer_state = get_attribute_state(self.buffer)
        if "storage" in buffer_state:  # torch.save of a slice would write the unfilled rows too.
            buffer_state["storage"] = torch.from_numpy(self.buffer.storage.numpy()[: len(self.buffer)])
        return {
            "networks": self.agent.state_dict(),
            "attributes": get_attribute_state(self.agent),
            "buffer": {BUFFER_KEYS.get(name, name): value for name, value in buffer_state.items()},
            "cuda_rng_state": [torch.cuda.get_rng_state()] if self.device.type == "cuda" else [],
            "rng_state": get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_attribute_state(self.agent, state["attributes"])
        self.agent.load_state_dict(state["networks"])

        attribute_names = {key: name for name, key in BUFFER_KEYS.items() if hasattr(self.buffer, name)}
        buffer_state = {attribute_names.get(key, key): value for key, value in state["buffer"].items()}
        if "storage" in buffer_state:
            self.buffer.storage[: len(buffer_state["storage"])] = buffer_state["storage"]
            buffer_state["storage"] = self.buffer.storage
        set_attribute_state(self.buffer, buffer_state)

        set_rng_state(state["rng_state"])
        torch.cuda.set_rng_state_all([rng_state.clone() for rng_state in state["cuda_rng_state"]])


def load_pretrained_weights(agent: Agent, source_dir: Path, spaces: dict[str, Any]) -> dict[str, Any]:
    """Load the networks of the run in `source_dir` for --init-from, and return a description of that run."""
    source = load_checkpoint(source_dir)
    if not source["attributes"]["update_count"]:
        raise RunError(f"--init-from {source_dir} is untrained: its checkpoint has no update.")

    # The networks do not depend on the bounds or the dtype of observations.
    ignored_entries = re.compile("'(low|high|dtype)': '.*?'")
    source_layout = ignored_entries.sub("", str(source["spaces"]["observation"]))
    layout = ignored_entries.sub("", str(spaces["observation"]))
    if source_layout != layout or source["spaces"]["action"] != spaces["action"]:
        raise RunError(
            "--init-from needs spaces of the same sizes, order of keys and action bounds.\n"
            f"Was: {source['spaces']}\nNow: {spaces}"
        )
    message = f"cannot load --init-from {source_dir}. Use the same networks and --hidden-sizes."
    with reraise_as_run_error(message):
        agent.load_state_dict(source["networks"])
    return {key: source[key] for key in ("script", "args", "step", "source")}


# Files --------------------------------------------------------------------------------------------------------

# These let a checkpoint hold NumPy arrays and scalars. The last two are the functions that rebuild them.
NUMPY_SAFE_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
]
NUMPY_SAFE_GLOBALS += [np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0]]


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[typing.BinaryIO]:
    """Open a temporary file that replaces `path` once it is completely written."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with reraise_as_run_error(f"cannot write {path}. If the disk is full, free some space."):
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str | bytes) -> None:
    with open_atomic(path) as file:
        file.write(os.fsencode(text))


def save_state(path: Path, state: dict[str, Any]) -> None:
    """Save `state` with its tensors on the CPU, and check that it can be loaded with weights_only=True."""
    with open_atomic(path) as file, torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
        cpu_tensors = {id(tensor): tensor.detach().cpu() for tensor in find_tensors(state)}
        torch.save(copy.deepcopy(state, memo=cpu_tensors), file)
        file.flush()
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(file.name)
        if unsafe_globals:
            raise RunError(f"A checkpoint cannot hold {unsafe_globals}. Use tensors, numbers, lists and dicts.")


def load_state(path: Path) -> Any:
    """Verify the checksums of `path`, which torch.load ignores, and map it into memory."""
    with reraise_as_run_error(f"cannot read {path}."), torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
        with zipfile.ZipFile(path) as archive:
            damaged_entry = archive.testzip()
        if damaged_entry:
            raise RunError(f"It is damaged: entry {damaged_entry} failed its CRC check.")
        return torch.load(path, weights_only=True, mmap=True, map_location="cpu")


def load_checkpoint(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "checkpoint.pt"
    checkpoint = load_state(path)
    if checkpoint["format"] < FORMAT_VERSION:
        raise RunError(
            f"{path} has the older format {checkpoint['format']}. Run: python -m rud_tools migrate {run_dir}"
        )
    if checkpoint["format"] > FORMAT_VERSION:
        raise RunError(f"{path} has the newer format {checkpoint['format']}. Update this script.")
    return checkpoint


def load_completed_run(run_dir: Path, total_timesteps: int) -> dict[str, Any]:
    """Describe a completed run whose checkpoint was deleted, or return {} if `run_dir` has no results."""
    file_names = set(os.listdir(run_dir))
    result_names = file_names & {"eval.csv", "policy.pt", "best.pt"}
    if not result_names and not file_names & {"config.json", "script.py", "warnings.txt", "failure.txt"}:
        return {}

    with reraise_as_run_error(f"{run_dir} has results but no checkpoint.pt. Choose another --run-dir."):
        config = json.loads((run_dir / "config.json").read_bytes())
        if not result_names and config["format"] and config["algorithm"]:
            return {}  # An earlier start failed before its first evaluation.
        *_, last_row = csv.DictReader((run_dir / "eval.csv").read_text(encoding="utf-8-sig").splitlines())
        if int(last_row["step"]) < total_timesteps:
            raise RunError(f"They end at step {last_row['step']}, before --total-timesteps {total_timesteps}.")

        # Format 1 recorded no source.
        is_same_script = config["format"] == 1 or config.get("script_hash") == hash_text(SCRIPT_SOURCE)
        source = SCRIPT_SOURCE if is_same_script else (run_dir / "script.py").read_text(encoding="utf-8-sig")
        normalize_source(source)  # fails for a damaged script.py
    return config | {"step": int(last_row["step"]), "source_code": source}


def is_complete(saved: dict[str, Any], total_timesteps: int) -> bool:
    """Return True if a saved run has passed `total_timesteps`, or has its evaluation there."""
    if "evaluator" not in saved or saved["step"] > total_timesteps:
        return True
    return saved["evaluator"]["eval_history"][-1]["step"] == total_timesteps


def write_result_files(run_dir: Path, config: dict[str, Any], state: dict[str, Any]) -> None:
    """Write the files that derive from a checkpoint's `state`, and delete those that would be empty."""
    evaluator_state = state["evaluator"]
    files = {
        "config.json": json.dumps(config, indent=2) + "\n",
        "script.py": state["source_code"],
        "failure.txt": "",
        "warnings.txt": "".join(state["warnings"]),
        "policy.pt": evaluator_state["latest_policy"],
        "best.pt": evaluator_state["best_policy"],
        "eval.csv": format_eval_history(evaluator_state["eval_history"]),
    }
    for name, contents in files.items():
        if not contents:
            (run_dir / name).unlink(missing_ok=True)
        elif isinstance(contents, str):
            write_text(run_dir / name, contents)
        else:
            save_state(run_dir / name, contents)


def format_eval_history(eval_history: list[dict[str, float]]) -> str:
    columns = ["step", "updates", "seconds", "return_mean", "return_std"]
    columns += [name for metrics in reversed(eval_history) for name in metrics]
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(eval_history)
    return text.getvalue() if eval_history else ""


def select_run_dir(args: Args) -> Path:
    """Return the absolute path of `args.run_dir`, or of a new directory under runs/."""
    parts = [args.env_id, args.exp_name]
    if "fixed_frames" in vars(args):
        parts.append(f"F{vars(args)['fixed_frames']}")
    parts += [f"seed{args.seed}", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"]
    name = re.sub(r"[^\w.-]", "-", "__".join(map(str, parts)))
    return Path.cwd() / (args.run_dir or f"runs/{name}")


def lock_run_dir(run_dir: Path, exit_stack: contextlib.ExitStack) -> None:
    message = f"cannot use {run_dir}. Stop any other process that uses it, or change --run-dir."
    with reraise_as_run_error(message):
        os.makedirs(str(run_dir).encode(), exist_ok=True)  # TensorBoard needs a path in UTF-8.
        exit_stack.enter_context(filelock.FileLock(run_dir / ".lock", timeout=1))


# Logging and evaluation ---------------------------------------------------------------------------------------


class WarningRecorder:
    """Prints each warning once, and keeps it for warnings.txt."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def install(self, exit_stack: contextlib.ExitStack) -> None:
        self.caller_filters = list(warnings.filters)
        self.caller_showwarning = warnings.showwarning
        exit_stack.enter_context(warnings.catch_warnings(action="always", category=UserWarning))
        warnings.filterwarnings("ignore", ".*is out of date|MuJoCo.*deprecated")  # about the -v4 environments
        warnings.showwarning = self.record_warning

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        """Handle warnings as the caller of train() does."""
        with warnings.catch_warnings():
            typing.cast(list, warnings.filters)[:] = self.caller_filters
            warnings.showwarning = self.caller_showwarning
            yield

    def record_warning(self, message: Warning | str, *_args: Any, **_kwargs: Any) -> None:
        line = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", str(message)).split()) + "\n"  # without ANSI colors
        if line not in self.messages and len(self.messages) < 100:
            tqdm.write(f"warning: {line}", sys.stderr, end="")
            self.messages.append(line)

    def restore_warnings(self, messages: list[str]) -> None:
        for message in messages:
            if not message.startswith(("no update", "--bf16")):  # These apply to one start only.
                self.record_warning(message)


class Logger:
    """Writes scalars to TensorBoard and, with --track, to Weights & Biases, and shows the progress bar."""

    def __init__(self, args: Args, run_dir: Path, step: int, exit_stack: contextlib.ExitStack) -> None:
        self.progress_bar = tqdm(initial=step, total=args.total_timesteps, unit="step", disable=None)
        exit_stack.enter_context(self.progress_bar)
        self.run_dir = run_dir
        self.wandb_run: Any = None

        # purge_step hides the events after the checkpoint, which are about to be written again.
        has_checkpoint = (run_dir / "checkpoint.pt").exists()
        self.writer = SummaryWriter(str(run_dir), purge_step=step + 1 if has_checkpoint else 0)
        exit_stack.callback(self.close)
        self.writer.add_text("hyperparameters", f"    {args}", step)  # The indentation disables Markdown.

    def start_wandb(self, args: Args, hyperparameters: dict[str, Any]) -> None:
        with (
            IsolatedRng(0),
            reraise_as_run_error("cannot use --track. Run `pip install wandb` and `wandb login`."),
        ):
            import wandb

            id_path = self.run_dir / "wandb-id.txt"
            if not id_path.exists():
                write_text(id_path, os.urandom(16).hex())
            self.wandb_run = wandb.init(
                entity=args.wandb_entity,
                project=args.wandb_project_name,
                id=id_path.read_text().strip(),
                name=self.run_dir.name,
                dir=self.run_dir,
                resume="allow",
            )
            self.wandb_run.config.update(hyperparameters, allow_val_change=True)
            self.wandb_run.define_metric("*", step_metric="global_step")

    def log_scalars(self, prefix: str, scalars: dict[str, Any], step: int) -> None:
        for name, value in scalars.items():
            mean = torch.as_tensor(value, dtype=torch.float64).mean().item()
            self.writer.add_scalar(f"{prefix}/{name}", mean, step)
            if self.wandb_run:
                self.wandb_run.log({f"{prefix}/{name}": mean, "global_step": step})

    def log_episode(self, episode: dict[str, Any]) -> None:
        scalars = {"episodic_return": episode["return"], "episodic_length": episode["length"]}
        self.log_scalars("charts", scalars, episode["step"])

    def log_evaluation(self, metrics: dict[str, float]) -> None:
        scalars = {name: value for name, value in metrics.items() if name != "step"}
        self.log_scalars("eval", scalars, int(metrics["step"]))

    def close(self) -> None:
        if self.wandb_run:
            self.wandb_run.finish()
        with reraise_as_run_error(f"cannot write to {self.run_dir}. If the disk is full, free some space."):
            self.writer.close()


class Evaluator:
    """Evaluates the agent, and keeps the evaluation history and the latest and best policies."""

    def __init__(self, args: Args, env: Any, agent: Agent, buffer: Any) -> None:
        self.args = args
        self.env = env
        self.agent = agent
        self.buffer = buffer
        self.eval_history: list[dict[str, float]] = []  # the rows of eval.csv
        self.train_episodes: list[dict[str, Any]] = []  # since the last evaluation, for --eval-episodes 0
        self.latest_policy: dict[str, Tensor] = {}
        self.best_policy: dict[str, Tensor] = {}
        self.best_return = -np.inf

        self.previous_networks = nn.Module()  # for compute_diagnostics
        for name, network in copy.deepcopy(dict(agent.named_children())).items():
            self.previous_networks.add_module(name, network.eval())

    def record_env_change(self) -> None:
        """Forget the returns that are not comparable with those of the changed environment."""
        self.train_episodes = []
        self.best_policy = {}
        self.best_return = -np.inf

    def should_evaluate(self, step: int) -> bool:
        if not self.eval_history or step == self.args.total_timesteps:
            return True
        last_step = self.eval_history[-1]["step"]
        is_due = step // self.args.eval_frequency > last_step // self.args.eval_frequency
        return is_due and self.env.can_evaluate

    def get_episode_seeds(self, step: int) -> list[int]:
        return [
            derive_seed(self.args.seed, "evaluation", step, index) for index in range(self.args.eval_episodes)
        ]

    def evaluate_agent(self, step: int, elapsed_seconds: float) -> dict[str, float]:
        """Append a row to the evaluation history, and return it."""
        check_agent_finite(self.agent)
        actor = copy.deepcopy(self.agent.actor).cpu().eval()
        seeds = self.get_episode_seeds(step)
        with fork_rng(derive_seed(self.args.seed, "measuring", step)), torch.no_grad():
            episodes = self.env.evaluate_policy(actor, seeds) if seeds else self.train_episodes
            metrics = self.measure_diagnostics() if step else {}
        self.previous_networks.load_state_dict(self.agent.state_dict(), strict=False)
        self.train_episodes = []

        metrics.update(step=step, updates=self.agent.update_count, seconds=elapsed_seconds)
        metrics.update(self.summarize_episodes(episodes))
        self.eval_history.append(metrics)

        self.latest_policy = dict(actor.state_dict())
        if metrics.get("return_mean", -np.inf) > self.best_return:
            self.best_policy = self.latest_policy
            self.best_return = metrics["return_mean"]
        return metrics

    def measure_diagnostics(self) -> dict[str, float]:
        training_modes = {module: module.training for module in self.agent.modules()}
        try:
            diagnostics = compute_diagnostics(self.agent.eval(), self.previous_networks, self.buffer)
        finally:
            for module, training in training_modes.items():
                module.training = training
        return {name: float(value) for name, value in diagnostics.items()}

    def summarize_episodes(self, episodes: list[dict[str, Any]]) -> dict[str, float]:
        if not episodes:
            return {}
        returns = [episode["return"] for episode in episodes]
        successes = [episode["success"] for episode in episodes]
        metrics = {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))}
        if set(successes) != {None} or any("success_rate" in row for row in self.eval_history):
            metrics["success_rate"] = successes.count(True) / len(successes)
        return metrics

    def format_last_evaluation(self) -> str:
        metrics = self.eval_history[-1]
        line = f"step {metrics['step']:>9,}   "
        if "return_mean" in metrics:
            line += f"return {metrics['return_mean']:10.6g} +- {metrics['return_std']:<10.5g}"
        if len(self.eval_history) > 1:
            previous = self.eval_history[-2]
            steps_per_second = (metrics["step"] - previous["step"]) / (metrics["seconds"] - previous["seconds"])
            line += f" {steps_per_second:6.0f} steps/s"
        return line

    def state_dict(self) -> dict[str, Any]:
        return {
            "eval_history": self.eval_history,
            "train_episodes": self.train_episodes,
            "latest_policy": self.latest_policy,
            "best_policy": self.best_policy,
            "best_return": self.best_return,
            "previous_networks": self.previous_networks.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)  # Keeps no reference to the mapped checkpoint, which a save replaces.
        self.eval_history = state["eval_history"]
        self.train_episodes = state["train_episodes"]
        self.latest_policy = state["latest_policy"]
        self.best_policy = state["best_policy"]
        self.best_return = state["best_return"]
        self.previous_networks.load_state_dict(state["previous_networks"])


# CUDA graphs --------------------------------------------------------------------------------------------------


class CudaGraphError(RunError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. CUDA graphs do not support that: pass --no-cuda-graphs.")


class CudaGraphRunner:
    """Replays each of the agent's CUDA_GRAPH_METHODS as a graph, with one launch and none of its Python."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.methods = {name: getattr(agent, name) for name in agent.CUDA_GRAPH_METHODS}
        self.warmed_up_methods: set[str] = set()
        self.graphs: dict[str, torch.cuda.CUDAGraph] = {}
        self.static_losses: dict[str, dict[str, Tensor]] = {}
        for name in self.methods:
            setattr(agent, name, functools.partial(self.run_method, name))

    def close(self) -> None:
        """Free the graphs now. If the garbage collector did so during a later capture, that would fail."""
        self.graphs.clear()
        for name in self.methods:
            delattr(self.agent, name)

    def run_method(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> None:
        if args or kwargs or not all(isinstance(tensor, Tensor) and tensor.is_cuda for tensor in batch):
            raise CudaGraphError(f"{name} takes more than a batch of CUDA tensors")
        self.copy_to_static_batch(batch)
        if self.warmed_up_methods != self.methods.keys():
            self.warm_up_method(name)
            return

        if not self.graphs:
            self.capture_graphs()
        for path, container, key, captured_value in self.captured_values:
            if container[key] is not captured_value and snapshot_value(container[key]) != captured_value:
                raise CudaGraphError(f"agent{path} changed to {container[key]!r:.60} after the capture")
        self.graphs[name].replay()
        self.agent.losses.update(self.static_losses[name])

    def copy_to_static_batch(self, batch: Any) -> None:
        """A graph reads its inputs from fixed addresses."""
        if not self.warmed_up_methods:
            self.static_batch = type(batch)(*(tensor.clone() for tensor in batch))
        for static_tensor, tensor in zip(self.static_batch, batch, strict=True):
            if static_tensor.shape != tensor.shape:
                raise CudaGraphError(f"a batch's shape changed from {static_tensor.shape} to {tensor.shape}")
            static_tensor.copy_(tensor)

    def warm_up_method(self, name: str) -> None:
        """Run a method eagerly, because an optimizer allocates its state in its first step."""
        self.warmed_up_methods.add(name)
        tensor_versions = [tensor._version for tensor in self.static_batch]
        if self.methods[name](self.static_batch) is not None:
            raise CudaGraphError(f"{name} returns a value")
        if tensor_versions != [tensor._version for tensor in self.static_batch]:
            raise CudaGraphError(f"{name} modifies its batch in place")

    def capture_graphs(self) -> None:
        gc.collect()  # Freeing any other graph during the capture would invalidate it.
        initial_cpu_state = self.get_cpu_state()
        # These change between replays, so a method that reads one must fail during the capture.
        removed_attributes = {name: vars(self.agent).pop(name) for name in ("update_count", "losses")}

        entries = walk_attributes(self.agent)
        self.captured_values = [
            (path, container, key, snapshot_value(container[key]))
            for path, container, key in entries
            if not re.search("hook|_(buffers|parameters)$", path)
        ]
        fused_groups = [container for _, container, key in entries if key == "fused" and container[key]]
        for name in self.methods:
            self.agent.losses = dict.fromkeys(removed_attributes["losses"])
            self.graphs[name] = self.capture_graph(name, fused_groups)
            self.static_losses[name] = {
                key: loss for key, loss in self.agent.losses.items() if loss is not None
            }

        vars(self.agent).update(removed_attributes)
        if self.get_cpu_state() != initial_cpu_state:
            raise CudaGraphError("an update draws from a CPU RNG, or modifies a CPU tensor")

    def capture_graph(self, name: str, fused_groups: list[dict[str, Any]]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        cause = f"{name} reads self.update_count or a tensor's value, or its optimizer is not fused"
        with contextlib.ExitStack() as restore_stack, reraise_as_run_error(str(CudaGraphError(cause))):
            for group in fused_groups:
                group["capturable"] = True
                restore_stack.callback(group.update, capturable=False)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self.methods[name](self.static_batch)
        return graph

    def get_cpu_state(self) -> list[Any]:
        cpu_values = [tensor.tolist() for tensor in find_tensors(self.agent) if not tensor.is_cuda]
        return [get_rng_state(), cpu_values]


def snapshot_value(value: Any) -> Any:
    """Return what a graph stores of `value`: a CUDA tensor's address, or the value of a constant."""
    if isinstance(value, (dict, list)):
        return id(value), len(value)
    if isinstance(value, Tensor) and value.is_cuda:
        return value.data_ptr(), value.requires_grad, value.grad is None
    if isinstance(value, Tensor):  # A CPU tensor can enter a graph only if it has no dimensions.
        return value.dim() or value.item()
    return value.tobytes() if isinstance(value, np.ndarray) else value


# The state of the process -------------------------------------------------------------------------------------

PROCESS_RUN_LOCK = vars(torch).setdefault("rud_lock", threading.Lock())  # All scripts share the global RNGs.


def select_device(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def select_matmul_precision(args: Args, device: torch.device) -> str:
    allow_reduced_precision = getattr(args, "bf16", False)
    if device.type == "cuda":
        return "tf32" if allow_reduced_precision else "ieee"
    cpu_capabilities = torch.cpu.get_capabilities()
    if cpu_capabilities.get("amx_bf16"):
        return "bf16" if allow_reduced_precision else "ieee"
    if allow_reduced_precision:
        warnings.warn("--bf16 has no effect on this CPU, which lacks AMX. Matmuls stay float32.", stacklevel=1)

    # Without AMX, "bf16" keeps float32 precision. It only selects oneDNN, which is faster on large matrices.
    has_large_layers = min(getattr(args, "hidden_sizes", [0])) >= 192
    return "bf16" if cpu_capabilities.get("avx512_bf16") and has_large_layers else "ieee"


def configure_torch(args: Args, device: torch.device, exit_stack: contextlib.ExitStack) -> dict[str, str]:
    """Set the thread count, matmul precision and CUDA stream until exit. Return entries for config.json."""
    exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(args.threads if device.type == "cpu" else 1)

    matmul = getattr(torch.backends, "mkldnn" if device.type == "cpu" else "cuda").matmul
    exit_stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    matmul.fp32_precision = select_matmul_precision(args, device)

    if device.type == "cuda":
        with reraise_as_run_error("cannot use the GPU. Pass --no-cuda to train on the CPU."):
            torch.ones(1, device=device).add(1)  # PyTorch may list a GPU for which it has no kernels.
        exit_stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))  # The default one cannot be captured.
    return {"device": device.type, "route": "onednn" if matmul.fp32_precision == "bf16" else "default"}


class SignalHandler:
    """Defers the first SIGINT or SIGTERM of training to the end of the block. Any other interrupts at once."""

    def __init__(self) -> None:
        self.received_signum = 0
        self.defer_next_signal = False  # until training starts
        self.has_interrupted = False

    def install(self, exit_stack: contextlib.ExitStack) -> None:
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signum, self.handle_signal)
                exit_stack.callback(signal.signal, signum, previous_handler)

    def handle_signal(self, signum: int, _frame: object) -> None:
        self.received_signum = signum
        if not self.defer_next_signal:
            self.has_interrupted = True
            raise KeyboardInterrupt
        time.sleep(0.05)  # timeout(1) sends each signal twice, and the copy must not count as a second signal.
        self.defer_next_signal = False
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `| tee`.
            os.write(2, b"Stopping at the block's end to save a checkpoint. Signal again to stop at once.\n")

    def resend_signal(self) -> None:
        """Pass a received signal on to the caller's handler, once that has been restored."""
        if self.received_signum:
            signal.raise_signal(self.received_signum)
            raise KeyboardInterrupt


# The run ------------------------------------------------------------------------------------------------------

EvaluationCallback = Callable[[dict[str, float]], object]
RUN_HOOKS: list[Callable[["Run"], None]] = []  # for rud_tools: each is called before the scheduled actions


class EarlyStop(BaseException):
    """Leaves the training loop without an error, so that train() returns."""


@contextlib.contextmanager
def open_run(
    args: Args, on_evaluation: EvaluationCallback | None, env_factory: Any = ResumableEnv
) -> Iterator["Run"]:
    """Configure this process and create the environment. On exit, restore the state of the process."""
    normalize_args(args)
    validate_args(args)
    if not PROCESS_RUN_LOCK.acquire(blocking=False):
        raise RunError("another thread of this process is training. Use processes, not threads.")

    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(PROCESS_RUN_LOCK.release)
        run = Run(args, on_evaluation, exit_stack)
        exit_stack.push(run.handle_exit)
        run.signal_handler.install(exit_stack)
        run.warning_recorder.install(exit_stack)
        exit_stack.enter_context(contextlib.chdir("."))  # An environment may change the working directory.
        exit_stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        run.config |= configure_torch(args, run.device, exit_stack)

        run.env = exit_stack.enter_context(env_factory(args, args.seed))
        run.config |= run.env.get_metadata()
        exit_stack.enter_context(fork_rng(derive_seed(args.seed, "training")))
        try:
            yield run
        except RuntimeError as error:
            if not re.search("can't allocate memory|out of memory", str(error)):
                raise
            sizes = [f"{format_flag(name)} {value}" for name, value in vars(args).items() if "_size" in name]
            raise RunError(f"out of memory with {', '.join(sizes)}.\n{error}") from error


def record_failure(run_dir: Path, error: Exception, checkpoint_step: int | None) -> str:
    """Write `error` and the step of the last checkpoint to failure.txt, and return that text."""
    text = str(error) if isinstance(error, RunError) else repr(error)
    if checkpoint_step is not None:
        text += f"\nThe last checkpoint is at step {checkpoint_step}."
    with contextlib.suppress(RunError):  # A full disk must not hide `error`.
        write_text(run_dir / "failure.txt", text)
    return text


class Run:
    """Starts or resumes a run, and schedules its logging, evaluations and checkpoints."""

    env: Any  # a ResumableEnv, or the parallel script's WorkerPool

    def __init__(
        self, args: Args, on_evaluation: EvaluationCallback | None, exit_stack: contextlib.ExitStack
    ) -> None:
        self.args = args
        self.on_evaluation = on_evaluation
        self.exit_stack = exit_stack
        self.config = build_run_config(args)
        self.device = select_device(args)
        self.run_dir = select_run_dir(args)
        self.signal_handler = SignalHandler()
        self.warning_recorder = WarningRecorder()

        self.step = 0
        self.elapsed_seconds = 0.0
        self.checkpoint_step: int | None = None
        self.is_started = False

    def start_or_resume(self, agent: Agent, buffer: Any = None) -> int:
        """Lock the run directory, load its checkpoint if it has one, and return the current step."""
        args = self.args
        lock_run_dir(self.run_dir, self.exit_stack)
        if (self.run_dir / "checkpoint.pt").exists():
            saved = load_checkpoint(self.run_dir)
        else:
            saved = load_completed_run(self.run_dir, args.total_timesteps)
        if args.init_from and not saved:
            source_dir = Path(self.config["working_folder"], args.init_from)
            self.config["source"] = load_pretrained_weights(agent, source_dir, self.config["spaces"])
        self.agent = agent
        self.learner_state = LearnerState(agent, buffer, self.device)
        self.evaluator = Evaluator(args, self.env, agent, buffer)

        if saved:
            self.check_saved_run(saved)
            if is_complete(saved, args.total_timesteps):
                print(f"{self.run_dir} is already at step {saved['step']}: nothing to do.")
                if "evaluator" in saved:
                    write_result_files(self.run_dir, {key: saved[key] for key in self.config}, saved)
                return saved["step"]
            self.load_state_dict(saved)
        self.start_training(is_resuming=bool(saved))
        return self.step

    def check_saved_run(self, saved: dict[str, Any]) -> None:
        check_resume_compatible(self.run_dir, saved, self.config)
        if saved.get("env_probe"):  # A run without a probe, as on a real robot, is never probed again.
            self.config["env_probe"] = self.env.probe_env()
        check_env_compatible(saved, self.config, self.args.allow_env_change)

    def start_training(self, is_resuming: bool) -> None:
        args = self.args
        line = f"{self.run_dir} at step {self.step} on the {'GPU' if self.device.type == 'cuda' else 'CPU'}"
        if args.init_from and not is_resuming:
            line += f", with the networks of {args.init_from} at step {self.config['source']['step']}"
        print("Resuming" if is_resuming else "Starting", line, flush=True)
        if args.total_timesteps <= getattr(args, "learning_starts", 0):
            warnings.warn(
                "no update will happen: --total-timesteps is not above --learning-starts.", stacklevel=1
            )

        write_result_files(self.run_dir, self.config, self.get_progress_state())
        self.logger = Logger(args, self.run_dir, self.step, self.exit_stack)
        self.is_started = True
        if args.track:
            self.logger.start_wandb(args, self.config["args"])
        if args.eval_episodes and not is_resuming:
            self.config["env_probe"] = self.env.probe_env()
        if self.device.type == "cuda" and getattr(args, "cuda_graphs", False):
            self.exit_stack.callback(CudaGraphRunner(self.agent).close)

        self.start_time = time.monotonic() - self.elapsed_seconds
        self.last_checkpoint_time = time.monotonic()
        self.signal_handler.defer_next_signal = True
        self.run_scheduled_actions()

    def end_iteration(self, step: int) -> None:
        """Log the block that ended at `step`, and then evaluate and save as scheduled."""
        previous_step = self.step
        self.step = step
        self.elapsed_seconds = time.monotonic() - self.start_time

        self.logger.progress_bar.update(step - previous_step)
        while self.env.completed_episodes:
            episode = self.env.completed_episodes.pop(0)
            self.evaluator.train_episodes.append(episode)
            self.logger.log_episode(episode)
        if step == self.args.total_timesteps or step // 100 > previous_step // 100:
            self.logger.log_scalars("charts", {"SPS": step / self.elapsed_seconds}, step)
            self.logger.log_scalars("losses", self.agent.losses, step)
        self.run_scheduled_actions()

    def run_scheduled_actions(self) -> None:
        for hook in RUN_HOOKS:
            hook(self)
        stop_early = False
        # After a signal, the evaluation is left to the resumed run. Only step 0 needs one for its checkpoint.
        is_interrupted = self.signal_handler.received_signum and self.step > 0
        if self.evaluator.should_evaluate(self.step) and not is_interrupted:
            try:
                stop_early = self.run_evaluation()
            except BaseException:  # including sys.exit() in on_evaluation
                if self.evaluator.eval_history and not self.signal_handler.has_interrupted:
                    self.save_checkpoint()
                raise

        should_stop = stop_early or self.signal_handler.received_signum
        interval_elapsed = time.monotonic() - self.last_checkpoint_time >= self.args.checkpoint_seconds
        if should_stop or self.step == self.args.total_timesteps or (interval_elapsed and self.step):
            self.save_checkpoint()
            if stop_early or self.signal_handler.received_signum:  # A signal may arrive during the save.
                raise EarlyStop

    def run_evaluation(self) -> bool:
        """Evaluate, write the results, and return True if on_evaluation requests a stop."""
        metrics = self.evaluator.evaluate_agent(self.step, self.elapsed_seconds)
        if self.step == 0:  # Results without a checkpoint could not be resumed.
            self.save_checkpoint()
        write_result_files(self.run_dir, self.config, self.get_progress_state())
        self.logger.log_evaluation(metrics)

        with tqdm.external_write_mode(), fork_rng(derive_seed(self.args.seed, "reporting", self.step)):
            print(self.evaluator.format_last_evaluation(), flush=True)
            with self.warning_recorder.suspend():
                return bool(self.on_evaluation and self.on_evaluation(dict(metrics)))

    def save_checkpoint(self) -> None:
        state = self.state_dict()
        self.logger.writer.flush()
        save_state(self.run_dir / "checkpoint.pt", state)
        self.checkpoint_step = self.step
        self.last_checkpoint_time = time.monotonic()

    def get_progress_state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "seconds": self.elapsed_seconds,
            "source_code": SCRIPT_SOURCE,
            "warnings": self.warning_recorder.messages,
            "evaluator": self.evaluator.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.config,
            **self.get_progress_state(),
            **self.learner_state.state_dict(),
            "env": self.env.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        inherit_config(state, self.config)
        self.step = state["step"]
        self.checkpoint_step = state["step"]
        self.elapsed_seconds = state["seconds"]
        self.warning_recorder.restore_warnings(state["warnings"])
        self.evaluator.load_state_dict(state["evaluator"])

        has_env_changed = do_probes_differ(state["env_probe"], self.config["env_probe"])
        if has_env_changed:
            self.evaluator.record_env_change()
        self.env.load_state_dict(copy.deepcopy(state["env"]), replay=not has_env_changed)
        self.learner_state.load_state_dict(state)

    def handle_exit(self, _exc_type: object, error: BaseException | None, _traceback: object) -> bool:
        """Record a failure, pass on a signal, and suppress EarlyStop."""
        # torch.save wraps the KeyboardInterrupt of a second signal in an Exception, which is no failure.
        if isinstance(error, Exception) and self.is_started and not self.signal_handler.has_interrupted:
            if isinstance(error, RunError):
                error.args = (f"at step {self.env.step_count}, {error}",)
            text = record_failure(self.run_dir, error, self.checkpoint_step)
            # The signal will end the process before `error` is printed.
            if self.signal_handler.received_signum:
                with contextlib.suppress(OSError):
                    if not isinstance(error, RunError):
                        traceback.print_exception(error)
                    print(f"error: {text}", file=sys.stderr, flush=True)
        self.signal_handler.resend_signal()
        return isinstance(error, EarlyStop)


def main() -> None:
    torch.set_flush_denormal(True)  # Adam's moments decay to denormal numbers, which are slow.
    args = tyro.cli(Args)
    if not args.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # An optimizer step would initialize any visible GPU.
    try:
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.excepthook = lambda *_: None  # Python then dies by SIGINT, as a shell expects, without a traceback.
        raise


if __name__ == "__main__":
    main()
