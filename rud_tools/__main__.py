"""The command line: python -m rud_tools COMMAND."""

import importlib
import io
import os
import signal
import sys
from typing import cast

import tyro

from rud_tools import ToolError

# For each command: its module, its function, and its description.
COMMANDS = {
    "report": ("report.report", "generate_report", "write figures, tables and report.md from run directories"),
    "status": ("runs.status", "print_status", "show the state of each run"),
    "resume": ("runs.resume", "resume_run", "resume or extend a run with its recorded flags"),
    "multiseed": ("multiseed.command", "run_multiseed", "train several seeds in one process"),
    "migrate": (
        "runs.migrate",
        "migrate_runs",
        "convert runs of earlier releases, so that they can be resumed",
    ),
    "check": ("check", "check_environment", "check that an environment can be trained on"),
    "export": ("policy.export", "export_policy", "export a trained policy to ONNX"),
    "theory": ("theory.theory", "verify_theorems", "compute and simulate the paper's three theorems"),
    "enjoy": ("policy.enjoy", "evaluate_saved_policy", "evaluate a trained policy, or record a video"),
    "speed": ("speed.speed", "benchmark_throughput", "time training beside Stable-Baselines3 and SBX"),
}
COMMANDS_RUNNING_USER_CODE = ("enjoy", "export", "resume", "multiseed")
COMMANDS_WITH_SCRIPT_FLAGS = ("resume", "multiseed")  # These parse their own arguments.
USAGE = "usage: rud-tools COMMAND [--help]\n" + "".join(
    f"\n  {name:11}{description}" for name, (*_, description) in COMMANDS.items()
)


def main() -> None:
    for signum in (signal.SIGINT, signal.SIGTERM):  # An exit unwinds, and so closes any simulator.
        signal.signal(signum, lambda signum, _: sys.exit(128 + signum))
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # for names that are not UTF-8
    sys.path.append(os.getcwd())  # `rud-tools` then finds my_envs.py here, as `python -m rud_tools` does.
    name, *flags = sys.argv[1:] or [""]
    if name in ("-h", "--help"):
        print(USAGE)
        return
    if name not in COMMANDS:
        sys.exit(USAGE)
    module_name, function_name, _ = COMMANDS[name]
    try:
        # Only the chosen command is imported: the benchmark, for one, needs no pandas.
        command = getattr(importlib.import_module(f"rud_tools.{module_name}"), function_name)
    except ModuleNotFoundError as error:
        extra = "export" if name == "export" else "tools"
        sys.exit(f"error: {name} needs {error.name}. In the checkout, run: pip install '.[{extra}]'")
    try:
        if name in COMMANDS_WITH_SCRIPT_FLAGS:
            command(flags)
        else:
            tyro.cli(command, prog=f"rud-tools {name}", args=flags)
    except ToolError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if name in COMMANDS_RUNNING_USER_CODE and not error.filename:
            raise  # It may be the environment's, whose author needs the traceback.
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
