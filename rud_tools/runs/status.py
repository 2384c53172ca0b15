"""The status command: show the state of each run. It does not import PyTorch, or modify any run."""

import collections
import fcntl
import math
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

from rud_tools import ToolError
from rud_tools.runs.reader import (
    RunRecord,
    find_run_dirs,
    read_config,
    read_failure,
    read_run,
    summarize_warnings,
)

STATES = ["running", "stopped", "failed", "finished", "unreadable"]
SATURATION_THRESHOLD = 0.95
ETA_WINDOW_SIZE = 5  # evaluations, from which the speed is taken


class RunStatus(NamedTuple):
    name: str
    state: str
    step: str = "-"
    latest_return: str = "-"
    remaining_seconds: float = math.nan
    reason: str = ""


def print_status(runs_dir: tyro.conf.Positional[Path]) -> None:
    """List each run as running, stopped, failed or finished, with its step, latest return and time left.

    Args:
        runs_dir: a directory that holds runs, at any depth
    """
    messages: list[str] = []
    lines = [
        get_run_status(run_dir, str(run_dir.relative_to(runs_dir)))
        for run_dir in find_run_dirs([runs_dir], messages)
    ] + find_startup_failures(runs_dir)
    for message in messages:
        print(message, file=sys.stderr)
    if not lines:
        raise ToolError(f"there is no run (config.json or eval.csv) in {runs_dir}.")

    width = max(len(line.name) for line in lines)
    print(f"{'run':{width}}  {'state':10} {'step':>21} {'return':>12} {'left':>9}")
    for name, state, step, latest_return, left, reason in lines:
        duration = format_duration(left)
        print(f"{name:{width}}  {state:10} {step:>21} {latest_return:>12} {duration:>9}  {reason}".rstrip())
    counts = collections.Counter(line.state for line in lines)
    totals = ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state] or state != "unreadable")
    print(f"\n{len(lines)} run{'s' * (len(lines) > 1)}: {totals}.")
    times = np.array([line.remaining_seconds for line in lines if line.state in ("running", "stopped")])
    if len(times):
        unknown = (
            f", without {np.isnan(times).sum()} that cannot be estimated yet" if np.isnan(times).any() else ""
        )
        print(f"Time left, summed over unfinished runs{unknown}: {format_duration(np.nansum(times))}.")


def get_run_status(run_dir: Path, name: str) -> RunStatus:
    try:
        config = read_config(run_dir)
        failure = read_failure(run_dir)
        try:
            run = read_run(run_dir, [])
        except ToolError:
            if (run_dir / "eval.csv").exists() and len((run_dir / "eval.csv").read_bytes().splitlines()) > 1:
                raise
            return RunStatus(
                name, "running" if is_locked(run_dir) else "failed" if failure else "stopped", reason=failure
            )
        state = (
            "finished"
            if run.finished
            else "running"
            if is_locked(run_dir)
            else "failed"
            if failure
            else "stopped"
        )
    except (ToolError, OSError) as error:
        return RunStatus(name, "unreadable", reason=str(error))
    returns = run.metrics["return_mean"][~np.isnan(run.metrics["return_mean"])]
    warnings = f"Warning: {summarize_warnings(run.warnings)}" if run.warnings else ""
    return RunStatus(
        name,
        state,
        f"{run.length:,} / {config['args']['total_timesteps']:,}",
        f"{returns[-1]:,.6g}" if len(returns) else "-",
        estimate_remaining_seconds(run) if state in ("running", "stopped") else math.nan,
        " ".join(filter(None, [failure, describe_saturation(run), warnings])),
    )


def describe_saturation(run: RunRecord) -> str:
    saturation = run.metrics["action_saturation"][-1]
    if not saturation >= SATURATION_THRESHOLD:
        return ""
    return f"action_saturation is {saturation:.2f}: the actor's tanh is saturated, so its gradient vanishes."


def is_locked(run_dir: Path) -> bool:
    """Test the run's lock. A script that starts meanwhile waits for it, so this cannot make one fail."""
    if not (run_dir / ".lock").exists():
        return False
    with (run_dir / ".lock").open("rb") as file:  # filelock would need the right to write
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # It is held, or the file system has no flock, and then the file itself is the lock.
            return True
    return False


def estimate_remaining_seconds(run: RunRecord) -> float:
    """Extrapolate the speed of the last evaluations after the warm-up, which has no updates."""
    learning = run.steps >= run.config["args"].get("learning_starts", 0)
    steps = run.steps[learning][-ETA_WINDOW_SIZE:]
    seconds = run.metrics["seconds"][learning][-ETA_WINDOW_SIZE:]
    if len(steps) < 2:
        return math.nan
    return (
        (run.config["args"]["total_timesteps"] - run.length)
        * (seconds[-1] - seconds[0])
        / (steps[-1] - steps[0])
    )


def find_startup_failures(runs_dir: Path) -> list[RunStatus]:
    """Return the runs of benchmark.sh that failed before they created a directory, and left only a log."""
    lines = []
    for log in sorted((runs_dir / "logs").rglob("*.log")):
        name = log.relative_to(runs_dir / "logs").with_suffix("")
        if not (runs_dir / name / "config.json").exists():
            text = log.read_text(encoding="utf-8", errors="replace").splitlines()
            if errors := [line for line in text if line.startswith(("error:", "Traceback"))]:
                lines.append(
                    RunStatus(str(name), "failed", reason=f"{errors[-1].removeprefix('error: ')} See {log}")
                )
    return lines


def format_duration(seconds: float) -> str:
    if math.isnan(seconds):
        return "-"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours}h {minutes:02}m"
