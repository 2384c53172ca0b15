"""PPO (Schulman et al., arXiv 1707.06347), the on-policy baseline of RUD (Han et al., arXiv 2007.00169).

PPO also collects with its policy frozen, but it learns from the latest rollout alone, and then drops
it. The settings are the MuJoCo defaults of OpenAI Baselines.

    repeat until T frames:
        collect a rollout with the policy frozen
        estimate the advantage of each action
        for a few epochs, in minibatches:
            favour the better actions, but stay close to the policy that collected them

    python ppo_continuous.py --env-id Hopper-v4
    python ppo_continuous.py --help
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11,<3", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2,<3",
#     "tyro>=1,<2", "tensorboard>=2.20,<3", "tqdm>=4.66,<5",
# ]
# ///

import array
import contextlib
import csv
import dataclasses
import fcntl
import functools
import io
import itertools
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
import uuid
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ppo"


@dataclasses.dataclass
class Args:
    """Train an agent on a task with continuous actions."""

    env_id: str = "Hopper-v4"
    """the Gymnasium id: Name-v0, namespace/Name-v0 or module:Name-v0"""
    env_kwargs: str = "{}"
    """a JSON object of arguments for gymnasium.make"""
    seed: int = 1
    """the seed from which every random number of the run derives"""
    total_timesteps: int = 1_000_000
    """T, the number of frames to collect; fixed for the run, because the rate falls to 0 at T"""
    num_steps: int = 2048
    """frames in a rollout"""
    num_minibatches: int = 32
    """minibatches into which an epoch splits the rollout"""
    update_epochs: int = 10
    """passes over each rollout"""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """the widths of the hidden layers of the actor and of the critic"""
    gamma: float = 0.99
    """the discount factor"""
    gae_lambda: float = 0.95
    """lambda of the advantage estimate: 0 trusts the critic, 1 trusts the rewards"""
    learning_rate: float = 3e-4
    """Adam's first rate, which falls linearly to 0"""
    clip_coef: float = 0.2
    """how far a probability ratio, or a value, may move before the loss stops rewarding it"""
    ent_coef: float = 0.0
    """the weight of the entropy bonus"""
    vf_coef: float = 0.5
    """the weight of the value loss"""
    max_grad_norm: float = 0.5
    """the bound on the gradient's norm"""
    eval_frequency: int = 5000
    """frames between evaluations"""
    eval_episodes: int = 10
    """episodes, without noise, in an evaluation"""
    exp_name: str = Path(__file__).stem
    """a label, used in the name of a new run folder"""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); a folder that holds a run continues it"""
    checkpoint_seconds: float = 120.0
    """seconds between checkpoints; 0 saves at every chance"""
    threads: int = min(torch.get_num_threads(), 4)
    """CPU threads for PyTorch"""
    cuda: bool = True
    """use a GPU if there is one"""


class Rollout(NamedTuple):
    """One frame, or N frames stacked in order."""

    obs: Tensor  # (N, obs_dim), normalised
    action: Tensor  # (N, action_dim), before the environment clips it
    reward: Tensor  # (N,), normalised
    next_obs: Tensor  # (N, obs_dim), normalised
    terminated: Tensor  # (N,)
    truncated: Tensor  # (N,)


class Batch(NamedTuple):
    obs: Tensor  # (N, obs_dim)
    action: Tensor  # (N, action_dim)
    log_prob: Tensor  # (N,), under the policy that collected it
    value: Tensor  # (N,), under the critic of that time
    advantage: Tensor  # (N,)


class Moments(nn.Module):
    """A running mean and variance, by Welford's method."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean: Tensor = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.variance: Tensor = nn.Buffer(torch.ones(shape, dtype=torch.float64))
        self.count: Tensor = nn.Buffer(torch.tensor(1e-4, dtype=torch.float64))

    def add(self, value: Tensor) -> None:
        share = 1 / self.count.add_(1)
        change = value - self.mean
        self.mean.add_(share * change)
        self.variance.add_(share * change**2).mul_(1 - share)

    def scale(self, value: Tensor) -> Tensor:
        return (value / (self.variance + 1e-8).sqrt()).clamp(-10, 10).float()

    def normalise(self, value: Tensor) -> Tensor:
        return self.scale(value - self.mean)


def tanh_mlp(*sizes: int, last_gain: float) -> nn.Sequential:
    """Orthogonal linear layers of the given widths, with a tanh between each and the next."""
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(itertools.pairwise(sizes), start=2):
        layer = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(layer.weight, last_gain if depth == len(sizes) else math.sqrt(2))
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Actor(nn.Module):
    """A Gaussian policy. It holds the statistics of the observations, so that they are saved with it."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.moments = Moments(obs_dim)
        self.net = tanh_mlp(obs_dim, *hidden_sizes, action_dim, last_gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(action_dim))

    def forward(self, raw_obs: Tensor) -> Tensor:
        """The action without noise, in [-1, 1]. The statistics stay as they are."""
        return self.net(self.moments.normalise(raw_obs)).clamp(-1, 1)

    def distribution(self, obs: Tensor) -> torch.distributions.Normal:
        return torch.distributions.Normal(self.net(obs), self.log_std.exp(), validate_args=False)


class Agent(nn.Module):
    """PPO with the clipped objective."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes)
        self.critic = tanh_mlp(obs_dim, *args.hidden_sizes, 1, last_gain=1.0)
        self.return_moments = Moments()
        self.discounted_return: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.to(device)
        self.weights = list(self.parameters())
        self.optimizer = torch.optim.Adam(self.weights, args.learning_rate, eps=1e-5, fused=True)
        self.updates = 0
        self.losses: dict[str, Tensor] = {}  # Tensors, since reading a number would stall a GPU.

    @torch.no_grad()
    def explore(self, raw_obs: np.ndarray) -> tuple[Tensor, Tensor]:
        """The observation as the networks see it, and an action drawn from the policy."""
        obs = torch.as_tensor(raw_obs, device=self.device)
        self.actor.moments.add(obs)
        obs = self.actor.moments.normalise(obs)
        return obs, self.actor.distribution(obs).rsample()

    def frame(
        self,
        obs: Tensor,
        action: Tensor,
        reward: float,
        raw_next_obs: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> Rollout:
        """Normalise what an action led to. Rewards are scaled by the spread of the discounted return."""
        self.return_moments.add(self.discounted_return.mul_(self.args.gamma).add_(reward))
        if terminated or truncated:
            self.discounted_return.zero_()
        outcome = obs.new_tensor([reward, float(terminated), float(truncated)])
        next_obs = self.actor.moments.normalise(obs.new_tensor(raw_next_obs))
        return Rollout(obs, action, self.return_moments.scale(outcome[0]), next_obs, outcome[1], outcome[2])

    @torch.no_grad()
    def prepare(self, rollout: Rollout) -> Batch:
        """Generalised advantage estimation: A_t = delta_t + gamma lambda A_t+1, within an episode."""
        value = self.critic(rollout.obs).squeeze(1)
        # A time limit is no terminal state: only termination stops the bootstrap.
        next_value = (1 - rollout.terminated) * self.critic(rollout.next_obs).squeeze(1)
        advantage = rollout.reward + self.args.gamma * next_value - value
        decay = self.args.gamma * self.args.gae_lambda * (1 - rollout.terminated) * (1 - rollout.truncated)
        for t in reversed(range(len(advantage) - 1)):
            advantage[t] += decay[t] * advantage[t + 1]
        log_prob = self.actor.distribution(rollout.obs).log_prob(rollout.action).sum(1)
        return Batch(rollout.obs, rollout.action, log_prob, value, advantage)

    def loss(self, batch: Batch) -> Tensor:
        clip = self.args.clip_coef

        # The policy gains nothing by moving an action's probability ratio beyond 1 +- clip.
        policy = self.actor.distribution(batch.obs)
        ratio = (policy.log_prob(batch.action).sum(1) - batch.log_prob).exp()
        advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std(correction=0) + 1e-8)
        policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()

        # Nor does the critic, by moving a value by more than clip.
        target = batch.value + batch.advantage
        value = self.critic(batch.obs).squeeze(1)
        clipped_value = batch.value + (value - batch.value).clamp(-clip, clip)
        value_loss = torch.max((value - target) ** 2, (clipped_value - target) ** 2).mean() / 2

        entropy = policy.entropy().sum(1).mean()
        self.losses.update(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return policy_loss + self.args.vf_coef * value_loss - self.args.ent_coef * entropy

    def update(self, batch: Batch, learning_rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.zero_grad()
        self.loss(batch).backward()
        nn.utils.clip_grad_norm_(self.weights, self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        self.updates += 1


def train(args: Args) -> Path:
    """Start or continue the run that `args` describes, and return its folder."""
    check_args(args)
    device = set_up_torch(args)
    env = Episodes(make_env(args), args.seed)
    obs_dim, action_dim = dimensions(env)
    agent = Agent(args, obs_dim, action_dim, device)

    with env, Run(args, env, agent) as run:
        step, raw_obs = run.start()
        while step < args.total_timesteps:
            # Collect a rollout. The last may be short, and episodes carry on across them.
            frames = []
            for _ in range(min(args.num_steps, args.total_timesteps - step)):
                obs, action = agent.explore(raw_obs)
                raw_obs, reward, terminated, truncated, _ = env.step(action.cpu().numpy())
                frames.append(agent.frame(obs, action, reward, raw_obs, terminated, truncated))
                if terminated or truncated:
                    raw_obs, _ = env.reset()
            batch = agent.prepare(Rollout(*(torch.stack(column) for column in zip(*frames, strict=True))))

            # Learn from it for a few epochs.
            learning_rate = args.learning_rate * (1 - step / args.total_timesteps)
            for _ in range(args.update_epochs):
                shuffled = torch.randperm(len(frames), device=device)
                for indices in shuffled.tensor_split(min(args.num_minibatches, len(frames))):
                    agent.update(Batch(*(column[indices] for column in batch)), learning_rate)

            step += len(frames)
            run.record(step)
    return run.folder


# ------------------------------------------------------------------------------------------------------------
# The algorithm ends here. Nothing below changes it: environments, evaluation, the run folder and input
# checks.
# ------------------------------------------------------------------------------------------------------------

FORMAT = 1  # of config.json and checkpoint.pt
EVAL_STEP_CAP = 10_000  # ends an evaluation episode in an environment that has no time limit
LOG_FREQUENCY = 100  # frames between losses in TensorBoard
MAY_CHANGE = {"exp_name", "threads", "cuda", "checkpoint_seconds"}
COLUMNS = ["step", "updates", "seconds", "return_mean", "return_std"]


class RunError(Exception):
    """A failure whose message tells the user what to do, and so needs no traceback."""


def set_up_torch(args: Args) -> torch.device:
    torch.set_num_threads(args.threads)
    torch.manual_seed(derive_seed(args.seed, "training"))
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """A seed of its own for each use, so that no two streams of random numbers overlap."""
    return int(np.random.SeedSequence([seed, *purpose.encode(), *counters]).generate_state(1)[0])


def make_env(args: Args) -> gym.Env:
    """The task as the agent sees it: flat float32 observations, and flat actions in [-1, 1]."""
    try:
        env = gym.make(args.env_id, **json.loads(args.env_kwargs))
    except Exception as error:
        successor = re.sub(r"-v[0-3]$", "-v4", args.env_id)
        if successor != args.env_id and successor in gym.registry:
            raise RunError(f"{args.env_id} has left Gymnasium. Use --env-id {successor}.") from error
        raise RunError(
            f"cannot make {args.env_id}: {error}\n"
            "Check --env-id and --env-kwargs. The module of a module:Name-v0 id must be on PYTHONPATH."
        ) from error

    space = env.action_space
    if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.low.dtype, np.floating):
        raise RunError(f"{args.env_id} has the actions {space}. Continuous ones are needed: a Box of floats.")
    if not space.is_bounded():
        raise RunError(f"{args.env_id} has unbounded actions. Give its Box a finite low and high.")
    if not env.observation_space.is_np_flattenable:
        raise RunError(f"{args.env_id} has observations of no fixed size. Use a Box, or a Dict of them.")

    # Gymnasium's RescaleAction can round past a bound, and fails where low equals high.
    def rescale(action: np.ndarray) -> np.ndarray:
        share = (action.astype(np.float64).reshape(space.shape) + 1) / 2
        scaled = np.clip((1 - share) * space.low + share * space.high, space.low, space.high)
        return np.asarray(scaled, dtype=space.dtype)

    env = gym.wrappers.TransformAction(env, rescale, gym.spaces.Box(-1, 1, (space.low.size,)))
    env = gym.wrappers.FlattenObservation(env)
    flat = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = gym.wrappers.TransformObservation(env, lambda obs: obs.astype(np.float32), flat)
    return gym.wrappers.TransformReward(env, lambda reward: float(np.asarray(reward).item()))


def dimensions(env: gym.Env) -> tuple[int, int]:
    return gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)


class Episodes(gym.Wrapper):
    """Seeds each training episode and keeps its actions.

    A simulator's state cannot be copied exactly, but the same seed and actions lead back to it.
    """

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.run_seed, self.frames, self.started = seed, 0, 0
        self.finished: list[tuple[int, float, int]] = []  # step, return and length, until they are logged

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.obs, info = self.env.reset(seed=derive_seed(self.run_seed, "episode", self.started))
        check_finite(f"step {self.frames}", observation=self.obs)
        self.started += 1
        self.actions, self.episode_return, self.length = array.array("f"), 0.0, 0
        return self.obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.frames += 1
        check_not_diverged(self.frames, action)
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        check_finite(f"step {self.frames}", observation=self.obs, reward=reward)
        self.actions.extend(action.tolist())
        self.episode_return += float(reward)
        self.length += 1
        if terminated or truncated:
            self.finished.append((self.frames, self.episode_return, self.length))
        return self.obs, float(reward), terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        actions = torch.tensor(np.array(self.actions)).view(self.length, dimensions(self)[1])
        return {"frames": self.frames, "started": self.started, "actions": actions, "obs": self.obs.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames, self.started = state["frames"] - len(state["actions"]), state["started"] - 1
        self.reset()
        for action in state["actions"].numpy():
            _, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                self.reset()
                break
        self.frames, self.finished = state["frames"], []
        if self.obs.tolist() != state["obs"]:
            warn("the environment did not repeat itself given its seed, so the run continues inexactly.")


@torch.no_grad()
def evaluate(actor: nn.Module, envs: list[gym.Env], seeds: list[int], when: str) -> np.ndarray:
    """The return of one episode without noise in each environment. They share each forward pass."""
    device = next(actor.parameters()).device
    returns = np.zeros(len(envs))
    running = {index: env.reset(seed=seeds[index])[0] for index, env in enumerate(envs)}
    for _ in range(getattr(envs[0].spec, "max_episode_steps", None) or EVAL_STEP_CAP):
        obs = np.stack(list(running.values()))
        check_finite(when, observation=obs)
        actions = actor(torch.as_tensor(obs, device=device)).cpu().numpy()
        for index, action in zip(list(running), actions, strict=True):
            running[index], reward, terminated, truncated, _ = envs[index].step(action)
            returns[index] += float(reward)
            if terminated or truncated:
                del running[index]
        check_finite(when, reward=returns)
        if not running:
            break
    return returns


class Run(contextlib.ExitStack):
    """The run folder: evaluations, logs and checkpoints."""

    def __init__(self, args: Args, env: Episodes, agent: Agent) -> None:
        super().__init__()
        self.args, self.env, self.agent = args, env, agent
        self.folder = Path(args.run_dir) if args.run_dir else Path("runs", new_run_name(args))
        self.step, self.seconds = 0, 0.0
        self.rows: list[dict[str, float]] = []

    def start(self) -> tuple[int, np.ndarray]:
        """Take the folder, and return the step and the observation from which training goes on."""
        self.eval_envs = [self.enter_context(make_env(self.args)) for _ in range(self.args.eval_episodes)]
        self.env.reset()
        self.enter_context(lock(self.folder))
        reached, checkpoint = read_progress(self.folder, self.args)
        if reached >= self.args.total_timesteps:
            say(f"{self.folder} is already at step {reached}, at or past --total-timesteps: nothing to do.")
            return reached, self.env.obs
        if checkpoint:
            self.load_state_dict(checkpoint)

        verb = "Continuing" if checkpoint else "Starting"
        processor = "GPU" if self.agent.device.type == "cuda" else "CPU"
        say(f"{verb} {self.folder} at step {self.step} on the {processor}")
        with replacing(self.folder / "config.json") as file:
            file.write(json.dumps(make_config(self.args), indent=2).encode() + b"\n")
        # Events and rows written after the checkpoint are about to be written again.
        purge_step = self.step + 1 if checkpoint else 0
        self.writer = self.enter_context(SummaryWriter(str(self.folder.resolve()), purge_step=purge_step))
        self.write_rows()
        self.bar = tqdm(initial=self.step, total=self.args.total_timesteps, unit="step", disable=None)
        self.enter_context(self.bar)
        self.saved_at = time.monotonic()
        self.began_at = self.saved_at - self.seconds
        if not checkpoint:
            self.add_evaluation()
            self.save()
        return self.step, self.env.obs

    def record(self, step: int) -> None:
        """Log, evaluate and save, each if it has fallen due since the last call."""
        previous, self.step, self.seconds = self.step, step, time.monotonic() - self.began_at
        last = step == self.args.total_timesteps
        self.bar.update(step - previous)
        for end, episode_return, length in self.env.finished:
            self.writer.add_scalar("charts/episodic_return", episode_return, end)
            self.writer.add_scalar("charts/episodic_length", length, end)
        self.env.finished.clear()
        if last or step // LOG_FREQUENCY > previous // LOG_FREQUENCY:
            self.writer.add_scalar("charts/SPS", step / self.seconds, step)
            for name, loss in self.agent.losses.items():
                self.writer.add_scalar(f"losses/{name}", loss.detach().mean().item(), step)
        if last or step // self.args.eval_frequency > previous // self.args.eval_frequency:
            self.add_evaluation()
        if last or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()

    def add_evaluation(self) -> None:
        check_not_diverged(self.step, *self.tensors().values(), *self.agent.losses.values())
        seeds = [derive_seed(self.args.seed, "evaluation", self.step, i) for i in range(len(self.eval_envs))]
        # Training gets its generator back untouched, so measuring cannot change the run.
        with torch.random.fork_rng([self.agent.device] if self.agent.device.type == "cuda" else []):
            torch.manual_seed(derive_seed(self.args.seed, "measuring", self.step))
            returns = evaluate(self.agent.actor, self.eval_envs, seeds, f"the evaluation at step {self.step}")
            row = {"step": self.step, "updates": self.agent.updates, "seconds": self.seconds}
            row |= {"return_mean": float(returns.mean()), "return_std": float(returns.std())}
        self.rows.append(row)
        with replacing(self.folder / "policy.pt") as file:
            torch.save({name: tensor.cpu() for name, tensor in self.agent.actor.state_dict().items()}, file)
        self.write_rows()
        for name in list(row)[1:]:
            self.writer.add_scalar(f"eval/{name}", row[name], self.step)
        line = f"step {self.step:>9,}   return {returns.mean():9.1f} +- {returns.std():7.1f}"
        if self.step:
            before = self.rows[-2]
            line += f"   {(self.step - before['step']) / (self.seconds - before['seconds']):6.0f} steps/s"
        say(line)

    def write_rows(self) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        table.writeheader()
        table.writerows(self.rows)
        with replacing(self.folder / "eval.csv") as file:
            file.write(text.getvalue().encode())

    def save(self) -> None:
        check_not_diverged(self.step, *self.tensors().values(), *self.agent.losses.values())
        self.writer.flush()
        with replacing(self.folder / "checkpoint.pt") as file:
            torch.save(self.state_dict(), file)
        self.saved_at = time.monotonic()

    def tensors(self) -> dict[str, Tensor]:
        """The weights and statistics, by name. These are the live tensors, not copies."""
        return self.agent.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return make_config(self.args) | {
            "step": self.step,
            "updates": self.agent.updates,
            "seconds": self.seconds,
            "evaluations": self.rows,
            "tensors": {name: tensor.cpu() for name, tensor in self.tensors().items()},
            "optimizer": {
                index: {name: tensor.cpu() for name, tensor in moments.items()}
                for index, moments in self.agent.optimizer.state_dict()["state"].items()
            },
            "episode": self.env.state_dict(),
            "generator": torch.get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.seconds, self.rows = state["step"], state["seconds"], state["evaluations"]
        self.agent.updates = state["updates"]
        for name, tensor in self.tensors().items():
            tensor.copy_(state["tensors"][name])
        self.agent.optimizer.load_state_dict(self.agent.optimizer.state_dict() | {"state": state["optimizer"]})
        self.env.load_state_dict(state["episode"])
        torch.manual_seed(derive_seed(self.args.seed, "continuing", self.step))  # for a GPU's generator
        torch.set_rng_state(state["generator"])


def new_run_name(args: Args) -> str:
    name = f"{args.env_id}__{args.exp_name}__seed{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
    return re.sub(r"[^\w.-]", "-", f"{name}-{uuid.uuid4().hex[:6]}")


def make_config(args: Args) -> dict[str, Any]:
    settings = json.loads(json.dumps({name: value for name, value in vars(args).items() if name != "run_dir"}))
    versions = {module.__name__: str(module.__version__) for module in (torch, gym, mujoco, np)}
    versions["python"] = platform.python_version()
    return {"format": FORMAT, "algorithm": ALGORITHM, "args": settings, "versions": versions}


def lock(folder: Path) -> BinaryIO:
    """Make the folder, and hold it until the returned file is closed or the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("ab")
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}. Choose another --run-dir.") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        file.close()
        raise RunError(f"another process is using {folder}. Stop it, or choose another --run-dir.") from error
    return file


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a stop or a full disk leaves the old one whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps the first in the second
        partial.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise RunError(f"cannot write {path}: {cause}. Make room, then run again to continue.") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Name the file in whatever goes wrong while it is read."""
    try:
        yield path
    except RunError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RunError(f"{path} is damaged ({cause}).\nRestore it, or choose another --run-dir.") from error


def read_progress(folder: Path, args: Args) -> tuple[int, dict[str, Any] | None]:
    """The step that the folder's run has reached, and its checkpoint if it has one."""
    if not any((folder / name).exists() for name in ("config.json", "eval.csv", "policy.pt", "checkpoint.pt")):
        return 0, None
    with reading(folder / "config.json") as path:
        config = json.loads(path.read_bytes())
        check_same_run(path, config, args)
        planned = int(config["args"]["total_timesteps"])

    with reading(folder / "checkpoint.pt") as path:
        if path.exists():
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load would take a flipped bit in silence
                    raise ValueError("a checksum does not match")
            checkpoint = torch.load(path, weights_only=True)
            check_same_run(path, checkpoint, args)
            return checkpoint["step"], checkpoint

    with reading(folder / "eval.csv") as path:
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
        reached = max((int(row["step"]) for row in csv.DictReader(lines)), default=0)
    if planned <= reached < args.total_timesteps:
        raise RunError(
            f"{folder} finished at step {reached} and has no checkpoint.pt, so it cannot be extended. "
            "Choose another --run-dir."
        )
    return reached, None


def check_same_run(path: Path, saved: dict[str, Any], args: Args) -> None:
    if saved["format"] > FORMAT:
        raise RunError(f"{path} has the newer format {saved['format']}. Update this script to continue it.")
    if saved["algorithm"] != ALGORITHM:
        raise RunError(f"{path} is from {saved['algorithm']}, not {ALGORITHM}. Choose another --run-dir.")
    old, new = (
        settings | {"env_kwargs": json.loads(settings["env_kwargs"])}
        for settings in (saved["args"], make_config(args)["args"])
    )
    changed = [name for name in new if name not in MAY_CHANGE and old[name] != new[name]]
    if "total_timesteps" in changed:
        raise RunError(
            f"{path} was made with --total-timesteps {old['total_timesteps']}. PPO's rate falls to 0 at that "
            "step, so its runs cannot be extended or shortened. Choose another --run-dir."
        )
    if changed:
        changes = ", ".join(f"{flag(name)} {old[name]} (now {new[name]})" for name in changed)
        raise RunError(f"{path} was made with {changes}. Change that back, or choose another --run-dir.")


def check_args(args: Args) -> None:
    for field in dataclasses.fields(args):
        name, value = field.name, getattr(args, field.name)
        least = 0 if field.type is float or name == "seed" else 1
        if name in ("gamma", "gae_lambda") and not 0 <= value <= 1:
            raise RunError(f"{flag(name)} must be from 0 to 1, not {value}.")
        if field.type in (int, float) and not least <= value < math.inf:
            raise RunError(f"{flag(name)} must be a finite number of at least {least}, not {value}.")
    if min(args.hidden_sizes, default=0) < 1:
        raise RunError(f"--hidden-sizes needs one or more widths of at least 1, not {args.hidden_sizes}.")
    check_env_kwargs(args.env_kwargs)


def check_env_kwargs(text: str) -> None:
    try:
        if not isinstance(json.loads(text), dict):
            raise ValueError(f"got {text}")
    except ValueError as error:
        example = """'{"max_episode_steps": 500}'"""
        raise RunError(f"--env-kwargs must be a JSON object, such as {example}: {error}.") from error


def check_finite(when: str, **values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(np.asarray(value, dtype=np.float32)).all():
            raise RunError(f"the environment gave a NaN or infinite {name} at {when}. Fix it, then run again.")


def check_not_diverged(step: int, *values: Tensor | np.ndarray) -> None:
    if not all(torch.as_tensor(value).isfinite().all() for value in values):
        raise RunError(
            f"training diverged to NaN or infinity by step {step}; the last good checkpoint is kept. "
            "Try a lower learning rate or smaller rewards."
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def say(line: str) -> None:
    with tqdm.external_write_mode():
        print(line, flush=True)


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def main() -> None:
    # Adam's moments decay into denormal numbers, which are slow. Only threads started later inherit this.
    torch.set_flush_denormal(True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C stops at once, as SIGTERM does
    warnings.filterwarnings("ignore", message=".*is out of date")  # -v4 is the closest to the paper's tasks
    mujoco.set_mju_user_warning(functools.cache(warn))  # each text once, and no MUJOCO_LOG.TXT
    threading.excepthook = lambda crash: warn(repr(crash.exc_value))  # TensorBoard's writer, on a full disk
    try:
        train(tyro.cli(Args))
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
