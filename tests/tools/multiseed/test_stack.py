"""The multiseed command: its runs, its checkpoint, its errors and its processes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import SUBPROCESS_ENV, is_process_alive, wait_until
from project import ddpg, parametrize_scripts, rud_ddpg, rud_td3, td3
from run_files import load_checkpoint, read_config, read_eval_rows, read_tensorboard_scalars, snapshot_directory
from script_edits import RELU_TO_ELU_EDIT, create_modified_script
from spies import spy_on_method
from training import SimulatedInterrupt, build_script_argv, make_test_args, run_training

from rud_tools import ToolError, policy
from rud_tools.multiseed import stack
from rud_tools.multiseed.command import run_multiseed
from rud_tools.multiseed.learner import Learner
from rud_tools.policy.enjoy import evaluate_saved_policy
from rud_tools.policy.export import export_policy
from rud_tools.report.groups import group_runs
from rud_tools.runs import scripts
from rud_tools.runs.reader import find_runs
from rud_tools.runs.resume import resume_run
from rud_tools.runs.status import get_run_status

pytestmark = pytest.mark.usefixtures("restore_process_state")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build_argv(script, runs_dir, seeds=(1, 2), **overrides):
    options = ["--seeds", *map(str, seeds), "--runs-dir", str(runs_dir)]
    return [script.ALGORITHM, *options, "--", *build_script_argv(script, **overrides)]


def train_seeds(script, runs_dir, seeds=(1, 2), **overrides):
    """Return the run directories, in the order of their seeds."""
    run_multiseed(build_argv(script, runs_dir, seeds, **overrides))
    return [next(Path(runs_dir).absolute().glob(f"*__seed{seed}")) for seed in sorted(seeds)]


def train_seeds_until_interrupt(script, runs_dir, step, **overrides):
    def interrupt(running_stack):
        if running_stack.step >= step:
            raise SimulatedInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedInterrupt):
        spy_on_method(patch, stack.Stack, "run_iteration", interrupt)
        train_seeds(script, runs_dir, **overrides)


def assert_stacks_equal(run_dirs, expected_dirs):
    for run_dir, expected in zip(run_dirs, expected_dirs, strict=True):
        assert read_eval_rows(run_dir) == read_eval_rows(expected)
        for name in ("policy.pt", "best.pt"):
            torch.testing.assert_close(torch.load(run_dir / name), torch.load(expected / name), atol=0, rtol=0)
        networks = [load_checkpoint(directory)["networks"] for directory in (run_dir, expected)]
        torch.testing.assert_close(*networks, atol=0, rtol=0)


@parametrize_scripts(rud_td3, rud_ddpg)
def test_worker_collects_what_script_collects(script, tmp_path):
    overrides = {"env_id": "Hopper-v4", "fixed_frames": 90, "total_timesteps": 90, "learning_starts": 40}
    run_dirs = train_seeds(script, tmp_path / "stack", (7, 3), **overrides)
    rows = torch.load(run_dirs[0] / "stack.pt")["learner"]["buffer"]["rows"]
    for index, seed in enumerate((3, 7)):
        single = run_training(script, tmp_path / str(seed), seed=seed, **overrides)
        torch.testing.assert_close(
            rows[:, index], load_checkpoint(single)["buffer"]["rows"], atol=1e-5, rtol=1e-4
        )
        assert not rows[:, index, -1].all()  # An episode has ended.
        assert read_tensorboard_scalars(run_dirs[index], "charts/episodic_length") == read_tensorboard_scalars(
            single, "charts/episodic_length"
        )
        first_returns = [
            float(read_eval_rows(run_dir)[0]["return_mean"]) for run_dir in (run_dirs[index], single)
        ]
        assert first_returns[0] == pytest.approx(first_returns[1], rel=1e-5)


@parametrize_scripts(rud_td3, td3, rud_ddpg, ddpg)
def test_interrupted_and_extended_stack_is_bit_exact(script, tmp_path):
    overrides = {"buffer_size": 45, "env_id": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 13}}
    for step, seconds in [(3, 0), (27, 999)]:
        train_seeds_until_interrupt(
            script, "resumed", step, checkpoint_seconds=seconds, total_timesteps=40, **overrides
        )
    train_seeds(script, "resumed", total_timesteps=40, **overrides)
    run_dirs = train_seeds(script, "resumed", **overrides)
    assert_stacks_equal(run_dirs, train_seeds(script, "uninterrupted", (2, 1), **overrides))
    single = run_training(script, tmp_path / "single", **overrides)
    for row, expected in zip(read_eval_rows(run_dirs[1]), read_eval_rows(single), strict=True):
        assert (list(row), row["step"], row["updates"]) == (
            list(expected),
            expected["step"],
            expected["updates"],
        )


def test_each_seed_learns_and_its_policy_has_its_return(tmp_path):
    overrides = {"batch_size": 64, "learning_starts": 100, "total_timesteps": 700, "learning_rate": 3e-3}
    overrides |= {"hidden_sizes": (32, 32), "gamma": 0.5, "eval_frequency": 9999, "eval_episodes": 1}
    for seed, run_dir in enumerate(train_seeds(rud_td3, tmp_path, **overrides), 1):
        before, after = (float(row["return_mean"]) for row in read_eval_rows(run_dir))
        assert before < -1 < -0.3 < after
        loaded = policy.load(run_dir)
        env = rud_td3.make_env(loaded.args)
        episode_seed = rud_td3.derive_seed(seed, "evaluation", 700, 0)
        episode = rud_td3.run_eval_episode(loaded.actor, env, rud_td3.get_monitor(env), episode_seed)
        assert episode["return"] == pytest.approx(after, abs=1e-5)


def test_tools_read_stacked_seeds_and_pool_them_with_single_runs(tmp_path, capsys):
    _, second = train_seeds(rud_td3, tmp_path / "runs")
    assert second.name == "toy_envs-Reach-v0__rud_td3__F4__seed2"
    assert (read_config(second)["stacked_seeds"], get_run_status(second, "").state) == ([1, 2], "finished")
    run_training(rud_td3, tmp_path / "runs" / "single", seed=3)
    assert [(group.label, len(group.runs)) for group in group_runs(find_runs([tmp_path])[0])[0]] == [
        ("RUD-TD3, F = 4", 3)
    ]
    evaluate_saved_policy(second)
    export_policy(second, tmp_path / "policy.onnx")
    assert "over 10 episodes" in capsys.readouterr().out

    overrides = {"init_from": str(second), "total_timesteps": 4}
    for run_dir in [
        run_training(rud_td3, tmp_path / "tuned", **overrides),
        *train_seeds(rud_td3, "tuned", **overrides),
    ]:
        torch.testing.assert_close(load_checkpoint(run_dir)["networks"], load_checkpoint(second)["networks"])


def test_other_seeds_flags_or_script_are_rejected_with_resume_command(tmp_path):
    train_seeds_until_interrupt(rud_td3, "runs", 28, checkpoint_seconds=0)
    run_dirs = sorted(tmp_path.glob("runs/*"))
    snapshots = [snapshot_directory(run_dir) for run_dir in run_dirs]
    for seeds in [(1,), (2,), (1, 2, 3), (0, 2)]:
        with pytest.raises(ToolError, match=r"seeds \[1, 2\].* rud_tools resume "):
            train_seeds(rud_td3, "runs", seeds)
    with pytest.raises(ToolError, match=r"--gamma 0.99 \(now 0.5\)"):
        train_seeds(rud_td3, "runs", gamma=0.5)
    with pytest.raises(rud_td3.RunError, match=f"rud_tools resume {run_dirs[1]}"):
        run_training(rud_td3, run_dirs[1], seed=2)
    assert [snapshot_directory(run_dir) for run_dir in run_dirs] == snapshots

    resume_run([str(run_dirs[1])])
    assert_stacks_equal(run_dirs, train_seeds(rud_td3, "uninterrupted"))


def test_existing_results_are_never_overwritten(tmp_path, capsys):
    first, second = train_seeds(rud_td3, "runs")
    snapshot = snapshot_directory(second)
    (second / "eval.csv").unlink()
    train_seeds(rud_td3, "runs")  # rewrites the file from the stack's checkpoint
    assert (second / "eval.csv").read_bytes() == snapshot["eval.csv"]
    (first / "stack.pt").unlink()
    train_seeds(rud_td3, "runs")
    assert capsys.readouterr().out.count("already at step 60") == 2
    with pytest.raises(ToolError, match=r"without .*stack\.pt"):
        train_seeds(rud_td3, "runs", total_timesteps=80)

    shutil.rmtree(first)
    with pytest.raises(ToolError, match=r"only some seeds .*stack\.pt"):
        train_seeds(rud_td3, "runs")
    run_training(rud_td3, first)
    with pytest.raises(ToolError, match="as a single run"):
        train_seeds(rud_td3, "runs")


@pytest.mark.parametrize(
    ("seeds", "overrides", "message"),
    [
        ((1, 1), {}, r"--seeds .* \[1, 1\]"),
        ((-1, 1), {}, r"--seeds .* \[-1, 1\]"),
        ((1, 2), {"seed": 3}, "--seed is set for each seed"),
        ((1, 2), {"track": True}, "--track"),
        ((1, 2), {"tau": 7}, "--tau .* got 7"),
        ((1, 2), {"env_id": "CartPole-v1"}, "action_space"),
        ((1, 2), {"env_id": "edge_case_envs:NormalizedReward-v0"}, "running statistics"),
        ((1, 2), {"buffer_size": 10**12, "total_timesteps": 10**12}, "2 seeds .* GB.*--buffer-size"),
        (range(10**4), {}, "10000 seeds .* GB.*--seeds"),
    ],
)
def test_bad_input_is_rejected_before_directory_exists(seeds, overrides, message):
    with pytest.raises(ToolError, match=message):
        train_seeds(rud_td3, "runs", seeds, **overrides)
    assert not Path("runs").exists()


def test_other_code_is_rejected(tmp_path, monkeypatch):
    with pytest.raises(ToolError, match="cannot stack rud_sac"):
        run_multiseed(["rud_sac", "--seeds", "1", "--runs-dir", "runs"])
    create_modified_script("rud_td3_continuous.py", *RELU_TO_ELU_EDIT)
    monkeypatch.setattr(scripts, "SCRIPTS_DIR", tmp_path)
    with pytest.raises(ToolError, match="not the released script"):
        train_seeds(rud_td3, "runs")


def test_nan_reward_stops_stack_and_names_seed():
    env_kwargs = {"what": "reward", "value": "nan", "at": 33}
    with pytest.raises(ToolError, match=r"seed 1, at step 33: .* reward=nan"):
        train_seeds(rud_td3, "runs", env_id="toy_envs:Poisoned-v0", env_kwargs=env_kwargs, eval_episodes=0)
    assert [get_run_status(run_dir, "").state for run_dir in Path("runs").iterdir()] == ["failed"] * 2


def test_divergence_names_seed_and_keeps_checkpoint(monkeypatch):
    def corrupt_second_seed(running_stack):
        if running_stack.step == 28:
            running_stack.learner.agent.critic.qf2[0].weight.data[1] = torch.nan

    spy_on_method(monkeypatch, stack.Stack, "run_iteration", corrupt_second_seed)
    with pytest.raises(ToolError, match=r"(?s)seed 2, at step 32.*diverged"):
        train_seeds(rud_td3, "runs", checkpoint_seconds=0)
    assert torch.load(next(Path("runs").glob("*/stack.pt")))["runs"][1]["step"] == 28


def test_nondeterministic_env_defers_evaluations_as_script_does(tmp_path):
    overrides = {"env_id": "edge_case_envs:UnseededSensorEnv-v0", "env_kwargs": {"max_episode_steps": 30}}
    for run_dir in train_seeds(rud_td3, tmp_path, eval_frequency=8, total_timesteps=100, **overrides):
        assert [int(row["step"]) for row in read_eval_rows(run_dir)] == [0, 8, 40, 72, 100]
        assert "nondeterministic" in (run_dir / "warnings.txt").read_text()


def test_changed_env_is_rejected_until_allowed():
    overrides = {"env_id": "edge_case_envs:FileRewardEnv-v0"}
    Path("reward.txt").write_text("1")
    train_seeds(rud_td3, "runs", **overrides)
    Path("reward.txt").write_text("-1")
    with pytest.raises(ToolError, match="behavior has changed"):
        train_seeds(rud_td3, "runs", total_timesteps=80, **overrides)
    for run_dir in train_seeds(rud_td3, "runs", total_timesteps=80, allow_env_change=True, **overrides):
        assert load_checkpoint(run_dir)["evaluator"]["best_return"] == -10
        assert "replay buffer" in (run_dir / "warnings.txt").read_text()


@pytest.mark.parametrize("event", ["SIGINT", "SIGTERM", "SIGKILL", "worker dies"])
def test_no_worker_outlives_stack(event):
    argv = build_argv(rud_td3, "runs", env_id="edge_case_envs:SubprocessEnv-v0", total_timesteps=10**6)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "rud_tools", "multiseed", *argv]
    with subprocess.Popen(command, env=SUBPROCESS_ENV, start_new_session=True, **pipes) as process:
        next(line for line in process.stdout if "steps/s" in line)
        pids = sorted(tuple(map(int, path.name.split("-")[1:])) for path in Path().glob("server-*"))
        if event == "worker dies":
            for pid in pids[-1]:  # the second worker, and its simulator
                os.kill(pid, signal.SIGKILL)
        elif event == "SIGKILL":
            process.kill()
        else:
            os.killpg(process.pid, getattr(signal, event))
        stderr = process.communicate(timeout=60)[1]
    wait_until(lambda: not any(is_process_alive(pid) for pair in pids for pid in pair))

    saved_step = torch.load(next(Path("runs").glob("*/stack.pt")))["runs"][0]["step"]
    expected_code = {"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -9, "worker dies": 1}[event]
    assert (process.returncode, saved_step >= 20) == (expected_code, event in ("SIGINT", "SIGTERM"))
    assert ("the worker process of seed 2 died" in stderr) == (event == "worker dies")
    assert "Traceback" not in stderr


@needs_gpu
@parametrize_scripts(rud_td3, td3, rud_ddpg)
def test_graphs_equal_eager_updates_and_resume_bit_exact(script, monkeypatch):
    captures = spy_on_method(monkeypatch, Learner, "capture_graph", lambda _: None)
    eager = train_seeds(script, "eager", cuda=True, cuda_graphs=False)
    assert not captures
    assert_stacks_equal(train_seeds(script, "graphs", cuda=True), eager)
    assert len(captures) == getattr(make_test_args(script), "policy_frequency", 1)
    train_seeds_until_interrupt(script, "resumed", 27, cuda=True, checkpoint_seconds=0)
    assert_stacks_equal(train_seeds(script, "resumed", cuda=True), eager)
    assert read_config(eager[0])["device"] == "cuda"
