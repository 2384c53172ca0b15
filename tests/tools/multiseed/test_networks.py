"""The stacked agent and buffer, against the script's own."""

import pytest
import torch
from project import CPU, parametrize_scripts, rud_ddpg, rud_td3
from training import make_test_args

from rud_tools.multiseed.buffer import SeedBufferView, StackedReplayBuffer
from rud_tools.multiseed.networks import copy_seed_weights, stack_agents
from rud_tools.multiseed.workers import BehaviorPolicy

SEED_COUNT = 3
BATCH_SIZE = 16
FIELD_SIZES = [5, 2, 1, 5, 1]


def create_agents(script):
    torch.manual_seed(1)
    args = make_test_args(script, hidden_sizes=(8, 7, 6), tau=0.1)
    return [script.Agent(args, 5, 2, CPU).double() for _ in range(SEED_COUNT)]


def update_agent(script, agent, rows, noise):
    """`noise` replaces the draw of target policy smoothing, so that stacked and separate agents share it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn_like", lambda _: noise)
        agent.update(script.Batch(*rows.split(FIELD_SIZES, dim=1)))


@parametrize_scripts(rud_td3, rud_ddpg)
def test_stacked_updates_equal_separate_updates_in_float64(script):
    agents = create_agents(script)
    stacked_agent = stack_agents(create_agents(script))
    for _ in range(20):
        rows = torch.randn(SEED_COUNT, BATCH_SIZE, sum(FIELD_SIZES), dtype=torch.float64)
        noise = torch.randn(SEED_COUNT, BATCH_SIZE, 2, dtype=torch.float64)
        update_agent(script, stacked_agent, rows.flatten(0, 1), noise.flatten(0, 1))
        for index, agent in enumerate(agents):
            update_agent(script, agent, rows[index], noise[index])

    extracted = create_agents(script)[0]
    for index, agent in enumerate(agents):
        copy_seed_weights(stacked_agent, index, extracted)
        torch.testing.assert_close(extracted.state_dict(), agent.state_dict(), atol=1e-13, rtol=0)


@parametrize_scripts(rud_td3, rud_ddpg)
def test_batch_of_one_seed_changes_no_other_seed(script):
    rows = torch.randn(SEED_COUNT, BATCH_SIZE, sum(FIELD_SIZES), dtype=torch.float64)
    noise = torch.randn(SEED_COUNT * BATCH_SIZE, 2, dtype=torch.float64)
    parameters = []
    for scale in (1, -1000):
        agent = stack_agents(create_agents(script))
        rows[1] *= scale
        for _ in range(6):
            update_agent(script, agent, rows.flatten(0, 1), noise)
        parameters.append(torch.cat([param.flatten(1) for param in agent.parameters()], dim=1))
    assert [torch.equal(*pair) for pair in zip(*parameters, strict=True)] == [True, False, True]


@parametrize_scripts(rud_td3, rud_ddpg)
def test_behavior_policy_equals_actor_after_its_weights_change(script):
    actor, updated_actor, _ = (agent.actor.float() for agent in create_agents(script))
    behavior_policy = BehaviorPolicy(actor.state_dict())
    actor.load_state_dict(updated_actor.state_dict())
    for obs in torch.randn(10, 1, 5):
        assert torch.equal(behavior_policy(obs), updated_actor(obs))


def test_buffer_samples_newest_rows_of_each_seed():
    buffer = StackedReplayBuffer(rud_td3.Batch, torch.empty(5, 2, 5), [1] * 5)
    rows = (torch.arange(16.0)[:, None, None] + torch.tensor([0, 100])[:, None]).expand(-1, -1, 5)
    for block, expected in [(rows[:3], range(3)), (rows[3:7], range(2, 7)), (rows[7:], range(11, 16))]:
        buffer.add(block)
        first, second = buffer.sample(200).reward.view(2, 200)
        assert set(first.tolist()) == set((second - 100).tolist()) == set(expected)
        assert not torch.equal(first, second - 100)
        assert set((SeedBufferView(buffer, 1).sample(200).obs - 100).flatten().tolist()) == set(expected)
