"""Converting benchmark.sh's lines to jobs, each with its run directory and its command."""

import dataclasses
import functools
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rud_tools import ToolError
from rud_tools.report import paper
from rud_tools.runs import scripts
from rud_tools.sweep import flags, grid


@dataclasses.dataclass(eq=False)
class Job:
    name: str
    runs_dir: Path
    script: ModuleType
    args: Any
    command: list[str]
    start_step: int = 0  # steps, before this sweep
    # If this job is a stack, these are the sweep's runs in it.
    members: list["Job"] = dataclasses.field(default_factory=list)

    @property
    def runs(self) -> list["Job"]:
        return self.members or [self]

    @property
    def run_name(self) -> str:
        """The name that the seeds of one setting share."""
        return self.name.removesuffix(f"__seed{self.args.seed}")

    @property
    def title(self) -> str:
        other_seeds = ", ".join(str(job.args.seed) for job in self.runs[1:])
        return f"{self.name}, stacked with {other_seeds}" if other_seeds else self.name

    @property
    def run_dir(self) -> Path:
        return self.runs_dir / self.name

    @property
    def log(self) -> Path:
        return self.runs_dir / "logs" / f"{self.name}.log"

    @property
    def path(self) -> Path:
        return Path(self.command[1])

    @property
    def cores(self) -> int:
        return vars(self.args).get("num_envs", 1)


def build_tool_command(name: str) -> list[str]:
    # benchmark.sh sets it to the checkout, followed by the user's value.
    python_path = os.getenv("PYTHONPATH", scripts.SCRIPTS_DIR)
    return ["env", f"PYTHONPATH={python_path}", sys.executable, "-P", "-m", "rud_tools", name]


def build_jobs(
    lines: list[str], grid_text: str, argv: list[str], runs_dir: Path, subdirectory: str = ""
) -> list[Job]:
    """Each line is `NAME --env-id ID --seed N --total-timesteps T --fixed-frames F`, and any other flags."""
    grid_points = grid.expand_grid(grid_text)
    flags.check_not_reserved(argv, grid_points[0])
    parse = functools.cache(lambda script, own: flags.parse_args(script, list(own)))
    selected = {
        name: scripts.load_module(scripts.get_script_path(name)) for name in {line.split()[0] for line in lines}
    }
    fork_flags = {flag for script in selected.values() for flag in flags.get_added_flags(script)}
    jobs: dict[str, Job] = {}
    seen = set()
    for line in lines:
        name, _, env_id, _, seed, _, length, _, frames, *suite_argv = line.split()
        script = selected[name]
        missing = fork_flags - flags.get_script_flags(selected[name])
        own = {"env_id": env_id, "seed": int(seed), "total_timesteps": int(length)}
        if hasattr(script.Args, "fixed_frames"):
            own["fixed_frames"] = int(frames)
        # A script runs once, whatever value a flag has that only a fork beside it knows.
        found: dict[str, grid.GridPoint] = {}
        for grid_point in (
            {flag: full_point[flag] for flag in full_point if flag not in missing} for full_point in grid_points
        ):
            try:
                hyperparameters = (
                    "--threads",
                    "1",
                    *suite_argv,
                    *flags.grid_point_to_argv(script, grid_point),
                    *argv,
                )
                args = dataclasses.replace(parse(script, hyperparameters), **own)
                if vars(args).get("num_envs", 1) > vars(args).get("fixed_frames", sys.maxsize):
                    raise ToolError(f"--num-envs {args.num_envs} is above F, which is {frames}.")
            except ToolError as error:
                raise ToolError(f"{name}_continuous.py cannot run: {error}") from error
            if found.setdefault(repr(args), grid_point) != grid_point:
                raise ToolError(
                    f"GRID repeats a value: {found[repr(args)]} is {grid_point}. {grid.SYNTAX_HINT}"
                )
            if (name, repr(args)) in seen:  # Suites share runs.
                continue
            seen.add((name, repr(args)))

            run_dir = str(
                Path(subdirectory, f"{format_run_name(name, script, args, grid_point)}__seed{args.seed}")
            )
            if run_dir in jobs:
                raise ToolError(
                    f"{jobs[run_dir].args.env_id} and {env_id} would share {run_dir}. Run them apart."
                )
            command = [sys.executable, str(scripts.get_script_path(name))]
            command += [
                argument for flag in own for argument in (f"--{flag.replace('_', '-')}", str(own[flag]))
            ]
            command += [*hyperparameters[:2], "--run-dir", str(runs_dir / run_dir), *hyperparameters[2:]]
            jobs[run_dir] = Job(run_dir, runs_dir, script, args, command)
    return list(jobs.values())


def format_run_name(name: str, script: ModuleType, args: Any, grid_point: grid.GridPoint) -> str:
    parts = [re.sub("[:/]", "-", args.env_id), name]
    if script.ALGORITHM not in paper.ALGORITHMS_WITHOUT_BLOCKS or "fixed_frames" in vars(args):
        parts.append(f"F{vars(args).get('fixed_frames', 1)}")
    # If a run cannot be extended, another length is another run.
    if "total_timesteps" not in scripts.get_mutable_args(script):
        parts.append(f"T{args.total_timesteps}")
    return "__".join(parts) + grid.format_name_suffix(grid_point)
