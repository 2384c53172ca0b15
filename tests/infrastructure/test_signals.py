"""Ctrl-C and SIGTERM: the first saves at the block's end, and the second stops at once."""

import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
from processes import SUBPROCESS_ENV, run_command, wait_until_next_second
from project import parametrize_scripts, ppo, rud_td3, td3
from run_files import are_weights_equal, load_checkpoint, read_eval_rows, read_tensorboard_scalars
from spies import spy_on_method
from training import build_command, build_script_argv, run_training

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
NOTICE = "Stopping at the block's end to save a checkpoint. Signal again to stop at once.\n"


def interrupt_at(monkeypatch, script, frame, times=1):
    def interrupt(env, _action):
        for _ in range(times if env.step_count + 1 == frame else 0):
            signal.raise_signal(signal.SIGINT)

    spy_on_method(monkeypatch, script.ResumableEnv, "step", interrupt)


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A test runner that was started in the background ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_signals_stop_run_without_traceback_and_it_resumes_bit_exact(tmp_path):
    run_dir = tmp_path / "resumed"
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        with subprocess.Popen(
            build_command(rud_td3, run_dir, total_timesteps=10**6), env=SUBPROCESS_ENV, **PIPES
        ) as run:
            next(line for line in run.stdout if "steps/s" in line)
            run.send_signal(stop)
            assert run.communicate()[1] == ("" if stop == signal.SIGKILL else NOTICE)
        assert run.returncode == -stop
        if stop != signal.SIGKILL:
            assert load_checkpoint(run_dir)["step"] >= int(read_eval_rows(run_dir)[-1]["step"]) >= 20
    total = int(read_eval_rows(run_dir)[-1]["step"]) + 40
    for run in (run_dir, tmp_path / "uninterrupted"):
        assert run_command(build_command(rud_td3, run, total_timesteps=total)).returncode == 0
    assert are_weights_equal(run_dir, tmp_path / "uninterrupted")
    assert read_eval_rows(run_dir) == read_eval_rows(tmp_path / "uninterrupted")


@parametrize_scripts(rud_td3, td3, ppo)
@pytest.mark.parametrize("frame", [30, 40, 60], ids=["between evaluations", "before one", "in the last block"])
def test_program_that_calls_train_loses_nothing_to_ctrl_c(script, frame, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, script, frame)
        run_training(script, tmp_path / "resumed")
    assert load_checkpoint(tmp_path / "resumed")["step"] == (frame if script is td3 else frame + -frame % 4)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not (tmp_path / "resumed" / "failure.txt").exists()
    wait_until_next_second()
    resumed, uninterrupted = (run_training(script, tmp_path / name) for name in ("resumed", "uninterrupted"))
    assert are_weights_equal(resumed, uninterrupted)
    assert read_eval_rows(resumed) == read_eval_rows(uninterrupted)
    assert read_tensorboard_scalars(resumed, "eval/return_mean") == read_tensorboard_scalars(
        uninterrupted, "eval/return_mean"
    )


def test_second_signal_stops_at_once(tmp_path, monkeypatch):
    interrupt_at(monkeypatch, rud_td3, 30, times=2)
    updates = spy_on_method(monkeypatch, rud_td3.Agent, "update", lambda *_: None)
    with pytest.raises(KeyboardInterrupt):
        run_training(rud_td3, tmp_path)
    assert (len(updates), load_checkpoint(tmp_path)["step"]) == (28 - 6, 0)


def test_copy_of_signal_that_timeout_sends_is_no_second_one(tmp_path, monkeypatch):
    copies = [signal.SIGINT]
    monkeypatch.setattr(rud_td3.time, "sleep", lambda _: copies and signal.raise_signal(copies.pop()))
    interrupt_at(monkeypatch, rud_td3, 30)
    with pytest.raises(KeyboardInterrupt):
        run_training(rud_td3, tmp_path)
    assert (copies, load_checkpoint(tmp_path)["step"]) == ([], 32)


@pytest.mark.parametrize(("signals", "saved"), [(1, 32), (2, 28)])
def test_signal_during_save_is_clean_stop(signals, saved, tmp_path, monkeypatch):
    class Interrupting:
        def __init__(self, file):
            self.file, self.flush, self.left = file, file.flush, signals

        def write(self, data):
            while self.left:
                self.left -= 1
                signal.raise_signal(signal.SIGINT)
            return self.file.write(data)

    save = torch.save
    monkeypatch.setattr(
        torch, "save", lambda x, file: save(x, Interrupting(file) if x.get("step") == 32 else file)
    )
    with pytest.raises(KeyboardInterrupt):
        run_training(rud_td3, tmp_path, checkpoint_seconds=0)
    assert load_checkpoint(tmp_path)["step"] == saved
    assert not [*tmp_path.glob("failure.txt"), *tmp_path.glob(".*partial")]


def test_ctrl_c_saves_though_it_has_ended_reader_of_output(tmp_path):
    argv = build_command(rud_td3, tmp_path, total_timesteps=10**6, eval_frequency=10**6)
    with subprocess.Popen(argv, env=SUBPROCESS_ENV, **PIPES | {"stderr": subprocess.STDOUT}) as run:
        next(line for line in run.stdout if line.startswith("step"))
        run.stdout.close()
        before = (tmp_path / "checkpoint.pt").stat().st_ino
        run.send_signal(signal.SIGINT)
    assert run.returncode == -signal.SIGINT
    assert (tmp_path / "checkpoint.pt").stat().st_ino != before


STOP_A_TRACKED_RUN = """
import os, signal, rud_td3_continuous as script
record = script.Run.end_iteration
def stop(run, step):
    if os.environ["STOP"] != "signal":
        raise script.RunError("it broke.")
    signal.raise_signal(signal.SIGINT)
    record(run, step)
script.Run.end_iteration = stop
script.main()
"""


@pytest.mark.parametrize(("stop", "line"), [("signal", NOTICE), ("error", "error: at step 4, it broke.\n")])
def test_tracked_run_stops_with_one_line(stop, line, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": os.fspath(tmp_path)}
    argv = [sys.executable, "-c", STOP_A_TRACKED_RUN, *build_script_argv(rud_td3, run_dir="run", track=True)]
    errors = run_command(argv, env=SUBPROCESS_ENV | offline | {"STOP": stop}).stderr.splitlines(keepends=True)
    assert [text for text in errors if not text.startswith("wandb:")] == [line]


def test_failed_save_after_sigterm_is_reported(tmp_path):
    untrained_dir = run_training(rud_td3, tmp_path / "untrained", total_timesteps=4, hidden_sizes=(80, 80))
    max_bytes = (untrained_dir / "checkpoint.pt").stat().st_size + 20_000

    def limit_file_size():  # The checkpoint of step 0 fits, because it has no Adam moments.
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    argv = build_command(rud_td3, tmp_path, total_timesteps=10**6, hidden_sizes=(80, 80))
    with subprocess.Popen(argv, env=SUBPROCESS_ENV, preexec_fn=limit_file_size, **PIPES) as process:
        next(line for line in process.stdout if "steps/s" in line)
        process.terminate()
        stderr = process.communicate()[1]
    assert (process.returncode, load_checkpoint(tmp_path)["step"]) == (-signal.SIGTERM, 0)
    for text in (stderr, (tmp_path / "failure.txt").read_text()):
        assert f"cannot write {tmp_path / 'checkpoint.pt'}" in text
        assert "checkpoint is at step 0" in text


def test_env_error_after_sigint_is_reported(tmp_path, monkeypatch, capsys):
    def kill_simulator(env, _action):
        if env.step_count == 30:
            signal.raise_signal(signal.SIGINT)
            raise ConnectionResetError("the simulator exited")

    spy_on_method(monkeypatch, rud_td3.ResumableEnv, "step", kill_simulator)
    with pytest.raises(KeyboardInterrupt):
        run_training(rud_td3, tmp_path, checkpoint_seconds=0)
    stderr = capsys.readouterr().err
    assert "in kill_simulator" in stderr
    for text in (stderr, (tmp_path / "failure.txt").read_text()):
        assert "ConnectionResetError('the simulator exited')" in text
        assert "checkpoint is at step 28" in text
