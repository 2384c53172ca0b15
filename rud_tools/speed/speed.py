"""The speed command: implementations take turns on the same cores, and are compared round by round."""

import contextlib
import importlib.metadata
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from rud_tools import ToolError
from rud_tools.runs import scripts
from rud_tools.speed.simulators import EvalSchedule, benchmark_parallel_envs
from rud_tools.speed.workers import Implementation, Workload, run_worker

RUD_TD3 = Implementation("RUD-TD3", "rud_td3_continuous", in_blocks=True)
TD3 = Implementation("TD3", "td3_continuous", in_blocks=False)
SCRIPTS = [RUD_TD3, TD3, Implementation("RUD-DDPG", "rud_ddpg_continuous", in_blocks=True)]
BF16 = RUD_TD3._replace(name="RUD-TD3 --bf16", bf16=True)
REFERENCE_LIBRARIES = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
HIDDEN_SIZES = [(400, 300), (64, 64)]  # the paper's, and sizes at which Python's overhead dominates
Rates = dict[Implementation, list[float]]  # steps per second in each round, summed over seeds


def benchmark_throughput(
    env_ids: tuple[str, ...] = ("Ant-v4", "HalfCheetah-v4"),
    cores: tuple[int, ...] = (1, 2),
    hidden_sizes: tuple[int, ...] = (),
    frames: int | None = None,
    rounds: int = 7,
    also: Path | None = None,
    multiseed: bool = False,
    seed_count: int = 10,
    simulators: bool = False,
    cuda: bool = False,
) -> None:
    """Time the training loop beside the TD3 of Stable-Baselines3 and SBX. Run nothing else meanwhile.

    Args:
        env_ids: the environments
        cores: the numbers of cores to try
        hidden_sizes: the hidden layer sizes (default: 400 300, and also 64 64 without --cuda)
        frames: the steps and updates in a round, and the block length (default: 200, or 1250 with --cuda)
        rounds: the number of timed rounds, after one that warms up and compiles
        also: another copy of rud_td3_continuous.py to time, such as a fork or an earlier release
        multiseed: time stacks of RUD-TD3 and TD3, beside those scripts and SBX
        seed_count: the number of seeds in each of those stacks
        simulators: time rud_td3_parallel_continuous.py on slow environments instead
        cuda: time every implementation on the GPU, with all of the cores
    """
    if sys.platform != "linux":
        raise ToolError("the benchmark pins its workers to cores, which needs Linux.")
    if simulators:
        return benchmark_parallel_envs(EvalSchedule())
    if cuda and not torch.cuda.is_available():
        raise ToolError("--cuda needs a GPU that PyTorch can use.")
    usable_cores = sorted(os.sched_getaffinity(0))
    cores = (len(usable_cores),) if cuda else cores
    if frames is None:
        frames = 1250 if cuda else 200
    validate_options(frames, rounds, seed_count, cores, len(usable_cores))

    implementations = select_stacks(seed_count) if multiseed else select_scripts(cuda)
    if also:
        scripts.read_source(also)
        implementations.append(Implementation(also.name, str(also), in_blocks=True))
    all_hidden_sizes = [hidden_sizes] if hidden_sizes else HIDDEN_SIZES[: 1 if cuda else None]
    print(f"torch {importlib.metadata.version('torch')}; median (minimum to maximum) of {rounds} rounds")
    for env_id, sizes, core_count in itertools.product(env_ids, all_hidden_sizes, cores):
        os.sched_setaffinity(0, usable_cores[:core_count])  # The workers inherit it.
        processor = torch.cuda.get_device_name() if cuda else f"{core_count} core{'s' * (core_count > 1)}"
        print(f"\n{env_id} at {'-'.join(map(str, sizes))} on {processor}")
        rates = run_benchmark(implementations, Workload(env_id, sizes, frames, cuda), rounds)
        print("\n".join(format_rates(rates)), flush=True)
    os.sched_setaffinity(0, usable_cores)


def validate_options(frames: int, rounds: int, seed_count: int, cores: tuple[int, ...], max_cores: int) -> None:
    if frames < 2 or frames % 2:
        raise ToolError(f"--frames must be positive and even, for TD3's policy delay, got {frames}.")
    if rounds < 1 or seed_count < 2:
        raise ToolError(
            f"--rounds must be at least 1 and --seed-count at least 2, got {rounds} and {seed_count}."
        )
    if not all(1 <= core_count <= max_cores for core_count in cores):
        raise ToolError(f"--cores must be in [1, {max_cores}] for this process, got {cores}.")


def select_scripts(cuda: bool) -> list[Implementation]:
    implementations = list(SCRIPTS)
    if cuda or torch.cpu.get_capabilities().get("amx_bf16"):
        implementations.append(BF16)
    else:
        print("--bf16 is omitted: it has no effect on a CPU without AMX.")
    return implementations + select_libraries(list(REFERENCE_LIBRARIES))


def select_stacks(seed_count: int) -> list[Implementation]:
    stacks = [own._replace(name=f"{own.name} x {seed_count}", seed_count=seed_count) for own in (RUD_TD3, TD3)]
    return [RUD_TD3, TD3, *stacks, *select_libraries(["SBX"])]


def select_libraries(names: list[str]) -> list[Implementation]:
    implementations = []
    for name in names:
        if importlib.util.find_spec(REFERENCE_LIBRARIES[name]):
            implementations += [
                Implementation(name, REFERENCE_LIBRARIES[name], blocks) for blocks in (False, True)
            ]
        else:
            print(f"{name} is missing. In the checkout, run: pip install '.[peers]'")
    return implementations


def run_benchmark(implementations: list[Implementation], workload: Workload, round_count: int) -> Rates:
    context = multiprocessing.get_context("spawn")
    connections = {}
    rates: Rates = {implementation: [] for implementation in implementations}
    with contextlib.ExitStack() as exit_stack:
        for implementation in implementations:
            connections[implementation], child_connection = context.Pipe()
            process = context.Process(target=run_worker, args=(child_connection, implementation, workload))
            process.start()
            child_connection.close()
            exit_stack.callback(stop_worker, process, connections[implementation])

        try:
            for implementation in implementations:
                connections[implementation].recv()
            for round_index in range(1 + round_count):
                # The order alternates, so that a drift in the machine's speed favors no implementation.
                for implementation in implementations[:: 1 if round_index % 2 else -1]:
                    connections[implementation].send(True)
                    timing = connections[implementation].recv()
                    if timing.update_count != (round_index + 1) * workload.step_count:
                        raise ToolError(f"{implementation.name} did not do one update for each step.")
                    rates[implementation].append(
                        implementation.seed_count * workload.step_count / timing.seconds
                    )
        except EOFError as error:
            raise ToolError(
                f"{implementation.name} failed on {workload.env_id}; its message is above."
            ) from error
    return {implementation: own_rates[1:] for implementation, own_rates in rates.items()}


def stop_worker(process: multiprocessing.process.BaseProcess, connection: Connection) -> None:
    with contextlib.suppress(OSError):  # The worker may have failed.
        connection.send(False)
    process.join()


def format_rates(rates: Rates) -> list[str]:
    lines = []
    for implementation, own_rates in rates.items():
        schedule = "in blocks" if implementation.in_blocks else "per step"
        lines.append(f"  {implementation.name + ', ' + schedule:42}{format_median_range(own_rates, 1)} steps/s")

    for implementation, own_rates in rates.items():
        for name in get_comparison_names(implementation, list(rates)):
            schedules = [other_rates for other, other_rates in rates.items() if other.name == name]
            if not schedules:
                continue
            faster_rates = max(schedules, key=statistics.median)
            ratios = [rate / other_rate for rate, other_rate in zip(own_rates, faster_rates, strict=True)]
            remark = ", against its faster schedule" if name in REFERENCE_LIBRARIES else ""
            remark += ", which keeps its default precision" if implementation.bf16 else ""
            lines.append(f"  {implementation.name + ' / ' + name:42}{format_median_range(ratios, 2)}{remark}")
    return lines


def get_comparison_names(implementation: Implementation, implementations: list[Implementation]) -> list[str]:
    other_names = [other.name for other in implementations if other.package.endswith(".py")]
    other_names += REFERENCE_LIBRARIES
    if implementation.bf16 or implementation.seed_count > 1:
        return [RUD_TD3.name if implementation.in_blocks else TD3.name, *other_names]
    return other_names if implementation == RUD_TD3 else []


def format_median_range(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
