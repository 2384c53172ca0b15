"""RUD-TD3 for a lesson: collect F transitions with the policy frozen, then do F updates (arXiv 2007.00169).

This file can be pasted into a notebook cell, and it writes no files. It gives the weights of the main script,
rud_td3_continuous.py, which adds a command line, checkpoints and resuming, TensorBoard, a GPU, other
observation spaces, and checks for environments that would give incorrect returns.

    curve, actor = train(lambda: gym.make("Pendulum-v1"), Args())
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn


@dataclasses.dataclass
class Args:
    """The main script's hyperparameters, with smaller defaults for a short run."""

    seed: int = 1
    total_timesteps: int = 10_000  # T, the number of environment steps
    fixed_frames: int = 250  # F, the block length; 1 is plain TD3
    learning_starts: int = 1000  # initial steps with uniform random actions and no updates
    hidden_sizes: tuple[int, ...] = (64, 64)
    batch_size: int = 256  # N
    buffer_size: int = 1_000_000
    gamma: float = 0.99  # the discount factor
    tau: float = 0.005  # the target smoothing coefficient
    learning_rate: float = 1e-3
    exploration_noise: float = 0.1  # a standard deviation, for actions scaled to [-1, 1]
    policy_noise: float = 0.2  # the standard deviation of target policy smoothing
    noise_clip: float = 0.5  # its clipping bound
    policy_frequency: int = 2  # critic updates for each actor update
    eval_frequency: int = 1000
    eval_episodes: int = 5


class Batch(NamedTuple):
    obs: Tensor  # (N, obs_dim)
    action: Tensor  # (N, action_dim), in [-1, 1]
    reward: Tensor  # (N, 1)
    next_obs: Tensor  # (N, obs_dim)
    not_terminated: Tensor  # (N, 1)


class ReplayBuffer:
    """A ring buffer with one row for each transition."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int) -> None:
        self.field_sizes = [obs_dim, action_dim, 1, obs_dim, 1]
        self.storage = torch.empty(capacity, sum(self.field_sizes))
        self.num_added = 0

    def add(
        self, obs: np.ndarray, action: np.ndarray, reward: Any, next_obs: np.ndarray, terminated: bool
    ) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [not terminated]], dtype=np.float32)
        self.storage.numpy()[self.num_added % len(self.storage)] = row
        self.num_added += 1

    def sample(self, batch_size: int) -> Batch:
        indices = torch.randint(min(self.num_added, len(self.storage)), (batch_size,))
        return Batch(*self.storage[indices].split(self.field_sizes, dim=1))


def create_mlp(input_dim: int, output_dim: int, args: Args) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_features, out_features in itertools.pairwise([input_dim, *args.hidden_sizes, output_dim]):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Actor(nn.Module):
    """The deterministic policy mu(s), with actions in [-1, 1]."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = create_mlp(obs_dim, action_dim, args)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()


class Critic(nn.Module):
    """Twin Q-functions: two independent estimates of Q(s, a)."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.qf1 = create_mlp(obs_dim + action_dim, 1, args)
        self.qf2 = create_mlp(obs_dim + action_dim, 1, args)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        obs_action = torch.cat([obs, action], dim=1)
        return self.qf1(obs_action), self.qf2(obs_action)

    def q1_forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.qf1(torch.cat([obs, action], dim=1))


@torch.no_grad()
def soft_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: target = (1 - tau) * target + tau * source."""
    for target_param, param in zip(target.parameters(), source.parameters(), strict=True):
        target_param.lerp_(param, tau)


class Agent:
    """TD3 (Fujimoto et al., arXiv 1802.09477)."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        self.args = args
        self.actor = Actor(obs_dim, action_dim, args)
        self.critic = Critic(obs_dim, action_dim, args)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critic = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), lr=args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=args.learning_rate, fused=True)
        self.update_count = 0

    @torch.no_grad()
    def explore(self, obs: np.ndarray) -> np.ndarray:
        action = self.actor(torch.as_tensor(obs)[None])[0]
        noise = self.args.exploration_noise * torch.randn_like(action)
        return (action + noise).clamp(-1, 1).numpy()

    def compute_target_action(self, next_obs: Tensor) -> Tensor:
        """Target policy smoothing: add clipped Gaussian noise, so that narrow peaks of Q are not exploited."""
        action = self.target_actor(next_obs)
        noise = self.args.policy_noise * torch.randn_like(action)
        return (action + noise.clamp(-self.args.noise_clip, self.args.noise_clip)).clamp(-1, 1)

    @torch.no_grad()
    def compute_target_q(self, batch: Batch) -> Tensor:
        """Clipped double Q-learning: y = r + gamma min(Q1'(s', a'), Q2'(s', a')) counters overestimation."""
        next_q1, next_q2 = self.target_critic(batch.next_obs, self.compute_target_action(batch.next_obs))
        return batch.reward + self.args.gamma * batch.not_terminated * torch.min(next_q1, next_q2)

    def update(self, batch: Batch) -> None:
        target_q = self.compute_target_q(batch)
        q1, q2 = self.critic(batch.obs, batch.action)
        critic_loss = nn.functional.mse_loss(q1, target_q) + nn.functional.mse_loss(q2, target_q)
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()
        self.update_count += 1

        # Delayed policy updates, by the deterministic policy gradient: maximize Q1(s, mu(s)).
        if self.update_count % self.args.policy_frequency == 0:
            actor_loss = -self.critic.q1_forward(batch.obs, self.actor(batch.obs)).mean()
            self.actor_optimizer.zero_grad()
            actor_loss.backward(inputs=list(self.actor.parameters()))
            self.actor_optimizer.step()
            soft_update(self.target_actor, self.actor, self.args.tau)
            soft_update(self.target_critic, self.critic, self.args.tau)


def train(make_env: Callable[[], gym.Env], args: Args) -> tuple[dict[int, float], Actor]:
    """Return the mean evaluation return by step, and the trained actor."""
    with wrap_env(make_env()) as env, wrap_env(make_env()) as eval_env:
        obs_dim = gym.spaces.flatdim(env.observation_space)
        action_dim = gym.spaces.flatdim(env.action_space)
        torch.manual_seed(derive_seed(args.seed, "training"))
        agent = Agent(args, obs_dim, action_dim)
        buffer = ReplayBuffer(args.buffer_size, obs_dim, action_dim)
        episode_seeds = (derive_seed(args.seed, "episode", index) for index in itertools.count())
        obs, _ = env.reset(seed=next(episode_seeds))
        curve = {0: evaluate_policy(agent.actor, eval_env, args, 0)}

        for block_start in range(0, args.total_timesteps, args.fixed_frames):
            block_end = min(block_start + args.fixed_frames, args.total_timesteps)

            # Collect F transitions with the policy frozen.
            for step in range(block_start, block_end):
                if step < args.learning_starts:
                    action = torch.empty(action_dim).uniform_(-1, 1).numpy()
                else:
                    action = agent.explore(obs)
                next_obs, reward, terminated, truncated, _ = env.step(action)
                # The target bootstraps through a truncation (time limit), but not through a termination.
                buffer.add(obs, action, reward, next_obs, terminated)
                obs = env.reset(seed=next(episode_seeds))[0] if terminated or truncated else next_obs

            # Do one update for each of those steps, each on a new minibatch.
            for step in range(block_start, block_end):
                if step >= args.learning_starts:
                    agent.update(buffer.sample(args.batch_size))

            should_evaluate = block_end // args.eval_frequency > block_start // args.eval_frequency
            if should_evaluate or block_end == args.total_timesteps:
                curve[block_end] = evaluate_policy(agent.actor, eval_env, args, block_end)
    return curve, agent.actor


@torch.no_grad()
def evaluate_policy(actor: Actor, env: gym.Env, args: Args, step: int) -> float:
    """Return the mean return of `args.eval_episodes` episodes without exploration noise."""
    total_reward = 0.0
    for index in range(args.eval_episodes):
        obs, _ = env.reset(seed=derive_seed(args.seed, "evaluation", step, index))
        done = False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(actor(torch.as_tensor(obs)[None])[0].numpy())
            total_reward += float(reward)
            done = terminated or truncated
    return total_reward / args.eval_episodes


def wrap_env(env: gym.Env) -> gym.Env:
    """Give the agent flat float32 observations, and flat actions in [-1, 1]."""
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f" and space.is_bounded()):
        raise ValueError(f"action_space must be a bounded Box of floats, got {space}.")
    if not isinstance(env.observation_space, gym.spaces.Box):
        raise ValueError(f"observation_space must be a Box, got {env.observation_space}.")

    def rescale_action(action: np.ndarray) -> np.ndarray:
        fraction = (action.astype(np.float64).reshape(space.shape) + 1) / 2
        env_action = np.clip((1 - fraction) * space.low + fraction * space.high, space.low, space.high)
        return np.asarray(env_action, dtype=space.dtype)

    env = gym.wrappers.TransformAction(env, rescale_action, gym.spaces.Box(-1, 1, (space.low.size,)))
    flat_space = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(env.observation_space),))
    return gym.wrappers.TransformObservation(env, lambda obs: np.array(obs, np.float32).ravel(), flat_space)


def derive_seed(seed: int, stream_name: str, *indices: int) -> int:
    """Return an independent seed for each combination of the arguments."""
    return int(np.random.SeedSequence([seed, *stream_name.encode(), *indices]).generate_state(1)[0])
