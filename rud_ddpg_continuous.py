"""RUD-DDPG: the Regularly Updated Deterministic policy gradient (Han et al., arXiv 2007.00169).

The paper's ablation: RUD on the original DDPG, to show what the schedule does without TD3's help.
It does as many updates as DDPG, but in blocks:

    repeat until T frames:
        for F frames:
            act with the policy frozen, and store the transition
        for F updates:
            sample a minibatch from the whole buffer, and update

    python rud_ddpg_continuous.py --env-id Ant-v4 --fixed-frames 1250
    python rud_ddpg_continuous.py --help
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
import copy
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

ALGORITHM = "rud_ddpg"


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
    """T, the number of frames to collect"""
    fixed_frames: int = 1250
    """F, the length of a block: F frames with the policy frozen, then F updates"""
    learning_starts: int = 128
    """this many first frames have uniform actions and are owed no update"""
    hidden_sizes: tuple[int, ...] = (400, 300)
    """the widths of the hidden layers of the actor and of the critic; two or more"""
    batch_size: int = 128
    """N, the number of transitions in a minibatch"""
    buffer_size: int = 1_000_000
    """the number of transitions that the replay buffer holds"""
    gamma: float = 0.99
    """the discount factor"""
    tau: float = 0.001
    """the share of the way that a target network moves towards its network"""
    actor_learning_rate: float = 1e-4
    """Adam's rate for the actor"""
    critic_learning_rate: float = 1e-3
    """Adam's rate for the critic"""
    critic_weight_decay: float = 1e-2
    """the L2 penalty on the critic's weights"""
    ou_theta: float = 0.15
    """the share of the way that the exploration noise falls back to 0 each frame"""
    ou_sigma: float = 0.2
    """the deviation of each step of the exploration noise, in half action ranges"""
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


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of the given widths, with a ReLU between each and the next."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


def start_near_zero(layer: nn.Module) -> None:
    """Shrink a last layer, so that the first actions and values are close to 0."""
    for weight in layer.parameters():
        nn.init.uniform_(weight, -3e-3, 3e-3)


class Actor(nn.Module):
    """The policy mu(s), with actions in [-1, 1]."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(obs_dim, *hidden_sizes, action_dim)
        start_near_zero(self.net[-1])

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()


class Critic(nn.Module):
    """The value Q(s, a), of shape (N, 1). The action joins at the second hidden layer."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.features = nn.Linear(obs_dim, hidden_sizes[0])
        self.net = mlp(hidden_sizes[0] + action_dim, *hidden_sizes[1:], 1)
        start_near_zero(self.net[-1])

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([self.features(obs).relu_(), action], dim=1))


class OrnsteinUhlenbeck(nn.Module):
    """Noise that is correlated in time, so that it pushes a body one way for long enough to move it."""

    def __init__(self, action_dim: int, theta: float, sigma: float) -> None:
        super().__init__()
        self.theta, self.sigma = theta, sigma
        self.state: Tensor = nn.Buffer(torch.zeros(action_dim))

    def reset(self) -> None:
        self.state.zero_()

    def sample(self) -> Tensor:
        self.state = (1 - self.theta) * self.state + self.sigma * torch.randn_like(self.state)
        return self.state.clone()


class Agent(nn.Module):
    """DDPG (Lillicrap et al., arXiv 1509.02971), without batch normalisation."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.action_dim, self.device = args, action_dim, device
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes).to(device)
        self.critic = Critic(obs_dim, action_dim, args.hidden_sizes).to(device)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critic = copy.deepcopy(self.critic)
        self.actor_optimizer = Adam(self.actor, args.actor_learning_rate)
        self.critic_optimizer = Adam(self.critic, args.critic_learning_rate, args.critic_weight_decay)
        self.weights: list[Tensor] = [*self.actor.parameters(), *self.critic.parameters()]
        self.target_weights: list[Tensor] = [*self.target_actor.parameters(), *self.target_critic.parameters()]
        self.noise = OrnsteinUhlenbeck(action_dim, args.ou_theta, args.ou_sigma)
        self.updates = 0
        self.losses: dict[str, Tensor] = {}  # Tensors, since reading a number would stall a GPU.

    def random_action(self) -> np.ndarray:
        return torch.empty(self.action_dim).uniform_(-1, 1).numpy()

    @torch.no_grad()
    def explore(self, obs: np.ndarray) -> np.ndarray:
        action = self.actor(torch.as_tensor(obs, device=self.device)).cpu()
        return (action + self.noise.sample()).clamp(-1, 1).numpy()

    @torch.no_grad()
    def target_q(self, batch: Batch) -> Tensor:
        """y = r + gamma Q'(s', mu'(s'))"""
        next_q = self.target_critic(batch.next_obs, self.target_actor(batch.next_obs))
        return batch.reward + self.args.gamma * batch.not_terminal * next_q

    def update(self, batch: Batch) -> None:
        # The critic regresses on a target that the slow copies hold still.
        target_q = self.target_q(batch)
        q = self.critic(batch.obs, batch.action)
        q_loss = nn.functional.mse_loss(q, target_q)
        self.critic_optimizer.descend(q_loss)

        # The deterministic policy gradient: climb Q(s, mu(s)).
        actor_loss = -self.critic(batch.obs, self.actor(batch.obs)).mean()
        self.actor_optimizer.descend(actor_loss)

        # target <- (1 - tau) target + tau weight
        with torch.no_grad():
            torch._foreach_lerp_(self.target_weights, self.weights, self.args.tau)

        self.losses.update(qf1_values=q, qf1_loss=q_loss, actor_loss=actor_loss)
        self.updates += 1


def train(args: Args) -> Path:
    """Start or continue the run that `args` describes, and return its folder."""
    check_args(args)
    device = set_up_torch(args)
    env = Episodes(make_env(args), args.seed)
    obs_dim, action_dim = dimensions(env)
    agent = Agent(args, obs_dim, action_dim, device)
    buffer = ReplayBuffer(args.buffer_size, obs_dim, action_dim, device)

    with env, Run(args, env, agent, buffer) as run:
        step, obs = run.start()
        while step < args.total_timesteps:
            # Blocks end at the multiples of F, and at T. Episodes carry on across them.
            block_end = min(step - step % args.fixed_frames + args.fixed_frames, args.total_timesteps)
            block = range(step, block_end)

            # Collect F frames with the policy frozen.
            for frame in block:
                action = agent.random_action() if frame < args.learning_starts else agent.explore(obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                # A time limit is no terminal state: only termination stops the bootstrap.
                buffer.add(obs, action, reward, next_obs, terminated)
                obs = next_obs
                if terminated or truncated:
                    obs, _ = env.reset()
                    agent.noise.reset()

            # Do the F updates that those frames are owed, each on a minibatch of its own.
            for frame in block:
                if frame >= args.learning_starts:
                    agent.update(buffer.sample(args.batch_size))

            step = block_end
            run.record(step)
    return run.folder


# ------------------------------------------------------------------------------------------------------------
# The algorithm ends here. Nothing below changes it: the optimiser, environments, evaluation, the run
# folder and input checks.
# ------------------------------------------------------------------------------------------------------------

FORMAT = 1  # of config.json and checkpoint.pt
EVAL_STEP_CAP = 10_000  # ends an evaluation episode in an environment that has no time limit
LOG_FREQUENCY = 100  # frames between losses in TensorBoard
MAY_CHANGE = {"exp_name", "threads", "cuda", "checkpoint_seconds", "total_timesteps"}
DIAGNOSTICS = ["q_mean", "q_std", "q_change"]
COLUMNS = ["step", "updates", "seconds", "return_mean", "return_std", *DIAGNOSTICS]


class RunError(Exception):
    """A failure whose message tells the user what to do, and so needs no traceback."""


class Adam:
    """The kernel of torch.optim.Adam(fused=True), without the bookkeeping that slows a small update."""

    def __init__(self, network: nn.Module, learning_rate: float, weight_decay: float = 0.0) -> None:
        self.weights: list[Tensor] = list(network.parameters())
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.steps = self.weights[0].new_zeros(())
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def descend(self, loss: Tensor) -> None:
        """Take one step. Only this network's gradients are computed, whatever else the loss used."""
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self.weights)]
        self.steps.add_(1)
        with torch.no_grad():
            torch._fused_adam_(
                self.weights, gradients, self.means, self.squares, [], [self.steps] * len(self.weights),
                lr=self.learning_rate, weight_decay=self.weight_decay,
                beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False,
            )  # fmt: skip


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


@torch.no_grad()
def diagnose(agent: Agent, previous_critic: Critic, batch: Batch) -> dict[str, float]:
    q = agent.critic(batch.obs, batch.action)
    return {
        "q_mean": q.mean().item(),
        "q_std": q.std().item(),
        "q_change": (q - previous_critic(batch.obs, batch.action)).abs().mean().item(),
    }


class Run(contextlib.ExitStack):
    """The run folder: evaluations, logs and checkpoints."""

    def __init__(self, args: Args, env: Episodes, agent: Agent, buffer: ReplayBuffer) -> None:
        super().__init__()
        self.args, self.env, self.agent, self.buffer = args, env, agent, buffer
        self.previous_critic = copy.deepcopy(agent.critic)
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
            row |= self.diagnostics()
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

    def diagnostics(self) -> dict[str, float]:
        values = diagnose(self.agent, self.previous_critic, self.buffer.sample(1000)) if self.step else {}
        self.previous_critic.load_state_dict(self.agent.critic.state_dict())
        return values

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
        """Every tensor that learning changes, by name. These are the live ones, not copies."""
        tensors = self.agent.state_dict() | self.previous_critic.state_dict(prefix="previous_critic.")
        for name, adam in {"actor": self.agent.actor_optimizer, "critic": self.agent.critic_optimizer}.items():
            for index, tensor in enumerate([adam.steps, *adam.means, *adam.squares]):
                tensors[f"{name}_optimizer.{index}"] = tensor
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return make_config(self.args) | {
            "step": self.step,
            "updates": self.agent.updates,
            "seconds": self.seconds,
            "evaluations": self.rows,
            "tensors": {name: tensor.cpu() for name, tensor in self.tensors().items()},
            # Through NumPy, because torch.save of a slice would write the unfilled rows too.
            "buffer": torch.from_numpy(self.buffer.rows[: len(self.buffer)].cpu().numpy()),
            "episode": self.env.state_dict(),
            "generator": torch.get_rng_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.seconds, self.rows = state["step"], state["seconds"], state["evaluations"]
        self.agent.updates = state["updates"]
        for name, tensor in self.tensors().items():
            tensor.copy_(state["tensors"][name])
        self.buffer.added = self.step
        self.buffer.rows[: len(self.buffer)] = state["buffer"]
        self.env.load_state_dict(state["episode"])
        torch.manual_seed(derive_seed(self.args.seed, "continuing", self.step))  # for a GPU's generator
        torch.set_rng_state(state["generator"])


def new_run_name(args: Args) -> str:
    block = f"__F{vars(args)['fixed_frames']}" if "fixed_frames" in vars(args) else ""
    name = f"{args.env_id}__{args.exp_name}{block}__seed{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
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
    if changed:
        changes = ", ".join(f"{flag(name)} {old[name]} (now {new[name]})" for name in changed)
        raise RunError(f"{path} was made with {changes}. Change that back, or choose another --run-dir.")


def check_args(args: Args) -> None:
    for field in dataclasses.fields(args):
        name, value = field.name, getattr(args, field.name)
        least = 0 if field.type is float or name in ("seed", "learning_starts") else 1
        if name == "gamma" and not 0 <= value <= 1:
            raise RunError(f"--gamma must be from 0 to 1, not {value}.")
        if name == "tau" and not 0 < value <= 1:
            raise RunError(f"--tau must be above 0 and at most 1, not {value}.")
        if field.type in (int, float) and not least <= value < math.inf:
            raise RunError(f"{flag(name)} must be a finite number of at least {least}, not {value}.")
    if min(args.hidden_sizes, default=0) < 1:
        raise RunError(f"--hidden-sizes needs one or more widths of at least 1, not {args.hidden_sizes}.")
    if len(args.hidden_sizes) < 2:
        raise RunError("--hidden-sizes needs two or more widths: the action joins the critic at the second.")
    if args.ou_theta > 1:
        raise RunError(f"--ou-theta must be from 0 to 1, not {args.ou_theta}.")
    check_env_kwargs(args.env_kwargs)
    if args.total_timesteps <= args.learning_starts:
        warn(f"no update will happen: --total-timesteps is not above --learning-starts {args.learning_starts}.")


def check_env_kwargs(text: str) -> None:
    try:
        if not isinstance(json.loads(text), dict):
            raise ValueError(f"got {text}")
    except ValueError as error:
        example = """'{"max_episode_steps": 500}'"""
        raise RunError(f"--env-kwargs must be a JSON object, such as {example}: {error}.") from error


def allocate(rows: int, width: int, device: torch.device) -> Tensor:
    try:
        return torch.empty(rows, width, device=device)
    except (RuntimeError, TypeError) as error:  # the second for a size beyond 64 bits
        size = f"{rows:,} transitions ({rows * width * 4 / 1e9:,.1f} GB)"
        raise RunError(f"cannot allocate a replay buffer of {size}. Lower --buffer-size.") from error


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
