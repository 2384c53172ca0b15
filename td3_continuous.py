"""TD3 in the classical loop, the baseline of RUD (Han et al., arXiv 2007.00169).

Every frame is followed by one update, so the policy changes as it collects. To see what RUD does
instead, diff this file against rud_td3_continuous.py.

    repeat until T frames:
        act, and store the transition
        sample a minibatch from the whole buffer, and update

    python td3_continuous.py --env-id Ant-v4
    python td3_continuous.py --help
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
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

ALGORITHM = "td3"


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
    """episodes, without noise, in an evaluation; 0 reports training episodes, and makes no second simulator"""
    exp_name: str = Path(__file__).stem
    """a label, used in the name of a new run folder"""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); a folder that holds a run continues it"""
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


class Actor(nn.Module):
    """The policy mu(s), with actions in [-1, 1]."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(obs_dim, *hidden_sizes, action_dim)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()


class Critic(nn.Module):
    """Two estimates of the value Q(s, a), each of shape (N, 1)."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.first = mlp(obs_dim + action_dim, *hidden_sizes, 1)
        self.second = mlp(obs_dim + action_dim, *hidden_sizes, 1)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        pair = torch.cat([obs, action], dim=1)
        return self.first(pair), self.second(pair)

    def q1(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.first(torch.cat([obs, action], dim=1))


def _group_entry(key: str) -> property:
    """An attribute that reads and sets an entry of an optimiser's one parameter group."""
    return property(lambda opt: opt.param_groups[0][key], lambda opt, x: opt.param_groups[0].update({key: x}))


class Adam(torch.optim.Adam):
    """The optimiser of one network. Another base class gives another optimiser."""

    weights, learning_rate, weight_decay = map(_group_entry, ["params", "lr", "weight_decay"])

    def __init__(self, network: nn.Module, learning_rate: float, weight_decay: float = 0.0) -> None:
        super().__init__(network.parameters(), learning_rate, weight_decay=weight_decay, fused=True)

    def descend(self, loss: Tensor) -> None:
        """Take one step. Only this network's gradients are computed, whatever else the loss used."""
        self.zero_grad()
        loss.backward(inputs=self.weights)
        self.step()


class Agent(nn.Module):
    """TD3 (Fujimoto et al., arXiv 1802.09477)."""

    def __init__(self, args: Args, obs_dim: int, action_dim: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.action_dim, self.device = args, action_dim, device
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes).to(device)
        self.critic = Critic(obs_dim, action_dim, args.hidden_sizes).to(device)
        if args.bf16:
            _use_bf16(self.actor, self.critic.first, self.critic.second)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critic = copy.deepcopy(self.critic)
        self.actor_optimizer = Adam(self.actor, args.learning_rate)
        self.critic_optimizer = Adam(self.critic, args.learning_rate)
        self.weights: list[Tensor] = [*self.actor.parameters(), *self.critic.parameters()]
        self.target_weights: list[Tensor] = [*self.target_actor.parameters(), *self.target_critic.parameters()]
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
        self.critic_optimizer.descend(q1_loss + q2_loss)
        self.losses.update(qf1_values=q1, qf2_values=q2, qf1_loss=q1_loss, qf2_loss=q2_loss)
        self.updates += 1

        # The delay lets the critics settle before the actor trusts them.
        if self.updates % self.args.policy_frequency == 0:
            # The deterministic policy gradient: climb Q1(s, mu(s)).
            actor_loss = -self.critic.q1(batch.obs, self.actor(batch.obs)).mean()
            self.actor_optimizer.descend(actor_loss)
            self.losses.update(actor_loss=actor_loss)

            # target <- (1 - tau) target + tau weight
            with torch.no_grad():
                for target, weight in zip(self.target_weights, self.weights, strict=True):
                    target.lerp_(weight, self.args.tau)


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
            # Collect one frame.
            action = agent.random_action() if step < args.learning_starts else agent.explore(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            # A time limit is no terminal state: only termination stops the bootstrap.
            buffer.add(obs, action, reward, next_obs, terminated)
            obs = next_obs
            if terminated or truncated:
                obs, _ = env.reset()

            # Do one update.
            if step >= args.learning_starts:
                agent.update(buffer.sample(args.batch_size))

            step += 1
            run.record(step)
    return run.folder


def _wrap_env(env: gym.Env, args: Args) -> gym.Env:
    """The task as the agent sees it: flat float32 observations, and flat actions in [-1, 1]."""
    space: Any = env.action_space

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


@torch.no_grad()
def diagnose(agent: Agent, previous_critic: Critic, batch: Batch) -> dict[str, float]:
    q = agent.critic.q1(batch.obs, batch.action)
    next_q1, next_q2 = agent.target_critic(batch.next_obs, agent.target_action(batch.next_obs))
    return {
        "q_mean": q.mean().item(),
        "q_std": q.std().item(),
        "q_change": (q - previous_critic.q1(batch.obs, batch.action)).abs().mean().item(),
        "clip_bias": ((next_q1 - next_q2).abs() / 2).mean().item(),
    }


class _Diagnostics(nn.Module):
    """What the agent measures about itself at each evaluation. Each name becomes a column of eval.csv."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.previous_critic = copy.deepcopy(agent.critic)

    def forward(self, agent: Agent, buffer: ReplayBuffer) -> dict[str, float]:
        values = diagnose(agent, self.previous_critic, buffer.sample(1000)) if len(buffer) else {}
        self.previous_critic.load_state_dict(agent.critic.state_dict())
        return values


class _Bf16Linear(nn.Linear):
    """Multiplies in bfloat16 during updates. Acting (one observation) and evaluating (eval mode) do not."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 1 or not self.training:
            return super().forward(x)
        return nn.functional.linear(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16()).float()


def _use_bf16(*networks: nn.Module) -> None:
    """Between hidden layers only: at a network's ends, bfloat16 could not tell a Q of 300 from 301."""
    for network in networks:
        for layer in [module for module in network.modules() if type(module) is nn.Linear][1:-1]:
            layer.__class__ = _Bf16Linear


DIAGNOSTICS = ["q_mean", "q_std", "q_change", "clip_bias"]  # in eval.csv before they have values
# The flags that may change when a run continues. Remove the length if a schedule of yours depends on it.
MAY_CHANGE = {"exp_name", "threads", "cuda", "checkpoint_seconds", "total_timesteps"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity"}


# ------------------------------------------------------------------------------------------------------------
# The algorithm ends here. The rest is plumbing, which knows no agent and is the same in every script. It
#   - evaluates and saves agent.actor in eval() mode, which must give noise-free actions in [-1, 1];
#   - logs agent.updates, agent.losses and what _Diagnostics returns: any names, with tensors or numbers;
#   - saves the attributes of the agent and the buffer: modules, optimisers, schedulers, generators, tensors,
#     arrays, numbers, and what contains them. Of buffer.rows, it saves the first len(buffer);
#   - records every field of Args, checks its range, and gives one that an older folder lacks its default.
# ------------------------------------------------------------------------------------------------------------

# ruff: noqa: E401, E402, F811
# isort: off
# fmt: off
import array, ast, collections, contextlib, csv, dataclasses, enum, functools, hashlib, inspect, io, json, math
import os, platform, random, re, signal, sys, threading, time, typing, uuid, warnings, zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock, gymnasium as gym, mujoco, numpy as np, torch, tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
# fmt: on

FORMAT = 2  # of config.json and checkpoint.pt
EVAL_STEP_CAP = 10_000  # ends an evaluation episode in an environment that has no time limit
LOG_FREQUENCY = 100  # frames between losses in TensorBoard
COLUMNS = ["step", "updates", "seconds", "return_mean", "return_std", *DIAGNOSTICS]
_SOURCE = Path(__file__).read_bytes()  # now, because the file may be edited while it runs
_ELSEWHERE = "Choose another --run-dir."
_CHECK = "`python -m rud_tools check {}` names an environment's faults, and their cures."


class RunError(Exception):
    """A failure whose message tells the user what to do, and so needs no traceback."""


def set_up_torch(args: Args) -> torch.device:
    torch.set_num_threads(args.threads)
    _seed_generators(derive_seed(args.seed, "training"))
    if args.cuda and torch.cuda.is_available():  # which is also true of a GPU that this build cannot drive
        with _failing("cannot use the GPU", "Pass --no-cuda to train on the CPU.", Exception):
            return torch.ones(1, device="cuda").add(1).device
    if vars(args).get("bf16") and not any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        warn("this CPU has neither avx512_bf16 nor amx_bf16, so --bf16 will be slower than float32.")
    return torch.device("cpu")


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """A seed of its own for each use, so that no two streams of random numbers overlap."""
    return int(np.random.SeedSequence([seed, *purpose.encode(), *counters]).generate_state(1)[0])


def _seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(derive_seed(seed, "numpy"))
    random.seed(derive_seed(seed, "python"))


def _get_generators() -> tuple[Any, ...]:
    numpy_state = tuple(np.asarray(part).tolist() for part in np.random.get_state())
    return torch.get_rng_state(), numpy_state, random.getstate()


def _set_generators(states: tuple[Any, ...]) -> None:
    setters: list[Any] = [torch.set_rng_state, np.random.set_state, random.setstate]
    for put, state in zip(setters, states, strict=False):  # Format 1 saved only the first.
        put(state)


@contextlib.contextmanager
def _aside(seed: int, *networks: nn.Module) -> Iterator[None]:
    """Work that must not change the run: the global generators are lent, and networks are in eval() mode."""
    with contextlib.ExitStack() as undo, torch.random.fork_rng(None if torch.cuda.is_initialized() else []):
        undo.callback(_set_generators, _get_generators())
        _seed_generators(seed)
        for network in networks:
            for module in network.modules():
                undo.callback(setattr, module, "training", module.training)
            network.eval()
        yield


def make_env(args: Args) -> gym.Env:
    """The task as the agent sees it. Its attribute `_task` is the task as Gymnasium made it."""
    try:
        task = gym.make(args.env_id, **json.loads(args.env_kwargs))
    except Exception as error:
        successor = re.sub(r"^Pusher-v4$", "Pusher-v5", re.sub(r"-v[0-3]$", "-v4", args.env_id))
        if successor != args.env_id and "envs.mujoco" in str(gym.registry.get(successor)):
            raise RunError(f"{args.env_id} has left Gymnasium. Use --env-id {successor}.") from error
        raise RunError(
            f"cannot make {args.env_id}: {_cause(error)}\nCheck --env-id and --env-kwargs. A task that "
            "another module registers needs the form module:Name-v0, with the module on PYTHONPATH."
        ) from error

    space = task.action_space
    if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.low.dtype, np.floating):
        raise RunError(f"{args.env_id} has the actions {space}. Continuous ones are needed: a Box of floats.")
    if not (np.abs([space.low, space.high]) < np.finfo(np.float32).max).all():
        raise RunError(f"{args.env_id} has unbounded actions. Give its Box the low and high that it can use.")
    if not task.observation_space.is_np_flattenable:
        raise RunError(f"{args.env_id} has observations of no fixed size. Use a Box, or a Dict of them.")
    env = _wrap_env(task, args)
    vars(env)["_task"] = task
    return env


def dimensions(env: gym.Env) -> tuple[int, int]:
    return gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)


def _spaces(env: gym.Env) -> dict[str, Any]:
    """The task's own spaces, as JSON. Bounds are text, because JSON has no infinity."""

    def describe(space: Any) -> dict[str, Any]:
        facts: dict[str, Any] = {"kind": type(space).__name__}
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            parts = _parts(space.spaces) or {}
            return facts | {"spaces": [[str(key), describe(part)] for key, part in parts.items()]}
        for name in filter(functools.partial(hasattr, space), ("low", "high", "n", "nvec", "start")):
            words = np.ravel(getattr(space, name)).astype(str)
            facts[name] = " ".join(words if len(set(words)) > 1 else words[:1])
        return facts | {"shape": list(space.shape or ()), "dtype": str(space.dtype)}

    task = env.get_wrapper_attr("_task") if env.has_wrapper_attr("_task") else env
    return {"observation": describe(task.observation_space), "action": describe(task.action_space)}


def _check_spaces(config: dict[str, Any], env: gym.Env) -> None:
    for name, new in _spaces(env).items():
        if (old := config.get("spaces", {}).get(name, new)) != new:
            raise RunError(f"the task's {name} space has changed since the run began.\nWas: {old}\nNow: {new}")


def _play(env: gym.Env, seed: int, other: gym.Env | None = None) -> bytes:
    """The observations and rewards of eight fixed actions. Between them, `other` plays another episode."""
    actions = np.random.default_rng(0).uniform(-1, 1, (8, dimensions(env)[1])).astype(np.float32)
    with _aside(seed):
        seen, restart = [env.reset(seed=seed)[0]], True
        for action in actions:
            if other is not None:
                with _aside(seed + 1):
                    if restart:
                        other.reset(seed=seed ^ 1)
                    restart = any(other.step(-action)[2:4])
            obs, reward, terminated, truncated, _ = env.step(action)
            seen += [obs, reward]
            if terminated or truncated:
                break
    return np.hstack(seen).tobytes()


def _probe(args: Args, env: gym.Env, other: gym.Env) -> None:
    first, second, shared = (_play(env, derive_seed(args.seed, "probe"), by) for by in (None, None, other))
    if first != second:
        warn(
            f"{args.env_id} does not repeat an episode given its seed, so neither exact continuation nor the "
            f"scores of other instances can be promised. {_CHECK.format(args.env_id)}"
        )
    elif second != shared:
        raise RunError(f"instances of {args.env_id} share one simulator. Train with --eval-episodes 0.")


def _outcome(episode_return: float, info: dict[str, Any]) -> tuple[float, bool | None]:
    success = info.get("is_success", info.get("success"))
    return float(episode_return), None if success is None else bool(np.all(success))


class Episodes(gym.Wrapper):
    """Seeds each training episode and keeps its actions, which lead a simulator back to its exact state."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.run_seed, self.frames, self.started = seed, 0, 0
        self.finished: list[tuple[int, float, int]] = []  # step, return and length, until they are logged
        self._outcomes: list[tuple[float, bool | None]] = []  # since the last evaluation

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self._generators = _get_generators()
        self.obs, info = self.env.reset(seed=derive_seed(self.run_seed, "episode", self.started))
        if self.obs.shape != self.observation_space.shape:
            raise RunError(f"an observation does not have its space's shape. {_CHECK.format('ENV_ID')}")
        check_finite(f"step {self.frames}", observation=self.obs)
        self.started += 1
        self.actions, self.episode_return, self.length = array.array("f"), 0.0, 0
        return self.obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.frames += 1
        check_not_diverged(self.frames, action)
        action = np.asarray(action, np.float32)  # as it is kept, and so as it would be replayed
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        check_finite(f"step {self.frames}", observation=self.obs, reward=reward)
        self.actions.extend(action.tolist())
        self.episode_return += float(reward)
        self.length += 1
        if terminated or truncated:
            self.finished.append((self.frames, self.episode_return, self.length))
            self._outcomes.append(_outcome(self.episode_return, info))
        return self.obs, float(reward), terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        actions = torch.tensor(np.array(self.actions)).view(self.length, dimensions(self)[1])
        state = {"frames": self.frames, "started": self.started, "actions": actions, "obs": self.obs.tolist()}
        return state | {"return": self.episode_return, "generators": self._generators, "ended": self._outcomes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frames, self.started = state["frames"] - len(state["actions"]), state["started"] - 1
        _set_generators(state.get("generators", ()))
        self.reset()
        for action in state["actions"].numpy():
            if any(self.step(action)[2:4]):
                self.reset()
                break
        self.frames, self.finished, self._outcomes = state["frames"], [], list(state.get("ended", []))
        if self.obs.tolist() != state["obs"] or self.episode_return != state.get("return", self.episode_return):
            warn("the environment did not repeat itself given its seed, so the run continues inexactly.")


@torch.no_grad()
def evaluate(
    actor: nn.Module, envs: list[gym.Env], seeds: list[int], when: str, infos: dict[int, Any] | None = None
) -> np.ndarray:
    """The return of one episode in each environment, whose last info goes in `infos`. They share each pass."""
    device, returns = next(actor.parameters()).device, np.zeros(len(envs))
    infos = {} if infos is None else infos
    running = {index: env.reset(seed=seeds[index])[0] for index, env in enumerate(envs)}
    for _ in range(limit := getattr(envs[0].spec, "max_episode_steps", None) or EVAL_STEP_CAP):
        obs = np.stack(list(running.values()))
        check_finite(when, observation=obs)
        actions = actor(torch.as_tensor(obs, device=device)).cpu().numpy()
        for index, action in zip(list(running), actions, strict=True):
            running[index], reward, terminated, truncated, infos[index] = envs[index].step(action)
            returns[index] += float(reward)
            if terminated or truncated:
                del running[index]
        check_finite(when, reward=returns)
        if not running:
            return returns
    _warn_once(f"an evaluation episode was cut at {limit:,} steps. Set max_episode_steps in --env-kwargs.")
    return returns


_ACCESSORS = {"state_dict": "load_state_dict", "get_state": "set_state", "getstate": "setstate"}
_CONTAINERS = (dict, list, tuple, set, collections.deque)
_CONSTANTS = (type, Path, torch.device, torch.dtype, np.dtype, gym.Space, functools.partial)
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container or an object holds. A module's weights are left to its state_dict."""
    if isinstance(value, _CONTAINERS):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if isinstance(value, nn.Module):
        own = {name: part for name, part in vars(value).items() if name not in _MODULE_INTERNALS}
        return own | dict(value.named_children()) | dict(value.named_buffers(recurse=False))
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        return {name: getattr(value, name) for name in ("bit_generator", "state") if hasattr(value, name)}
    return None if isinstance(value, enum.Enum) else getattr(value, "__dict__", None)


def _pack(value: Any, name: str, seen: dict[int, Any]) -> tuple[str, Any, int]:
    """A value's kind, contents and identity, in the types that torch.load(weights_only=True) accepts."""
    if type(value) in (type(None), bool, int, float, str):
        return "plain", value, 0
    if id(value) in seen or isinstance(value, _CONSTANTS) or inspect.isroutine(value):
        return "known", None, id(value)
    seen[id(value)] = value
    if isinstance(value, Tensor):
        return value.device.type, value.detach().cpu(), id(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, torch.from_numpy(np.require(np.asarray(value), requirements=["C", "W"])), id(value)
    for getter in _ACCESSORS:
        if hasattr(value, getter) and not isinstance(value, nn.Module):
            return getter, _pack(getattr(value, getter)(), name, seen), id(value)
    if (parts := _parts(value)) is None:
        _warn_once(f"a checkpoint cannot hold {name}. If training changes it, a continued run will differ.")
        return "known", None, id(value)
    pairs = [(_pack(key, name, seen), _pack(part, f"{name}.{key}", seen)) for key, part in parts.items()]
    return type(value).__name__, pairs, id(value)


def _unpack(packed: tuple[str, Any, int], live: Any, name: str, done: dict[Any, Any]) -> Any:
    """The value that was packed. Where possible that is `live`, refilled, since others may refer to it."""
    kind, saved, identity = packed
    if kind in ("plain", "known"):
        return saved if kind == "plain" else done.get(identity, live)
    live, done["refilled", id(live)] = None if ("refilled", id(live)) in done else live, live
    done[identity] = live
    cls: Any = ({"dict": dict, "list": list, "tuple": tuple, "set": set} | globals()).get(kind)
    if isinstance(saved, Tensor):
        new: Any = saved.to(done["device"] if kind == "cuda" else "cpu")
        done[identity] = new = new.numpy() if kind == "array" else new.numpy()[()] if kind == "scalar" else new
        if isinstance(live, Tensor | np.ndarray) and (live.shape, live.dtype) == (new.shape, new.dtype):
            (live.detach() if isinstance(live, Tensor) else live)[...], done[identity] = new, live
    elif kind in _ACCESSORS and hasattr(live, kind):
        getattr(live, _ACCESSORS[kind])(_unpack(saved, getattr(live, kind)(), name, done))
    elif type(live).__name__ == kind or (isinstance(cls, type) and not issubclass(cls, nn.Module)):
        if type(live).__name__ != kind:
            base: Any = tuple if issubclass(cls, tuple) else cls
            done[identity] = live = base.__new__(cls)
        old, new = dict(_parts(live) or {}), {}
        for key, part in saved:
            key = _unpack(key, None, name, done)
            new[key] = _unpack(part, old.get(key), f"{name}.{key}", done)
        if isinstance(live, tuple):
            done[identity] = tuple.__new__(type(live), new.values())
        elif isinstance(live, _CONTAINERS):
            box: Any = live
            box.clear()
            refill = box.extend if hasattr(box, "extend") else box.update
            refill(new if isinstance(box, dict) else new.values())
        else:
            for key, part in new.items():
                if part is not old.get(key, new) or isinstance(part, dict):
                    (setattr if isinstance(live, nn.Module) else object.__setattr__)(live, key, part)
    else:
        _warn_once(f"{name} cannot be restored unless __init__ makes it, so the run continues inexactly.")
    return done[identity]


class Run(contextlib.ExitStack):
    """The run folder: evaluations, logs and checkpoints."""

    def __init__(self, args: Args, env: Episodes, agent: Agent, buffer: Any = None) -> None:
        super().__init__()
        self.args, self.env, self.agent, self.buffer = args, env, agent, buffer
        self._diagnostics, self._device = _Diagnostics(agent), next(agent.actor.parameters()).device
        vars(self).update(self._diagnostics.named_children())
        self.folder = Path(args.run_dir) if args.run_dir else Path("runs", new_run_name(args))
        self.step, self.seconds = 0, 0.0
        self.rows: list[dict[str, float]] = []
        self._config = make_config(args) | {"spaces": _spaces(env)}
        self._best: dict[str, Tensor] | None = None
        self._best_return, self._columns = -math.inf, dict.fromkeys(COLUMNS)

    def start(self) -> tuple[int, np.ndarray]:
        """Take the folder, and return the step and the observation from which training goes on."""
        _warn_once.cache_clear()
        with _failing("TensorBoard needs a folder whose path is UTF-8", _ELSEWHERE, UnicodeError):
            str(self.folder.resolve()).encode()
        with _aside(derive_seed(self.args.seed, "making")):
            if self.args.eval_episodes:
                with self._another_env() as env, self._another_env() as other:
                    _probe(self.args, env, other)
            self.eval_envs = [self.enter_context(self._another_env()) for _ in range(self.args.eval_episodes)]
        self.env.reset()
        self.enter_context(lock(self.folder))
        reached, checkpoint, config = _read_folder(self.folder, self.args)
        _check_spaces(config, self.env)
        history = _history(checkpoint) if checkpoint else []
        if history and history[-1]["fingerprint"] != _CODE["fingerprint"]:
            warn(f"{self.folder} was trained by other code (an edit, or an upgrade). Going on records both.")
        if reached >= self.args.total_timesteps:
            say(f"{self.folder} is already at step {reached}, at or past --total-timesteps: nothing to do.")
            return reached, self.env.obs
        if checkpoint:
            self.load_state_dict(checkpoint)
        if not history or history[-1]["fingerprint"] != _CODE["fingerprint"]:
            history.append(_CODE | {"step": self.step})
        self._config |= {"code": history, "finished_at": config.get("finished_at", 0)}

        verb, processor = "Continuing" if checkpoint else "Starting", self._device.type.replace("cuda", "gpu")
        say(f"{verb} {self.folder} at step {self.step} on the {processor.upper()}")
        self._write("config.json", json.dumps(self._config, indent=2).encode() + b"\n")
        self._write("script.py", _SOURCE)
        self._write("failure.txt", None)
        self._write("best.pt", self._best)
        self.write_rows()
        # Events written after the checkpoint are about to be written again.
        self._open_logs(purge_step=self.step + 1 if checkpoint else 0)
        self.push(self._note_failure)
        self.bar = tqdm(initial=self.step, total=self.args.total_timesteps, unit="step", disable=None)
        self.enter_context(self.bar)
        self.saved_at = time.monotonic()
        self.began_at = self.saved_at - self.seconds
        if not checkpoint:
            self.add_evaluation()
            self.save()
        return self.step, self.env.obs

    def _another_env(self) -> gym.Env:
        try:
            return make_env(self.args)
        except RunError as error:
            why = _cause(error.__cause__ or error)
            raise RunError(f"cannot make a second environment ({why}). Try --eval-episodes 0.") from error

    def _open_logs(self, purge_step: int) -> None:
        args, settings, self._tracker = self.args, self._config["args"], None
        with _writing(self.folder):
            self.writer = SummaryWriter(str(self.folder.resolve()), purge_step=purge_step)
            self.callback(_writing(self.folder)(self.writer.close))
            table = "".join(f"\n|{name}|{value}|" for name, value in settings.items())
            self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|{table}", self.step)
        if args.track:
            with _aside(0), _failing("cannot track", "Run `pip install wandb` and `wandb login`.", Exception):
                import wandb

                if not (path := self.folder / "wandb-id.txt").exists():
                    self._write(path.name, uuid.uuid4().hex.encode())
                self._tracker = wandb.init(
                    project=args.wandb_project_name, entity=args.wandb_entity, dir=self.folder, resume="allow",
                    id=path.read_text().strip(), name=self.folder.resolve().name,
                )  # fmt: skip
                self.enter_context(self._tracker)
                self._tracker.config.update(settings, allow_val_change=True)
                self._tracker.define_metric("*", step_metric="global_step")

    def _log(self, group: str, step: int, values: dict[str, Any]) -> None:
        scalars = {f"{group}/{name}": _number(value) for name, value in values.items()}
        with _writing(self.folder):
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, step)
        if self._tracker and scalars:
            self._tracker.log(scalars | {"global_step": step})

    def _write(self, name: str, contents: bytes | dict[str, Any] | None) -> None:
        if contents is None:
            return (self.folder / name).unlink(missing_ok=True)
        with replacing(self.folder / name) as file:
            file.write(contents) if isinstance(contents, bytes) else torch.save(contents, file)

    def _note_failure(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, Exception):
            with contextlib.suppress(RunError):
                self._write("failure.txt", f"{_cause(error)}\n".encode(errors="replace"))

    def record(self, step: int) -> None:
        """Log, evaluate and save, each if it has fallen due since the last call."""
        previous, self.step, self.seconds = self.step, step, time.monotonic() - self.began_at
        last = step == self.args.total_timesteps
        self.bar.update(step - previous)
        for end, episode_return, length in self.env.finished:
            self._log("charts", end, {"episodic_return": episode_return, "episodic_length": length})
        self.env.finished.clear()
        if last or step // LOG_FREQUENCY > previous // LOG_FREQUENCY:
            self._log("charts", step, {"SPS": step / self.seconds})
            self._log("losses", step, self.agent.losses)
        if last or step // self.args.eval_frequency > previous // self.args.eval_frequency:
            self.add_evaluation()
        if last or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()

    def add_evaluation(self) -> None:
        check_not_diverged(self.step, *self.tensors().values(), *self.agent.losses.values())
        seeds = [derive_seed(self.args.seed, "evaluation", self.step, i) for i in range(len(self.eval_envs))]
        outcomes, self.env._outcomes = self.env._outcomes, []
        with _aside(derive_seed(self.args.seed, "measuring", self.step), self.agent, self._diagnostics):
            if self.eval_envs:
                infos: dict[int, Any] = {}
                when = f"the evaluation at step {self.step}"
                returns = evaluate(self.agent.actor, self.eval_envs, seeds, when, infos)
                outcomes = list(map(_outcome, returns, infos.values()))
            measures = self.diagnostics()
        row = {"step": self.step, "updates": self.agent.updates, "seconds": self.seconds}
        policy = {name: tensor.to("cpu", copy=True) for name, tensor in self.agent.actor.state_dict().items()}
        line = f"step {self.step:>9,}   no episode has ended"
        if outcomes:
            returns, successes = np.array([outcome[0] for outcome in outcomes]), [o[1] for o in outcomes]
            row |= {"return_mean": float(returns.mean()), "return_std": float(returns.std())}
            line = f"step {self.step:>9,}   return {returns.mean():9.1f} +- {returns.std():7.1f}"
            if set(successes) != {None} or "success_rate" in self._columns:
                row["success_rate"] = successes.count(True) / len(successes)
            if row["return_mean"] > self._best_return:
                self._best, self._best_return = policy, row["return_mean"]
                self._write("best.pt", policy)
        self.rows.append(measures | row)
        self._write("policy.pt", policy)
        if self.rows[-1].keys() <= self._columns.keys():
            with _writing(path := self.folder / "eval.csv"), path.open("a", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns, lineterminator="\n").writerow(self.rows[-1])
        else:
            self.write_rows()
        self._log("eval", self.step, {name: value for name, value in self.rows[-1].items() if name != "step"})
        for before in self.rows[-2:-1]:
            line += f"   {(self.step - before['step']) / (self.seconds - before['seconds']):6.0f} steps/s"
        say(line)

    @torch.no_grad()
    def diagnostics(self) -> dict[str, float]:
        return {name: _number(value) for name, value in self._diagnostics(self.agent, self.buffer).items()}

    def write_rows(self) -> None:
        self._columns = dict.fromkeys(name for row in [COLUMNS, *self.rows] for name in row)
        table = csv.DictWriter(text := io.StringIO(), self._columns, lineterminator="\n")
        table.writeheader()
        table.writerows(self.rows)
        self._write("eval.csv", text.getvalue().encode())

    def save(self) -> None:
        check_not_diverged(self.step, *self.tensors().values(), *self.agent.losses.values())
        with _writing(self.folder):
            self.writer.flush()
        self._write("checkpoint.pt", self.state_dict())
        self.saved_at = time.monotonic()

    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: opt for name, opt in vars(self.agent).items() if isinstance(opt, torch.optim.Optimizer)}

    def tensors(self) -> dict[str, Tensor]:
        """The weights and the optimisers' moments, by name. These are the live tensors, not copies."""
        tensors = self.agent.state_dict() | self._diagnostics.state_dict()
        for name, optimizer in self._optimizers().items():
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"{name}.{index}.{key}": moment for key, moment in moments.items()}
        return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}

    def _held(self) -> dict[str, Any]:
        return {"agent": self.agent, "buffer": self.buffer, "diagnostics": self._diagnostics}

    def state_dict(self) -> dict[str, Any]:
        rows = getattr(self.buffer, "rows", None)
        # Through NumPy, because torch.save of a slice would write the unfilled rows too.
        filled = torch.from_numpy(rows[: len(self.buffer)].cpu().numpy()) if isinstance(rows, Tensor) else None
        apart = (self.args, self.env, None if filled is None else rows)
        return self._config | {
            "step": self.step,
            "updates": self.agent.updates,
            "seconds": self.seconds,
            "evaluations": self.rows,
            "best": self._best,
            "tensors": {name: tensor.cpu() for name, tensor in self.tensors().items()},
            "held": _pack(self._held(), "run", {id(value): value for value in apart}),
            "buffer": filled,
            "episode": self.env.state_dict(),
            "generators": _get_generators(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.seconds, self.rows = state["step"], state["seconds"], state["evaluations"]
        self._best = state.get("best")
        self._best_return = max((row.get("return_mean", -math.inf) for row in self.rows), default=-math.inf)
        with _failing(f"the checkpoint in {self.folder} does not fit this code", _ELSEWHERE, Exception):
            for network in (self.agent, self._diagnostics):
                network.load_state_dict(state["tensors"], strict=False)
            if state["format"] == 1:
                self._load_format_1(state)
            else:
                _unpack(state["held"], self._held(), "run", {"device": self._device})
            if state.get("buffer") is not None:
                self.buffer.rows[: len(state["buffer"])] = state["buffer"]
        self.env.load_state_dict(state["episode"])
        _seed_generators(derive_seed(self.args.seed, "continuing", self.step))  # those that were not saved
        _set_generators(state.get("generators") or (state["generator"],))

    def _load_format_1(self, state: dict[str, Any]) -> None:
        self.agent.updates = state["updates"]
        if "buffer" in state:
            self.buffer.added = self.step
        for name, optimizer in self._optimizers().items():
            moments = state.get(name, {})
            if flat := [tensor for key, tensor in state["tensors"].items() if key.startswith(f"{name}.")]:
                steps, means, squares = flat[0], flat[1 : 1 + len(flat) // 2], flat[1 + len(flat) // 2 :]
                for index, (mean, square) in enumerate(zip(means, squares, strict=True)):
                    moments[index] = {"step": steps.clone(), "exp_avg": mean, "exp_avg_sq": square}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def new_run_name(args: Args) -> str:
    block = f"__F{vars(args)['fixed_frames']}" if "fixed_frames" in vars(args) else ""
    name = f"{args.env_id}__{args.exp_name}{block}__seed{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
    return re.sub(r"[^\w.-]", "-", f"{name}-{uuid.uuid4().hex[:6]}")


def _fingerprint(source: bytes) -> str:
    """Of the head, without comments, docstrings, layout and the fields of Args. Every Python gives the same."""

    def counts(part: Any, node: ast.AST) -> bool:
        if isinstance(node, ast.JoinedStr):
            return getattr(part, "value", None) != ""  # Some Pythons pad f-strings with empty text.
        field = isinstance(part, ast.AnnAssign) and vars(node).get("name") == "Args"
        return not field and not (isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant))

    def plain(node: Any) -> Any:
        if not isinstance(node, ast.AST):
            return node
        fields = {
            name: [plain(part) for part in value if counts(part, node)] if type(value) is list else plain(value)
            for name, value in ast.iter_fields(node)
        }
        return type(node).__name__, sorted(item for item in fields.items() if item[1] not in (None, []))

    head = re.split(rb"(?m)^# The algorithm ends here", source)[0]
    return hashlib.sha256(ascii(plain(ast.parse(head))).encode()).hexdigest()[:12]


_CODE: dict[str, Any] = {"script": Path(__file__).name, "fingerprint": _fingerprint(_SOURCE)}


def _history(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Each code that has trained a run, with the step at which it began. Format 1 came from one release."""
    release = {"script": f"{ALGORITHM}_continuous.py", "fingerprint": "69c9dee", "step": 0}
    return list(config.get("code", [release]))


def make_config(args: Args) -> dict[str, Any]:
    settings = {name: value for name, value in vars(args).items() if name != "run_dir"}
    defaults = {
        f.name: f.default_factory() if callable(f.default_factory) else f.default
        for f in dataclasses.fields(args)
    }
    versions = {module.__name__: str(module.__version__) for module in (torch, gym, mujoco, np)}
    versions["python"] = platform.python_version()
    config = {"format": FORMAT, "algorithm": ALGORITHM, "args": settings, "versions": versions}
    config |= {"defaults": defaults, "may_change": sorted(MAY_CHANGE), "code": [_CODE | {"step": 0}]}
    return json.loads(json.dumps(config, default=lambda x: None if x is dataclasses.MISSING else str(x)))


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, RunError) else f"{type(error).__name__}: {text}".removesuffix(": ")


@contextlib.contextmanager
def _failing(what: str, cure: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise RunError(f"{what}: {_cause(error)}\n{cure}") from error


def lock(folder: Path) -> contextlib.ExitStack:
    """Make the folder, and hold it until the result is closed or the process dies."""
    held = contextlib.ExitStack()
    with _failing(f"cannot write to {folder}, or lock it", _ELSEWHERE, OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:  # The wait outlasts a look by `rud_tools status`.
            held.enter_context(filelock.FileLock(folder / ".lock", timeout=1))
        except filelock.Timeout as error:
            raise RunError(f"another process is using {folder}. Stop it, or use another --run-dir.") from error
    return held


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps the first in the second
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise RunError(f"cannot write {path}: {cause}. Make room, then run again to continue.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a stop or a full disk leaves the old one whole."""
    partial = path.with_name(f".{path.name}.partial")
    with _writing(path), contextlib.ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Name the file in whatever goes wrong while it is read."""
    try:
        yield path
    except RunError:
        raise
    except Exception as error:
        state = "cannot be read" if isinstance(error, OSError | MemoryError) else "is damaged"
        raise RunError(f"{path} {state} ({_cause(error)}).\nRestore it, or choose another folder.") from error


def _load(path: Path) -> dict[str, Any]:
    with reading(path), zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load would take a flipped bit in silence
            raise ValueError("a checksum does not match")
    with _failing(f"cannot load {path}", "Its checksums match, so it is as it was saved.", Exception):
        return torch.load(path, weights_only=True)


def read_progress(folder: Path, args: Args) -> tuple[int, dict[str, Any] | None]:
    """The step that the folder's run has reached, and its checkpoint if it has one."""
    return _read_folder(folder, args)[:2]


def _read_folder(folder: Path, args: Args) -> tuple[int, dict[str, Any] | None, dict[str, Any]]:
    names = ("config.json", "eval.csv", "policy.pt", "best.pt", "checkpoint.pt", "script.py", "failure.txt")
    if not any((folder / name).exists() for name in names):
        return 0, None, {}
    with reading(folder / "config.json") as path:
        config, checkpoint = json.loads(path.read_bytes()), None
        check_same_run(path, config, args)
        planned, finished = int(config["args"]["total_timesteps"]), int(config.get("finished_at", 0))
    with reading(folder / "checkpoint.pt") as path:
        if path.exists():
            check_same_run(path, checkpoint := _load(path), args)
    with reading(folder / "eval.csv") as path:
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() and not checkpoint else []
        saved = checkpoint["step"] if checkpoint else 0
        reached = max((int(row["step"]) for row in csv.DictReader(lines)), default=saved)
    finished = planned if reached >= planned else finished
    if saved < finished and reached < args.total_timesteps:
        why = f"{folder} finished at step {finished} and has no checkpoint.pt"
        raise RunError(f"{why}, so it cannot be extended. {_ELSEWHERE}")
    return reached, checkpoint, config | {"finished_at": finished}


def check_same_run(path: Path, saved: dict[str, Any], args: Args) -> None:
    if saved["format"] > FORMAT:
        raise RunError(f"{path} has the newer format {saved['format']}. Update this script to continue it.")
    if saved["algorithm"] != ALGORITHM:
        raise RunError(f"{path} is from {saved['algorithm']}, not {ALGORITHM}. {_ELSEWHERE}")
    config, code = make_config(args), _history(saved)[-1]
    names = [code["script"], "code" not in saved and f"{saved['args'].get('exp_name')}.py"]
    if code["fingerprint"] != _CODE["fingerprint"] and _CODE["script"] not in names:
        raise RunError(f"{path} is from {code['script']}, whose code is not {_CODE['script']}'s. {_ELSEWHERE}")
    old, new = (
        config["defaults"] | settings | {"env_kwargs": json.loads(settings["env_kwargs"])}
        for settings in (saved["args"], config["args"])
    )
    if changed := [name for name in new if name not in MAY_CHANGE and old.get(name) != new[name]]:
        changes = ", ".join(f"{flag(name)} {old.get(name)} (now {new[name]})" for name in changed)
        why = " This script's length is fixed, as when a rate falls to 0 at T." * ("total_timesteps" in changed)
        raise RunError(f"{path} was made with {changes}.{why} Change that back, or choose another --run-dir.")


def check_args(args: Args) -> None:
    for name, hint in typing.get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name, None)
        bounds = [bound for bound in getattr(hint, "__metadata__", ()) if isinstance(bound, int | float)]
        least, most = [*bounds, sys.float_info.max][:2] if bounds else (-math.inf, math.inf)
        items = value if isinstance(value, tuple | list) else [value]
        if (bounds and not items) or not all(least <= x <= most for x in items if isinstance(x, int | float)):
            allowed = ["a number", f"finite and at least {least}", f"from {least} to {most}"][len(bounds)]
            raise RunError(f"{flag(name)} must be {allowed}, not {value}.")
    check_env_kwargs(args.env_kwargs)
    frames = vars(args).get("fixed_frames", 1)
    if (updating := args.total_timesteps - vars(args).get("learning_starts", 0)) <= 0:
        warn("no update will happen: --total-timesteps is not above --learning-starts.")
    elif frames > 1 and updating < 10 * frames:
        warn(f"--fixed-frames {frames} leaves under ten blocks of updates, so the policy will seldom change.")


def check_env_kwargs(text: str) -> None:
    example = """For example: '{"max_episode_steps": 500}'."""
    with _failing("--env-kwargs must be a JSON object", example, ValueError):
        if not isinstance(json.loads(text), dict):
            raise ValueError(f"got {text}")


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


def check_not_diverged(step: int, *values: Tensor | np.ndarray | float) -> None:
    if not all(torch.as_tensor(value).isfinite().all() for value in values):
        raise RunError(
            f"training diverged to NaN or infinity by step {step}; the last good checkpoint is kept. "
            "Try a lower learning rate or smaller rewards."
        )


def _number(value: Any) -> float:
    return value.detach().float().mean().item() if isinstance(value, Tensor) else float(np.mean(value))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def say(line: str) -> None:
    with tqdm.external_write_mode():
        print(line, flush=True)


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


_warn_once = functools.cache(warn)


def main() -> None:
    # Adam's moments decay into denormal numbers, which are slow. Only threads started later inherit this.
    torch.set_flush_denormal(True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C stops at once, as SIGTERM does
    warnings.filterwarnings("ignore", message=".*is out of date")  # -v4 is the closest to the paper's tasks
    mujoco.set_mju_user_warning(functools.cache(warn))  # each text once, and no MUJOCO_LOG.TXT
    threading.excepthook = lambda crash: warn(repr(crash.exc_value))  # TensorBoard's writer, on a full disk
    args = tyro.cli(Args)
    try:
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except Exception as error:
        error.add_note(_CHECK.format(args.env_id))
        raise


if __name__ == "__main__":
    main()
