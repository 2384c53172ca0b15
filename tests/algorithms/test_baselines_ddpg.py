"""Baselines' DDPG, against calculations that share no code with the script."""

import copy
import itertools

import numpy as np
import pytest
import torch
from project import CPU, baselines
from run_files import load_checkpoint, read_eval_rows
from spies import spy_on_method
from training import make_test_args, run_training

OBS, ACTIONS, N = 3, 2, 16


class ReferenceNetwork:
    """A tanh network in float64, with its own backward pass and Adam."""

    def __init__(self, module):
        self.weights = [weight.detach().double().numpy() for weight in module.parameters()]
        self.means, self.squares = ([np.zeros_like(weight) for weight in self.weights] for _ in range(2))

    def __call__(self, *parts):
        self.inputs = [np.hstack(parts)]
        for weight, bias in zip(self.weights[:-2:2], self.weights[1:-2:2], strict=True):
            self.inputs.append(np.tanh(self.inputs[-1] @ weight.T + bias))
        return self.inputs[-1] @ self.weights[-2].T + self.weights[-1]

    def backward(self, slope):
        gradients = []
        for layer, x in reversed(list(enumerate(self.inputs))):
            gradients = [slope.T @ x, slope.sum(0), *gradients]
            slope = slope @ self.weights[2 * layer] * (1 - x**2 if layer else 1)
        return gradients, slope

    def adam(self, gradients, rate, steps):
        for i, gradient in enumerate(gradients):
            self.means[i] = 0.9 * self.means[i] + 0.1 * gradient
            self.squares[i] = 0.999 * self.squares[i] + 0.001 * gradient**2
            mean, square = self.means[i] / (1 - 0.9**steps), self.squares[i] / (1 - 0.999**steps)
            self.weights[i] = self.weights[i] - rate * mean / (np.sqrt(square) + 1e-8)


def sample_random_batch(size=N):
    columns = torch.randn(size, 2 * OBS + ACTIONS + 1).split([OBS, ACTIONS, 1, OBS], dim=1)
    return baselines.Batch(*columns, torch.randint(2, (size, 1)).float())


def test_updates_equal_float64_calculation():
    rates = {"actor_learning_rate": 0.003, "critic_learning_rate": 0.01, "critic_weight_decay": 0.5}
    agent = baselines.Agent(make_test_args(baselines, gamma=0.9, tau=0.1, **rates), OBS, ACTIONS, CPU)
    with torch.no_grad():
        for weight in agent.parameters():
            weight += 0.2 * torch.randn_like(weight)
    agent.actor.normaliser.stored.mean.copy_(torch.tensor([0.5, 0, -1]))
    agent.actor.normaliser.stored.variance.copy_(torch.tensor([4, 1e-6, 0.25]))
    modules = [agent.actor, agent.critic, agent.target_actor, agent.target_critic]
    actor, q, target_actor, target_q = nets = [ReferenceNetwork(module) for module in modules]
    for steps in range(1, 8):
        agent.update(batch := sample_random_batch())

        obs, action, reward, next_obs, not_terminated = (column.double().numpy() for column in batch)
        obs, next_obs = (np.clip((x - [0.5, 0, -1]) / [2, 0.1, 0.5], -5, 5) for x in (obs, next_obs))
        target = reward + 0.9 * not_terminated * target_q(next_obs, np.tanh(target_actor(next_obs)))
        q_gradients, _ = q.backward(2 * (q(obs, action) - target) / N)
        for hidden in (0, 2):
            q_gradients[hidden] += 0.5 * q.weights[hidden]
        q(obs, own_action := np.tanh(actor(obs)))
        action_slope = q.backward(np.full((N, 1), -1 / N))[1][:, OBS:]
        actor.adam(actor.backward(action_slope * (1 - own_action**2))[0], 0.003, steps)
        q.adam(q_gradients, 0.01, steps)
        for slow, net in [(target_actor, actor), (target_q, q)]:
            slow.weights = [0.9 * old + 0.1 * new for old, new in zip(slow.weights, net.weights, strict=True)]
        for module, net in zip(modules, nets, strict=True):
            for weight, expected in zip(module.parameters(), net.weights, strict=True):
                np.testing.assert_allclose(weight.detach().numpy(), expected, atol=1e-5)


def test_networks_start_orthogonal_with_small_last_weights_and_no_bias():
    agent = baselines.Agent(baselines.Args(), OBS, ACTIONS, CPU)
    for net in (agent.actor.net, agent.critic.net):
        torch.testing.assert_close(net[2].weight @ net[2].weight.T, 2 * torch.eye(64), atol=1e-5, rtol=0)
        assert 0.0025 < net[4].weight.abs().max() <= 0.003
        assert not any(layer.bias.any() for layer in net[:5:2])


@pytest.mark.parametrize("first_sigma", [0.002, 2.0])
def test_parameter_noise_settles_at_its_target_distance(first_sigma):
    agent, distances = baselines.Agent(baselines.Args(), OBS, ACTIONS, CPU), []
    agent.param_noise_std.fill_(first_sigma)
    for _ in range(1000):
        agent.adapt_param_noise(sample_random_batch(64))
        agent.reset_episode_state()
        with torch.no_grad():
            obs = sample_random_batch(64).obs
            distances.append((agent.perturbed_actor(obs) - agent.actor.net(obs)).square().mean().sqrt().item())
    assert abs(np.median(distances[:50]) - 0.2) > 0.1
    assert np.median(distances[-400:]) == pytest.approx(0.2, rel=0.1)


def test_episode_has_one_noisy_actor_and_no_noise_on_its_actions(tmp_path, monkeypatch):
    actors = spy_on_method(
        monkeypatch, baselines.Agent, "explore", lambda agent, _: copy.deepcopy(agent.perturbed_actor)
    )
    inputs = spy_on_method(monkeypatch, torch.nn.Sequential, "forward", lambda _, x: x)
    run_training(baselines, tmp_path, env_id="toy_envs:Counter-v0", total_timesteps=9, eval_episodes=0)
    is_new = [not torch.equal(a[0].weight, b[0].weight) for a, b in itertools.pairwise(actors)]
    assert is_new == [False, False, True] * 2 + [False, False]
    alone = [x for x in inputs if len(x) == 1]
    actions = [actor(x).item() for actor, x in zip(actors, alone, strict=True)]
    assert load_checkpoint(tmp_path)["buffer"]["rows"][:, 1].tolist() == actions


def test_hundred_steps_get_one_adaptation_and_then_fifty_updates(tmp_path, monkeypatch):
    events = []
    for method in ("explore", "adapt_param_noise", "update"):
        spy_on_method(monkeypatch, baselines.Agent, method, lambda *_, method=method: events.append(method))
    run_training(baselines, tmp_path, num_steps=100, num_updates=50, total_timesteps=130)
    runs = [(name, len(list(same))) for name, same in itertools.groupby(events)]
    assert runs == [
        (name, n) for ns in [(100, 1, 50), (30, 1, 15)] for name, n in zip(dict(runs), ns, strict=True)
    ]
    assert read_eval_rows(tmp_path)[-1]["updates"] == "65"


def test_transitions_are_stored_normalized_and_policy_holds_both_statistics(tmp_path):
    overrides = {"env_kwargs": {"ending": "truncated"}, "gamma": 0.5, "total_timesteps": 30}
    rows = load_checkpoint(run_training(baselines, tmp_path, env_id="toy_envs:Counter-v0", **overrides))[
        "buffer"
    ]["rows"]
    spread = np.std([0, 1, 2])
    expected = [(2 - 1) / spread, 1 / np.std([1, 1.5, 1.75]), (3 - 1) / spread, 1]  # The time limit bootstraps.
    assert rows[-1, [0, 2, 3, 4]].tolist() == pytest.approx(expected, rel=1e-3)
    policy = torch.load(tmp_path / "policy.pt")
    assert policy["normaliser.raw.mean"].item() == pytest.approx(1, abs=1e-3)
    assert policy["normaliser.stored.variance"].item() == pytest.approx(rows[:, 0].numpy().var(), rel=1e-3)
