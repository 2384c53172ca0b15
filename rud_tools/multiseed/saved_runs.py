"""What the run directories of a stack already hold: nothing, this stack, or runs that it must not overwrite."""

import shlex
from pathlib import Path
from types import ModuleType
from typing import Any

from rud_tools import ToolError
from rud_tools.multiseed import STACK_CHECKPOINT_NAME
from rud_tools.multiseed.seed_run import SeedRun
from rud_tools.runs.reader import read_config

RESULT_NAMES = ("eval.csv", "policy.pt", "best.pt", "checkpoint.pt", STACK_CHECKPOINT_NAME)


def load_saved_stack(script: ModuleType, runs: list[SeedRun]) -> dict[str, Any]:
    """Return the stack's checkpoint, or only its "runs" if it is complete and has none, or {} if it is new."""
    for run in runs:
        check_membership(run.run_dir, run.config["stacked_seeds"])
    checkpoint_path = runs[0].run_dir / STACK_CHECKPOINT_NAME
    if checkpoint_path.exists():
        saved = script.load_state(checkpoint_path)
        if saved["format"] != script.FORMAT_VERSION:
            raise ToolError(f"{checkpoint_path} has format {saved['format']}, not {script.FORMAT_VERSION}.")
    else:
        with script.reraise_as_run_error(f"cannot resume without {checkpoint_path}."):
            saved = {"runs": [script.load_completed_run(run.run_dir, run.args.total_timesteps) for run in runs]}
        if not any(saved["runs"]):
            return {}
        if not all(saved["runs"]):
            raise ToolError(f"only some seeds have results, and {checkpoint_path} does not exist.")

    for run, state in zip(runs, saved["runs"], strict=False):
        script.check_resume_compatible(run.run_dir, state, run.config)
    return saved


def check_membership(run_dir: Path, seeds: list[int]) -> None:
    """Raise ToolError if `run_dir` has results that are not from the stack of `seeds`."""
    if not any((run_dir / name).exists() for name in RESULT_NAMES):
        return
    recorded_seeds = read_config(run_dir).get("stacked_seeds")
    if recorded_seeds != seeds:
        origin = f"in a stack of the seeds {recorded_seeds}" if recorded_seeds else "as a single run"
        raise ToolError(
            f"{run_dir} was trained {origin}, not with --seeds {' '.join(map(str, seeds))}. Choose another "
            f"--runs-dir, or resume it with: python -m rud_tools resume {shlex.quote(str(run_dir))}"
        )
