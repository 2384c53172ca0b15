"""The migrate command: convert runs to the current format and script, so that they can be resumed."""

import ast
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
import tyro

from rud_tools import ToolError
from rud_tools.runs import provenance, releases, scripts
from rud_tools.runs.conversion import convert_run
from rud_tools.runs.files import load_tensors, write_atomic
from rud_tools.runs.reader import FORMAT_VERSION, find_run_dirs, read_config

BF16_CHANGE_MESSAGE = "--bf16 took its new meaning: from there on, products round only on a GPU or with AMX."

BEHAVIOR_CHANGE_ERROR = (
    "the environment's behavior has changed, so the script will not resume it. Start a new run with "
    "--init-from, or pass --allow-env-change to the script to resume with the old transitions."
)


class ForkedRunError(ToolError):
    """Another script's run, which that script still resumes."""


def migrate_runs(dirs: tyro.conf.Positional[list[Path]], script: Path | None = None) -> None:
    """Convert runs of the released scripts to the current format, so that they can be resumed or extended.

    Args:
        dirs: directories that hold runs, at any depth
        script: confirm that this file (it is executed) and the current environment may resume its own runs
    """
    problems: list[str] = []
    run_dirs = list(find_run_dirs(dirs, problems))
    forks = 0
    if not run_dirs:
        raise ToolError(f"there is no run (config.json or eval.csv) in {', '.join(map(str, dirs))}.")
    for run_dir in run_dirs:
        try:
            print(
                f"{run_dir}: {migrate_run(run_dir, script, is_explicit_target=dirs == run_dirs == [run_dir])}"
            )
        except ForkedRunError as error:
            print(f"{run_dir}: {error}")
            forks += 1
        except (ToolError, OSError) as error:
            problems.append(f"{run_dir}: {error}")
    if problems:
        print(*problems, sep="\n", file=sys.stderr)
    if problems or forks == len(run_dirs):
        raise ToolError("the runs named above were not migrated.")


def migrate_run(run_dir: Path, script_path: Path | None = None, is_explicit_target: bool = False) -> str:
    """Migrate one run, and return a description of the outcome."""
    if not (run_dir / "checkpoint.pt").exists():
        return "has no checkpoint to resume from, and stays as it is"
    config = read_config(run_dir)
    if config.get("stacked_seeds"):
        return (
            f"is part of a stack, and needs no migration. Resume it with: python -m rud_tools resume {run_dir}"
        )
    if script_path and not is_explicit_target and not matches_script(script_path, run_dir, config):
        raise ForkedRunError(
            f"is not a run of {script_path.name}, and stays as it is. To hand it over, name it alone."
        )
    path = script_path or get_released_script(run_dir, config)
    declared = scripts.extract_constants(ast.parse(scripts.read_source(path)).body)
    if (declared.get("FORMAT_VERSION"), declared.get("ALGORITHM")) != (FORMAT_VERSION, config["algorithm"]):
        raise ToolError(
            f"{path} must be the current {config['algorithm']}_continuous.py, with any edits of yours."
        )
    try:
        with filelock.FileLock(run_dir / ".lock", timeout=1), scripts.temporary_import(path) as script:
            return migrate_locked(run_dir.absolute(), script, script_path)
    except filelock.Timeout as error:
        raise ToolError("another process is using it. Stop that first.") from error


def migrate_if_outdated(run_dir: Path, script_path: Path) -> str:
    """Migrate a run of an earlier release if the current release at `script_path` is to resume it."""
    if not (run_dir / "checkpoint.pt").exists():
        return ""
    config = read_config(run_dir)
    if provenance.get_run_code_id(run_dir, config) != provenance.RELEASED:
        return ""
    algorithm_hash = scripts.hash_algorithm(scripts.read_source(script_path))
    if algorithm_hash != scripts.hash_algorithm(
        scripts.read_source(scripts.get_script_path(config["algorithm"]))
    ):
        return ""
    script_copy = run_dir / "script.py"
    has_same_algorithm = (
        script_copy.exists() and scripts.hash_algorithm(scripts.read_source(script_copy)) == algorithm_hash
    )
    return "" if config["format"] == FORMAT_VERSION and has_same_algorithm else migrate_run(run_dir)


def is_released_run(run_dir: Path, config: dict[str, Any]) -> bool:
    """Return False for a fork's run. Format 1 recorded no code, so there only the flags identify a fork."""
    algorithm = config["algorithm"]
    if (
        algorithm not in releases.RELEASE_HASHES
        or provenance.get_run_code_id(run_dir, config) != provenance.RELEASED
    ):
        return False
    flags = {"exp_name", "threads", *scripts.extract_default_args(scripts.get_script_path(algorithm))}
    has_released_name = config["args"].get("exp_name") == scripts.get_script_path(algorithm).stem
    return config["format"] > 1 or (has_released_name and config["args"].keys() <= flags)


def matches_script(path: Path, run_dir: Path, config: dict[str, Any]) -> bool:
    """Match a run to a script by its code id or, since a fork may have been edited, by its file name."""
    name = (
        scripts.parse_script_name(config["args"]["exp_name"])
        if config["format"] == 1
        else provenance.get_script_name(config)
    )
    code_id = (
        provenance.get_run_code_id(run_dir, config)
        if config["format"] > 1 or is_released_run(run_dir, config)
        else "unknown"
    )
    if provenance.matches_code_id(scripts.read_source(path), config["algorithm"], code_id):
        return True
    return name == scripts.parse_script_name(path.name) and not (
        code_id == provenance.RELEASED and name in releases.RELEASE_HASHES
    )


def get_released_script(run_dir: Path, config: dict[str, Any]) -> Path:
    if not is_released_run(run_dir, config):
        raise ForkedRunError(
            "is a fork's, by its code, flags or name, and stays as it is. The script that made it resumes "
            "it. To hand it to another, name it alone with --script FILE."
        )
    path = scripts.get_script_path(config["algorithm"])
    if provenance.compute_code_id(config["algorithm"], scripts.read_source(path)) != provenance.RELEASED:
        raise ToolError(f"{path} has been edited. Undo that, or confirm the edit with --script.")
    return path


def migrate_locked(run_dir: Path, script: ModuleType, script_path: Path | None) -> str:
    old = load_tensors(run_dir / "checkpoint.pt")
    if old["format"] > FORMAT_VERSION:
        raise ToolError(f"its checkpoint has the newer format {old['format']}.")
    # read_config would sort the keys of env_kwargs, whose order may matter to an environment.
    old_config = json.loads((run_dir / "config.json").read_bytes())
    script_copy = run_dir / "script.py"
    old_source = script_copy.read_text(encoding="utf-8-sig", errors="replace") if script_copy.exists() else ""
    has_current_source = {old_source, old.get("source_code")} == {script.SCRIPT_SOURCE}
    is_current = has_current_source and old_config.get("script_hash") == scripts.hash_text(script.SCRIPT_SOURCE)
    if is_current and not script_path:
        return "is up to date"

    try:
        config, state, has_behavior_changed = convert_run(script, run_dir, old_config, old, bool(script_path))
    except Exception as error:  # The environment's own code has run, and may raise anything.
        reason = " ".join(str(error).split()) or repr(error)
        raise ToolError(f"it is unchanged, because the current script cannot resume it: {reason}") from error
    if has_behavior_changed and is_current and not old["overrides"]:
        raise ToolError(BEHAVIOR_CHANGE_ERROR)

    messages = [f"`migrate --script {script_path.name}` confirmed an edit of the code."] if script_path else []
    if old["format"] < 4 and config["args"].get("bf16"):
        messages.append(BF16_CHANGE_MESSAGE)
    messages = [f"at step {state['step']:,}, {message}" for message in messages]
    state["warnings"] = list(dict.fromkeys([*state["warnings"], *(f"{message}\n" for message in messages)]))

    # The run directory is valid after each of these writes, and a second migration does the rest.
    files: dict[str, Any] = {"warnings.txt": "".join(state["warnings"])} if messages else {}
    if script_path and old_source not in ("", script.SCRIPT_SOURCE):
        files[f"script-{scripts.hash_text(old_source)[:12]}.py"] = old_source
    if state["evaluator"]["best_policy"] and not (run_dir / "best.pt").exists():
        files["best.pt"] = state["evaluator"]["best_policy"]
    files["checkpoint.pt"] = state | config | {"args": config["args"] | old["args"]}
    files["config.json"] = json.dumps(config, indent=2) + "\n"
    files["script.py"] = script.SCRIPT_SOURCE
    for name, contents in files.items():
        write_atomic(run_dir / name, contents)
    if has_behavior_changed:
        raise ToolError(f"it now has the current script and format, but {BEHAVIOR_CHANGE_ERROR}")
    return "; ".join([f"migrated at step {state['step']:,}", *messages])
