"""Bad input gets a short answer that names the cause, and costs nothing."""

import math
import sys
import threading

import numpy as np
import pytest
import torch
from processes import SUBPROCESS_ENV, run_command
from project import (
    DISTINCT_AGENT_SCRIPTS,
    OFF_POLICY_SCRIPTS,
    ddpg,
    parametrize_scripts,
    ppo,
    rud_ddpg,
    rud_td3,
    td3,
)
from run_files import are_weights_equal, load_checkpoint, load_weights, read_config, read_eval_rows
from spies import spy_on_method
from training import build_command, run_training

SPACES = "toy_envs:Spaces-v0"


def assert_raises_run_error(script, tmp_path, message, **changes):
    with pytest.raises(script.RunError, match=message) as caught:
        run_training(script, tmp_path / "run", **changes)
    assert len(str(caught.value).splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@parametrize_scripts(rud_td3, ddpg, ppo)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "Hoper-v4"}, "(?s)Did you mean: `Hopper`.*--env-id"),
        ({"env_id": "absent:Task-v0"}, "(?s)No module named 'absent'.*PYTHONPATH"),
        ({"env_id": "Ant-v2"}, "MuJoCo's environments are -v4 or -v5"),
        ({"env_id": "Mine-v0"}, "(?s)doesn't exist.*module:Name-v0"),
        ({"env_id": "edge_case_envs:HugeBoundsEnv-v0"}, "must be bounded"),
        ({"env_id": "edge_case_envs:HugeBoundsEnv-v0", "env_kwargs": {"bound": 1e300}}, "must be bounded"),
        (
            {"env_id": "edge_case_envs:Clipped-v0"},
            "<ClipAction<PointMassEnv.* must be bounded.*Remove any ClipAction",
        ),
        ({"total_timesteps": 6.5e2}, "--total-timesteps must be an int, got 650.0"),
        ({"total_timesteps": np.float64(60)}, "--total-timesteps must be an int"),
        ({"seed": "3"}, "--seed must be an int"),
        ({"gamma": "0.9"}, "--gamma must be a number"),
        ({"hidden_sizes": (8, 8.0)}, "--hidden-sizes must be an int"),
        ({"env_id": "CartPole-v1"}, "action_space must be a Box of floats"),
        ({"env_id": SPACES, "env_kwargs": {"actions": "integer"}}, "action_space must be a Box of floats"),
        ({"env_id": SPACES, "env_kwargs": {"actions": "unbounded"}}, "must be bounded"),
        (
            {"env_id": SPACES, "env_kwargs": {"observations": "sequence"}},
            "observation_space must have a fixed size",
        ),
        ({"env_kwargs": "{'g': 1}"}, "--env-kwargs must be a JSON object"),
        ({"env_kwargs": "[1]"}, "--env-kwargs must be a JSON object"),
        ({"env_id": "Pendulum-v1", "env_kwargs": {"gravity": 1}}, "unexpected keyword argument 'gravity'"),
        ({"hidden_sizes": (8, 0)}, "--hidden-sizes"),
        ({"hidden_sizes": ()}, "--hidden-sizes"),
        ({"hidden_sizes": 64}, "--hidden-sizes .* got 64"),
        ({"hidden_sizes": "64"}, "--hidden-sizes .* got '64'"),
        ({"hidden_sizes": (100_000,) * 400}, r"--hidden-sizes \(100000, 100000.* GB"),
        ({"gamma": (0.9,)}, r"--gamma .* got \(0.9,\)"),
        ({"seed": None}, "--seed .* got None"),
        ({"seed": True}, "--seed .* got True"),
        ({"cuda": "False"}, "--cuda .* got 'False'"),
        ({"env_id": None}, "--env-id .* got None"),
    ],
)
def test_bad_environment_is_rejected_before_directory_is_made(script, changes, message, tmp_path):
    assert_raises_run_error(script, tmp_path, message, **changes)


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
def test_every_number_is_rejected_when_negative_or_not_finite(script, tmp_path):
    for name, default in vars(script.Args()).items():
        for value in {int: [-1], float: [-0.1, math.nan, math.inf]}.get(type(default), []):
            assert_raises_run_error(script, tmp_path, f"--{name.replace('_', '-')} must", **{name: value})


@pytest.mark.parametrize(
    ("script", "name", "value"),
    [
        *(
            (rud_td3, name, 0)
            for name in ("fixed_frames", "batch_size", "buffer_size", "total_timesteps", "tau")
        ),
        *((td3, name, 0) for name in ("policy_frequency", "eval_frequency", "threads")),
        (td3, "threads", 100_000),
        (td3, "batch_size", 10**9),
        (td3, "eval_episodes", 10**9),
        (td3, "hidden_sizes", (8, 10**9)),
        (ppo, "hidden_sizes", (10**9,)),
        (td3, "gamma", 1.01),
        (td3, "tau", 1.01),
        (rud_ddpg, "ou_theta", 1.5),
        (rud_ddpg, "hidden_sizes", (8,)),
        (ppo, "gae_lambda", 1.01),
        (ppo, "num_steps", 0),
    ],
)
def test_value_out_of_range_is_rejected(script, name, value, tmp_path):
    assert_raises_run_error(script, tmp_path, "--" + name.replace("_", "-"), **{name: value})


def test_values_at_ends_of_their_ranges_train(tmp_path):
    ones = dict.fromkeys(["gamma", "tau", "fixed_frames", "batch_size", "buffer_size", "policy_frequency"], 1)
    zeros = dict.fromkeys(["seed", "learning_starts", "exploration_noise", "policy_noise", "noise_clip"], 0)
    assert (
        read_eval_rows(run_training(rud_td3, tmp_path, hidden_sizes=(1,), **ones, **zeros))[-1]["updates"]
        == "60"
    )


@pytest.mark.parametrize(("rows", "size"), [(10**15, "20,000,000.0 GB"), (10**20, "2,000,000,000,000.0 GB")])
def test_buffer_too_large_is_rejected_with_its_size(rows, size, tmp_path):
    assert_raises_run_error(td3, tmp_path, f"(?s){size}.*--buffer-size", buffer_size=rows)


def test_allocation_failure_names_size_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(td3.Agent, "update", lambda *_: torch.empty(10**15))
    with pytest.raises(td3.RunError, match=r"--hidden-sizes \(8, 8\), --batch-size 8"):
        run_training(td3, tmp_path)


def test_unwritable_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(td3.RunError, match=r"(?s)cannot use .*--run-dir.*Not a directory"):
        run_training(td3, tmp_path / "file" / "run")


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_run_too_short_for_update_gets_warning(script, tmp_path, capsys):
    assert read_eval_rows(run_training(script, tmp_path, total_timesteps=6))[-1]["updates"] == "0"
    assert "warning: no update will happen" in capsys.readouterr().err
    assert "no update will happen" in (tmp_path / "warnings.txt").read_text()
    assert not (run_training(script, tmp_path) / "warnings.txt").exists()


def test_gpu_that_cannot_be_used_is_named_with_hint(tmp_path, monkeypatch):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel)
    assert_raises_run_error(td3, tmp_path, "(?s)--no-cuda.*no kernel image", cuda=True)


@parametrize_scripts(rud_td3, ppo)
def test_command_prints_message_alone_and_exits_non_zero(script, tmp_path):
    result = run_command(build_command(script, "run", seed=-1))
    assert result.returncode == 1
    assert result.stderr == "error: --seed must be finite and in [0, inf], got -1.\n"
    assert not list(tmp_path.iterdir())


@parametrize_scripts(rud_td3, ddpg, ppo)
@pytest.mark.parametrize("what", ["reward", "observation"])
@pytest.mark.parametrize("value", ["nan", "-inf"])
def test_bad_number_from_environment_stops_run_at_that_step(script, what, value, tmp_path):
    nan_overrides = {"env_id": "toy_envs:Poisoned-v0", "env_kwargs": {"what": what, "value": value, "at": 33}}
    with pytest.raises(script.RunError, match=f"at step 33, .* {what}=.*(nan|inf)"):
        run_training(script, tmp_path, checkpoint_seconds=0, eval_episodes=0, **nan_overrides)
    assert load_checkpoint(tmp_path)["step"] == 32


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_bad_number_in_evaluation_is_named(what, tmp_path):
    nan_overrides = {"env_id": "toy_envs:Poisoned-v0", "env_kwargs": {"what": what, "value": "nan", "at": 3}}
    with pytest.raises(td3.RunError, match=f"at step 0, .* {what}=.*(nan|inf)"):
        run_training(td3, tmp_path, **nan_overrides)


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
@pytest.mark.parametrize(("seconds", "saved"), [(0, 28), (999, 0)])
def test_divergence_stops_run_and_keeps_last_good_checkpoint(script, seconds, saved, tmp_path, monkeypatch):
    def corrupt_weights(run, step):
        if step == 29 or (step == 32 and run.step == 28):
            next(run.agent.critic.parameters()).data[0] = math.nan

    spy_on_method(monkeypatch, script.Run, "end_iteration", corrupt_weights)
    with pytest.raises(script.RunError, match=r"at step \d+, training diverged: "):
        run_training(script, tmp_path, checkpoint_seconds=seconds)
    assert load_checkpoint(tmp_path)["step"] == saved
    assert read_eval_rows(tmp_path)[-1]["step"] == "20"
    assert all(tensor.isfinite().all() for tensor in load_weights(tmp_path).values())


def test_directory_that_tensorboard_cannot_name_is_rejected_before_it_is_made(tmp_path):
    with pytest.raises(td3.RunError, match=r"(?s)cannot use.*utf-8"):
        run_training(td3, tmp_path / "caf\udce9")
    assert not list(tmp_path.iterdir())


def test_no_cuda_hides_every_gpu_before_optimizer_can_wake_one():
    program = (
        "import os, td3_continuous as s; s.train = lambda _: print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    )
    argv = [sys.executable, "-c", f"{program}; s.main()"]
    seen = [
        run_command(argv + flag, env=SUBPROCESS_ENV | {"CUDA_VISIBLE_DEVICES": "0"}).stdout
        for flag in ([], ["--no-cuda"])
    ]
    assert seen == ["'0'\n", "''\n"]


@parametrize_scripts(rud_td3, ppo)
def test_numpys_numbers_give_run_of_pythons(script, tmp_path):
    plain = run_training(script, tmp_path / "plain", seed=3, gamma=0.5)
    for name, sizes in [("array", np.array([8, 8])), ("list", [np.int32(8), 8])]:
        numbers = {"seed": np.int64(3), "gamma": np.float32(0.5), "total_timesteps": np.uint8(60)}
        run_dir = run_training(script, tmp_path / name, hidden_sizes=sizes, track=np.False_, **numbers)
        assert read_config(run_dir)["args"] == read_config(plain)["args"]
        assert are_weights_equal(run_dir, plain)


@pytest.mark.parametrize("second", [rud_td3, td3], ids=["the same script", "another script"])
def test_run_in_another_thread_is_rejected_and_disturbs_nothing(second, tmp_path):
    errors = []

    def train_in_thread():
        with pytest.raises(second.RunError, match="Use processes") as caught:
            run_training(second, tmp_path / "second")
        errors.append(caught.value)

    def start_second_run(*_):
        thread = threading.Thread(target=train_in_thread)
        thread.start()
        thread.join()

    with pytest.MonkeyPatch.context() as patch:
        spy_on_method(patch, rud_td3.Run, "end_iteration", start_second_run)
        run_training(rud_td3, tmp_path / "first")
    assert (len(errors), (tmp_path / "second").exists()) == (15, False)
    # One thread at a time may train.
    alone = threading.Thread(target=run_training, args=(rud_td3, tmp_path / "alone"))
    alone.start()
    alone.join()
    assert are_weights_equal(tmp_path / "first", tmp_path / "alone")


@parametrize_scripts(rud_td3, ppo)
def test_installed_tensorflow_is_never_imported(script, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow crashes')")
    result = run_command(
        build_command(script, "run"),
        env=SUBPROCESS_ENV | {"PYTHONPATH": f"{tmp_path}:{SUBPROCESS_ENV['PYTHONPATH']}"},
    )
    assert (result.returncode, result.stderr) == (0, "")
