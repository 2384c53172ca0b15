"""RUD-TD3 (Han et al., arXiv 2007.00169), with each block collected by K simulators at once.

The policy is frozen for a whole block, so the simulators need no message until it ends. That helps
where a simulator's step is slower than an update. Diff this file against rud_td3_continuous.py.

    repeat until T frames:
        in each of K processes, for F / K frames:
            act with the policy frozen, and store the transition
        for F updates:
            sample a minibatch from the whole buffer, and update

    python rud_td3_parallel_continuous.py --env-id my_envs:Slider-v0 --num-envs 8
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.13,<3", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3", "numpy>=2.4,<3",
#     "tyro>=1,<2", "tensorboard>=2.21,<3", "tqdm>=4.66,<5", "filelock>=3.25",
# ]
# ///

import contextlib
import copy
import dataclasses
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

ALGORITHM = "rud_td3_parallel"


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
    num_envs: Annotated[int, 1, 256] = 4
    """K, the number of simulators, each in a process of its own; at most F"""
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
    cuda_graphs: bool = True
    """on a GPU, replay the updates as CUDA graphs: the same results, several times as fast"""
    bf16: bool = False
    """let matrix products round their inputs: to TF32 on a GPU, and to bfloat16 on a CPU that has AMX"""
    track: bool = False
    """send the settings and TensorBoard's scalars to Weights & Biases"""
    wandb_project_name: str = "rud"
    """the project there"""
    wandb_entity: str | None = None
    """the team or user there"""


# The flags that may change when a run continues. Remove the length if a schedule of yours depends on it.
MAY_CHANGE = {"exp_name", "threads", "cuda", "cuda_graphs", "checkpoint_seconds", "total_timesteps"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity"}


class Batch(NamedTuple):
    obs: Tensor  # (N, obs_dim)
    action: Tensor  # (N, action_dim), in [-1, 1]
    reward: Tensor  # (N, 1)
    next_obs: Tensor  # (N, obs_dim)
    not_terminal: Tensor  # (N, 1)


class ReplayBuffer:
    """A ring of transitions, in the CPU's memory. Each is one row, so that a minibatch is one gather."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.widths, self.device = [obs_dim, action_dim, 1, obs_dim, 1], device
        with explained(f"{capacity * sum(self.widths) * 4 / 1e9:,.1f} GB do not fit. Lower --buffer-size."):
            self.rows = torch.empty(capacity, sum(self.widths))
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(
        self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool
    ) -> None:
        row = np.concatenate([obs, action, [reward], next_obs, [not terminated]], dtype=np.float32)
        self.rows.numpy()[self.added % len(self.rows)] = row
        self.added += 1

    def sample(self, batch_size: int) -> Batch:
        rows = self.rows.index_select(0, torch.randint(len(self), (batch_size,)))
        return Batch(*rows.to(self.device, non_blocking=True).split(self.widths, dim=1))


def mlp(inputs: int, outputs: int, args: Args) -> nn.Sequential:
    layers = [nn.Linear(inputs, args.hidden_sizes[0]), nn.ReLU(inplace=True)]
    for before, after in itertools.pairwise(args.hidden_sizes):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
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
    for target_statistic, statistic in zip(target.buffers(), network.buffers(), strict=True):
        target_statistic.copy_(statistic)


class Agent(nn.Module):
    """TD3 (Fujimoto et al., arXiv 1802.09477)."""

    # A GPU replays these without their Python. It refuses a change to the agent, but cannot see a global's.
    GRAPHED = ("update_critics", "update_actor")

    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.action_dim = args, action_dim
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
    def explore(self, policy: Actor, obs: np.ndarray) -> np.ndarray:
        action = policy(torch.as_tensor(obs)[None])[0]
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
        self.update_critics(batch)
        self.updates += 1
        # The delay lets the critics settle before the actor trusts them.
        if self.updates % self.args.policy_frequency == 0:
            self.update_actor(batch)

    def update_critics(self, batch: Batch) -> None:
        """Both critics regress on the same target."""
        target_q = self.target_q(batch)
        q1, q2 = self.critic(batch.obs, batch.action)
        q1_loss = nn.functional.mse_loss(q1, target_q)
        q2_loss = nn.functional.mse_loss(q2, target_q)
        self.critic_optimizer.zero_grad()
        (q1_loss + q2_loss).backward()
        self.critic_optimizer.step()
        self.losses.update(qf1_values=q1, qf2_values=q2, qf1_loss=q1_loss, qf2_loss=q2_loss)

    def update_actor(self, batch: Batch) -> None:
        """The deterministic policy gradient: climb Q1(s, mu(s)). Then the targets follow."""
        actor_loss = -self.critic.q1(batch.obs, self.actor(batch.obs)).mean()
        self.actor_optimizer.zero_grad()
        actor_loss.backward(inputs=list(self.actor.parameters()))  # and no gradients for the critic
        self.actor_optimizer.step()
        self.losses.update(actor_loss=actor_loss)
        soft_update(self.target_actor, self.actor, self.args.tau)
        soft_update(self.target_critic, self.critic, self.args.tau)


def train(args: Args, on_evaluation: Any = None) -> Path:
    """Start or continue the run that `args` describes, and return its folder."""
    with open_run(args, on_evaluation, Simulators) as run:  # It evaluates, logs and saves.
        env = run.env
        agent = Agent(args, env.obs_dim, env.action_dim, run.device)
        buffer = ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, run.device)
        step = run.start(agent, buffer)

        while step < args.total_timesteps:
            # Blocks end at the multiples of F, and at T. Episodes carry on across them.
            block_end = min(step - step % args.fixed_frames + args.fixed_frames, args.total_timesteps)
            block = range(step, block_end)

            # Collect F frames with the policy frozen. Each simulator gets the weights once, and does its share.
            for transition in env.collect(agent.actor, block):
                buffer.add(*transition)

            # Do an update for each of those frames, each on a minibatch of its own.
            for frame in block:
                if frame >= args.learning_starts:
                    agent.update(buffer.sample(args.batch_size))

            step = block_end
            run.record(step)
    return run.folder


class Worker:
    """A simulator and a copy of the agent, in a process of their own. The learner calls these methods."""

    def __init__(self, args: Args, index: int, stack: contextlib.ExitStack) -> None:
        self.args, self.index, self.stack = args, index, stack
        self.seen, self.probe_is_over = np.zeros(0), True

    def open(self) -> tuple[int, int, dict[str, Any]]:
        seed = derive_seed(self.args.seed, "simulator", self.index)
        self.env: Episodes = self.stack.enter_context(Episodes(self.args, seed))
        with Generators(derive_seed(self.args.seed, "training")):
            self.agent = Agent(self.args, self.env.obs_dim, self.env.action_dim, torch.device("cpu"))
        self.policy = self.agent.actor.eval()
        return self.env.obs_dim, self.env.action_dim, self.env.describe_task()

    def collect(self, weights: dict[str, Tensor], block: range) -> tuple[list[tuple], list[dict]]:
        """The transitions of every K-th frame, and the scores of the episodes that ended in them."""
        args, env, agent, policy = self.args, self.env, self.agent, self.policy
        policy.load_state_dict(weights)
        share = [frame for frame in block if frame % args.num_envs == self.index]
        transitions, obs = [], env.obs
        # The noise depends on the worker and the block alone, so it is the same whoever finishes first.
        with Generators(derive_seed(args.seed, "exploring", self.index, block.start)):
            for frame in share:
                env.frames = frame  # so that logs and errors name the run's step
                if env.over:  # The episode ended, or an evaluation had to end it.
                    obs, _ = env.reset()
                action = agent.random_action() if frame < args.learning_starts else agent.explore(policy, obs)
                next_obs, reward, terminated, _truncated, _ = env.step(action)
                # A time limit is no terminal state: only termination stops the bootstrap.
                transitions.append((obs, action, reward, next_obs, terminated))
                obs = next_obs
        ended, env.ended = env.ended, []
        return transitions, ended

    def evaluate(self, weights: dict[str, Tensor], shares: list[list[int]], step: int) -> list[dict]:
        if self.index >= len(shares):
            return []
        self.env.frames = step
        self.policy.load_state_dict(weights)
        return self.env.evaluate(self.policy, shares[self.index])

    def probe(self, players: range, seed: int | None, action: float) -> np.ndarray | None:
        """The observation and reward after one step, and first a new episode if there is a seed."""
        if self.index not in players:
            return None
        with Generators(seed or 0):
            if seed is not None:
                self.env.env.reset(seed=seed)
                self.probe_is_over = False
            if not self.probe_is_over:
                obs, reward, *ends, _ = self.env.env.step(np.full(self.env.action_dim, action, np.float32))
                self.seen, self.probe_is_over = np.array([*obs, reward], np.float64), any(ends)
        return self.seen

    def repeats(self) -> bool:
        """Whether the first simulator gives one seed the same score twice."""
        if self.index > 0 or not self.args.eval_episodes:
            return True
        first, second = self.evaluate(self.policy.state_dict(), [[1, 1]], 0)
        return first == second

    def state_dict(self) -> dict[str, Any]:
        return self.env.state_dict()

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        self.env.load_state_dict(states[self.index])

    def answer(self, method: str, arguments: tuple) -> tuple[Any, Exception | None, int, list[str]]:
        """A method's result or error, the step that it reached, and its warnings."""
        result, failure = None, None
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            try:
                result = getattr(self, method)(*arguments)
            except Exception as error:
                crash = RuntimeError(f"simulator {self.index} raised an error.\n{traceback.format_exc()}")
                failure = error if isinstance(error, RunError) else crash
        step = self.env.frames if hasattr(self, "env") else 0
        return result, failure, step, [str(warning.message) for warning in caught or []]


def serve(args: Args, index: int, pipe: Any) -> None:
    """A worker's process. It answers the learner until the guard's SIGUSR1, and then closes its simulator."""
    for number in (signal.SIGINT, signal.SIGTERM):  # These reach every process, and the learner handles them.
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, ConnectionError):
        worker = Worker(args, index, stack)
        try:
            while True:  # With plain pickle, since the pipe's own would put tensors in shared memory.
                pipe.send_bytes(pickle.dumps(worker.answer(*pickle.loads(pipe.recv_bytes()))))
        finally:
            signal.signal(signal.SIGUSR1, lambda *_: None)  # Nothing must cut the closing short.


class Simulators:
    """The learner's side of the workers. To a Run, they look like one Episodes."""

    # A worker that hangs in C cannot end itself, and a learner that is killed cannot end it. So a shell
    # waits until the learner closes its input or dies, asks the workers to end, and 10 s later kills them.
    GUARD = 'trap "" INT TERM; workers=$(cat); kill -s USR1 $workers; sleep 10; kill -s KILL $workers'

    def __init__(self, args: Args, _seed: int) -> None:
        require(args.num_envs <= args.fixed_frames, "--num-envs is above --fixed-frames. Lower it.")
        self.args, self.count, self.frames = args, args.num_envs, 0
        self.repeats = True  # whether the seed and the actions decide an episode
        self.ended: list[dict] = []  # scores, until the run has logged them
        self.pipes: list[Any] = []
        self.processes: list[Any] = []

    def __enter__(self) -> "Simulators":
        silent: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
        self.guard: Any = subprocess.Popen(["sh", "-c", self.GUARD], stdin=subprocess.PIPE, text=True, **silent)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.guard.stdin.close()
        for process in self.processes:
            process.join()
        os.killpg(self.guard.pid, signal.SIGKILL)
        self.guard.wait()

    def start(self) -> None:
        if self.count > 1:
            print(f"Checking that {self.count} simulators start, and leave each other alone", flush=True)
        context = multiprocessing.get_context("spawn")
        for index in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(self.args, index, theirs))
            process.start()
            print(process.pid, file=self.guard.stdin, flush=True)
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        try:
            self.obs_dim, self.action_dim, self.facts = self.ask("open")[0]
        except RunError as error:
            is_unknown = str(error).startswith("cannot make")
            require(not is_unknown, f"{error} Each simulator's new process must be able to import it.")
            raise
        if self.count > 1:
            self.check_independence()

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every worker at once, and return their results in their order."""
        request = pickle.dumps((method, arguments))
        try:
            for pipe in self.pipes:
                pipe.send_bytes(request)
            replies = [pickle.loads(pipe.recv_bytes()) for pipe in self.pipes]
        except (EOFError, ConnectionError) as error:
            guarded = 'A program that calls train must do so under `if __name__ == "__main__":`.'
            cure = guarded if method == "open" else "The same command continues from the last checkpoint."
            raise RunError(f"a simulator's process died. {cure}") from error
        for _, failure, step, messages in replies:
            for message in messages:
                warnings.warn(message, stacklevel=1)
            if failure:
                self.frames = step
                raise failure
        return [result for result, *_ in replies]

    def check_independence(self) -> None:
        """The first simulator plays one short episode 16 times. In half of them, the others cut in."""
        first, others = range(1), range(1, self.count)
        alone: list[np.ndarray] = []
        disturbed: list[np.ndarray] = []
        for is_disturbed in np.random.default_rng(0).permutation([False, True] * 8):
            before = self.ask("probe", first, 1, 0.5)[0]
            if is_disturbed:
                self.ask("probe", others, 2, -1.0)
            after = self.ask("probe", first, None, 0.5)[0]
            plays = disturbed if is_disturbed else alone
            change = after - before  # which can repeat where the start does not
            plays.append(np.concatenate([after, change]))
        noise = np.ptp(alone, axis=0)
        is_shifted = np.abs(np.array(disturbed) - np.mean(alone, axis=0)) > 3 * noise + 1e-5
        if (is_shifted.sum(axis=0) >= 6).any():  # Not all eight: a disturbed play can look right by chance.
            raise RunError(
                "the simulators disturb each other, as clients of one server do. Let each instance start a "
                "server of its own, or use rud_td3_continuous.py."
            )
        self.repeats = not np.ptp(alone[1:], axis=0).any() and all(self.ask("repeats"))
        if not self.repeats:
            warnings.warn(
                "a seed does not decide an episode. So the first simulator does all of the evaluating, and we "
                "cannot be sure that the simulators leave each other alone.",
                stacklevel=1,
            )

    def collect(self, actor: nn.Module, block: range) -> list[tuple]:
        shares = self.ask("collect", {name: x.cpu() for name, x in actor.state_dict().items()}, block)
        self.frames = block.stop
        self.ended += sorted((score for _, ended in shares for score in ended), key=lambda score: score["step"])
        return [transition for transitions, _ in shares for transition in transitions]

    def evaluate(self, actor: nn.Module, seeds: list[int]) -> list[dict]:
        # Where episodes depend on those before, as in a playlist, several simulators would play the same few.
        players = min(self.count if self.repeats else 1, len(seeds))
        shares = [share.tolist() for share in np.array_split(seeds, players)]
        return list(itertools.chain(*self.ask("evaluate", actor.state_dict(), shares, self.frames)))

    @property
    def may_lend(self) -> bool:
        return all(state["may_lend"] for state in self.ask("state_dict"))

    def describe_task(self) -> dict[str, Any]:
        return self.facts

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self.frames, "workers": self.ask("state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames = state["frames"]
        self.ask("load_state_dict", state["workers"])


def wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """What the agent sees: flat float32 observations, and flat actions in [-1, 1]. Scores ignore this."""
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


def diagnose(agent: Agent, previous: Any, buffer: ReplayBuffer) -> dict[str, Tensor]:
    """More columns for eval.csv. `previous` holds the agent's networks as they were at the last evaluation."""
    batch = buffer.sample(1000)
    q = agent.critic.q1(batch.obs, batch.action)
    next_q1, next_q2 = agent.target_critic(batch.next_obs, agent.target_action(batch.next_obs))
    return {
        "q_mean": q.mean(),
        "q_std": q.std(),
        "q_change": (q - previous.critic.q1(batch.obs, batch.action)).abs().mean(),
        "clip_bias": ((next_q1 - next_q2).abs() / 2).mean(),
    }


# The algorithm ends here. The rest evaluates, logs and saves, and is the same in every script. ----------------

import ast
import contextlib
import copy
import csv
import functools
import hashlib
import inspect
import io
import json
import os
import random
import re
import signal
import sys
import threading
import time
import typing
import warnings
import zipfile

import filelock
import mujoco
import tyro
from tqdm import tqdm

sys.modules.setdefault("tensorboard.compat.notf", sys)  # or it imports TensorFlow, which crashes on Colab
from torch.utils.tensorboard import SummaryWriter

FORMAT = 4  # of the run folder
SOURCE = Path(__file__).read_text(encoding="utf-8-sig")  # now, because the file may be edited while it runs
BEGAN_AT = time.time() - time.thread_time()  # This process began then at the latest.
LONGEST_EPISODE = 100_000  # steps of an evaluation's episode, where the task declares no limit
MUJOCO_WARNINGS: list[str] = []  # They come from C, where an exception would abort the process.
ONE_RUN = vars(torch).setdefault("rud_lock", threading.Lock())  # All scripts share the global generators.
NO_GRAPH = "A CUDA graph cannot follow that: pass --no-cuda-graphs."
MOVED_END = "wrap_env moves an episode's end, so scores would be false. Set max_episode_steps in --env-kwargs."


class RunError(Exception):
    """A failure whose message tells the user what to do, and so needs no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


@contextlib.contextmanager
def explained(message: str) -> typing.Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RunError(f"{message}\n{' '.join(str(error).split())}") from error


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """A seed of its own for each use, so that no two streams of random numbers overlap."""
    return int(np.random.SeedSequence([seed, *purpose.encode(), *counters]).generate_state(1)[0])


def generator_states() -> list[Any]:
    numpy = [np.asarray(part).tolist() for part in np.random.get_state()]
    return [numpy, random.getstate(), torch.get_rng_state().tolist()]


class Generators:
    """Stands in for the CPU's global generators within `with`, so that draws there disturb nobody."""

    def __init__(self, seed: int) -> None:
        self.numpy: Any = np.random.MT19937(derive_seed(seed, "numpy"))
        self.python = random.Random(derive_seed(seed, "python")).getstate()
        self.torch = torch.Generator().manual_seed(seed).get_state()

    def swap(self, *_: object) -> None:
        current = np.random.mtrand.get_bit_generator(), random.getstate(), torch.get_rng_state()
        np.random.mtrand.set_bit_generator(self.numpy)
        random.setstate(self.python)
        torch.set_rng_state(self.torch)
        self.numpy, self.python, self.torch = current

    __enter__ = __exit__ = swap


@contextlib.contextmanager
def seeded(seed: int) -> typing.Iterator[None]:
    """The same, and for the GPU's generator too, which is too slow to swap at every step."""
    with Generators(seed), torch.random.fork_rng([0] if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        yield


def make_env(args: Args) -> gym.Env:
    """The task under the head's wrappers, with a referee between the two."""
    with explained("""--env-kwargs must be a JSON object, such as '{"max_episode_steps": 500}'."""):
        kwargs, imported = {**json.loads(args.env_kwargs)}, set(sys.modules)
    mujoco.set_mju_user_warning(MUJOCO_WARNINGS.append)
    hint = "MuJoCo's tasks are -v4 or -v5, and your own is module:Name-v0, with the module on PYTHONPATH."
    with seeded(derive_seed(args.seed, "making")), contextlib.ExitStack() as close_if_refused:
        try:
            task: Any = close_if_refused.enter_context(gym.make(args.env_id, **kwargs))
        except (gym.error.Error, ImportError, TypeError) as error:
            is_tasks_fault = isinstance(error, TypeError) and "unexpected keyword" not in str(error)
            require(is_tasks_fault, f"cannot make {args.env_id}: {error}\nCheck --env-id. {hint}")
            raise
        space = task.action_space
        is_box = isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"
        require(is_box, f"the task's actions are {space}. Continuous ones are needed: a Box of floats.")
        is_bounded = float(np.abs([space.low, space.high]).max()) < 3e38
        require(is_bounded, f"{task} has unbounded actions. Bound its Box, or remove a ClipAction wrapper.")
        require(task.observation_space.is_np_flattenable, "the observations have no fixed size. Use a Box.")
        env: Any = wrap_env(Referee(task), args)
        env.describe_task = functools.partial(describe_task, task, args.env_id, imported)
        for layer in layers_of(env):
            require(layer in layers_of(task) or not isinstance(layer, gym.wrappers.TimeLimit), MOVED_END)
            has_statistics = any("RunningMeanStd" in type(part).__name__ for part in vars(layer).values())
            is_frozen = not has_statistics or not getattr(layer, "update_running_mean", True)
            require(is_frozen, f"{type(layer).__name__} keeps running statistics. Scale by constants instead.")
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

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.check(obs, self.observation_space)
        self.score: dict[str, Any] = {"return": 0.0, "length": 0, "success": None}
        self.has_ended = self.has_succeeded = False
        return obs, info

    def step(self, action: np.ndarray) -> Any:
        require(np.isfinite(action).all(), "training diverged to NaN. Lower the learning rate.")
        require(not self.has_ended, MOVED_END)
        obs, reward, terminated, truncated, info = self.env.step(action)
        while MUJOCO_WARNINGS:
            message = "MuJoCo reports: " + MUJOCO_WARNINGS.pop(0).partition(" Time = ")[0]
            require("unstable" not in message, f"{message} Try a shorter time step.")
            warnings.warn(message, stacklevel=1)
        self.has_ended = bool(terminated or truncated)
        for key in ("final_obs", "final_observation", "terminal_observation") if self.has_ended else ():
            obs = info.get(key, obs)  # A task that resets itself keeps the episode's true end there.
        self.check(obs, self.observation_space)
        reward = float(np.asarray(reward).item())
        require(abs(reward) < 3e38, "the task gave a NaN or infinite reward.")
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
        for key, part in parts_of(space) if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple) else ():
            self.check(obs[key], part)
        if space.shape is not None:
            require(np.isfinite(np.float32(obs)).all(), "the task gave a NaN or infinite observation.")
            fits = space.dtype.kind == "f" or np.array_equal(obs, np.asarray(obs).astype(space.dtype))
            require(fits, "a space of integers cannot hold an observation. Declare a Box of floats.")


class Episodes(gym.Wrapper):
    """Training's simulator. After an evaluation or a stop, it replays its episode from the seed and actions."""

    def __init__(self, args: Args, seed: int) -> None:
        super().__init__(make_env(args))
        self.referee = next(layer for layer in layers_of(self.env) if isinstance(layer, Referee))
        self.obs_dim, self.action_dim = map(gym.spaces.flatdim, (self.observation_space, self.action_space))
        self.describe_task = self.env.get_wrapper_attr("describe_task")
        self.run_seed, self.frames, self.started = seed, 0, 0
        self.replays = True  # until a replay ends elsewhere
        self.may_lend = True  # Without replays, an episode must end by itself between two evaluations.
        self.ended: list[dict[str, Any]] = []  # scores, until the run has logged them
        self.over, self.obs, self.earned = True, np.zeros(self.obs_dim, np.float32), 0.0
        self.actions: list[np.ndarray] = []

    def restart(self) -> Any:
        self.generators = Generators(seed := derive_seed(self.run_seed, "episode", self.started - 1))
        with seeded(seed), self.generators:
            return self.env.reset(seed=seed)

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.started, self.over, self.actions = self.started + 1, False, []
        self.obs, info = self.restart()
        return self.obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.frames += 1
        self.actions.append(np.array(action, np.float32))
        with self.generators:
            self.obs, reward, terminated, truncated, info = self.env.step(self.actions[-1].copy())
        self.earned = self.referee.score["return"]
        if terminated or truncated:
            require(self.referee.has_ended, MOVED_END)
            self.over = self.may_lend = True
            self.ended.append(self.referee.score | {"step": self.frames})
        return self.obs, float(reward), terminated, truncated, info

    def evaluate(self, actor: nn.Module, seeds: list[int]) -> list[dict[str, Any]]:
        scores = [self.play(actor, seed) for seed in seeds]
        if not self.over:
            self.load_state_dict(self.state_dict())
        self.may_lend = self.replays
        return scores

    def play(self, actor: nn.Module, seed: int) -> dict[str, Any]:
        has_limit = any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers_of(self.env))
        with Generators(seed), torch.no_grad(), torch.backends.mkldnn.flags(False, allow_tf32=None):  # float32
            obs, _ = self.env.reset(seed=seed)
            while has_limit or self.referee.score["length"] < LONGEST_EPISODE:
                obs, _, terminated, truncated, _ = self.env.step(actor(torch.as_tensor(obs)[None])[0].numpy())
                if terminated or truncated:
                    require(self.referee.has_ended, MOVED_END)
                    return self.referee.score
        raise RunError(f"an episode passed {LONGEST_EPISODE:,} steps. Set max_episode_steps, and --init-from.")

    def state_dict(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("frames", "started", "replays", "may_lend", "over")}
        actions = torch.tensor(np.array(self.actions, np.float32)).view(-1, self.action_dim)
        return state | {"actions": actions, "obs": self.obs.tolist(), "earned": self.earned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay the latest episode. If that ends elsewhere, give it up, and never replay again."""
        vars(self).update(state, actions=list(state["actions"].numpy()), obs=np.float32(state["obs"]))
        if self.started and self.replays:
            obs, _ = self.restart()
            with self.generators:
                for action in self.actions:
                    obs = obs if self.referee.has_ended else self.env.step(action.copy())[0]
            self.replays = obs.tolist() == state["obs"] and self.earned in (None, self.referee.score["return"])
        if not self.replays:
            self.over = True
            warnings.warn("the task does not repeat an episode, so a continued run is not exact.", stacklevel=1)


def describe_space(space: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": type(space).__name__}
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return facts | {"spaces": [[str(key), describe_space(part)] for key, part in parts_of(space)]}
    for name in sorted({"low", "high", "n", "nvec", "start"} & set(dir(space))):
        words = np.ravel(getattr(space, name)).astype(str)  # as text, because JSON has no infinity
        facts[name] = " ".join(words if len(set(words)) > 1 else words[:1])
    return facts | {"shape": list(space.shape or ()), "dtype": str(space.dtype)}


def code_of(source: str | bytes) -> str:
    """A Python file without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [x for x in node.body if not (type(x) is ast.Expr and type(x.value) is ast.Constant)]
    return ast.unparse(tree)


def describe_task(task: Any, env_id: str, imported: set[str]) -> dict[str, Any]:
    """Its spaces, and a hash of its registration and of the files that define it, unless they are installed."""
    spec = gym.spec(task.unwrapped.spec.id)
    code = [repr([spec.entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers])]
    names = {cls.__module__ for layer in layers_of(task) for cls in type(layer).__mro__[:-1]}
    names.add(getattr(spec.entry_point, "__module__", str(spec.entry_point).partition(":")[0]))
    for name in names.union(env_id.split(":")[:-1]) - {"pybind11_builtins"}:
        module: Any = sys.modules.get(name)
        require(hasattr(module, "__file__"), "edits of a task in a cell cannot be seen. Save it as a module.")
        if module.__file__.endswith(".py") and not re.search(r"-packages/|/python3\.\d", module.__file__):
            code.append(code_of(Path(module.__file__).read_bytes()))
            pyc, notes = getattr(module, "__cached__", None) or "", vars(module.__spec__ or module)
            read_at = BEGAN_AT if sys.dont_write_bytecode or not os.path.exists(pyc) else os.path.getmtime(pyc)
            if name not in imported or os.path.getmtime(module.__file__) < read_at:
                notes.setdefault("code", code[-1])
            require(notes.get("code") == code[-1], f"{name} may have changed since its import. Restart Python.")
    digest = hashlib.sha256(re.sub(r" at 0x\w+|<class [^>]*\.", "", repr(sorted(code))).encode()).hexdigest()
    spaces = {name: describe_space(getattr(task, f"{name}_space")) for name in ("observation", "action")}
    return {"spaces": spaces, "environment": digest}


def describe_run(args: Args) -> dict[str, Any]:
    config = {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "args": {name: value for name, value in vars(args).items() if name != "run_dir"},
        "defaults": vars(Args()),
        "may_change": sorted(MAY_CHANGE),
        "script": Path(__file__).name,
        "script_hash": hashlib.sha256(SOURCE.encode()).hexdigest(),
        "versions": {x.__name__: x.__version__ for x in (torch, gym, mujoco, np)} | {"python": sys.version},
        "working_folder": Path.cwd(),
    }
    return json.loads(json.dumps(config, default=str)) | {"source": None, "finished_at": 0, "migrated": None}


def check_flags(args: Args) -> None:
    vars(args).update({name: x.item() for name, x in vars(args).items() if isinstance(x, np.generic)})
    for name, hint in typing.get_type_hints(type(args), include_extras=True).items():
        flag, value = f"--{name.replace('_', '-')}", getattr(args, name)
        bounds = [x for x in getattr(hint, "__metadata__", ()) if isinstance(x, int | float)]
        if bounds and value is not None:
            numbers, (least, most) = np.ravel(value).tolist(), (*bounds, np.inf)[:2]
            is_whole = hint.__origin__ in (int, tuple[int, ...])
            is_typed = numbers and all(isinstance(x, int if is_whole else int | float) for x in numbers)
            require(is_typed, f"{flag} must be {'an int' if is_whole else 'a number'}, not {value!r}.")
            is_within = all(least <= x <= most and x != np.inf for x in numbers)
            require(is_within, f"{flag} must be finite, and from {least} to {most}, not {value}.")
            setattr(args, name, tuple(numbers) if np.ndim(value) else value)


# Saving and loading -----------------------------------------------------------------------------------------

CONSTANTS = (Args, type, Path, gym.Space, torch.device, torch.dtype, functools.partial)
NUMPY_GLOBALS: list[Any] = [np.ndarray, np.dtype, *(getattr(np.dtypes, name) for name in np.dtypes.__all__)]
NUMPY_GLOBALS += [np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0]]  # which rebuild arrays and scalars


def places_in(value: Any) -> list[tuple[str, Any, Any]]:
    """Where an object keeps its values, at any depth. Each place is a name, a container and a key."""
    places, seen = list[Any]([("", [value], 0)]), set()
    for name, container, key in places:
        value = container[key]
        inner = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        if id(value) not in seen and not (inspect.isclass(value) or inspect.ismodule(value)):
            seen.add(id(value))
            for index, key in enumerate(inner if isinstance(inner, dict) else range(len(inner))):
                places.append((f"{name}.{key if isinstance(key, str) else index}", inner, key))
    return places


def tensors_in(value: Any) -> list[Tensor]:
    return [container[key] for _, container, key in places_in(value) if isinstance(container[key], Tensor)]


def state_of(owner: Any) -> dict[str, Any]:
    """The attributes of the agent or the buffer, as data. Networks, functions and constants are left out."""
    state = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if not (name in vars(nn.Module()) or isinstance(value, CONSTANTS) or inspect.isroutine(value)):
            hides_tensors = isinstance(value, dict | list | tuple) and name != "losses" and tensors_in(value)
            require(not hides_tensors, f"cannot save the tensors in {name}. Use nn.ParameterList or its kin.")
            state[name] = value.state_dict() if hasattr(value, "state_dict") else value
    return state


def restore(owner: Any, state: dict[str, Any]) -> None:
    """The inverse of state_of. It refills what it can, because an optimiser may refer to it."""
    for name, saved in state.items():
        if hasattr(live := vars(owner).get(name, False), "load_state_dict"):
            live.load_state_dict(saved)
        elif isinstance(live, Tensor) and isinstance(saved, Tensor):
            live.data = saved.to(live.device)
        else:
            setattr(owner, name, saved)


def stateful_parts(**owners: Any) -> set[str]:
    return {name[1:] for name, container, key in places_in(owners) if hasattr(container[key], "state_dict")}


def check_finite(agent: Agent) -> None:
    moments = [state[key] for _, state, key in places_in(agent) if key == "exp_avg_sq"]
    for value in [*agent.state_dict().values(), *agent.losses.values(), *moments]:
        require(torch.as_tensor(value).isfinite().all(), "training diverged to NaN. Lower the learning rate.")


def write_file(path: Path, contents: str | dict[str, Any]) -> None:
    """Write text or tensors, so that a stop or a full disk leaves the old file whole. Nothing is no file."""
    if not contents:
        return path.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with explained(f"cannot write {path}. If the disk is full, make room."), contextlib.ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        file = stack.enter_context(partial.open("wb"))
        contents = copy.deepcopy(contents, {id(x): x.detach().cpu() for x in tensors_in(contents)})
        torch.save(contents, file) if isinstance(contents, dict) else file.write(os.fsencode(contents))
        file.flush()
        os.fsync(file.fileno())
        unsafe = path.suffix == ".pt" and torch.serialization.get_unsafe_globals_in_checkpoint(partial)
        require(not unsafe, f"A checkpoint cannot hold {unsafe}. Use tensors, numbers, lists and dicts.")
        partial.replace(path)


def read_checkpoint(folder: Path) -> dict[str, Any]:
    with explained(f"cannot read {(path := folder / 'checkpoint.pt')}."), zipfile.ZipFile(path) as archive:
        require(not archive.testzip(), "It is damaged.")  # torch.load would take a flipped bit in silence
        saved = torch.load(path, weights_only=True, mmap=True)  # so that the buffer is not held twice
    cure = f"Run: python -m rud_tools migrate {folder}" if saved["format"] < FORMAT else "Update this script."
    require(saved["format"] == FORMAT, f"{path} has format {saved['format']}, not {FORMAT}. {cure}")
    return saved


def read_finished(folder: Path, length: int) -> dict[str, Any]:
    """The record of a finished run that has no checkpoint. Results without one are never overwritten."""
    results = {"eval.csv", "policy.pt", "best.pt"}
    found = {*results, "config.json", "script.py", "warnings.txt", "failure.txt"} & set(os.listdir(folder))
    with explained(f"{folder} has results but no checkpoint.pt to go on from. Choose another --run-dir."):
        config = json.loads((folder / "config.json").read_bytes()) if found else {}
        if not found or (not found & results and config["format"] and config["algorithm"]):
            return {}  # No run has had a result here.
        *_, last = csv.DictReader((folder / "eval.csv").read_text(encoding="utf-8-sig").splitlines())
        require(int(last["step"]) >= length, f"They end at step {last['step']}.")
    return config | {"step": int(last["step"]), "source_code": SOURCE}


def check_same_run(folder: Path, saved: dict[str, Any], config: dict[str, Any]) -> None:
    """One run has one code, one task and one set of settings."""
    cure = "start a new run with --init-from, or see `python -m rud_tools migrate --help`."
    then, now = (text.partition("\n# The algorithm ends")[0] for text in (saved["source_code"], SOURCE))
    is_same = saved["algorithm"] == ALGORITHM and code_of(then) == code_of(now)
    require(is_same, f"{folder} was made by other code. Continue it with its own script.py, {cure}")
    old, new = ({**x["args"], "env_kwargs": json.loads(x["args"]["env_kwargs"])} for x in (saved, config))
    changed = [name for name in new if name not in MAY_CHANGE and old.get(name, new[name]) != new[name]]
    changes = ", ".join(f"--{name.replace('_', '-')} {old[name]} (now {new[name]})" for name in changed)
    require(not changed, f"{folder} was made with {changes}. Change that back, or choose another --run-dir.")
    then, now = saved.get("spaces", config["spaces"]), config["spaces"]
    require(then == now, f"the task's observation or action space has changed.\nWas: {then}\nNow: {now}")
    is_same = saved["format"] < FORMAT or saved["environment"] in (None, config["environment"])
    require(is_same, f"the environment's code has changed since {folder} began. Undo that, {cure}")


# The run ----------------------------------------------------------------------------------------------------


def product_precision(args: Any, device: torch.device) -> str:
    may_round, cpu = getattr(args, "bf16", False), torch.cpu.get_capabilities()
    if device.type == "cuda" or cpu.get("amx_bf16"):
        return {"cuda": "tf32", "cpu": "bf16"}[device.type] if may_round else "ieee"
    if may_round:
        warnings.warn("--bf16 gains nothing on this CPU, which lacks AMX. Products stay float32.", stacklevel=1)
    # Without AMX, "bf16" rounds nothing. It only hands products to oneDNN, which is faster on large ones.
    return "bf16" if cpu.get("avx512_bf16") and min(getattr(args, "hidden_sizes", [0])) >= 192 else "ieee"


class Graphs:
    """Replays each GRAPHED method as a CUDA graph: one launch instead of a hundred, and none of its Python."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.methods = agent, {name: getattr(agent, name) for name in agent.GRAPHED}
        self.warm: set[str] = set()
        self.graphs: dict[str, tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]] = {}  # each with its losses
        vars(agent).update({name: functools.partial(self.call, name) for name in self.methods})

    def call(self, name: str, batch: Any, *others: Any, **options: Any) -> None:
        is_batch = all(isinstance(column, Tensor) and column.is_cuda for column in batch)
        require(is_batch and not (others or options), f"{name} takes more than a batch of tensors. {NO_GRAPH}")
        if not self.warm:
            self.batch = type(batch)(*(column.clone() for column in batch))  # A graph reads fixed addresses.
        for fixed, column in zip(self.batch, batch, strict=True):
            require(fixed.shape == column.shape, f"the batch's shape changes. {NO_GRAPH}")
            fixed.copy_(column)
        if self.warm != self.methods.keys():  # An optimiser makes its state at its first step.
            self.warm.add(name)
            edits = [column._version for column in self.batch]
            require(self.methods[name](self.batch) is None, f"{name} returns a value. {NO_GRAPH}")
            return require(edits == [x._version for x in self.batch], f"{name} edits its batch. {NO_GRAPH}")
        if not self.graphs:
            self.capture()
        for place, container, key, frozen in self.frozen:
            if container[key] is not frozen and fingerprint(container[key]) != frozen:
                raise RunError(f"agent{place} changes as it trains. {NO_GRAPH}")
        graph, losses = self.graphs[name]
        graph.replay()
        self.agent.losses.update(losses)

    def capture(self) -> None:
        agent, before = self.agent, self.state_on_cpu()
        hidden = {name: vars(agent).pop(name) for name in ("updates", "losses")}  # No graph may read these.
        places = [place for place in places_in(agent) if not re.search("hook|_(buffers|parameters)$", place[0])]
        self.frozen = [(place, container, key, fingerprint(container[key])) for place, container, key in places]
        for name, method in self.methods.items():
            graph, agent.losses = torch.cuda.CUDAGraph(), dict.fromkeys(hidden["losses"])
            message = f"{name} reads self.updates or a number, or its optimiser is not fused. {NO_GRAPH}"
            with contextlib.ExitStack() as undo, explained(message):
                for group in (group for _, group, key in places if key == "fused" and group[key]):
                    group["capturable"] = True
                    undo.callback(group.update, capturable=False)
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    method(self.batch)
            self.graphs[name] = graph, {key: loss for key, loss in agent.losses.items() if loss is not None}
        vars(agent).update(hidden)
        require(before == self.state_on_cpu(), f"an update draws or changes numbers on the CPU. {NO_GRAPH}")

    def state_on_cpu(self) -> list[Any]:
        return generator_states() + [x.tolist() for x in tensors_in(self.agent) if not x.is_cuda]


def fingerprint(x: Any) -> Any:
    """What a graph keeps of a value. Of the CPU's tensors, only those of no dimensions can enter it."""
    if isinstance(x, (dict, list)):
        return id(x), len(x)
    if isinstance(x, Tensor):
        return (x.data_ptr(), x.requires_grad, x.grad is None) if x.is_cuda else (x.dim() or x.item())
    return x.tobytes() if isinstance(x, np.ndarray) else x


@contextlib.contextmanager
def open_run(args: Args, on_evaluation: Any, simulator: Any = Episodes) -> typing.Iterator["Run"]:
    """Prepare this process for a run, and afterwards hand it back as it was."""
    check_flags(args)
    require(ONE_RUN.acquire(blocking=False), "a process trains one run at a time. Use processes, not threads.")
    with contextlib.ExitStack() as stack:
        stack.callback(ONE_RUN.release)
        run = Run(args, on_evaluation, stack)
        stack.push(run.close)
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            stack.callback(signal.signal, number, signal.signal(number, run.stop_soon))
        stack.enter_context(contextlib.chdir("."))  # A task may change the working folder.
        stack.enter_context(torch.serialization.safe_globals(NUMPY_GLOBALS))
        stack.enter_context(warnings.catch_warnings(action="always", category=UserWarning))
        warnings.filterwarnings("ignore", ".*is out of date|MuJoCo.*deprecated")  # as the paper's tasks are
        warnings.showwarning = run.warn
        stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads if run.device.type == "cpu" else 1)
        matmul = getattr(torch.backends, "mkldnn" if run.device.type == "cpu" else "cuda").matmul
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = product_precision(args, run.device)
        if run.device.type == "cuda":
            with explained("cannot use the GPU. Pass --no-cuda to train on the CPU."):
                torch.ones(1, device=run.device).add(1)  # PyTorch may see a GPU that it has no kernels for.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))  # The default one cannot be captured.
        run.env = stack.enter_context(simulator(args, args.seed))
        run.config |= run.env.describe_task() | {"device": run.device.type}
        run.config["route"] = "onednn" if matmul.fp32_precision == "bf16" else "default"
        stack.enter_context(seeded(derive_seed(args.seed, "training")))
        yield run


class Run:
    """Starts or continues a run. Then it logs, evaluates and saves, each when it falls due."""

    PROGRESS = ("step", "seconds", "rows", "policies", "training_scores", "warnings")  # as in a checkpoint
    env: Any
    writer: Any = None  # until training starts

    def __init__(self, args: Args, on_evaluation: Any, stack: contextlib.ExitStack) -> None:
        self.args, self.on_evaluation, self.stack, self.config = args, on_evaluation, stack, describe_run(args)
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        block = f"__F{vars(args)['fixed_frames']}" if "fixed_frames" in vars(args) else ""
        name = f"{args.env_id}__{args.exp_name}{block}__seed{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
        name = re.sub(r"[^\w.-]", "-", f"{name}-{os.urandom(3).hex()}")
        self.folder = Path.cwd() / (args.run_dir or f"runs/{name}")
        self.step, self.seconds, self.is_stopping, self.signal = 0, 0.0, False, 0
        self.rows: list[dict[str, float]] = []  # of eval.csv
        self.policies: dict[str, Any] = {"policy.pt": {}, "best.pt": {}}
        self.training_scores: list[dict[str, Any]] = []  # since the last evaluation
        self.warnings: list[str] = []

    def start(self, agent: Agent, buffer: Any = None) -> int:
        """Take the folder, and return the step from which training goes on."""
        args, folder, length = self.args, self.folder, self.args.total_timesteps
        self.agent, self.buffer, self.first_parts = agent, buffer, stateful_parts(agent=agent, buffer=buffer)
        with explained(f"cannot use {folder}. Stop any other process that uses it, or change --run-dir."):
            os.makedirs(str(folder).encode(), exist_ok=True)  # TensorBoard needs a name in UTF-8.
            self.stack.enter_context(filelock.FileLock(folder / ".lock", timeout=1))
        has_checkpoint = (folder / "checkpoint.pt").exists()
        saved = read_checkpoint(folder) if has_checkpoint else read_finished(folder, length)
        origin = self.initialise_from(args.init_from) if args.init_from and not saved else ""
        self.previous = copy.deepcopy(nn.ModuleDict(dict(agent.named_children()))).eval()  # for diagnose
        self.parts = {"networks": agent, "previous": self.previous, "episodes": self.env}
        if saved:
            check_same_run(folder, saved, self.config)
            if not has_checkpoint or saved["step"] > length or saved["rows"][-1]["step"] == length:
                print(f"{folder} is already at step {saved['step']}: nothing to do.")
                if has_checkpoint:
                    self.write_files(saved)
                return saved["step"]
            self.load(saved)
        where = f"{folder} at step {self.step} on the {'GPU' if self.device.type == 'cuda' else 'CPU'}"
        print(f"Continuing {where}" if saved else f"Starting {where}{origin}", flush=True)
        if length <= vars(args).get("learning_starts", 0):
            self.warn("no update will happen: --total-timesteps is not above --learning-starts.")
        self.write_files(self.progress())
        self.open_logs()
        if self.device.type == "cuda" and vars(args).get("cuda_graphs"):
            Graphs(agent)
        self.began_at, self.saved_at = time.monotonic() - self.seconds, time.monotonic()
        self.do_what_is_due()
        return self.step

    def open_logs(self) -> None:
        args, folder, step, enter = self.args, self.folder, self.step, self.stack.enter_context
        self.bar = enter(tqdm(initial=step, total=args.total_timesteps, unit="step", disable=None))
        # TensorBoard hides the events after the checkpoint, which are about to be written again.
        self.writer = SummaryWriter(str(folder), purge_step=step + 1 if self.rows else 0)
        self.stack.callback(explained(f"cannot write to {folder}. Make room.")(self.writer.close))
        self.writer.add_text("hyperparameters", f"    {args}", step)  # indented, so that it is not Markdown
        if args.track:
            with Generators(0), explained("cannot track. Run `pip install wandb` and `wandb login`."):
                import wandb

                if not (id_file := folder / "wandb-id.txt").exists():
                    write_file(id_file, os.urandom(16).hex())
                where: Any = {"id": id_file.read_text().strip(), "name": folder.name, "dir": folder}
                self.tracker = wandb.init(args.wandb_entity, args.wandb_project_name, resume="allow", **where)
                self.stack.callback(self.tracker.finish)
                self.tracker.config.update(self.config["args"], allow_val_change=True)
                self.tracker.define_metric("*", step_metric="global_step")

    def log(self, group: str, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            number = torch.as_tensor(value, dtype=torch.float64).mean().item()
            self.writer.add_scalar(f"{group}/{name}", number, step)
            if self.args.track:
                self.tracker.log({f"{group}/{name}": number, "global_step": step})

    def record(self, step: int) -> None:
        previous, self.step, self.seconds = self.step, step, time.monotonic() - self.began_at
        self.bar.update(step - previous)
        while self.env.ended:
            self.training_scores.append(score := self.env.ended.pop(0))
            self.log("charts", score["step"], {f"episodic_{x}": score[x] for x in ("return", "length")})
        if step == self.args.total_timesteps or step // 100 > previous // 100:
            self.log("charts", step, {"SPS": step / self.seconds})
            self.log("losses", step, self.agent.losses)
        self.do_what_is_due()

    def do_what_is_due(self) -> None:
        is_last, period = self.step == self.args.total_timesteps, self.args.eval_frequency
        is_due = self.rows and self.step // period > self.rows[-1]["step"] // period and self.env.may_lend
        if not self.rows or ((is_due or is_last) and not self.signal):  # A continued run catches up.
            try:
                self.evaluate()
            except Exception:  # The networks may be sound, as after an endless episode.
                if self.rows:
                    self.save_checkpoint()
                raise
        is_time = self.step and time.monotonic() - self.saved_at >= self.args.checkpoint_seconds
        if is_last or is_time or self.is_stopping:
            self.save_checkpoint()
            if self.is_stopping:
                raise KeyboardInterrupt

    def evaluate(self) -> None:
        check_finite(self.agent)
        seed, step, actor = self.args.seed, self.step, copy.deepcopy(self.agent.actor).cpu().eval()
        seeds = [derive_seed(seed, "evaluation", step, episode) for episode in range(self.args.eval_episodes)]
        with seeded(derive_seed(seed, "measuring", step)), torch.no_grad(), contextlib.ExitStack() as undo:
            scores = self.env.evaluate(actor, seeds) if seeds else self.training_scores
            for module in self.agent.modules():
                undo.callback(setattr, module, "training", module.training)
            measures = diagnose(self.agent.eval(), self.previous, self.buffer) if step else {}
        self.previous.load_state_dict(self.agent.state_dict(), strict=False)
        returns, successes = ([score[name] for score in scores] for name in ("return", "success"))
        row = {name: float(value) for name, value in measures.items()}
        row.update(step=step, updates=self.agent.updates, seconds=self.seconds)
        self.policies["policy.pt"], self.training_scores, line = dict(actor.state_dict()), [], ""
        if scores:
            row.update(return_mean=float(np.mean(returns)), return_std=float(np.std(returns)))
            line = f"return {row['return_mean']:10.6g} +- {row['return_std']:<10.5g}"
            if set(successes) != {None} or any("success_rate" in earlier for earlier in self.rows):
                row["success_rate"] = successes.count(True) / len(successes)
            if all(row["return_mean"] > earlier.get("return_mean", -np.inf) for earlier in self.rows):
                self.policies["best.pt"] = self.policies["policy.pt"]
        for last in self.rows[-1:]:
            line += f" {(step - last['step']) / (self.seconds - last['seconds']):6.0f} steps/s"
        self.rows.append(row)
        if not step:  # Results without a checkpoint could not be continued.
            self.save_checkpoint()
        self.write_files(self.progress())
        self.log("eval", step, {name: value for name, value in row.items() if name != "step"})
        with tqdm.external_write_mode(), seeded(derive_seed(seed, "reporting", step)):
            print(f"step {step:>9,}   {line}", flush=True)
            if self.on_evaluation and self.on_evaluation(dict(row)):
                self.is_stopping = True

    def progress(self) -> dict[str, Any]:
        return self.config | {name: vars(self)[name] for name in self.PROGRESS} | {"source_code": SOURCE}

    def write_files(self, saved: dict[str, Any]) -> None:
        """All that a checkpoint implies. These files are never read back."""
        columns = ["step", "updates", "seconds", "return_mean", "return_std"]
        columns += [name for row in reversed(saved["rows"]) for name in row]
        table = csv.DictWriter(text := io.StringIO(), dict.fromkeys(columns), lineterminator="\n")
        table.writeheader()
        table.writerows(saved["rows"])
        config = json.dumps({name: saved[name] for name in self.config}, indent=2) + "\n"
        files = {"config.json": config, "script.py": saved["source_code"], "failure.txt": ""}
        files |= {"warnings.txt": "".join(saved["warnings"]), **saved["policies"]}
        for name, contents in [*files.items(), ("eval.csv", saved["rows"] and text.getvalue())]:
            write_file(self.folder / name, contents)

    def save_checkpoint(self) -> None:
        check_finite(self.agent)
        late = stateful_parts(agent=self.agent, buffer=self.buffer) - self.first_parts
        require(not late, f"a checkpoint cannot bring back {min(late, default='')}. Make it in __init__.")
        state: Any = {"attributes": state_of(self.agent), "buffer": state_of(self.buffer)}
        state |= {name: part.state_dict() for name, part in self.parts.items()}
        if "rows" in state["buffer"]:  # Through NumPy, because torch.save of a slice would write every row.
            state["buffer"]["rows"] = torch.from_numpy(self.buffer.rows.numpy()[: len(self.buffer)])
        state["gpu_generator"] = [torch.cuda.get_rng_state()] if self.device.type == "cuda" else []
        self.writer.flush()
        write_file(self.folder / "checkpoint.pt", self.progress() | state | {"generators": generator_states()})
        self.saved_at = time.monotonic()

    def load(self, saved: dict[str, Any]) -> None:
        if (rows := saved["buffer"].pop("rows", None)) is not None:
            self.buffer.rows[: len(rows)] = rows
        saved = copy.deepcopy(saved)  # so that nothing refers to the file, which the next save replaces
        for line in saved["warnings"]:
            if not line.startswith(("no update", "--bf16")):  # which were about an earlier start
                self.warn(line)
        vars(self).update({name: saved[name] for name in self.PROGRESS}, warnings=self.warnings)
        self.config |= {name: saved[name] for name in ("script", "source", "finished_at", "migrated")}
        if self.rows[-1]["step"] >= saved["args"]["total_timesteps"]:
            self.config["finished_at"] = self.step
        restore(self.agent, saved["attributes"])
        restore(self.buffer, saved["buffer"])
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
        numpy, python, on_cpu = saved["generators"]
        np.random.set_state(tuple(numpy))
        random.setstate(python)
        torch.set_rng_state(torch.tensor(on_cpu, dtype=torch.uint8))
        torch.cuda.set_rng_state_all(saved["gpu_generator"])

    def initialise_from(self, folder: str) -> str:
        source = read_checkpoint(Path(self.config["working_folder"], folder))
        require(source["attributes"]["updates"], f"{folder} is untrained: it was saved before any update.")
        then, now = source["spaces"], self.config["spaces"]
        layouts = {re.sub("'(low|high|dtype)': '.*?'", "", str(x["observation"])) for x in (then, now)}
        needs = "--init-from needs spaces of the same sizes, order of keys and action bounds."
        require(len(layouts) == 1 and then["action"] == now["action"], f"{needs}\nWas: {then}\nNow: {now}")
        with explained(f"the networks of {folder} do not fit. Use the same networks and --hidden-sizes."):
            self.agent.load_state_dict(source["networks"])
        self.config["source"] = {name: source[name] for name in ("script", "args", "step", "source")}
        return f", with the networks of {folder} at step {source['step']}"

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        line = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", str(message)).split()) + "\n"  # without colours
        if line not in self.warnings and len(self.warnings) < 100:
            tqdm.write(f"warning: {line}", sys.stderr, end="")
            self.warnings.append(line)

    def stop_soon(self, number: int, _frame: object) -> None:
        self.signal = number
        if self.is_stopping or not self.writer:
            raise KeyboardInterrupt
        time.sleep(0.05)  # `timeout` sends each signal twice, and the copy must not count as a second one.
        self.is_stopping = True
        with contextlib.suppress(OSError):  # Ctrl-C has ended a `| tee` by now.
            os.write(2, b"Stopping at the block's end, with a checkpoint. Signal again to stop at once.\n")

    def close(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        """Record a failure, or pass on a signal. A stop that on_evaluation asked for is no error."""
        if self.signal:
            signal.raise_signal(self.signal)
            raise KeyboardInterrupt
        if isinstance(error, Exception) and self.writer:
            if isinstance(error, RunError):
                error.args = (f"at step {self.env.frames}, {error}",)
            with contextlib.suppress(RunError):  # A full disk must not hide that error.
                write_file(self.folder / "failure.txt", f"{error if type(error) is RunError else repr(error)}")
        return self.is_stopping and isinstance(error, KeyboardInterrupt)


def main() -> None:
    torch.set_flush_denormal(True)  # Adam's moments decay into denormal numbers, which are slow.
    args = tyro.cli(Args)
    if not args.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # An optimiser's step would wake any GPU that it can see.
    try:
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.excepthook = lambda *_: None  # Python then dies by the signal, as a shell expects, in silence.
        raise


if __name__ == "__main__":
    main()
