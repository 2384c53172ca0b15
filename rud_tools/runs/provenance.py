"""Identifying the code that made a run, and finding a script with that code. No script is executed here."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from rud_tools import ToolError
from rud_tools.multiseed import STACKABLE_SCRIPTS
from rud_tools.runs import releases, scripts
from rud_tools.runs.reader import FORMAT_VERSION

RELEASED = "released"  # All our own releases of a script count as one code.


def resolve_code_id(algorithm: str, fingerprint: str) -> str:
    return RELEASED if fingerprint in releases.RELEASE_HASHES.get(algorithm, []) else fingerprint


def compute_code_id(algorithm: str, source: str) -> str:
    return resolve_code_id(algorithm, scripts.hash_algorithm(source))


def matches_code_id(source: str, algorithm: str, code: str) -> bool:
    """Return True if `source` has `code`. A run without its script.py has only the hash that it recorded."""
    recorded = (scripts.hash_algorithm(source, with_flags=False), scripts.hash_text(source)[:12])
    return code == compute_code_id(algorithm, source) or code in recorded


def get_script_name(config: dict[str, Any]) -> str:
    if config["format"] == 1:
        return config["algorithm"]
    return scripts.parse_script_name(
        config["code"][-1]["script"] if config["format"] == 2 else config["script"]
    )


def read_candidate_sources(run_dir: Path, config: dict[str, Any]) -> list[str]:
    """Return the sources that may be the run's script: its own copy, and the installed script of its name."""
    sources = []
    for path in (run_dir / "script.py", scripts.get_script_path(get_script_name(config))):
        try:
            sources.append(scripts.read_source(path))
        except ToolError:
            continue
    return sources


def get_run_code_id(run_dir: Path, config: dict[str, Any], up_to: float = math.inf) -> str:
    """Return the id of the code that trained a run. In format 2, several could do so in turn, until `up_to`."""
    algorithm = config["algorithm"]
    if config["format"] == 1:
        return RELEASED  # It recorded no code.
    if config.get("overrides"):  # Parts of the script were replaced at run time, which makes a fork.
        script_code = get_run_code_id(run_dir, config | {"overrides": {}})
        return scripts.hash_text(json.dumps([script_code, config["overrides"]], sort_keys=True))[:12]
    if config["format"] >= 3:
        for source in read_candidate_sources(run_dir, config):
            if scripts.hash_text(source) == config["script_hash"]:
                return compute_code_id(algorithm, source)
        return resolve_code_id(algorithm, config["script_hash"][:12])

    first, *later = config["code"]
    recorded = [entry["fingerprint"] for entry in [first, *(entry for entry in later if entry["step"] < up_to)]]
    codes = [resolve_code_id(algorithm, fingerprint) for fingerprint in recorded]
    for source in read_candidate_sources(run_dir, config)[:1] if (run_dir / "script.py").exists() else []:
        if scripts.hash_algorithm(source, with_flags=False) == recorded[-1]:
            codes[-1] = compute_code_id(algorithm, source)
    return " then ".join(code for code, _ in itertools.groupby(codes))


def explain_unstackable(name: str) -> str:
    """Return why multiseed cannot train the script `name`, or "" if it can."""
    if name not in STACKABLE_SCRIPTS:
        return f"only {', '.join(STACKABLE_SCRIPTS)} can be stacked"
    source = scripts.read_source(scripts.get_script_path(name))
    if compute_code_id(name, source) != RELEASED or f"\nFORMAT_VERSION = {FORMAT_VERSION}" not in source:
        return f"{name}_continuous.py is not the released script, and an edit could mix the seeds of a stack"
    return ""


def find_run_script(
    run_dir: Path, config: dict[str, Any], script_path: Path | None, step: float = math.inf
) -> Path:
    """Return the script that trained the run up to `step`: `chosen`, or else one installed beside rud_tools."""
    if config.get("overrides"):
        raise ToolError(
            f"{run_dir} was trained with {', '.join(config['overrides'])} replaced at run time, so no "
            "script has its code. Load policy.pt into your own actor, or move the changes into a copy of "
            f"the script and run: python -m rud_tools migrate {run_dir} --script FILE"
        )
    algorithm = config["algorithm"]
    code = get_run_code_id(run_dir, config, step).split(" then ")[-1]

    def matches_run(path: Path) -> bool:
        return path.is_file() and matches_code_id(scripts.read_source(path), algorithm, code)

    if script_path:
        # Format 1 recorded no code, so the given script cannot be verified.
        if not matches_code_id(scripts.read_source(script_path), algorithm, code) and config["format"] > 1:
            raise ToolError(f"{script_path} is not the code that this policy needs, which is {code}.")
        return script_path
    installed = scripts.get_script_path(algorithm if code == RELEASED else get_script_name(config))
    if not matches_run(installed):
        copy = run_dir / "script.py"
        raise ToolError(
            f"{run_dir} was made by {get_script_name(config)} (code {code}), which is not installed."
            f"\nName the file with that code, to be executed: --script {copy if matches_run(copy) else 'FILE'}"
        )
    return installed
