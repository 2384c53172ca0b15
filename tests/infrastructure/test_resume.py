"""Stopping, resuming and extending a run, and what is rejected."""

import errno
import fcntl
import json
import resource
import shutil
import sys
from pathlib import Path

import pytest
import torch
from processes import run_command, wait_until_next_second
from project import (
    DISTINCT_AGENT_SCRIPTS,
    MUJOCO_ENV_IDS,
    OFF_POLICY_SCRIPTS,
    parametrize_scripts,
    ppo,
    rud_td3,
    td3,
)
from run_files import (
    are_weights_equal,
    load_checkpoint,
    read_eval_rows,
    read_tensorboard_scalars,
    snapshot_directory,
)
from spies import spy_on_method
from stored_runs import copy_fixture_run
from training import build_command, build_script_argv, run_training, train_until_interrupt


def assert_runs_equal(run_dir, uninterrupted):
    assert are_weights_equal(run_dir, uninterrupted)
    assert read_eval_rows(run_dir) == read_eval_rows(uninterrupted)
    for name in ("policy.pt", "best.pt"):
        policies = [torch.load(run / name, weights_only=True) for run in (run_dir, uninterrupted)]
        torch.testing.assert_close(*policies, atol=0, rtol=0)
    for tag in ("charts/episodic_return", "eval/return_mean"):
        assert read_tensorboard_scalars(run_dir, tag) == read_tensorboard_scalars(uninterrupted, tag)


def assert_raises_run_error(script, run_dir, message, **changes):
    before = snapshot_directory(run_dir)
    with pytest.raises(script.RunError, match=message):
        run_training(script, run_dir, **changes)
    assert snapshot_directory(run_dir) == before


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
def test_run_stopped_many_times_equals_uninterrupted_one(script, tmp_path, capsys):
    overrides = {} if script is ppo else {"buffer_size": 25}  # so that the ring wraps
    # Stops before any save, between saves, and with an evaluation that the checkpoint does not hold.
    for step, seconds in [(2, 0), (15, 0), (34, 0), (47, 999)]:
        train_until_interrupt(script, tmp_path / "resumed", step, checkpoint_seconds=seconds, **overrides)
        wait_until_next_second()
    assert load_checkpoint(tmp_path / "resumed")["step"] < int(read_eval_rows(tmp_path / "resumed")[-1]["step"])
    run_training(script, tmp_path / "resumed", **overrides)
    assert_runs_equal(tmp_path / "resumed", run_training(script, tmp_path / "uninterrupted", **overrides))
    output = capsys.readouterr()
    assert output.out.count(f"Resuming {tmp_path / 'resumed'} at step") == 4
    assert not output.err


@pytest.mark.parametrize("env_id", MUJOCO_ENV_IDS)
def test_mujoco_environment_resumes_bit_exact_from_middle_of_episode(env_id, tmp_path):
    script = rud_td3
    overrides = {"env_id": env_id, "env_kwargs": {"max_episode_steps": 25}, "checkpoint_seconds": 0}
    for step in range(41, 60, 4):
        train_until_interrupt(script, tmp_path / "resumed", step, **overrides)
        if len(load_checkpoint(tmp_path / "resumed")["env"]["episode_actions"]):
            break
    assert len(load_checkpoint(tmp_path / "resumed")["env"]["episode_actions"])
    resumed, uninterrupted = (
        run_training(script, tmp_path / name, **overrides) for name in ("resumed", "uninterrupted")
    )
    assert are_weights_equal(resumed, uninterrupted)
    assert read_eval_rows(resumed) == read_eval_rows(uninterrupted)


KILL_DURING_SAVE = """
import os, torch, rud_td3_continuous
save = torch.save
def save_half(state, file):
    save(state, file)
    if state.get("step") == 60:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), 9)
torch.save = save_half
rud_td3_continuous.main()
"""


def test_kill_during_last_save_leaves_previous_checkpoint(tmp_path):
    run_dir = tmp_path / "resumed"
    killed = run_command(
        [
            sys.executable,
            "-c",
            KILL_DURING_SAVE,
            *build_script_argv(rud_td3, run_dir=run_dir, checkpoint_seconds=0),
        ]
    )
    assert killed.returncode == -9
    assert load_checkpoint(run_dir)["step"] == 56
    wait_until_next_second()
    assert_runs_equal(run_training(rud_td3, run_dir), run_training(rud_td3, tmp_path / "uninterrupted"))
    assert not list(run_dir.glob(".*.partial"))


def test_full_disk_leaves_previous_checkpoint(tmp_path):
    wide = {"hidden_sizes": (64, 64)}  # so that the checkpoint is the one file above the limit
    run_dir = run_training(rud_td3, tmp_path / "run", **wide)
    before = (run_dir / "checkpoint.pt").read_bytes()
    result = run_command(
        build_command(rud_td3, run_dir, total_timesteps=80, **wide),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2),
    )
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: at step 80, cannot write {run_dir / 'checkpoint.pt'}. If the disk")
    assert len(result.stderr.splitlines()) == 2
    assert (run_dir / "checkpoint.pt").read_bytes() == before
    assert not list(run_dir.glob(".*.partial"))


def test_checkpoint_holds_only_filled_rows(tmp_path):
    run_training(rud_td3, tmp_path, buffer_size=1_000_000)
    assert len(load_checkpoint(tmp_path)["buffer"]["rows"]) == 60
    assert (tmp_path / "checkpoint.pt").stat().st_size < 200_000


@pytest.mark.parametrize(("seconds", "steps"), [(0, [0, 4, 8, 10]), (999, [0, 10])])
def test_saves_follow_checkpoint_seconds(seconds, steps, tmp_path, monkeypatch):
    saves = spy_on_method(monkeypatch, rud_td3.Run, "save_checkpoint", lambda run: run.step)
    run_training(rud_td3, tmp_path, total_timesteps=10, checkpoint_seconds=seconds)
    assert saves == steps


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_extended_run_equals_uninterrupted_one(script, tmp_path):
    uninterrupted = run_training(script, tmp_path / "uninterrupted")
    for first in (40, 28):
        run_training(script, tmp_path / str(first), total_timesteps=first)
        run_training(script, tmp_path / str(first))
    assert_runs_equal(tmp_path / "40", uninterrupted)
    assert are_weights_equal(tmp_path / "28", uninterrupted)
    assert json.loads((tmp_path / "28" / "config.json").read_text())["args"]["total_timesteps"] == 60


def test_blocks_realign_when_short_last_block_is_extended(tmp_path):
    run_training(rud_td3, tmp_path, total_timesteps=30)
    rows = read_eval_rows(run_training(rud_td3, tmp_path))
    assert [(row["step"], row["updates"]) for row in rows[2:]] == [("30", "24"), ("40", "34"), ("60", "54")]


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
def test_finished_run_says_so_with_or_without_its_checkpoint(script, tmp_path, capsys):
    run_training(script, tmp_path)
    for _ in range(2):
        before = snapshot_directory(tmp_path)
        for total in [60] if script is ppo else [60, 30]:
            run_training(script, tmp_path, total_timesteps=total)
            assert "already at step 60" in capsys.readouterr().out
        assert snapshot_directory(tmp_path) == before
        (tmp_path / "checkpoint.pt").unlink(missing_ok=True)


def test_results_without_checkpoint_are_never_overwritten(tmp_path):
    train_until_interrupt(td3, tmp_path / "killed", 45)
    for run_dir in (tmp_path / "killed", run_training(td3, tmp_path / "finished")):
        (run_dir / "checkpoint.pt").unlink()
        assert_raises_run_error(td3, run_dir, "has results but no checkpoint.pt", total_timesteps=80)
    assert_raises_run_error(td3, tmp_path / "finished", "--seed 1", seed=2)
    (tmp_path / "killed" / "eval.csv").unlink()
    assert_raises_run_error(td3, tmp_path / "killed", "(?s)has results but no checkpoint.pt.*eval.csv")


def test_other_files_are_written_from_checkpoint_and_never_read_back(tmp_path):
    train_until_interrupt(td3, tmp_path / "resumed", 45, checkpoint_seconds=0)
    for name in ("eval.csv", "policy.pt", "best.pt", "script.py", "config.json"):
        (tmp_path / "resumed" / name).write_text("damaged")
    wait_until_next_second()
    assert_runs_equal(run_training(td3, tmp_path / "resumed"), run_training(td3, tmp_path / "uninterrupted"))


def test_run_that_failed_before_its_first_result_starts_again_with_any_flags(tmp_path):
    with pytest.raises(td3.RunError, match="not representable"):
        run_training(td3, tmp_path, env_id="edge_case_envs:IntegerSpaceEnv-v0")
    assert "not representable" in (tmp_path / "failure.txt").read_text()
    assert not (run_training(td3, tmp_path) / "failure.txt").exists()


def test_length_lowered_to_checkpoints_step_gets_its_last_evaluation(tmp_path):
    train_until_interrupt(td3, tmp_path, 34, checkpoint_seconds=0)
    assert read_eval_rows(run_training(td3, tmp_path, total_timesteps=33))[-1]["step"] == "33"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saved_buffer_is_mapped_and_not_read_into_memory_and_is_let_go(tmp_path, monkeypatch):
    def is_mapped(*_):
        return str(tmp_path / "checkpoint.pt") in Path("/proc/self/maps").read_text()

    run_training(td3, tmp_path)
    loading = spy_on_method(monkeypatch, td3.Run, "load_state_dict", is_mapped)
    training = spy_on_method(monkeypatch, td3.Agent, "update", is_mapped)
    run_training(td3, tmp_path, total_timesteps=61)
    assert (loading, training) == ([True], [False])


def test_abandoned_extension_never_costs_finished_curve(tmp_path):
    rows = read_eval_rows(run_training(td3, tmp_path))
    train_until_interrupt(td3, tmp_path, 90, total_timesteps=200)
    train_until_interrupt(td3, tmp_path, 95, total_timesteps=300)
    (tmp_path / "checkpoint.pt").unlink()
    assert_raises_run_error(td3, tmp_path, "no checkpoint.pt", total_timesteps=200)
    assert read_eval_rows(run_training(td3, tmp_path))[: len(rows)] == rows


def test_whole_checkpoint_that_cannot_be_loaded_is_not_called_damaged(tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    run_training(td3, tmp_path / "run")
    monkeypatch.setattr(torch, "load", raise_out_of_memory)
    assert_raises_run_error(
        td3, tmp_path / "run", r"(?s)^(?!.*damaged).*can't allocate memory", total_timesteps=80
    )


@pytest.mark.filterwarnings("ignore:.*flock")
def test_file_system_without_flock_trains_or_is_named(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    number = errno.ENOSYS
    assert read_eval_rows(run_training(td3, tmp_path / "absent"))[-1]["step"] == "60"
    number = errno.ENOLCK
    with pytest.raises(td3.RunError, match=f"(?s){tmp_path / 'resumed'}.*no locks here"):
        run_training(td3, tmp_path / "resumed")


def test_full_disk_under_tensorboard_names_directory(tmp_path):
    result = run_command(
        build_command(
            td3,
            "run",
            env_id="toy_envs:Counter-v0",
            total_timesteps=9000,
            learning_starts=8999,
            eval_frequency=9000,
        ),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2),
    )
    assert result.returncode == 1
    assert (
        f"cannot write to {tmp_path / 'run'}. If the disk is full, free some space.\n[Errno 27] File too large"
        in result.stderr
    )


@pytest.mark.parametrize("name", ["script.py", "warnings.txt", "failure.txt", "best.pt"])
def test_users_file_with_one_of_released_names_is_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("mine")
    assert_raises_run_error(td3, tmp_path, "(?s)Choose another --run-dir.*config.json")
    (tmp_path / "config.json").write_text('{"mine": 1}')
    assert_raises_run_error(td3, tmp_path, "Choose another --run-dir")


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
def test_changed_setting_is_rejected_by_name(script, tmp_path):
    train_until_interrupt(script, tmp_path, 30)
    assert_raises_run_error(
        script, tmp_path, r"--seed 1 \(now 2\), --gamma 0.99 \(now 0.9\)", seed=2, gamma=0.9
    )
    if script is ppo:  # Its rate falls to 0 at T.
        assert_raises_run_error(script, tmp_path, "--total-timesteps", total_timesteps=80)
    assert_raises_run_error(script, tmp_path, "--eval-frequency", eval_frequency=10)
    assert_raises_run_error(ppo if script is td3 else td3, tmp_path, "was made by other code")


def test_what_does_not_shape_run_may_change(tmp_path):
    train_until_interrupt(td3, tmp_path, 30, env_kwargs='{"max_episode_steps":7}')
    changes = {"exp_name": "other", "threads": 2, "cuda": True, "checkpoint_seconds": 5.0}
    run_training(td3, tmp_path, env_kwargs='{ "max_episode_steps": 7 }', **changes)
    assert read_eval_rows(tmp_path)[-1]["step"] == "60"


def test_second_process_is_rejected(tmp_path):
    train_until_interrupt(td3, tmp_path, 30)
    with td3.filelock.FileLock(tmp_path / ".lock"):
        assert_raises_run_error(td3, tmp_path, "(?s)Stop any other process.*could not be acquired")


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "empty"])
def test_damaged_checkpoint_is_rejected(damage, tmp_path):
    path = run_training(td3, tmp_path) / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    data[data.index(load_checkpoint(tmp_path)["buffer"]["rows"].numpy().tobytes())] ^= 1
    path.write_bytes({"flipped bit": data, "cut short": data[:-500], "empty": b""}[damage])
    assert_raises_run_error(
        td3, tmp_path, "(?s)cannot read .*checkpoint.pt.*(damaged|not a zip)", total_timesteps=80
    )


def test_checkpoint_of_another_run_is_rejected(tmp_path):
    shutil.copy(run_training(td3, tmp_path / "2", seed=2) / "checkpoint.pt", run_training(td3, tmp_path / "1"))
    assert_raises_run_error(td3, tmp_path / "1", "was made with --seed 2", total_timesteps=80)


def test_checkpoint_of_another_format_is_rejected_with_hint(tmp_path):
    for version in (1, 2, 3, 4):
        assert_raises_run_error(
            rud_td3, copy_fixture_run(rud_td3, tmp_path / str(version), version), "rud_tools migrate"
        )
    torch.save(
        load_checkpoint(run_training(td3, tmp_path / "new")) | {"format": 6}, tmp_path / "new" / "checkpoint.pt"
    )
    assert_raises_run_error(td3, tmp_path / "new", "format 6.*Update this script", total_timesteps=80)


def test_directory_saved_again_on_windows_reads_same(tmp_path):
    (run_training(td3, tmp_path) / "checkpoint.pt").unlink()
    for path in (tmp_path / "config.json", tmp_path / "eval.csv"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_raises_run_error(td3, tmp_path, "has results but no checkpoint.pt", total_timesteps=80)


def test_environment_that_ignores_its_seed_still_resumes(tmp_path, capsys):
    run_training(td3, tmp_path, env_id="edge_case_envs:UnseededEnv-v0", total_timesteps=55, eval_episodes=0)
    assert not capsys.readouterr().err
    run_training(td3, tmp_path, env_id="edge_case_envs:UnseededEnv-v0", eval_episodes=0)
    assert read_eval_rows(tmp_path)[-1]["step"] == "60"
    assert "not bit-exact" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["eval.csv", "policy.pt", "best.pt", "config.json", "script.py"])
def test_finished_runs_lost_or_damaged_file_is_written_again(name, tmp_path):
    before = snapshot_directory(run_training(td3, tmp_path))
    for damage in (Path.unlink, lambda path: path.write_text("damaged")):
        damage(tmp_path / name)
        assert snapshot_directory(run_training(td3, tmp_path, total_timesteps=30, threads=2)) == before
