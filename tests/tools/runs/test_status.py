"""The state of each run of a sweep."""

import sys
import tempfile
import threading
from pathlib import Path

import pytest
from processes import run_command
from project import td3
from run_files import read_eval_rows, snapshot_directory
from synthetic_runs import write_run
from training import run_training, train_until_interrupt

from rud_tools import ToolError
from rud_tools.runs.status import print_status


def read_status_lines(root, capsys):
    capsys.readouterr()
    print_status(root)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_each_state_is_told_apart_and_no_run_is_changed(tmp_path, capsys):
    last = read_eval_rows(run_training(td3, tmp_path / "a"))[-1]
    for name in "bc":
        train_until_interrupt(td3, tmp_path / name, 30)
    with pytest.raises(td3.RunError):
        nan_overrides = {"what": "reward", "value": "nan", "at": 33}
        run_training(
            td3, tmp_path / "d", env_id="toy_envs:Poisoned-v0", env_kwargs=nan_overrides, eval_episodes=0
        )
    (run_training(td3, tmp_path / "e") / "config.json").write_text("{")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "f.log").write_text("error: cannot create it.\n")

    before = [snapshot_directory(tmp_path / name) for name in "abcde"]
    with td3.filelock.FileLock(tmp_path / "c" / ".lock"):
        _, a, b, c, d, e, f, _, totals, _ = read_status_lines(tmp_path, capsys)
    assert a == f"a finished 60 / 60 {float(last['return_mean']):.6g} -"
    assert (b[:17], c[:17], d[:16]) == ("b stopped 20 / 60", "c running 20 / 60", "d failed 20 / 60")
    assert "at step 33, env.step returned reward=nan" in d
    assert e.startswith("e unreadable")
    assert f.startswith("f failed - - - cannot create it.")
    assert totals == "6 runs: 1 running, 1 stopped, 2 failed, 1 finished, 1 unreadable."
    assert [snapshot_directory(tmp_path / name) for name in "abcde"] == before


def test_time_left_follows_speed_since_warm_up(tmp_path, capsys):
    write_run(tmp_path, "td3", 1, 7, reached=460_000)  # at 50 steps a second
    write_run(tmp_path, "td3", 2, 7, reached=5000)
    output = read_status_lines(tmp_path, capsys)
    assert output[1:3] == [
        "run0 stopped 460,000 / 1,000,000 7 3h 00m",
        "run1 stopped 5,000 / 1,000,000 7 -",
    ]
    assert output[-1].endswith("without 1 that cannot be estimated yet: 3h 00m.")


def test_run_that_starts_during_status_is_not_rejected(tmp_path):
    with td3.filelock.FileLock(tmp_path / ".lock", thread_local=False) as capture_state:
        threading.Timer(0.1, capture_state.release).start()
        run_training(td3, tmp_path)
        assert not capture_state.is_locked


def test_it_imports_no_pytorch(tmp_path):
    write_run(tmp_path, "td3", 1, 7)
    program = "import sys; from rud_tools.__main__ import main; main(); print('torch' in sys.modules)"
    output = run_command([sys.executable, "-c", program, "status", tmp_path]).stdout
    assert output.endswith("1 finished.\nFalse\n")


def test_directory_without_runs_is_error(tmp_path):
    with pytest.raises(ToolError, match="there is no run"):
        print_status(tmp_path)


def test_warnings_and_run_without_update_are_shown(tmp_path, capsys):
    run_training(td3, tmp_path / "a", env_id="edge_case_envs:WarningEnv-v0")
    (
        run_training(td3, tmp_path / "b", total_timesteps=6) / "warnings.txt"
    ).unlink()  # as an older format has it
    _, a, b, *_ = read_status_lines(tmp_path, capsys)
    assert a.endswith("Warning: the gearbox is hot")
    assert "Warning: it has had no update" in b


READ_ONLY_USER_PROGRAM = """
import os, pathlib
from rud_tools.runs.status import print_status
import encodings.utf_8_sig
if os.getuid() == 0:  # who may write anywhere
    os.setuid(65534)
print_status(pathlib.Path("."))
"""


def test_read_only_run_shows_its_state():
    with tempfile.TemporaryDirectory() as name:
        run_dir = Path(name)
        train_until_interrupt(td3, run_dir, 30)
        with td3.filelock.FileLock(run_dir / ".lock"):
            for path in [*run_dir.iterdir(), run_dir]:
                path.chmod(0o555)
            result = run_command([sys.executable, "-c", READ_ONLY_USER_PROGRAM], cwd=run_dir)
            run_dir.chmod(0o755)
    assert "1 run: 1 running" in result.stdout, result.stdout + result.stderr


def test_saturated_actor_is_named(tmp_path, capsys):
    overrides = {"env_id": "toy_envs:Spaces-v0", "total_timesteps": 100}  # The largest action is the best.
    saturated = run_training(td3, tmp_path / "a", learning_rate=0.3, **overrides)
    run_training(td3, tmp_path / "b", **overrides)
    assert read_eval_rows(saturated)[-1]["action_saturation"] == "1.0"
    assert ["action_saturation is 1.00" in line for line in read_status_lines(tmp_path, capsys)[1:3]] == [
        True,
        False,
    ]
