"""PPO's numbers, against calculations that share no code with the script."""

import numpy as np
import pytest
import torch
from project import CPU, ppo
from run_files import load_checkpoint, read_eval_rows
from scipy import stats
from spies import spy_on_method
from training import make_test_args, run_training


def make_agent(**changes):
    agent = ppo.Agent(make_test_args(ppo, **changes), 3, 2, CPU)
    with torch.no_grad():
        for weight in agent.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return agent


def compute_forward(network, x):
    weights, x = [weight.detach().double().numpy() for weight in network.parameters()], x.double().numpy()
    hidden = np.tanh(np.tanh(x @ weights[0].T + weights[1]) @ weights[2].T + weights[3])
    return hidden @ weights[4].T + weights[5]


def test_advantages_equal_sum_that_defines_them():
    agent = make_agent(gamma=0.9, gae_lambda=0.8)
    terminated, truncated = torch.zeros(12), torch.zeros(12)
    terminated[[2, 8]], truncated[[5, 8]] = 1, 1
    obs, reward, next_obs = torch.randn(12, 3), torch.randn(12), torch.randn(12, 3)
    batch = agent.compute_advantages(
        ppo.Rollout(obs, torch.randn(12, 2), reward, next_obs, terminated, truncated)
    )

    next_value = compute_forward(agent.critic, next_obs)[:, 0]
    next_value[[2, 8]] = 0  # but not at 5, the time limit, nor at 11, the rollout's end
    delta = reward.numpy() + 0.9 * next_value - compute_forward(agent.critic, obs)[:, 0]
    expected = [sum(0.72 ** (k - t) * delta[k] for k in range(t, t - t % 3 + 3)) for t in range(12)]
    assert batch.advantage.tolist() == pytest.approx(expected, abs=1e-5)


def test_loss_equals_float64_calculation():
    agent = make_agent(ent_coef=0.03, vf_coef=0.7)
    obs, action, advantage = torch.randn(64, 3), torch.randn(64, 2), torch.randn(64) + 1
    policy = stats.norm(
        compute_forward(agent.actor.net, obs), agent.actor.log_std.detach().double().exp().numpy()
    )
    log_prob, value = policy.logpdf(action.numpy()).sum(1), compute_forward(agent.critic, obs)[:, 0]
    old_log_prob, old_value = (torch.tensor(x).float() + 0.3 * torch.randn(64) for x in (log_prob, value))

    gains, errors = [], []
    for i, weight in enumerate(stats.zscore(advantage.double().numpy())):
        ratio, old = np.exp(log_prob[i] - old_log_prob[i].item()), old_value[i].item()
        gains.append(weight * (min(ratio, 1.2) if weight > 0 else max(ratio, 0.8)))
        target = old + advantage[i].item()
        errors.append(max(abs(value[i] - target), abs(np.clip(value[i], old - 0.2, old + 0.2) - target)))
    expected = -np.mean(gains) + 0.7 * np.mean(np.square(errors)) / 2 - 0.03 * policy.entropy()[0].sum()
    loss = agent.compute_loss(ppo.Batch(obs, action, old_log_prob, old_value, advantage))
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_fresh_rollout_has_log_probabilities_of_its_policy():
    agent, obs, action, zeros = make_agent(), torch.randn(5, 3), torch.randn(5, 2), torch.zeros(5)
    policy = stats.norm(compute_forward(agent.actor.net, obs), agent.actor.log_std.detach().exp().numpy())
    batch = agent.compute_advantages(ppo.Rollout(obs, action, zeros, obs, zeros, zeros))
    assert batch.log_prob.tolist() == pytest.approx(policy.logpdf(action.numpy()).sum(1), abs=1e-5)


def test_running_moments_equal_those_of_whole_sample():
    moments, sample = ppo.RunningMeanStd(3), 5 + 2 * torch.randn(500, 3)
    for row in sample:
        moments.update(row)
    assert moments.mean.tolist() == pytest.approx(sample.mean(0).tolist(), abs=1e-4)
    assert moments.variance.tolist() == pytest.approx(sample.var(0, correction=0).tolist(), abs=1e-4)
    assert moments.normalize(torch.tensor([1e6, -1e6, moments.mean[2]])).tolist() == pytest.approx(
        [10, -10, 0], abs=1e-5
    )


def test_rewards_are_scaled_by_spread_of_discounted_return(tmp_path, monkeypatch):
    rollouts = spy_on_method(monkeypatch, ppo.Agent, "compute_advantages", lambda _, rollout: rollout)
    overrides = {"env_kwargs": {"ending": "truncated"}, "gamma": 0.5, "total_timesteps": 30, "num_steps": 30}
    run_training(ppo, tmp_path, env_id="toy_envs:Counter-v0", **overrides)
    (rollout,) = rollouts
    assert rollout.reward[-1] == pytest.approx(1 / np.std([1, 1.5, 1.75]), rel=1e-3)
    assert rollout.truncated.tolist() == [0, 0, 1] * 10
    assert not rollout.terminated.any()
    # The successor of an episode's last step is its final observation, 3, and not the next start, 0.
    assert rollout.next_obs[-1].item() == pytest.approx((3 - 1) / np.std([0, 1, 2]), rel=1e-3)


def test_policy_holds_statistics_that_evaluation_never_feeds(tmp_path):
    run_training(ppo, tmp_path, env_id="toy_envs:Counter-v0")
    policy = torch.load(tmp_path / "policy.pt", weights_only=True)
    assert policy["moments.count"].item() == pytest.approx(60, abs=0.001)
    assert policy["moments.mean"].item() == pytest.approx(1, abs=0.001)


def test_rate_falls_linearly_and_short_last_rollout_is_used(tmp_path, monkeypatch):
    steps = spy_on_method(
        monkeypatch, ppo.Agent, "update", lambda _, batch, rate: (len(batch.obs), round(rate, 9))
    )
    run_training(ppo, tmp_path, total_timesteps=9, learning_rate=0.009, update_epochs=1)
    assert steps == [(2, 0.009), (2, 0.009), (2, 0.005), (2, 0.005), (1, 0.001)]
    assert read_eval_rows(tmp_path)[-1]["step"] == "9"
    assert load_checkpoint(tmp_path)["attributes"]["update_count"] == 5


def test_update_clips_gradient_and_uses_given_rate():
    agent = make_agent()
    before = torch.nn.utils.parameters_to_vector(agent.parameters()).detach()
    agent.update(ppo.Batch(torch.randn(8, 3), torch.randn(8, 2), *(9 * torch.randn(3, 8))), 0.02)
    assert torch.cat([weight.grad.flatten() for weight in agent.parameters()]).norm() == pytest.approx(
        0.5, abs=1e-4
    )
    moved = torch.nn.utils.parameters_to_vector(agent.parameters()).detach() - before
    assert moved.abs().max() == pytest.approx(0.02, rel=0.01)
