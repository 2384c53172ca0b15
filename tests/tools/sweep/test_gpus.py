"""Sharing GPUs. Fakes take the place of MPS's control program, of the probe's PyTorch, and of a script."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import SUBPROCESS_ENV, wait_until

from rud_tools.sweep import gpus

CONTROL = """#!/bin/sh
pipe=${CUDA_MPS_PIPE_DIRECTORY:-$HERE/default}/control
[ "$1" ] || read -r command
echo "$1$command" >>"$HERE/events"
[ "$FAULT$command" != "stuckquit" ] || sleep 60
if [ "$1" = -d ]; then [ "$FAULT" != "no start" ] && touch "$pipe"
elif [ "$command" = quit ]; then rm "$pipe"
else [ -e "$pipe" ]; fi
"""
TORCH = """
import os, time, types
def ones(_, device):
    is_shared = os.path.exists(os.getenv("CUDA_MPS_PIPE_DIRECTORY", "default") + "/control")
    time.sleep(60 * (is_shared and os.environ["FAULT"] == "hang"))
    if os.environ["FAULT"] == "old GPU" or (is_shared and os.environ["FAULT"] == "error"):
        raise RuntimeError("CUDA error")
    return types.SimpleNamespace(add=lambda _: types.SimpleNamespace(item=int))
cuda = types.SimpleNamespace(
    device_count=lambda: 2,
    get_device_properties=lambda index: types.SimpleNamespace(uuid="ab"[index]),
    mem_get_info=lambda index: [(80e9, 6.5e9)[index], 0],
)
"""
SWEEP = """
import os, sys
from rud_tools.sweep import __main__ as sweep, local
build_jobs = sweep.build_jobs
local.get_cpu_count = lambda: 32
sweep.build_report = lambda _: True
def build_fake_jobs(*arguments):
    jobs = build_jobs(*arguments)
    for job in jobs:
        job.command[1] = "run.py"
    return jobs
sweep.build_jobs = build_fake_jobs
os.environ["PYTHONPATH"] = "fakes"
sys.exit(sweep.main())
"""
RUN = """
import json, os, signal, sys, time
def note(event):
    open("events", "a").write(event + "\\n")
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    note("saving")
    time.sleep(float(os.environ["SAVE"]))
    note("saved")
    sys.exit(1)
signal.signal(signal.SIGTERM, save)
is_shared = os.path.exists(os.environ["CUDA_MPS_PIPE_DIRECTORY"] + "/control")
note(json.dumps([os.getenv("CUDA_VISIBLE_DEVICES"), is_shared]))
while os.path.exists("wait"):
    time.sleep(0.05)
"""
LINE = "td3 --env-id Hopper-v4 --seed 1 --total-timesteps 1000000 --fixed-frames 1250"


@pytest.fixture(autouse=True)
def install_fake_programs(tmp_path, monkeypatch):
    for name in ("fakes", "default", "temporary"):
        (tmp_path / name).mkdir()
    (tmp_path / "fakes" / "torch.py").write_text(TORCH)
    (tmp_path / "fakes" / gpus.MPS_CONTROL_PROGRAM).write_text(CONTROL)
    (tmp_path / "fakes" / gpus.MPS_CONTROL_PROGRAM).chmod(0o755)
    (tmp_path / "events").touch()
    variables = {"HERE": tmp_path, "FAULT": "", "PYTHONPATH": "fakes", "TMPDIR": tmp_path / "temporary"}
    for name, value in (variables | {"PATH": f"{tmp_path}/fakes:/usr/bin:/bin"}).items():
        monkeypatch.setenv(name, str(value))
    for name in ("MPS", "CUDA_MPS_PIPE_DIRECTORY", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def read_events():
    return [line for line in Path("events").read_text().splitlines() if line != "get_server_list"]


def allocate_test_gpus(cores=32, is_dry_run=False):
    with contextlib.ExitStack() as stack:
        return gpus.allocate_gpus(stack, cores, is_dry_run), read_events()


@pytest.mark.parametrize(("cores", "runs"), [(32, [16, 6]), (5, [5, 5])])
def test_private_daemon_gives_each_gpu_what_its_cores_and_memory_allow(cores, runs):
    allocation, start_second_run = allocate_test_gpus(cores)
    assert allocation.runs == {"GPU-a": runs[0], "GPU-b": runs[1]}
    assert allocation.note == "Runs share 2 GPUs through a private MPS daemon."
    assert (start_second_run, read_events()) == (["-d"], ["-d", "quit"])
    assert not Path(allocation.environment["CUDA_MPS_PIPE_DIRECTORY"]).exists()


def test_users_daemon_is_used_and_left_running():
    Path("default/control").touch()
    allocation, _ = allocate_test_gpus()
    assert (allocation.runs["GPU-a"], allocation.environment, read_events()) == (16, {}, [])
    assert "your MPS daemon" in allocation.note


def test_dry_run_starts_no_daemon():
    assert (allocate_test_gpus(is_dry_run=True)[0].has_mps, read_events()) == (True, [])


@pytest.mark.parametrize(
    ("name", "value", "why"), [("MPS", "0", "MPS=0"), ("PATH", "/absent", "not installed")]
)
def test_without_mps_gpu_gets_four_runs(name, value, why, monkeypatch):
    monkeypatch.setenv(name, value)
    allocation, _ = allocate_test_gpus()
    assert (allocation.runs, why in allocation.note, read_events()) == ({"GPU-a": 4, "GPU-b": 4}, True, [])


@pytest.mark.parametrize(
    ("fault", "is_users"), [("error", False), ("hang", False), ("no start", False), ("error", True)]
)
def test_daemon_that_fails_small_call_is_named_and_bypassed(fault, is_users, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(gpus, "MPS_TIMEOUT_SECONDS", 5)
    if is_users:
        Path("default/control").touch()
    allocation, start_second_run = allocate_test_gpus()
    assert (allocation.runs["GPU-a"], allocation.environment) == (4, {"CUDA_MPS_PIPE_DIRECTORY": os.devnull})
    assert "without MPS (a small CUDA call through it failed)" in allocation.note
    assert start_second_run == ([] if is_users else ["-d", "quit"])


def test_daemon_that_does_not_end_is_named_and_holds_nothing_up(monkeypatch, capsys):
    monkeypatch.setenv("FAULT", "stuck")
    monkeypatch.setattr(gpus, "MPS_TIMEOUT_SECONDS", 5)
    assert allocate_test_gpus()[0].has_mps
    assert "MPS did not answer" in capsys.readouterr().err


def test_gpu_that_pytorch_cannot_use_is_hidden_from_runs(monkeypatch):
    monkeypatch.setenv("FAULT", "old GPU")
    allocation, _ = allocate_test_gpus()
    assert (allocation.runs, allocation.environment, read_events()) == ({}, {"CUDA_VISIBLE_DEVICES": ""}, [])


@pytest.mark.parametrize("stop", ["the end", "Ctrl-C", "Ctrl-C twice", "SIGKILL"])
def test_daemon_ends_after_runs_however_sweep_ends(stop):
    Path("run.py").write_text(RUN)
    Path("wait").touch()
    argv = [sys.executable, "-c", SWEEP, "--suite=mine", "--runs-dir=runs", "--jobs=20"]
    variables = os.environ | {
        "PYTHONPATH": SUBPROCESS_ENV["PYTHONPATH"],
        "SAVE": "200" if "twice" in stop else "0.5",
    }
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        argv, env=variables, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as sweep:
        sweep.stdin.write(LINE)
        sweep.stdin.close()
        wait_until(lambda: len(read_events()) == 2)
        if stop == "the end":
            Path("wait").unlink()
        else:
            os.killpg(sweep.pid, signal.SIGKILL if stop == "SIGKILL" else signal.SIGINT)
        if "twice" in stop:
            wait_until(lambda: "saving" in read_events())
            os.killpg(sweep.pid, signal.SIGINT)
        output = sweep.stderr.read().splitlines()
    Path("wait").unlink(missing_ok=True)
    wait_until(lambda: not list(Path("temporary").glob("rud-mps-*")))
    saving = {"Ctrl-C": ["saving", "saved"], "Ctrl-C twice": ["saving"]}.get(stop, [])
    assert read_events() == ["-d", json.dumps(["GPU-a", True]), *saving, "quit"]
    assert output[1:4] == [
        "Runs share 2 GPUs through a private MPS daemon.",
        *(f"  GPU-{name}: up to 20 at once" for name in "ab"),
    ]
