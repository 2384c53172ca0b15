"""The training loops that the speed benchmark times, each in its own worker process.

A worker trains for one round whenever it is told to, and replies with a Timing.
"""

import contextlib
import importlib
import io
import os
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch

from rud_tools.multiseed.stack import train_stack
from rud_tools.runs import scripts

WARMUP_ROUNDS = 5  # of uniform random actions, which fill the buffer


class Implementation(NamedTuple):
    name: str
    package: str  # a module's name, or the path of a script
    in_blocks: bool
    bf16: bool = False
    seed_count: int = 1  # More than one is a stack.


class Workload(NamedTuple):
    env_id: str
    hidden_sizes: tuple[int, ...]
    step_count: int  # in a round
    cuda: bool


class Timing(NamedTuple):
    seconds: float
    update_count: int  # since the start


def run_worker(connection: Connection, implementation: Implementation, workload: Workload) -> None:
    warnings.simplefilter("ignore")
    mujoco.set_mju_user_warning(lambda _: None)
    # JAX then fails if it lacks that device, and leaves the GPU's memory to the other workers.
    os.environ.update(JAX_PLATFORMS="cuda" if workload.cuda else "cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    package = implementation.package
    if package.endswith(".py"):
        time_script(connection, scripts.load_module(Path(package)), implementation, workload)
    elif package.endswith("_continuous"):
        time_script(connection, importlib.import_module(package), implementation, workload)
    else:
        time_library(connection, importlib.import_module(package), implementation.in_blocks, workload)


def time_library(connection: Connection, library: ModuleType, in_blocks: bool, workload: Workload) -> None:
    """Time Stable-Baselines3 or SBX, which share an interface. Their other defaults equal the script's."""
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    env = gym.make(workload.env_id)
    action_dim = gym.spaces.flatdim(env.action_space)
    block_length = workload.step_count if in_blocks else 1
    model = library.TD3(
        "MlpPolicy",
        env,
        learning_rate=3e-4,
        learning_starts=WARMUP_ROUNDS * workload.step_count,
        batch_size=256,
        train_freq=block_length,
        gradient_steps=block_length,
        action_noise=NormalActionNoise(np.zeros(action_dim), np.full(action_dim, 0.1)),
        policy_kwargs={"net_arch": list(workload.hidden_sizes)},
        seed=1,
        device="cuda" if workload.cuda else "cpu",
    )
    obs, _ = env.reset()
    model.learn(WARMUP_ROUNDS * workload.step_count)
    connection.send(None)
    while connection.recv():
        start_time = time.perf_counter()
        model.learn(workload.step_count, reset_num_timesteps=False)
        model.predict(obs)  # waits for the updates that are still queued
        connection.send(Timing(time.perf_counter() - start_time, model._n_updates))


def time_script(
    connection: Connection, script: ModuleType, implementation: Implementation, workload: Workload
) -> None:
    """Run the script's own train(), or a stack of its seeds, and pause at the end of each round."""
    torch.set_flush_denormal(True)  # as the script's main() does
    args = script.Args(
        env_id=workload.env_id,
        hidden_sizes=workload.hidden_sizes,
        cuda=workload.cuda,
        bf16=implementation.bf16,
        threads=len(os.sched_getaffinity(0)),
        learning_starts=WARMUP_ROUNDS * workload.step_count,
        buffer_size=100 * workload.step_count,
        total_timesteps=10**9,
        eval_frequency=10**9,
        eval_episodes=1,
        checkpoint_seconds=1e9,
    )
    if implementation.in_blocks:
        args.fixed_frames = workload.step_count
    start_time = 0.0

    def pause_training(step: int, agent: Any) -> None:
        nonlocal start_time
        if step % workload.step_count or step < args.learning_starts:
            return
        if workload.cuda:
            torch.cuda.synchronize()
        update_count = agent.update_count if hasattr(agent, "update_count") else agent.updates
        connection.send(Timing(time.perf_counter() - start_time, update_count))
        if not connection.recv():
            raise SystemExit
        start_time = time.perf_counter()

    if hasattr(script, "RUN_HOOKS"):
        script.RUN_HOOKS.append(lambda run: pause_training(run.step, run.agent))
    else:  # Up to format 4, a script had no hooks.
        script.Run.do_what_is_due = lambda run: pause_training(run.step, run.agent)
    with (
        tempfile.TemporaryDirectory() as args.run_dir,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        if implementation.seed_count == 1:
            script.train(args)
        else:
            run_dirs = {seed: Path(args.run_dir, str(seed)) for seed in range(implementation.seed_count)}
            train_stack(script, args, run_dirs, pause_training)
