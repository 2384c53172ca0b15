"""The schedule, and what the loops put in the buffer."""

import json
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from project import (
    CPU,
    OFF_POLICY_SCRIPTS,
    SINGLE_ENV_SCRIPTS,
    baselines,
    ddpg,
    parametrize_scripts,
    ppo,
    rud_ddpg,
    rud_sac,
    rud_td3,
    td3,
)
from run_files import are_weights_equal, load_checkpoint, read_eval_rows, read_tensorboard_scalars
from spies import spy_on_method
from training import make_test_args, run_training

COUNTER = "toy_envs:Counter-v0"


@pytest.mark.parametrize(("rud", "classical"), [(rud_td3, td3), (rud_ddpg, ddpg)], ids=["td3", "ddpg"])
def test_rud_with_one_fixed_step_is_classical_script_bit_for_bit(rud, classical, tmp_path):
    overrides = {"env_id": "Hopper-v4", "total_timesteps": 120, "eval_frequency": 60}
    baseline = run_training(classical, tmp_path / "classical", **overrides)
    one, two = (
        run_training(rud, tmp_path / str(frames), fixed_frames=frames, **overrides) for frames in (1, 2)
    )
    assert are_weights_equal(baseline, one)
    assert read_eval_rows(baseline) == read_eval_rows(one)
    assert not are_weights_equal(baseline, two)


@parametrize_scripts(rud_td3, rud_ddpg)
@given(total=st.integers(1, 60), frames=st.integers(1, 70), starts=st.integers(0, 40), every=st.integers(5, 30))
@example(total=1050, frames=250, starts=1000, every=300)
def test_every_step_after_warm_up_gets_one_update_at_its_blocks_end(script, total, frames, starts, every):
    events = []
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as run_dir:
        for method in ("sample_random_action", "explore", "update"):
            spy_on_method(patch, script.Agent, method, lambda *_, method=method: events.append(method))
        overrides = {"fixed_frames": frames, "learning_starts": starts, "eval_frequency": every}
        rows = read_eval_rows(run_training(script, run_dir, env_id=COUNTER, total_timesteps=total, **overrides))

    expected, pending_updates, ends = [], 0, []
    for t in range(1, total + 1):
        expected.append("explore" if t > starts else "sample_random_action")
        pending_updates += t > starts
        if t % frames == 0 or t == total:
            expected, pending_updates, ends = expected + ["update"] * pending_updates, 0, [*ends, t]
    assert events == expected
    due = {0, total} | {min(end for end in ends if end >= t) for t in range(every, total + 1, every)}
    assert [(int(row["step"]), int(row["updates"])) for row in rows] == [
        (t, max(t - starts, 0)) for t in sorted(due)
    ]


@pytest.mark.parametrize("frames", [1, 3, 4])
def test_delay_counts_updates_since_run_began(frames, tmp_path, monkeypatch):
    def get_weight_vectors(agent, _batch):
        networks = (agent.actor, agent.target_actor, agent.target_critic)
        return [torch.nn.utils.parameters_to_vector(network.parameters()).detach() for network in networks]

    seen = spy_on_method(monkeypatch, rud_td3.Agent, "update", get_weight_vectors)
    run_training(rud_td3, tmp_path, total_timesteps=13, learning_starts=0, fixed_frames=frames)
    for history in zip(*seen, strict=True):
        assert [n for n in range(1, 13) if not torch.equal(history[n - 1], history[n])] == [2, 4, 6, 8, 10, 12]


@parametrize_scripts(rud_td3, rud_ddpg)
def test_each_update_of_block_has_its_own_batch_from_buffer_that_holds_block(script, tmp_path, monkeypatch):
    batches = spy_on_method(
        monkeypatch, script.Agent, "update", lambda _, batch: tuple(batch.obs.flatten().tolist())
    )
    overrides = {"total_timesteps": 5, "fixed_frames": 5, "learning_starts": 0, "batch_size": 64}
    run_training(script, tmp_path, env_id=COUNTER, env_kwargs={"length": 9}, **overrides)
    assert len(set(batches)) == len(batches) == 5
    assert all(set(batch) == {0, 1, 2, 3, 4} for batch in batches)


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
@pytest.mark.parametrize(("ending", "target"), [("truncated", 10.9), ("terminated", 1), ("both", 1)])
def test_only_termination_stops_bootstrap(script, ending, target, tmp_path, monkeypatch):
    batches = spy_on_method(monkeypatch, script.Agent, "update", lambda _, batch: batch)
    run_training(
        script, tmp_path, env_id=COUNTER, env_kwargs={"length": 1, "ending": ending}, total_timesteps=7
    )
    agent = script.Agent(make_test_args(script), 1, 1, CPU)
    if script is rud_sac:
        agent.log_alpha.data.fill_(-99)  # no bonus for entropy
    for name, weight in agent.target_critic.named_parameters():
        weight.data.fill_(10 if name.endswith("bias") else 0)
    assert agent.compute_target_q(batches[0]).flatten().tolist() == pytest.approx([target] * 8)


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_no_transition_crosses_episodes(script, tmp_path):
    rows = load_checkpoint(run_training(script, tmp_path, env_id=COUNTER, total_timesteps=9))["buffer"]["rows"]
    assert rows[:, [0, 3, 4]].tolist() == [[0, 1, 1], [1, 2, 1], [2, 3, 0]] * 3


@parametrize_scripts(rud_td3, rud_ddpg, ppo)
def test_returns_are_logged_where_episodes_straddle_blocks(script, tmp_path):
    block = {"num_steps": 2} if script is ppo else {"fixed_frames": 2}
    run_training(script, tmp_path, env_id=COUNTER, total_timesteps=9, **block)
    assert read_tensorboard_scalars(tmp_path, "charts/episodic_return") == [(3, 3), (6, 3), (9, 3)]
    assert read_tensorboard_scalars(tmp_path, "charts/episodic_length") == [(3, 3), (6, 3), (9, 3)]


@parametrize_scripts(rud_ddpg, ddpg)
def test_noise_resets_at_episode_ends_only(script, tmp_path, monkeypatch):
    fresh = spy_on_method(
        monkeypatch, script.OrnsteinUhlenbeckNoise, "sample", lambda noise: not noise.state.any()
    )
    run_training(script, tmp_path, env_id=COUNTER, total_timesteps=9, learning_starts=0)
    assert fresh == [True, False, False] * 3


def test_buffer_yields_only_rows_that_it_holds():
    buffer, zero = rud_td3.ReplayBuffer(5, 1, 1, CPU), np.zeros(1)
    for rewards, snapshot in [([1, 2, 3], {1, 2, 3}), ([4, 5, 6, 7], {3, 4, 5, 6, 7})]:
        for reward in rewards:
            buffer.add(zero, zero, reward, zero, False)
        assert set(buffer.sample(500).reward.flatten().tolist()) == snapshot


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_warm_up_actions_are_uniform(script, tmp_path):
    run_training(script, tmp_path, total_timesteps=1000, learning_starts=999, eval_frequency=1000)
    counts, _ = np.histogram(load_checkpoint(tmp_path)["buffer"]["rows"][:, 1], bins=4, range=(-1, 1))
    assert counts.sum() == 1000
    assert counts.min() > 200


def test_no_two_episodes_of_training_or_evaluation_start_alike(tmp_path, monkeypatch):
    import toy_envs

    seeds, reset = [], toy_envs.Reach.reset
    monkeypatch.setattr(
        toy_envs.Reach, "reset", lambda env, seed, options: seeds.append(seed) or reset(env, seed=seed)
    )
    run_training(rud_td3, tmp_path / "1", seed=1)
    run_training(rud_td3, tmp_path / "2", seed=2)
    seeds = [seed for seed in seeds if seed is None or seed >= 10]  # The probe uses the seeds below 10.
    assert None not in seeds
    assert len(set(seeds)) == len(seeds) == 2 * (6 + 4 * 2)


@parametrize_scripts(*SINGLE_ENV_SCRIPTS)
def test_script_learns_small_environment(script, tmp_path):
    overrides = {"batch_size": 64, "learning_starts": 100, "total_timesteps": 700}
    if script is ppo:
        overrides = {"num_steps": 400, "update_epochs": 20, "learning_rate": 3e-3, "total_timesteps": 4000}
    elif script is baselines:
        overrides = {"batch_size": 64, "num_steps": 20, "num_updates": 10, "total_timesteps": 3000}
        overrides["critic_weight_decay"] = 0.0
    elif script in (td3, rud_td3, rud_sac):
        overrides |= {"learning_rate": 3e-3}
    else:
        overrides |= {"actor_learning_rate": 1e-3, "critic_learning_rate": 3e-3, "critic_weight_decay": 0.0}
    run_training(
        script, tmp_path, hidden_sizes=(32, 32), gamma=0.5, eval_frequency=9999, eval_episodes=10, **overrides
    )
    before, after = (float(row["return_mean"]) for row in read_eval_rows(tmp_path))
    assert before < -1.5
    assert after > -0.5
    assert json.loads((tmp_path / "config.json").read_text())["algorithm"] == script.ALGORITHM
