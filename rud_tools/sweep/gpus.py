"""The GPUs that a sweep can use, and sharing them through NVIDIA's Multi-Process Service (MPS)."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

MPS_CONTROL_PROGRAM = "nvidia-cuda-mps-control"
VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
MAX_RUNS_WITH_MPS = 16
MAX_RUNS_WITHOUT_MPS = 4
GPU_BYTES_PER_RUN = 1e9  # of a GPU's memory; 0.8 GB was measured
MPS_TIMEOUT_SECONDS = 60  # for a call through the daemon, or for it to start or end
# This runs in a subprocess, because it may hang, and so that its GPU memory is freed.
PROBE_PROGRAM = """
import contextlib, json, torch
free = {}
for index in range(torch.cuda.device_count()):
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=f"cuda:{index}").add(1).item()
        free[index] = f"GPU-{torch.cuda.get_device_properties(index).uuid}", torch.cuda.mem_get_info(index)[0]
print(json.dumps(free))
"""
# This shell ends the daemon once its input closes, which it does even if the sweep is killed.
DAEMON_COMMAND = (
    f'trap "" INT TERM HUP PIPE; {MPS_CONTROL_PROGRAM} -d >&2; echo; cat; '
    f'echo quit | {MPS_CONTROL_PROGRAM} >&2; rm -r "$0"'
)


class GpuAllocation(NamedTuple):
    runs: dict[str, int]  # the maximum for each GPU, by its UUID, because MPS renumbers GPUs
    environment: dict[str, str]  # for each run
    has_mps: bool
    note: str


def run_command(command: list[str], environment: dict[str, str], seconds: float | None) -> str | None:
    """Return a command's stdout, or None on a failure or a timeout. Its stdin has a read-only MPS command."""
    options: Any = {
        "input": "get_server_list\n",
        "capture_output": True,
        "text": True,
        "env": os.environ | environment,
    }
    try:
        return subprocess.run(command, check=True, timeout=seconds, **options).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def query_free_memory(environment: dict[str, str], seconds: float | None = None) -> dict[str, float]:
    """Return the free bytes of each GPU that PyTorch can use, by its UUID or the name of its MIG slice."""
    values_text = (os.environ | environment).get(VISIBLE_DEVICES_VARIABLE, "").split(",")
    slices = {str(index): name for index, name in enumerate(values_text) if name.startswith("MIG-")}
    found = json.loads(
        (run_command([sys.executable, "-c", PROBE_PROGRAM], environment, seconds) or "{}").splitlines()[-1]
    )
    return {slices.get(index, name): free for index, (name, free) in found.items()}


def start_daemon(stack: contextlib.ExitStack) -> dict[str, str]:
    """Start a private daemon that stops with `stack`, and return the environment variables for its clients."""
    pipe_directory = tempfile.mkdtemp(prefix="rud-mps-")
    variables = {"CUDA_MPS_PIPE_DIRECTORY": pipe_directory, "CUDA_MPS_LOG_DIRECTORY": pipe_directory}
    options: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    shell: Any = subprocess.Popen(
        ["sh", "-c", DAEMON_COMMAND, pipe_directory],
        env=os.environ | variables,
        start_new_session=True,
        **options,
    )
    stack.callback(stop_daemon, shell)
    select.select([shell.stdout], [], [], MPS_TIMEOUT_SECONDS)
    return variables


def stop_daemon(shell: subprocess.Popen) -> None:
    try:
        shell.communicate(timeout=MPS_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(shell.pid, signal.SIGKILL)
        print(
            f"MPS did not answer, so a process of {MPS_CONTROL_PROGRAM} may be left. End it with kill.",
            file=sys.stderr,
        )


def allocate_gpus(stack: contextlib.ExitStack, cores: int, is_dry_run: bool) -> GpuAllocation:
    may_use_mps = os.getenv("MPS") != "0" and bool(shutil.which(MPS_CONTROL_PROGRAM))
    has_daemon = may_use_mps and run_command([MPS_CONTROL_PROGRAM], {}, MPS_TIMEOUT_SECONDS) is not None
    environment: dict[str, str] = {}
    free = query_free_memory({}, MPS_TIMEOUT_SECONDS if has_daemon else None)
    reason = "MPS=0" if os.getenv("MPS") == "0" else f"{MPS_CONTROL_PROGRAM} is not installed"
    has_mps = may_use_mps and bool(free)
    if has_mps and not has_daemon and not is_dry_run:
        with contextlib.ExitStack() as trial:
            environment = start_daemon(trial)
            answers = run_command([MPS_CONTROL_PROGRAM], environment, MPS_TIMEOUT_SECONDS) is not None
            by_uuid = environment | {VISIBLE_DEVICES_VARIABLE: ",".join(free)}
            if has_mps := answers and len(query_free_memory(by_uuid, MPS_TIMEOUT_SECONDS)) == len(free):
                stack.push(trial.pop_all())
    if may_use_mps and not has_mps:
        environment = {"CUDA_MPS_PIPE_DIRECTORY": os.devnull}
        reason = "a small CUDA call through it failed"
        free = free or (query_free_memory(environment) if has_daemon else {})  # No daemon is found there.
    if not free:
        return GpuAllocation(
            {}, {VISIBLE_DEVICES_VARIABLE: ""}, False, "PyTorch can use no GPU, so the runs use the CPU."
        )
    max_runs = min(cores, MAX_RUNS_WITH_MPS) if has_mps else MAX_RUNS_WITHOUT_MPS
    runs = {name: max(1, min(max_runs, int(size // GPU_BYTES_PER_RUN))) for name, size in free.items()}
    sharing_mode = (
        f"through {'your' if has_daemon else 'a private'} MPS daemon" if has_mps else f"without MPS ({reason})"
    )
    return GpuAllocation(
        runs, environment, has_mps, f"Runs share {len(runs)} GPU{'s' * (len(runs) > 1)} {sharing_mode}."
    )
