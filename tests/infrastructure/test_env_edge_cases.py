"""Simulators that are not well behaved get a true score or an error."""

import re
import signal
import subprocess
from pathlib import Path

import edge_case_envs
import numpy as np
import pytest
from processes import SUBPROCESS_ENV, is_process_alive, run_command
from project import parametrize_scripts, ppo, rud_ddpg, rud_td3, td3
from run_files import (
    are_weights_equal,
    load_checkpoint,
    read_eval_rows,
    read_returns,
    read_tensorboard_scalars,
    snapshot_directory,
)
from script_edits import LAST_WRAPPER_CALL, create_modified_script
from spies import spy_on_method
from training import build_command, run_training, train_until_interrupt

from rud_tools import ToolError
from rud_tools.policy.enjoy import evaluate_saved_policy
from rud_tools.policy.export import export_policy
from rud_tools.report import data_files, tables
from rud_tools.report.groups import group_runs
from rud_tools.report.report import generate_report
from rud_tools.runs.reader import find_runs
from rud_tools.runs.status import print_status


def make_env_args(name, **kwargs):
    return {"env_id": f"edge_case_envs:{name}-v0", "env_kwargs": kwargs}


def read_printed_return(run_dir, capsys, **options):
    capsys.readouterr()
    evaluate_saved_policy(run_dir, **options)
    return capsys.readouterr().out.splitlines()[0].split(": ")[-1]


def create_script_with_wrapper(wrapper):
    return create_modified_script(
        "mine.py", LAST_WRAPPER_CALL, f"    env = gym.wrappers.{wrapper}\n{LAST_WRAPPER_CALL}"
    )


@parametrize_scripts(rud_td3, ppo)
@pytest.mark.parametrize("name", ["SharedStateEnv", "SingleInstanceEnv"])
def test_single_instance_env_trains_and_scores_as_well_behaved_one_does(script, name, tmp_path, capsys):
    overrides = {"eval_frequency": 12}  # in the middle of episodes
    train_until_interrupt(
        script, tmp_path / "lone", 35, checkpoint_seconds=0, **overrides, **make_env_args(name)
    )
    single_instance = run_training(script, tmp_path / "lone", **overrides, **make_env_args(name))
    usual = run_training(script, tmp_path / "usual", **overrides, **make_env_args("PointMassEnv"))
    assert are_weights_equal(single_instance, usual)
    assert read_eval_rows(single_instance) == read_eval_rows(usual)
    assert read_printed_return(single_instance, capsys) == read_printed_return(usual, capsys)


def test_single_instance_env_is_exported(tmp_path):
    export_policy(
        run_training(td3, tmp_path / "run", **make_env_args("SingleInstanceEnv")), tmp_path / "a.onnx"
    )
    assert (tmp_path / "a.onnx").exists()


def test_shared_simulator_with_noisy_sensor_gets_its_true_score(tmp_path):
    noisy, clean = (
        run_training(rud_td3, tmp_path / name, **make_env_args(name))
        for name in ("UnseededSensorEnv", "PointMassEnv")
    )
    assert read_returns(noisy) == pytest.approx(read_returns(clean), abs=0.01)


def test_episodes_longer_than_evaluation_interval_still_reach_their_ends(tmp_path, monkeypatch):
    fresh_noise = spy_on_method(
        monkeypatch, rud_ddpg.OrnsteinUhlenbeckNoise, "sample", lambda noise: not noise.state.any()
    )
    overrides = {"eval_frequency": 8, "total_timesteps": 100, "learning_starts": 0}
    run_training(rud_ddpg, tmp_path, **overrides, **make_env_args("UnseededSensorEnv", max_episode_steps=30))
    # The first replay fails at step 8. After that, an evaluation waits for the block in which an episode ends.
    assert [int(row["step"]) for row in read_eval_rows(tmp_path)] == [0, 8, 40, 72, 100]
    assert read_tensorboard_scalars(tmp_path, "charts/episodic_length") == [(38, 30), (70, 30)]
    assert np.flatnonzero(fresh_noise).tolist() == [0, 8, 38, 40, 70, 72]
    assert "is nondeterministic" in (tmp_path / "warnings.txt").read_text()


def test_no_transition_joins_episode_that_evaluation_ended_to_next(tmp_path):
    rows = load_checkpoint(run_training(td3, tmp_path, eval_frequency=7, **make_env_args("UnseededEnv")))[
        "buffer"
    ]["rows"].numpy()
    moves = (rows[:, 3] - rows[:, 0]) / 0.2 - rows[:, 1]  # what the environment added to each action
    assert moves.min() > -1e-3
    assert moves.max() < 1 + 1e-3


def test_replay_that_has_failed_is_never_tried_again_even_after_stop(tmp_path, monkeypatch):
    train_until_interrupt(
        td3, tmp_path, 35, eval_frequency=7, checkpoint_seconds=0, **make_env_args("UnseededEnv")
    )
    steps = spy_on_method(monkeypatch, td3.ResumableEnv, "step", lambda env, _: env.step_count)
    run_training(td3, tmp_path, eval_frequency=7, **make_env_args("UnseededEnv"))
    assert steps == list(range(34, 60))


def test_curriculum_is_scored_at_trainings_own_stage(tmp_path):
    last = read_eval_rows(
        run_training(td3, tmp_path, total_timesteps=140, eval_frequency=140, **make_env_args("RewardShiftEnv"))
    )[-1]
    assert (last["return_mean"], last["success_rate"]) == ("-10.0", "0.0")


@pytest.mark.parametrize("frequency", [20, 7])
def test_cyclic_scenario_env_is_scored_over_all_of_its_scenarios(frequency, tmp_path, capsys):
    run_dir = run_training(
        td3, tmp_path, eval_episodes=10, eval_frequency=frequency, **make_env_args("CyclicScenarioEnv")
    )
    assert set(read_returns(run_dir)) == {4.5}
    assert read_printed_return(run_dir, capsys).startswith("return 4.5 ")


def test_long_episode_that_ends_by_itself_is_not_cut(tmp_path, capsys):
    overrides = {"env_kwargs": {"length": 10_050}, "eval_episodes": 1, "total_timesteps": 7}
    assert read_returns(run_training(td3, tmp_path, env_id="toy_envs:Counter-v0", **overrides)) == [10_050] * 2
    assert read_printed_return(tmp_path, capsys, episodes=1).startswith("return 10050 ")


def test_endless_episode_stops_run_and_what_was_learned_is_kept(tmp_path, monkeypatch):
    def remove_episode_limit(run, step):
        if step == 40:
            run.env.unwrapped.length = None

    monkeypatch.setattr(td3, "MAX_EVAL_EPISODE_STEPS", 50)
    with pytest.MonkeyPatch.context() as patch:
        spy_on_method(patch, td3.Run, "end_iteration", remove_episode_limit)
        with pytest.raises(td3.RunError, match=r"(?s)exceeded 50 steps.*max_episode_steps.*--init-from"):
            run_training(td3, tmp_path / "endless", env_id="toy_envs:Counter-v0")
    assert load_checkpoint(tmp_path / "endless")["step"] == 40
    limited = {"env_kwargs": {"length": None, "max_episode_steps": 70}, "init_from": "endless"}
    assert set(
        read_returns(run_training(td3, tmp_path / "limited", env_id="toy_envs:Counter-v0", **limited))
    ) == {70}


@pytest.mark.parametrize("name", ["NormalizedObservation", "NormalizedReward", "NestedNormalizedEnv"])
def test_running_statistics_in_environment_are_rejected_before_directory_is_made(name, tmp_path):
    with pytest.raises(td3.RunError, match=r"Normalize.* keeps running statistics.*constants"):
        run_training(td3, tmp_path / "run", **make_env_args(name))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrapper", ["NormalizeObservation(env)", "NormalizeReward(env)"])
def test_running_statistics_in_forks_wrappers_are_rejected(wrapper, tmp_path):
    script = create_script_with_wrapper(wrapper)
    with pytest.raises(script.RunError, match="keeps running statistics"):
        run_training(script, tmp_path / "run")


def test_frozen_statistics_are_constants(tmp_path):
    frozen, plain = (
        run_training(td3, tmp_path / name, **make_env_args(name)) for name in ("Frozen", "PointMassEnv")
    )
    assert read_returns(frozen) == pytest.approx(read_returns(plain))


@pytest.mark.parametrize("episodes", [2, 0])
def test_fork_that_scales_its_rewards_is_scored_in_environments_own_units(episodes, tmp_path, capsys):
    script = create_script_with_wrapper("TransformReward(env, lambda reward: 5 * reward)")
    run_dir = run_training(script, tmp_path / "run", env_id="toy_envs:Counter-v0", eval_episodes=episodes)
    assert set(load_checkpoint(run_dir)["buffer"]["rows"][:, 2].tolist()) == {5}
    assert read_eval_rows(run_dir)[-1]["return_mean"] == "3.0"
    assert {value for _, value in read_tensorboard_scalars(run_dir, "charts/episodic_return")} == {3}
    assert read_printed_return(run_dir, capsys, script=Path("mine.py")).startswith("return 3 ")


def test_files_go_where_user_said_though_environment_changes_working_directory(tmp_path, monkeypatch):
    run_training(td3, "first", **make_env_args("ChdirEnv"))
    run_training(td3, "second", init_from="first", **make_env_args("ChdirEnv"))
    evaluate_saved_policy(Path("second"), out=Path("played.csv"))
    monkeypatch.chdir(tmp_path)
    export_policy(Path("second"), Path("a.onnx"))
    assert read_eval_rows(tmp_path / "second")[-1]["step"] == "60"
    assert (tmp_path / "played.csv").exists()
    assert (tmp_path / "a.onnx").exists()


@pytest.mark.parametrize("when", ["init", "reset", "step"])
def test_environment_that_seeds_global_generators_does_not_reach_agents(when, tmp_path):
    script = create_modified_script(
        "mine.py", "torch.randn_like(action)", "(np.random.rand() + random.random()) * torch.randn(1)"
    )
    for seed in (1, 2):
        reseeding = run_training(
            script, tmp_path / f"reseeding{seed}", seed=seed, **make_env_args("GlobalSeedingEnv", when=when)
        )
        assert are_weights_equal(
            reseeding,
            run_training(
                script, tmp_path / str(seed), seed=seed, **make_env_args("GlobalSeedingEnv", when="never")
            ),
        )
    assert not are_weights_equal(tmp_path / "1", tmp_path / "2")


@parametrize_scripts(rud_td3, ppo)
@pytest.mark.parametrize("rng_name", ["numpy", "python", "torch"])
def test_environment_that_draws_from_global_generator_repeats_and_resumes_bit_exact(
    script, rng_name, tmp_path, capsys
):
    overrides = make_env_args("GlobalRngEnv", rng_name=rng_name)
    first = run_training(script, tmp_path / "first", **overrides)
    assert are_weights_equal(
        first, run_training(script, tmp_path / "often", eval_frequency=4, eval_episodes=3, **overrides)
    )
    train_until_interrupt(script, tmp_path / "resumed", 37, checkpoint_seconds=0, **overrides)
    assert read_eval_rows(first) == read_eval_rows(run_training(script, tmp_path / "resumed", **overrides))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("episodes", "when"), [(2, "step 0"), (0, r"step [1-9]\d*")])
def test_unstable_simulation_stops_run_and_names_step(episodes, when, tmp_path):
    with pytest.raises(td3.RunError, match=f"at {when}, MuJoCo reports: .* unstable"):
        run_training(td3, tmp_path / "run", eval_episodes=episodes, **make_env_args("UnstableMujoco"))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]  # and no MUJOCO_LOG.TXT


@pytest.mark.parametrize("form", ["tensor", "array", "number", "only then"])
@pytest.mark.parametrize(("key", "rate"), [("success", 1), ("is_success", 0)])
def test_success_counts_at_any_step_and_is_success_at_last(key, rate, form, tmp_path, capsys):
    run_dir = run_training(td3, tmp_path, **make_env_args("TransientSuccessEnv", key=key, form=form))
    assert {float(row["success_rate"]) for row in read_eval_rows(run_dir)} == {rate}
    assert read_printed_return(run_dir, capsys).endswith(f"success rate {rate:.2f}")


def test_environment_that_resets_itself_is_judged_by_its_final_info(tmp_path, capsys):
    run_dir = run_training(td3, tmp_path, **make_env_args("AutoResetEnv"))
    assert {float(row["success_rate"]) for row in read_eval_rows(run_dir)} == {1}
    assert read_printed_return(run_dir, capsys).endswith("success rate 1.00")


@parametrize_scripts(rud_td3, ppo)
@pytest.mark.parametrize(("key", "episodes"), [("is_success", 7), ("success", 0)])
def test_success_is_logged_evaluated_and_reported(script, key, episodes, tmp_path, capsys):
    last = read_eval_rows(
        run_training(script, tmp_path, eval_episodes=episodes, **make_env_args("FinalSuccessEnv", key=key))
    )[-1]
    rate = float(last["success_rate"])
    assert rate == pytest.approx(float(last["return_mean"]))  # A success returns 1, and a failure 0.
    assert read_tensorboard_scalars(tmp_path, "eval/success_rate")[-1] == (60, pytest.approx(rate))
    assert tables.build_score_table(group_runs(find_runs([tmp_path])[0])[0])[0]["Success rate"] == f"{rate:.2f}"
    assert re.fullmatch(r"return (0\.[1-9]) .* success rate (?:\1)0", read_printed_return(tmp_path, capsys))


@pytest.mark.parametrize("kind", ["fraction", "overflow", "nested"])
def test_observation_that_its_declared_type_would_change_is_rejected(kind, tmp_path):
    with pytest.raises(td3.RunError, match=r"observation=.* is not representable"):
        run_training(td3, tmp_path, **make_env_args("IntegerSpaceEnv", kind=kind))
    assert (
        load_checkpoint(run_training(td3, tmp_path, **make_env_args("IntegerSpaceEnv", kind="whole")))[
            "buffer"
        ]["rows"][0, 0]
        == 3
    )


@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_environment_that_resets_itself_stores_its_true_last_observation(key, tmp_path):
    rows = load_checkpoint(
        run_training(td3, tmp_path, total_timesteps=10, **make_env_args("AutoResetEnv", key=key))
    )["buffer"]["rows"]
    assert rows[:, [0, 3]].tolist() == [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5]] * 2


def test_small_rewards_keep_their_digits_on_screen(tmp_path, capsys):
    score = read_returns(run_training(td3, tmp_path, **make_env_args("RescaledEnv", reward_scale=1e-4)))[-1]
    assert float(re.findall(r"return +(\S+)", capsys.readouterr().out)[-1]) == pytest.approx(score, rel=1e-4)
    print_status(tmp_path)
    assert float(capsys.readouterr().out.splitlines()[1].split()[5]) == pytest.approx(score, rel=1e-4)
    assert -0.01 < float(read_printed_return(tmp_path, capsys).split()[1]) < 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_closes_simulator(stop):
    argv = build_command(td3, "run", total_timesteps=10**6, **make_env_args("SubprocessEnv"))
    with subprocess.Popen(argv, env=SUBPROCESS_ENV, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if "steps/s" in line)
        run.send_signal(stop)
        run.communicate()
    (server,) = Path().glob("server-*")
    assert run.returncode == -stop
    assert not is_process_alive(server.name.split("-")[-1])


ENDS = {
    "a time limit": "TimeLimit(env, 999)",
    "an early end": "TransformReward(type('Early', (gym.Wrapper,), {'step': early})(env), float)",
    "a hidden end": "TransformReward(type('Late', (gym.Wrapper,), {'step': late})(env), float)",
}
STEPS = """
def early(env, action):
    return *env.env.step(action)[:2], True, False, {}
def late(env, action):
    return *env.env.step(action)[:2], False, False, {}
def wrap_env"""


@pytest.mark.parametrize("episodes", [2, 0])
@pytest.mark.parametrize("wrapper", ENDS.values(), ids=ENDS)
def test_wrapper_that_moves_episodes_end_is_rejected_before_any_score(wrapper, episodes, tmp_path):
    script = create_modified_script("mine.py", "\ndef wrap_env", STEPS, of=create_script_with_wrapper(wrapper))
    with pytest.raises(script.RunError, match=r"changes terminated or truncated.*max_episode_steps"):
        run_training(script, tmp_path / "run", eval_episodes=episodes)
    if (tmp_path / "run" / "eval.csv").exists():
        assert not any(row["return_mean"] for row in read_eval_rows(tmp_path / "run"))


def test_rejected_environment_is_closed(tmp_path):
    script = create_script_with_wrapper("NormalizeReward(env)")
    with pytest.raises(script.RunError):
        run_training(script, tmp_path / "run", **make_env_args("SingleInstanceEnv"))
    assert not edge_case_envs.SingleInstanceEnv.taken


def test_warning_is_shown_once_and_stays_with_run(tmp_path, capsys, monkeypatch):
    run_training(td3, tmp_path, **make_env_args("WarningEnv"))
    assert capsys.readouterr().err == "warning: the gearbox is hot\n"
    monkeypatch.setattr(edge_case_envs.WarningEnv, "step", edge_case_envs.PointMassEnv.step)
    run_training(td3, tmp_path, total_timesteps=80, **make_env_args("WarningEnv"))
    assert (tmp_path / "warnings.txt").read_text() == "the gearbox is hot\n"


def test_replay_detects_changed_data_without_probe(tmp_path):
    for reward, total in [(1, 60), (7, 80)]:
        Path("reward.txt").write_text(str(reward))
        run_training(
            td3, tmp_path / "run", total_timesteps=total, eval_episodes=0, **make_env_args("FileRewardEnv")
        )
    assert "not bit-exact" in (tmp_path / "run" / "warnings.txt").read_text()


def test_returns_of_training_episodes_skip_empty_cells_and_stay_apart(tmp_path):
    overrides = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"length": 19}, "eval_frequency": 2}
    rows = read_eval_rows(run_training(td3, tmp_path / "runs" / "0", eval_episodes=0, **overrides))
    assert {row["step"]: row["return_mean"] for row in rows if row["return_mean"]} == dict.fromkeys(
        ["20", "38", "58"], "19.0"
    )
    run_training(td3, tmp_path / "runs" / "2", seed=2, **overrides)
    run_training(td3, tmp_path / "runs" / "3", seed=3, eval_episodes=0, total_timesteps=30, **overrides)
    groups, messages = group_runs(find_runs([tmp_path / "runs"])[0])
    summary = data_files.build_summary_table(groups)[["seeds", "final_mean", "scored_on"]]
    assert summary.to_numpy().tolist() == [[1, 19, "evaluation"], [1, 19, "training"]]
    assert "no return in its last tenth" in messages[0]
    generate_report([tmp_path / "runs"], tmp_path / "out")
    assert "--eval-episodes 0" in (tmp_path / "out" / "report.md").read_text()


def test_without_evaluations_curriculum_sees_trainings_episodes_alone(tmp_path):
    run_training(td3, tmp_path, eval_episodes=0, total_timesteps=120, **make_env_args("RewardShiftEnv"))
    assert read_eval_rows(tmp_path)[-1]["success_rate"] == "1.0"


@pytest.mark.parametrize("change", ["bounds", "shape", "keys"])
def test_changed_space_is_rejected_with_old_and_new(change, tmp_path, monkeypatch):
    run_dir = run_training(td3, tmp_path / "run", **make_env_args("VariableSpacesEnv"))
    before = snapshot_directory(run_dir)
    monkeypatch.setenv("CHANGED", change)
    for use in (
        lambda: run_training(td3, run_dir, total_timesteps=80, **make_env_args("VariableSpacesEnv")),
        lambda: evaluate_saved_policy(run_dir),
        lambda: export_policy(run_dir, tmp_path / "a.onnx"),
    ):
        with pytest.raises((td3.RunError, ToolError), match=r"space has changed.*\nWas: .*\nNow: "):
            use()
    assert snapshot_directory(run_dir) == before


@pytest.mark.parametrize(
    ("name", "cause"), [("ConnectionErrorEnv", "ConnectionResetError"), ("FailingConstructorEnv", "no hinge")]
)
def test_error_in_users_code_keeps_its_traceback(name, cause):
    result = run_command(build_command(td3, "run", env_id=f"edge_case_envs:{name}-v0"))
    assert result.returncode == 1
    assert re.search(rf"(?s)Traceback.*edge_case_envs\.py.*{cause}", result.stderr)
    assert "--env-id" not in result.stderr
