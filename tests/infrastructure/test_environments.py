"""The environments that users bring."""

import numpy as np
import pytest
import torch
from project import CPU, MUJOCO_ENV_IDS, SINGLE_ENV_SCRIPTS, parametrize_scripts, ppo, rud_td3
from run_files import read_eval_rows
from training import make_test_args, run_training, train_until_interrupt


def make_spaces_args(**kwargs):
    return {"env_id": "toy_envs:Spaces-v0", "env_kwargs": kwargs}


@pytest.mark.parametrize(
    "env_id",
    [
        *MUJOCO_ENV_IDS,
        *(env_id.replace("-v4", "-v5") for env_id in MUJOCO_ENV_IDS),
        "Pendulum-v1",
        "toy_envs:toys/Reach-v0",
    ],
)
def test_environment_trains(env_id, tmp_path):
    run_training(rud_td3, tmp_path, env_id=env_id, env_kwargs={"max_episode_steps": 5}, total_timesteps=12)
    assert read_eval_rows(tmp_path)[-1]["updates"] == "6"


@parametrize_scripts(rud_td3, ppo)
@pytest.mark.parametrize(
    ("observations", "actions"),
    [("float64", "float64"), ("image", "matrix"), ("dict", "scalar"), ("vector", "pinned")],
)
def test_any_flat_enough_observations_and_bounded_actions_train_and_resume(
    script, observations, actions, tmp_path, capsys
):
    overrides = make_spaces_args(observations=observations, actions=actions) | {"checkpoint_seconds": 0}
    overrides["env_kwargs"]["max_episode_steps"] = 5
    train_until_interrupt(script, tmp_path, 14, **overrides)
    assert read_eval_rows(run_training(script, tmp_path, **overrides))[-1]["step"] == "60"
    assert not capsys.readouterr().err


@pytest.mark.parametrize("actions", ["skewed", "float64", "matrix", "scalar", "pinned"])
def test_each_dimension_reaches_both_of_its_ends_and_never_passes_them(actions):
    env = rud_td3.make_env(make_test_args(rud_td3, **make_spaces_args(actions=actions)))
    space = env.unwrapped.action_space
    for value, expected in [(-1, space.low), (1, space.high), (-1.5, space.low), (7, space.high)]:
        env.reset()
        env.step(np.full(env.action_space.shape, value, np.float32))
        assert np.array_equal(env.unwrapped.action, expected)


def test_centred_actor_acts_in_middle_of_each_range():
    env = rud_td3.make_env(make_test_args(rud_td3, **make_spaces_args(actions="skewed")))
    env.reset()
    env.step(np.zeros(3, np.float32))
    assert env.unwrapped.action.tolist() == [0.5, 1, 0]


def test_env_kwargs_reach_environment():
    args = rud_td3.Args(env_id="Ant-v4", env_kwargs='{"use_contact_forces": true}')
    assert rud_td3.make_env(args).observation_space.shape == (111,)


@parametrize_scripts(*SINGLE_ENV_SCRIPTS)
def test_last_evaluation_is_saved_policy_without_noise(script, tmp_path):
    actor = script.Agent(make_test_args(script), 1, 1, CPU).actor
    actor.load_state_dict(torch.load(run_training(script, tmp_path) / "policy.pt", weights_only=True))
    env, returns = script.make_env(make_test_args(script)), [0.0, 0.0]
    for episode in range(2):
        obs, _ = env.reset(seed=script.derive_seed(1, "evaluation", 60, episode))
        for _ in range(10):
            obs, reward, *_ = env.step(actor(torch.tensor(obs)).detach().numpy())
            returns[episode] += reward
    row = read_eval_rows(tmp_path)[-1]
    assert float(row["return_mean"]) == pytest.approx(np.mean(returns), abs=1e-5)
    assert float(row["return_std"]) == pytest.approx(np.std(returns), abs=1e-5)
