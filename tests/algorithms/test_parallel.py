"""Collecting on several simulators. A worker takes seconds to start, so each test checks several facts."""

import os
import re
import signal
import subprocess
from pathlib import Path

import edge_case_envs
import gymnasium as gym
import numpy as np
import pytest
from processes import SUBPROCESS_ENV, is_process_alive, wait_until
from project import parallel, rud_td3
from run_files import are_weights_equal, load_checkpoint, read_eval_rows, read_returns, read_tensorboard_scalars
from spies import spy_on_method
from training import build_command, run_training, train_until_interrupt

from rud_tools import policy
from rud_tools.policy.enjoy import evaluate_saved_policy
from rud_tools.policy.export import export_policy
from rud_tools.report.report import generate_report
from rud_tools.runs.migrate import migrate_runs
from rud_tools.runs.status import print_status


def make_env_args(name, **kwargs):
    return {"env_id": f"edge_case_envs:{name}-v0", "env_kwargs": kwargs, "num_envs": 2}


def test_blocks_updates_and_episodes_are_whole_though_k_divides_nothing(tmp_path, monkeypatch):
    snapshot = spy_on_method(
        monkeypatch, parallel.ReplayBuffer, "sample", lambda buffer, size: (size, len(buffer))
    )
    overrides = {"num_envs": 3, "fixed_frames": 7, "total_timesteps": 31, "env_kwargs": {"length": 4}}
    run_training(parallel, tmp_path, env_id="toy_envs:Counter-v0", **overrides)
    assert [rows for size, rows in snapshot if size == 8] == [7] + [14] * 7 + [21] * 7 + [28] * 7 + [31] * 3
    rows = load_checkpoint(tmp_path)["buffer"]["rows"]
    assert (rows[:, 3] == rows[:, 0] + 1).all()  # No transition joins two episodes, or two simulators.
    assert rows[:, 0].int().bincount().tolist() == [9, 9, 7, 6]  # of 11, 10 and 10 steps that carry on
    assert read_tensorboard_scalars(tmp_path, "charts/episodic_return") == [
        (step, 4) for step in (10, 11, 12, 22, 23, 24)
    ]
    assert not (tmp_path / "warnings.txt").exists()


def test_run_resumes_bit_exact_whoever_finishes_first_and_tools_take_it(tmp_path, capsys):
    overrides = make_env_args("RandomLatencyEnv") | {
        "fixed_frames": 5,
        "eval_episodes": 3,
        "eval_frequency": 15,
    }
    uninterrupted = run_training(parallel, tmp_path / "runs" / "uninterrupted", **overrides)
    train_until_interrupt(parallel, tmp_path / "resumed", 37, checkpoint_seconds=0, **overrides)
    states = load_checkpoint(tmp_path / "resumed")["env"]["workers"]
    assert [len(state["episode_actions"]) for state in states] == [8, 7]
    assert states[0]["last_obs"] != states[1]["last_obs"]
    migrate_runs([tmp_path / "resumed"], script=Path(parallel.__file__))
    assert are_weights_equal(run_training(parallel, tmp_path / "resumed", **overrides), uninterrupted)
    assert read_eval_rows(tmp_path / "resumed") == read_eval_rows(uninterrupted)

    del overrides["num_envs"]
    serial = run_training(rud_td3, tmp_path / "runs" / "serial", **overrides)
    assert read_eval_rows(serial)[0] == read_eval_rows(uninterrupted)[0]  # one policy, on the same seeds
    assert [row["updates"] for row in read_eval_rows(serial)] == [
        row["updates"] for row in read_eval_rows(uninterrupted)
    ]

    print_status(uninterrupted)
    evaluate_saved_policy(uninterrupted)
    assert re.search("(?s)1 finished.*over 10 episodes", capsys.readouterr().out)
    export_policy(uninterrupted, tmp_path / "a.onnx")
    assert policy.load(uninterrupted).args.num_envs == 2
    generate_report([tmp_path / "runs"], tmp_path / "out")
    assert "| RUD-TD3-PARALLEL, F = 5 | RUD-TD3, F = 5 |" in (tmp_path / "out" / "report.md").read_text()


def test_cyclic_scenario_env_is_scored_over_all_of_its_scenarios(tmp_path):
    assert set(
        read_returns(run_training(parallel, tmp_path, eval_episodes=10, **make_env_args("CyclicScenarioEnv")))
    ) == {4.5}


def test_workers_warning_stays_with_run(tmp_path, capsys):
    run_training(parallel, tmp_path, **make_env_args("WarningEnv"))
    assert (tmp_path / "warnings.txt").read_text() == "the gearbox is hot\n"
    assert capsys.readouterr().err.count("gearbox") == 1


def test_nan_in_worker_stops_run_at_runs_step(tmp_path):
    nan_overrides = {
        "env_id": "toy_envs:Poisoned-v0",
        "env_kwargs": {"what": "reward", "value": "nan", "at": 33},
    }
    with pytest.raises(parallel.RunError, match=r"at step 33, .* reward=nan"):
        run_training(parallel, tmp_path, eval_episodes=0, checkpoint_seconds=0, **nan_overrides)
    assert load_checkpoint(tmp_path)["step"] == 32


@pytest.mark.parametrize(
    ("overrides", "kind", "message"),
    [
        (
            make_env_args("PointMassEnv") | {"num_envs": 5},
            parallel.RunError,
            "--num-envs .5. .* --fixed-frames .4.",
        ),
        (
            {"env_id": "OnlyHere-v0"},
            parallel.RunError,
            "(?s)module:Name-v0.*worker process must be able to import",
        ),
        (make_env_args("CrossProcessStateEnv"), parallel.RunError, "share state.*own server"),
        (make_env_args("CrossProcessStateEnv", noise=1e-3, seeded=False), parallel.RunError, "share state"),
        (make_env_args("UnstableMujoco"), parallel.RunError, "MuJoCo reports: .* unstable"),
        (
            make_env_args("ConnectionErrorEnv"),
            RuntimeError,
            r"(?s)Traceback.*edge_case_envs\.py.*ConnectionResetError",
        ),
    ],
    ids=["K above F", "not importable", "one server", "one noisy server", "unstable", "its own error"],
)
def test_what_cannot_work_is_rejected_at_step_0(overrides, kind, message, tmp_path, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "OnlyHere-v0", gym.envs.registration.EnvSpec("OnlyHere-v0", edge_case_envs.PointMassEnv)
    )
    with pytest.raises(kind, match=message):
        run_training(parallel, tmp_path / "run", **overrides)
    assert not (tmp_path / "run" / "eval.csv").exists()


def test_noisy_simulators_that_leave_each_other_alone_are_not_rejected(tmp_path):
    assert (
        read_eval_rows(run_training(parallel, tmp_path, **make_env_args("UnseededSensorEnv")))[-1]["step"]
        == "60"
    )
    assert "cannot be verified" in (tmp_path / "warnings.txt").read_text()


class FakeWorkerPool(parallel.WorkerPool):
    """Two noisy point masses with random starts, without worker processes. They may share a position."""

    def __init__(self, is_shared, seed):
        self.num_envs, self.is_shared = 2, is_shared
        self.positions, self.rng = [0.0, 0.0], np.random.default_rng(seed)

    def call_workers(self, method, worker_indices, seed, action):
        index = 0 if self.is_shared else worker_indices[0]
        if seed is not None:
            self.positions[index] = self.rng.uniform(-1, 1)
        self.positions[index] += 0.2 * action
        return [self.positions[index] + self.rng.normal(0, 1e-3, 1)]


def test_random_starts_neither_hide_shared_server_nor_suggest_one():
    for seed in range(200):
        with pytest.raises(parallel.RunError, match="share state"):
            FakeWorkerPool(is_shared=True, seed=seed).check_independence()
        with pytest.warns(UserWarning, match="cannot be verified"):
            FakeWorkerPool(is_shared=False, seed=seed).check_independence()


def send_signal(run, stop):
    """A terminal and Slurm signal every process."""
    if stop == "SIGKILL":
        run.kill()
    else:
        os.killpg(run.pid, signal.SIGINT if stop == "Ctrl-C" else signal.SIGTERM)


def start_training_process(**overrides):
    argv = build_command(parallel, "run", total_timesteps=10**6, **overrides)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(argv, env=SUBPROCESS_ENV, start_new_session=True, **pipes)


def test_it_says_what_it_checks_before_simulator_exists_and_saves_at_one_sigterm(tmp_path):
    with start_training_process(**make_env_args("SubprocessEnv")) as run:
        assert run.stdout.readline() == "Starting 2 environments, and checking that they are independent\n"
        assert not list(Path().glob("server-*"))
        next(line for line in run.stdout if "steps/s" in line)
        send_signal(run, "SIGTERM")
        run.communicate()
    assert run.returncode == -signal.SIGTERM
    assert load_checkpoint(tmp_path / "run")["step"] >= 20


@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGKILL"])
def test_workers_that_hang_in_c_are_killed(stop):
    with start_training_process(**make_env_args("HangingEnv")) as run:
        next(line for line in run.stdout if "steps/s" in line)
        Path("hang").touch()
        wait_until(lambda: list(Path().glob("hanging-*")))
        send_signal(run, stop)
        if stop == "Ctrl-C":
            run.stderr.readline()
            send_signal(run, stop)
        run.communicate(timeout=100)  # Left alone, they would hold the pipes for 300 s.
    workers = [path.name.split("-")[1] for path in Path().glob("worker-*")]
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_process_alive, workers)))


def test_script_leaves_np_append_alone():
    """NumPy 2.6 warned of it in every run."""
    assert "np.append" not in parallel.SCRIPT_SOURCE


@pytest.mark.parametrize("stop", ["Ctrl-C", "SIGTERM", "SIGKILL", "a worker dies"])
def test_no_worker_outlives_learner(stop, tmp_path):
    with start_training_process(checkpoint_seconds=0, **make_env_args("SubprocessEnv", pause=60)) as run:
        next(line for line in run.stdout if "steps/s" in line)
        workers, servers = map(
            list, zip(*(path.name.split("-")[1:] for path in Path().glob("server-*")), strict=True)
        )
        if stop == "a worker dies":
            os.kill(int(workers[0]), signal.SIGKILL)
            os.kill(int(servers[0]), signal.SIGKILL)  # which nothing is left to close
        else:
            Path("slow").touch()  # so that the stop finds the workers in the middle of a long step
            wait_until(lambda: Path("pausing").exists())
            send_signal(run, stop)
            if stop != "SIGKILL":
                assert run.stderr.readline().startswith("Stopping")
                send_signal(run, stop)
        errors = run.communicate(timeout=50)[1]
    wait_until(lambda: not any(map(is_process_alive, workers + servers)))
    assert len(workers) == 2
    assert load_checkpoint(tmp_path / "run")["step"] >= 16
    if stop == "a worker dies":
        assert (run.returncode, errors.count("\n")) == (1, 1)
        assert "a worker process died" in errors
    elif stop != "SIGKILL":
        assert errors == ""
