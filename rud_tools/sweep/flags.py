"""Parsing a script's flags as the script does, so that a bad one is rejected before anything runs."""

import contextlib
import io
import re
import typing
from types import ModuleType
from typing import Any

import torch
import tyro

from rud_tools import ToolError
from rud_tools.runs import scripts
from rud_tools.sweep.grid import GridPoint

RESERVED_FLAGS = {"env-id": "ENVS", "seed": "SEEDS", "fixed-frames": "FRAMES", "total-timesteps": "STEPS"}
RESERVED_FLAGS |= {"run-dir": "RUNS_DIR"}


def get_flag_names(argv: list[str]) -> list[str]:
    return [argument[2:].partition("=")[0].replace("_", "-") for argument in argv if argument.startswith("--")]


def check_not_reserved(argv: list[str], grid_point: GridPoint) -> None:
    given = get_flag_names(argv)
    for name in [*given, *grid_point]:
        if name in RESERVED_FLAGS:
            raise ToolError(f"--{name} is set for each run: use {RESERVED_FLAGS[name]}.")
    for name in grid_point:
        if name in given or f"no-{name}" in given:
            raise ToolError(f"--{name} is both in GRID and after --. Keep one.")


def get_script_flags(script: ModuleType) -> set[str]:
    return {name.replace("_", "-") for name in typing.get_type_hints(script.Args)}


def get_added_flags(fork: ModuleType) -> set[str]:
    """Return the flags of a fork that its parent lacks."""
    parent = scripts.get_script_path(fork.ALGORITHM)
    return get_script_flags(fork) - (
        get_script_flags(scripts.load_module(parent)) if parent.is_file() else set()
    )


def grid_point_to_argv(script: ModuleType, grid_point: GridPoint) -> list[str]:
    """Convert a grid point to arguments. A sequence's value is split, and a boolean is true or false."""
    hints = typing.get_type_hints(script.Args)
    argv = []
    for name, value in grid_point.items():
        hint = hints.get(name.replace("-", "_"))
        if hint is None:
            raise ToolError(f"it has no flag --{name}, which GRID names.")
        if hint is bool and value.lower() in ("true", "false"):
            argv.append(f"--{name}" if value.lower() == "true" else f"--no-{name}")
        elif any(typing.get_origin(kind) in (tuple, list) for kind in (hint, *typing.get_args(hint))):
            argv += [f"--{name}", *value.split()]
        else:
            argv += [f"--{name}", value]
    return argv


def parse_args(script: ModuleType, argv: list[str]) -> Any:
    """Parse and validate `argv` as the script would, and return its Args."""
    parser_output = io.StringIO()
    try:
        with contextlib.redirect_stderr(parser_output), contextlib.redirect_stdout(parser_output):
            args = tyro.cli(script.Args, args=argv, prog="the script")
    except SystemExit as error:
        # Remove ANSI colors and borders.
        text = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]|-{3,}", " ", parser_output.getvalue())
        raise ToolError(" ".join(re.split("For full helptext|Argument helptext", text)[0].split())) from error
    with scripts.reraise_as_tool_error():
        scripts.import_main_script().parse_env_kwargs(args.env_kwargs)
        scripts.import_main_script().validate_args(args)
        try:
            script.Agent(args, 8, 2, torch.device("cpu"))
        except script.RunError:
            raise
        except Exception:  # A fork's agent may need the sizes of its own environment.
            pass
    return args
