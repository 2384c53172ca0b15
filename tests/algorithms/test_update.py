"""The values of an update, against calculations that share no code with the scripts."""

import copy
import types

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from project import CPU, OFF_POLICY_SCRIPTS, ddpg, parametrize_scripts, rud_ddpg, rud_sac, rud_td3, td3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch.utils._python_dispatch import TorchDispatchMode
from training import make_test_args

OBS, ACTIONS, N = 3, 2, 16


class ReferenceNetwork:
    """A ReLU network in float64 with its own backward pass and Adam. `extra` joins at layer `join`."""

    def __init__(self, module, join=None):
        self.weights = [weight.detach().double().numpy() for weight in module.parameters()]
        self.join, self.steps = join, 0
        self.means, self.squares = ([np.zeros_like(weight) for weight in self.weights] for _ in range(2))

    def __call__(self, x, extra=None):
        self.inputs = []
        for layer in range(len(self.weights) // 2):
            x = np.maximum(x, 0) if layer else x
            self.inputs.append(np.hstack([x, extra]) if layer == self.join else x)
            x = self.inputs[-1] @ self.weights[2 * layer].T + self.weights[2 * layer + 1]
        return x

    def backward(self, slope):
        gradients, extra_slope = [], None
        for layer, x in reversed(list(enumerate(self.inputs))):
            gradients = [slope.T @ x, slope.sum(0), *gradients]
            slope = slope @ self.weights[2 * layer]
            if layer == self.join:
                slope, extra_slope, x = slope[:, :-ACTIONS], slope[:, -ACTIONS:], x[:, :-ACTIONS]
            slope = slope * (x > 0)
        return gradients, extra_slope

    def adam(self, slope, rate, decay=0.0):
        self.steps += 1
        for i, gradient in enumerate(self.backward(slope)[0]):
            gradient = gradient + decay * self.weights[i]
            self.means[i] = 0.9 * self.means[i] + 0.1 * gradient
            self.squares[i] = 0.999 * self.squares[i] + 0.001 * gradient**2
            mean, square = self.means[i] / (1 - 0.9**self.steps), self.squares[i] / (1 - 0.999**self.steps)
            self.weights[i] = self.weights[i] - rate * mean / (np.sqrt(square) + 1e-8)

    def follow(self, other, tau):
        self.weights = [
            (1 - tau) * own + tau * new for own, new in zip(self.weights, other.weights, strict=True)
        ]


def improve_actor(actor, critic, obs, rate):
    action = np.tanh(actor(obs))
    critic(obs, action)
    actor.adam(critic.backward(np.full((N, 1), -1 / N))[1] * (1 - action**2), rate)


def sample_random_batch(script):
    return script.Batch(
        3 * torch.randn(N, OBS),
        torch.rand(N, ACTIONS) * 2 - 1,
        torch.randn(N, 1),
        3 * torch.randn(N, OBS),
        torch.randint(2, (N, 1)).float(),
    )


def make_agent(script, **changes):
    """An agent whose targets differ from its networks, so that using the wrong one shows."""
    agent = script.Agent(make_test_args(script, gamma=0.9, tau=0.1, **changes), OBS, ACTIONS, CPU)
    with torch.no_grad():
        for weight in agent.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return agent


def assert_equal(modules, nets):
    for module, net in zip(modules, nets, strict=True):
        for weight, expected in zip(module.parameters(), net.weights, strict=True):
            np.testing.assert_allclose(weight.detach().numpy(), expected, atol=1e-5)


@parametrize_scripts(rud_td3, td3)
def test_td3_updates_equal_float64_calculation(script):
    agent = make_agent(script, learning_rate=0.01, policy_noise=0.6, noise_clip=0.7)
    modules = [agent.actor, *agent.critic.children(), agent.target_actor, *agent.target_critic.children()]
    nets = [ReferenceNetwork(module, join) for module, join in zip(modules, [None, 0, 0] * 2, strict=True)]
    actor, q1, q2, target_actor, target_q1, target_q2 = nets
    for number in range(1, 8):
        batch = sample_random_batch(script)
        with torch.random.fork_rng([]):
            noise = np.clip(0.6 * torch.randn(N, ACTIONS).double().numpy(), -0.7, 0.7)
        agent.update(batch)

        obs, action, reward, next_obs, not_terminated = (column.double().numpy() for column in batch)
        next_action = np.clip(np.tanh(target_actor(next_obs)) + noise, -1, 1)
        next_q = np.minimum(target_q1(next_obs, next_action), target_q2(next_obs, next_action))
        for q in (q1, q2):
            q.adam(2 * (q(obs, action) - reward - 0.9 * not_terminated * next_q) / N, 0.01)
        if number % 2 == 0:
            improve_actor(actor, q1, obs, 0.01)
            for target, net in zip(nets[3:], nets[:3], strict=True):
                target.follow(net, 0.1)
        assert_equal(modules, nets)


@parametrize_scripts(rud_ddpg, ddpg)
def test_ddpg_updates_equal_float64_calculation(script):
    agent = make_agent(script, actor_learning_rate=0.003, critic_learning_rate=0.01, critic_weight_decay=0.05)
    modules = [agent.actor, agent.critic, agent.target_actor, agent.target_critic]
    nets = [ReferenceNetwork(module, join) for module, join in zip(modules, [None, 1] * 2, strict=True)]
    actor, q, target_actor, target_q = nets
    for _ in range(7):
        batch = sample_random_batch(script)
        agent.update(batch)

        obs, action, reward, next_obs, not_terminated = (column.double().numpy() for column in batch)
        target = reward + 0.9 * not_terminated * target_q(next_obs, np.tanh(target_actor(next_obs)))
        q.adam(2 * (q(obs, action) - target) / N, 0.01, decay=0.05)
        improve_actor(actor, q, obs, 0.003)
        target_actor.follow(actor, 0.1)
        target_q.follow(q, 0.1)
        assert_equal(modules, nets)


def test_sac_updates_equal_float64_calculation():
    agent = make_agent(rud_sac, learning_rate=0.01)
    with torch.no_grad():
        agent.actor.net[-1].bias[-1] += 2  # so that the clamp holds some of the log standard deviations
    modules = [agent.actor, *agent.critic.children(), *agent.target_critic.children()]
    nets = [ReferenceNetwork(module, join) for module, join in zip(modules, [None, 0, 0, 0, 0], strict=True)]
    actor, q1, q2, target_q1, target_q2 = nets
    log_alpha, mean, square = agent.log_alpha.item(), 0.0, 0.0

    def draw(obs, noise):
        centre, log_std = np.hsplit(actor(obs), 2)
        std = np.exp(np.clip(log_std, -20, 2))
        u = centre + std * noise
        log_prob = -(noise**2) / 2 - np.log(std * np.sqrt(2 * np.pi)) + 2 * np.log(np.cosh(u))
        return np.tanh(u), log_prob.sum(1, keepdims=True), std, log_std < 2

    for number in range(1, 8):
        batch = sample_random_batch(rud_sac)
        with torch.random.fork_rng([]):
            noise, next_noise = (torch.randn(N, ACTIONS).double().numpy() for _ in range(2))
        agent.update(batch)

        obs, action, reward, next_obs, not_terminated = (column.double().numpy() for column in batch)
        alpha, (next_action, next_log_prob, _, _) = np.exp(log_alpha), draw(next_obs, next_noise)
        next_q = np.minimum(target_q1(next_obs, next_action), target_q2(next_obs, next_action))
        for q in (q1, q2):
            q.adam(
                (q(obs, action) - reward - 0.9 * not_terminated * (next_q - alpha * next_log_prob)) / N, 0.01
            )

        action, log_prob, std, free = draw(obs, noise)
        assert 0 < free.mean() < 1
        first = q1(obs, action) < q2(obs, action)
        q_slope = q1.backward(first * 1.0)[1] + q2.backward(~first * 1.0)[1]
        u_slope = (2 * alpha * action - q_slope * (1 - action**2)) / N
        actor.adam(np.hstack([u_slope, free * (u_slope * std * noise - alpha / N)]), 0.01)

        slope = ACTIONS - log_prob.mean()
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        log_alpha -= 0.01 * mean / (1 - 0.9**number) / (np.sqrt(square / (1 - 0.999**number)) + 1e-8)
        target_q1.follow(q1, 0.1)
        target_q2.follow(q2, 0.1)
        assert_equal(modules, nets)
        assert agent.log_alpha.item() == pytest.approx(log_alpha, abs=1e-6)


def create_reference_model(algorithm):
    env = gym.make("toy_envs:Reach-v0").unwrapped
    env.observation_space, env.action_space = gym.spaces.Box(-9, 9, (OBS,)), gym.spaces.Box(-1, 1, (ACTIONS,))
    overrides = {"learning_rate": 0.01, "gamma": 0.9, "tau": 0.1, "buffer_size": 10, "device": "cpu"}
    reference_model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [8, 8]}, **overrides)
    reference_model.set_logger(Logger(None, []))
    return reference_model


def assert_parameters_close(script, agent, actual, reference_model, reference):
    for weight, own in zip(reference, actual, strict=True):
        weight.data.copy_(own)
    for _ in range(7):
        batch = sample_random_batch(script)
        samples = ReplayBufferSamples(
            batch.obs, batch.action, batch.next_obs, 1 - batch.not_terminated, batch.reward
        )
        reference_model.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        with torch.random.fork_rng([]):
            reference_model.train(gradient_steps=1, batch_size=N)
        agent.update(batch)
        torch.testing.assert_close(actual, reference, atol=1e-5, rtol=0)


@parametrize_scripts(rud_td3, td3)
def test_td3_updates_equal_those_of_stable_baselines3(script):
    agent, reference_model = (
        make_agent(script, learning_rate=0.01),
        create_reference_model(stable_baselines3.TD3),
    )
    modules = (
        reference_model.actor,
        reference_model.critic,
        reference_model.actor_target,
        reference_model.critic_target,
    )
    reference = [weight for module in modules for weight in module.parameters()]
    assert_parameters_close(script, agent, list(agent.parameters()), reference_model, reference)


def test_sac_updates_equal_those_of_stable_baselines3():
    agent, reference_model = (
        make_agent(rud_sac, learning_rate=0.01),
        create_reference_model(stable_baselines3.SAC),
    )
    # It adds 1e-6 to 1 - tanh(u)^2, where we have the exact logarithm. A narrow policy needs neither.
    reference_model.actor.action_dist.epsilon = 0
    *hidden, weight, bias = (weight.data for weight in agent.actor.parameters())
    weight *= 0.2
    bias[ACTIONS:] -= 1
    actual = [*hidden, weight[:ACTIONS], bias[:ACTIONS], weight[ACTIONS:], bias[ACTIONS:], agent.log_alpha]
    actual += [*agent.critic.parameters(), *agent.target_critic.parameters()]
    reference = [
        *reference_model.actor.parameters(),
        reference_model.log_ent_coef,
        *reference_model.critic.parameters(),
    ]
    assert_parameters_close(
        rud_sac, agent, actual, reference_model, [*reference, *reference_model.critic_target.parameters()]
    )


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_update_never_reads_tensor_on_host(script):
    """A read would stall a GPU. Each one passes through the operator that this mode looks for."""

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
            seen.add(operator)
            return operator(*arguments, **options or {})

    seen, agent, buffer = set(), make_agent(script), script.ReplayBuffer(9, OBS, ACTIONS, CPU)
    buffer.storage.uniform_()
    buffer.num_added = 5
    with Operators():
        agent.update(buffer.sample(N))
        agent.update(buffer.sample(N))
        assert torch.ops.aten._local_scalar_dense.default not in seen
        agent.losses["actor_loss"].item()
    assert torch.ops.aten._local_scalar_dense.default in seen


@pytest.mark.parametrize(("centre", "deviation"), [(0, 0.2), (9, 0.115)])
def test_smoothing_noise_differs_by_row_and_stays_in_bounds(centre, deviation):
    agent = rud_td3.Agent(make_test_args(rud_td3), OBS, ACTIONS, CPU)
    with torch.no_grad():
        agent.target_actor.net[-1].weight.zero_()
        agent.target_actor.net[-1].bias.fill_(centre)
        actions = agent.compute_target_action(torch.ones(10_000, OBS))
    assert actions.std(0).tolist() == pytest.approx([deviation] * ACTIONS, abs=0.01)
    assert actions.min() == pytest.approx(np.tanh(centre) - 0.5)
    assert actions.max() == min(np.tanh(centre) + 0.5, 1)


def test_td3_explores_with_stated_deviation_around_its_policy():
    agent, obs = rud_td3.Agent(make_test_args(rud_td3), OBS, ACTIONS, CPU), np.zeros(OBS, np.float32)
    actions = np.array([agent.explore(agent.actor, obs) for _ in range(2000)])
    assert actions.mean(0) == pytest.approx(agent.actor(torch.zeros(OBS)).tolist(), abs=0.01)
    assert actions.std(0) == pytest.approx([0.1, 0.1], abs=0.01)


def test_ornstein_uhlenbeck_noise_has_its_stationary_moments():
    args = rud_ddpg.Args()
    noise = rud_ddpg.OrnsteinUhlenbeckNoise(10, args.ou_theta, args.ou_sigma)
    draws = torch.stack([noise.sample() for _ in range(10_000)]).numpy()
    assert draws.mean() == pytest.approx(0, abs=0.02)
    assert draws.std() == pytest.approx(0.38, abs=0.01)
    assert np.corrcoef(draws[1:].ravel(), draws[:-1].ravel())[0, 1] == pytest.approx(0.85, abs=0.01)


def test_ddpgs_last_layers_start_within_0_003():
    agent = rud_ddpg.Agent(rud_ddpg.Args(), OBS, ACTIONS, CPU)
    for layer in (agent.actor.net[-1], agent.critic.net[-1]):
        assert 0.0025 < layer.weight.abs().max() <= 0.003
        assert layer.bias.abs().max() <= 0.003


def test_diagnostics_have_their_stated_meanings():
    agent, batch = make_agent(rud_td3), sample_random_batch(rud_td3)
    previous, buffer = copy.deepcopy(agent), types.SimpleNamespace(sample=lambda _: batch)
    with torch.no_grad():
        previous.critic.qf1[-1].bias += 0.25
        agent.target_critic.qf2.load_state_dict(agent.target_critic.qf1.state_dict())
        agent.target_critic.qf2[-1].bias += 3
    q = ReferenceNetwork(agent.critic.qf1, 0)(batch.obs.numpy(), batch.action.numpy())
    expected = {"q_mean": q.mean(), "q_std": q.std(ddof=1), "q_change": 0.25, "clip_bias": 1.5}
    with torch.no_grad():
        agent.actor.net[-1].weight.zero_()
        agent.actor.net[-1].bias.copy_(torch.tensor([-3.9, 3.7]))  # tanh is -0.9992 and 0.9988
    expected["action_saturation"] = 0.5
    found = rud_td3.compute_diagnostics(agent, previous, buffer)
    assert {name: value.item() for name, value in found.items()} == pytest.approx(expected, abs=1e-5)
