"""Detecting run directories that hold another run than their job's, which the sweep must not touch."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from rud_tools import ToolError
from rud_tools.multiseed import STACK_CHECKPOINT_NAME
from rud_tools.runs import formats, provenance, scripts
from rud_tools.runs.reader import read_config, read_evaluations
from rud_tools.sweep.plan import Job


def read_last_step(run_dir: Path) -> int:
    try:
        return int(read_evaluations(run_dir, [])[0][-1])
    except ToolError:
        return 0


class ConflictChecker:
    """Compares jobs with their directories."""

    def __init__(self) -> None:
        self.env_hashes: dict[tuple[Path, str, str, int], str | None] = {}

    def find_conflict(self, job: Job) -> str:
        """Return the reason why the directory's run is not this job's, or "" if it is."""
        if not has_results(job.run_dir):
            return ""
        try:
            config = read_config(job.run_dir)
        except ToolError as error:
            return str(error)
        is_same_algorithm = config["algorithm"] == job.script.ALGORITHM
        code_id = provenance.get_run_code_id(job.run_dir, config)
        if not (
            is_same_algorithm
            and provenance.matches_code_id(scripts.read_source(job.path), config["algorithm"], code_id)
        ):
            return f"was made by other code than {job.path.name} has now"
        if changes := diff_job_args(job, config):
            return f"was made with {', '.join(changes)}"
        recorded = config.get("environment")
        is_allowed = (
            vars(job.args).get("allow_env_change") and read_last_step(job.run_dir) < job.args.total_timesteps
        )
        if recorded and not is_allowed and self.get_env_hash(job, config) not in (None, recorded):
            return "was made by other code than the environment has now"
        return ""

    def get_env_hash(self, job: Job, config: dict[str, Any]) -> str | None:
        """Hash the environment in the run's format, or return None if it cannot be created."""
        key = (job.path, job.args.env_id, job.args.env_kwargs, config["format"])
        if key not in self.env_hashes:
            self.env_hashes[key] = None
            with (
                contextlib.suppress(Exception),
                contextlib.chdir("."),
                warnings.catch_warnings(action="ignore"),
                job.script.make_env(job.args) as env,
            ):
                self.env_hashes[key] = formats.hash_env(env, job.args.env_id, config["format"])
        return self.env_hashes[key]


def diff_job_args(job: Job, config: dict[str, Any]) -> list[str]:
    """Describe the flags that differ. A flag that the run did not record counts as having its default."""
    args = scripts.to_json_value(vars(job.args))
    saved_args = (
        scripts.to_json_value({name: getattr(job.script.Args, name, None) for name in args}) | config["args"]
    )
    ignored_names = {*scripts.get_mutable_args(job.script), *scripts.import_main_script().UNRECORDED_ARGS}
    return scripts.import_main_script().diff_args(saved_args, args, ignored_names)


def has_results(run_dir: Path) -> bool:
    return any((run_dir / name).exists() for name in ("eval.csv", "checkpoint.pt", STACK_CHECKPOINT_NAME))
