"""The benchmark of parallel collection: one evaluation interval, on environments with slow steps."""

import contextlib
import functools
import importlib.util
import io
import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import torch

import rud_td3_continuous as serial
import rud_td3_parallel_continuous as parallel


class EvalSchedule(NamedTuple):
    """The scripts' defaults: the steps between two evaluations, and an evaluation's episodes."""

    frames: int = 5000
    episodes: int = 10
    simulators: int = 8


class Timing(NamedTuple):
    seconds: float
    memory: str = ""


def get_env_id(name: str) -> str:
    return f"rud_tools.speed.slow_envs:{name}-v0"


def disable_updates(run: Any) -> None:
    run.agent.update = lambda _batch: None


def time_script(script: ModuleType, name: str, schedule: EvalSchedule, updates: bool = False) -> Timing:
    """Time the script's train(), from the end of its first evaluation to the end of its second."""
    marks: list[Timing] = []
    hyperparameters: dict[str, Any] = {"total_timesteps": schedule.frames, "eval_frequency": schedule.frames}
    hyperparameters |= {"eval_episodes": schedule.episodes, "learning_starts": 0, "threads": 1, "cuda": False}
    if script is parallel:
        hyperparameters["num_envs"] = schedule.simulators
    with contextlib.ExitStack() as stack:
        run_dir = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if not updates:
            script.RUN_HOOKS.append(disable_updates)
            stack.callback(script.RUN_HOOKS.remove, disable_updates)
        args = script.Args(env_id=get_env_id(name), run_dir=run_dir, **hyperparameters)
        script.train(args, lambda _: marks.append(Timing(time.perf_counter(), format_worker_memory())))
    return Timing(marks[1].seconds - marks[0].seconds, marks[1].memory)


def format_worker_memory() -> str:
    for worker in multiprocessing.active_children():
        kilobytes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{worker.pid}/smaps_rollup").read_text()))
        resident, private = (int(kilobytes[name]) * 1024 / 1e6 for name in ("Rss", "Private_Dirty"))
        return f"{resident:.0f} MB resident, of which {private:.0f} MB are its own"
    return ""


def time_library(name: str, schedule: EvalSchedule) -> Timing:
    """Time Stable-Baselines3's TD3, with the same networks and no updates."""
    from stable_baselines3 import TD3
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)
    code_keys: Any = [functools.partial(gym.make, get_env_id(name))] * schedule.simulators
    with contextlib.closing(SubprocVecEnv(code_keys, start_method="spawn")) as env:
        model = TD3("MlpPolicy", env, learning_starts=0, gradient_steps=0, seed=1, device="cpu")
        env.reset()  # which waits for every process to start
        start_time = time.perf_counter()
        model.learn(schedule.frames)
        evaluate_policy(model, env, schedule.episodes, warn=False)
        return Timing(time.perf_counter() - start_time)


def print_comparison(description: str, timing: Timing, other_name: str, other: Timing) -> None:
    times = f"{timing.seconds:.1f} s, against {other.seconds:.1f} s for {other_name}"
    print(f"  {description:34}{other.seconds / timing.seconds:5.2f} times as fast: {times}", flush=True)


def benchmark_parallel_envs(schedule: EvalSchedule) -> None:
    torch.set_flush_denormal(True)
    print(
        f"{schedule.simulators} simulators on {len(os.sched_getaffinity(0))} cores: {schedule.frames:,} steps "
        f"and an evaluation of {schedule.episodes} episodes of 100 steps"
    )
    waits = time_script(parallel, "Waits", schedule)
    print_comparison("waits 10 ms a step", waits, "one simulator", time_script(serial, "Waits", schedule))
    if importlib.util.find_spec("stable_baselines3"):
        print_comparison("waits 10 ms a step", waits, "SubprocVecEnv", time_library("Waits", schedule))
        varies = time_script(parallel, "Varies", schedule)
        print_comparison("waits 1 to 50 ms a step", varies, "SubprocVecEnv", time_library("Varies", schedule))
    else:
        print("  Stable-Baselines3 is missing. In the checkout, run: pip install '.[peers]'")
    for description, name, updates in [
        ("computes for 10 ms a step", "Computes", False),
        ("waits 10 ms, with updates", "Waits", True),
    ]:
        timing, one = (time_script(script, name, schedule, updates) for script in (parallel, serial))
        print_comparison(description, timing, "one simulator", one)
    print(f"  A worker has {waits.memory}.")
