"""The multiseed command: train several seeds of a released script in one process."""

import argparse
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rud_tools import ToolError
from rud_tools.multiseed import STACKABLE_SCRIPTS
from rud_tools.multiseed.stack import train_stack
from rud_tools.runs import provenance, scripts
from rud_tools.sweep import flags, plan


def run_multiseed(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rud-tools multiseed",
        usage="%(prog)s SCRIPT --seeds N [N ...] --runs-dir DIR [--run-name NAME] [-- flags of the script]",
        description="Train several seeds in one process, with their networks stacked into batched matmuls.",
        allow_abbrev=False,
    )
    parser.add_argument("script", help=f"one of {', '.join(STACKABLE_SCRIPTS)}")
    parser.add_argument("--seeds", type=int, nargs="+", required=True, help="the seeds of the stack")
    parser.add_argument("--runs-dir", type=Path, required=True, help="the parent of the run directories")
    parser.add_argument("--run-name", help="name them RUN_NAME__seedN (default: as benchmark.sh does)")
    separator_index = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:separator_index])
    script_argv = argv[separator_index + 1 :]

    if min(options.seeds) < 0 or len(set(options.seeds)) < len(options.seeds):
        raise ToolError(f"--seeds must be distinct and not negative, got {options.seeds}.")
    for name in {"seed", "run-dir"} & set(flags.get_flag_names(script_argv)):
        raise ToolError(f"--{name} is set for each seed: use --seeds and --runs-dir.")
    script = load_stackable_script(options.script)
    args = flags.parse_args(script, script_argv)
    run_name = options.run_name or plan.format_run_name(options.script, script, args, {})
    run_stack(script, args, {seed: options.runs_dir / f"{run_name}__seed{seed}" for seed in options.seeds})


def load_stackable_script(name: str) -> ModuleType:
    reason = provenance.explain_unstackable(name)
    if reason:
        raise ToolError(f"cannot stack {name}: {reason}.")
    return scripts.load_module(scripts.get_script_path(name))


def run_stack(script: ModuleType, args: Any, run_dirs: dict[int, Path]) -> None:
    """Configure the process as the script's main() does, and train."""
    if args.track:
        raise ToolError("multiseed does not support --track. Train tracked seeds with the script itself.")
    torch.set_flush_denormal(True)
    if not args.cuda:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with scripts.reraise_as_tool_error():
        script.validate_args(args)
        train_stack(script, args, run_dirs)
