"""The resume command: resume or extend a run with its recorded flags."""

import argparse
import dataclasses
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import tyro

from rud_tools import ToolError
from rud_tools.multiseed.command import load_stackable_script, run_stack
from rud_tools.runs import provenance, scripts
from rud_tools.runs.migrate import migrate_if_outdated
from rud_tools.runs.reader import read_config


def resume_run(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rud-tools resume",
        usage="%(prog)s RUN_DIR [--script FILE] [flags of the script, such as --total-timesteps]",
        description="Resume or extend a run with its recorded flags, and any given ones that may change.",
        allow_abbrev=False,
    )
    parser.add_argument("run_dir", type=Path, help="a run directory; for a stack, that of any of its seeds")
    parser.add_argument("--script", type=Path, help="the file with the run's code; it is executed")
    options, script_argv = parser.parse_known_args(argv)
    run_dir = options.run_dir.resolve()
    config = read_config(run_dir)

    if config.get("stacked_seeds"):
        script = load_stackable_script(config["algorithm"])
        with scripts.reraise_as_tool_error():
            run_stack(script, parse_args(script, run_dir, script_argv), find_stack_dirs(run_dir, config))
        return

    script_path = provenance.find_run_script(run_dir, config, options.script)
    with scripts.temporary_import(script_path) as script, scripts.reraise_as_tool_error():
        args = parse_args(script, run_dir, script_argv)
        if message := migrate_if_outdated(run_dir, script_path):
            print(f"{run_dir}: {message}", flush=True)
        torch.set_flush_denormal(True)  # as the script's main() does
        if not args.cuda:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        script.train(args)


def parse_args(script: ModuleType, run_dir: Path, script_argv: list[str]) -> Any:
    """Return the recorded Args, with the flags in `script_argv` applied."""
    recorded_args = scripts.read_args(script, run_dir)
    args = tyro.cli(script.Args, default=recorded_args, args=script_argv, prog="rud-tools resume RUN_DIR")
    scripts.import_main_script().parse_env_kwargs(args.env_kwargs)
    mutable_names = {*scripts.get_mutable_args(script), "allow_env_change"}
    changes = scripts.import_main_script().diff_args(vars(recorded_args), vars(args), mutable_names)
    if changes:
        raise ToolError(f"{run_dir} was made with {', '.join(changes)}. That cannot change when it resumes.")
    return dataclasses.replace(args, run_dir=str(run_dir))


def find_stack_dirs(run_dir: Path, config: dict[str, Any]) -> dict[int, Path]:
    suffix = f"__seed{config['args']['seed']}"
    if not run_dir.name.endswith(suffix):
        raise ToolError(f"{run_dir} is part of a stack, so its name must end in {suffix}.")
    run_name = run_dir.name.removesuffix(suffix)
    return {seed: run_dir.with_name(f"{run_name}__seed{seed}") for seed in config["stacked_seeds"]}
