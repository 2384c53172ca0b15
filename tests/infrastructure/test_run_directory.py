"""The names and defaults that users' programs rely on."""

import json
import random
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from processes import SUBPROCESS_ENV, run_command
from project import (
    ALL_SCRIPTS,
    DISTINCT_AGENT_SCRIPTS,
    OFF_POLICY_SCRIPTS,
    ROOT,
    parallel,
    parametrize_scripts,
    ppo,
    rud_sac,
    rud_td3,
    td3,
)
from run_files import load_checkpoint, read_eval_rows, read_tensorboard_scalars
from training import build_command, build_script_argv, make_test_args, run_training, train_until_interrupt


def read_documented_defaults(script):
    """Each flag of the manual's two tables that the script has, with the words that give its default."""
    section = (ROOT / "docs" / "usage.md").read_text().split("## Flags")[1].split("\n## ")[0]
    column = {"td3": 1, "ddpg": 2, "sac": 3, "ppo": 4, "baselines": 5}[
        script.ALGORITHM.removeprefix("rud_").split("_")[0]
    ]
    for row in re.findall(r"(?m)^\| `--.*", section):
        cells = [cell.strip(" `") for cell in row.split("|")[1:-1]]
        names, argv = re.findall(r"--(?!no-)([\w-]+)", cells[0]), cells[1 if len(cells) == 3 else column]
        if names == ["num-envs"] and script is not parallel:
            continue
        if argv and (names != ["fixed-frames"] or "rud" in script.ALGORITHM):
            yield from zip((name.replace("-", "_") for name in names), argv.split(", "), strict=True)


@parametrize_scripts(*ALL_SCRIPTS)
def test_defaults_are_documented_ones(script):
    meanings = {"the file's name": script.__name__, "a new directory under `runs/": None, "none": None}
    meanings |= {"on": True, "off": False, "the usable cores; at most 4": script.Args.threads}

    def value(argv):
        if argv in meanings or not argv[0].isdigit():
            return meanings.get(argv, argv)
        return tuple(map(int, argv.split())) if " " in argv else float(argv)

    assert 1 <= script.Args.threads <= 4
    assert vars(script.Args()) == {name: value(argv) for name, argv in read_documented_defaults(script)}


@parametrize_scripts(*ALL_SCRIPTS)
def test_script_runs_when_copied_alone_to_empty_directory(script, tmp_path):
    copy = shutil.copy(script.__file__, tmp_path)
    argv = build_script_argv(script, env_id="HalfCheetah-v4", env_kwargs={"max_episode_steps": 9})
    result = run_command([sys.executable, copy, *argv], env=SUBPROCESS_ENV | {"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
    (run_dir,) = Path("runs").iterdir()
    assert str(run_dir) in result.stdout.splitlines()[0]
    assert [line.split()[1] for line in result.stdout.splitlines()[1:]] == ["0", "20", "40", "60"]
    assert not result.stderr
    assert not (run_dir / "warnings.txt").exists()
    assert {path.name for path in tmp_path.iterdir()} == {Path(copy).name, "runs"}


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
def test_directory_has_its_documented_files(script, tmp_path):
    config = json.loads((run_training(script, tmp_path) / "config.json").read_text())
    manual = (ROOT / "docs" / "usage.md").read_text().split("### Formats")[1]
    assert [name for name in config if f"`{name}`" not in manual] == []
    assert (config["format"], config["algorithm"] + "_continuous") == (5, script.__name__)
    assert (tmp_path / "script.py").read_bytes() == Path(script.__file__).read_bytes()
    assert set(config["args"]) == set(vars(script.Args())) - {"run_dir", "allow_env_change"}
    assert config["versions"]["torch"] == torch.__version__

    columns = "step,updates,seconds,return_mean,return_std" + ",q_mean,q_std,q_change" * (script is not ppo)
    columns += ",clip_bias" * (script in (td3, rud_td3, rud_sac))
    columns += ",action_saturation" * (script is not ppo)
    header, first, *later = (line.split(",") for line in (tmp_path / "eval.csv").read_text().splitlines())
    assert ",".join(header) == columns
    assert all(first[:5])
    assert not any(first[5:])
    for name, cell in list(zip(header, later[-1], strict=True))[1:]:
        assert read_tensorboard_scalars(tmp_path, f"eval/{name}")[-1] == (60, pytest.approx(float(cell)))
    for tag in ("charts/SPS", "losses/policy_loss" if script is ppo else "losses/qf1_loss"):
        assert read_tensorboard_scalars(tmp_path, tag)[-1][0] == 60

    policy, tensors = (
        torch.load(tmp_path / "policy.pt", weights_only=True),
        load_checkpoint(tmp_path)["networks"],
    )
    assert all(torch.equal(tensor, tensors[f"actor.{name}"]) for name, tensor in policy.items())


@parametrize_scripts(*OFF_POLICY_SCRIPTS[:4])
def test_q_change_spans_window_since_previous_evaluation(script, tmp_path):
    frozen = {"learning_rate": 0.0} if script in (td3, rud_td3) else {"critic_learning_rate": 0.0}
    assert {
        row["q_change"] for row in read_eval_rows(run_training(script, tmp_path / "frozen", **frozen))[1:]
    } == {"0.0"}
    # With one transition, which is always the same, q_change is the step between two values of q_mean.
    constant = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"length": 1}, "buffer_size": 1}
    still = {"exploration_noise": 0.0} if script in (td3, rud_td3) else {"ou_sigma": 0.0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Actor, "forward", lambda actor, obs: 0 * actor.net(obs))
        *_, before, after = read_eval_rows(run_training(script, tmp_path / "moving", **constant, **still))
    assert float(after["q_change"]) > 1e-3
    assert float(after["q_change"]) == pytest.approx(
        abs(float(after["q_mean"]) - float(before["q_mean"])), abs=1e-6
    )


@pytest.mark.parametrize("interrupted", [False, True])
def test_best_is_policy_of_best_evaluation(interrupted, tmp_path, monkeypatch):
    policies, scores = {}, {0: 1, 20: 5, 40: 9, 60: 5}

    def evaluate(env, actor, _seeds):
        policies[env.step_count] = {name: tensor.clone() for name, tensor in actor.state_dict().items()}
        return [{"return": scores[env.step_count], "success": None}]

    monkeypatch.setattr(td3.ResumableEnv, "evaluate_policy", evaluate)
    if interrupted:  # The score at step 40 is lost with the work since the checkpoint, and does not repeat.
        train_until_interrupt(td3, tmp_path, 25, checkpoint_seconds=0)
        train_until_interrupt(td3, tmp_path, 45)
    scores[40] = 2
    run_training(td3, tmp_path)
    for name, step in [("best.pt", 20), ("policy.pt", 60)]:
        torch.testing.assert_close(
            torch.load(tmp_path / name, weights_only=True), policies[step], atol=0, rtol=0
        )


def test_default_directories_are_flat_unique_and_telling():
    args = make_test_args(rud_td3, env_id="toy_envs:toys/Reach-v0", exp_name="../up", total_timesteps=8, seed=7)
    run_dirs = {rud_td3.train(args), rud_td3.train(args)}
    assert len(run_dirs) == 2
    for run_dir in run_dirs:
        assert run_dir.parent == Path.cwd() / "runs"
        assert run_dir.name.startswith("toy_envs-toys-Reach-v0__..-up__F4__seed7__")


def test_terminal_gets_progress_bar(tmp_path):
    argv = ["sh", "-c", 'stty cols 100 rows 20; exec "$@"', "-", *build_command(rud_td3, tmp_path)]
    on_a_terminal = f"import pty; pty.spawn({argv})"
    output = run_command([sys.executable, "-c", on_a_terminal], input="").stdout
    assert "60/60 [" in output
    assert "step/s]" in output


def test_train_hands_process_back_as_it_found_it(tmp_path):
    def overrides():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        listeners = warnings.showwarning, mujoco.get_mju_user_warning()
        listeners += (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
        return torch.get_num_threads(), Path.cwd(), list(warnings.filters), *listeners, *generators

    run_training(td3, tmp_path / "first")  # Imports may add filters.
    before = overrides()
    run_training(td3, tmp_path / "run", threads=2, env_id="edge_case_envs:ChdirEnv-v0")
    assert overrides() == before
