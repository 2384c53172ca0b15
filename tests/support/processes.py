"""Running and watching subprocesses."""

import os
import subprocess
import sys
import time

from project import ROOT

SUBPROCESS_ENV = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests" / "support"), str(ROOT)])}


def run_command(argv, **options):
    options = {"env": SUBPROCESS_ENV, "capture_output": True, "text": True, "timeout": 300} | options
    return subprocess.run([str(word) for word in argv], check=False, **options)


def run_tool(*argv, **options):
    return run_command([sys.executable, "-m", "rud_tools", *argv], **options)


def wait_until_next_second():
    """TensorBoard reads event files in the order of their names, which begin with the time in seconds."""
    time.sleep(1 - time.time() % 1)


def is_process_alive(pid):
    return run_command(["ps", "-o", "stat=", "-p", pid]).stdout.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
