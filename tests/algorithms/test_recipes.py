"""Each recipe applies to its script, passes the linter and the conformance checks, and has its effect."""

import shutil
import sys
from pathlib import Path

import conformance
import numpy as np
import pytest
import torch
from processes import run_command
from project import CPU, ROOT, baselines, ppo, rud_ddpg, rud_td3
from run_files import are_weights_equal, load_checkpoint, read_eval_rows
from script_edits import apply_recipe, create_modified_script
from spies import spy_on_method
from training import make_test_args, run_training, train_until_interrupt

from rud_tools.runs.scripts import SECTION_MARKER

every_recipe = pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("recipes/*.patch")))


@every_recipe
def test_recipe_changes_only_algorithm_section_is_clean_and_is_in_manual(name):
    script = apply_recipe(name)
    assert (
        script.SCRIPT_SOURCE.partition(SECTION_MARKER)[2] == rud_td3.SCRIPT_SOURCE.partition(SECTION_MARKER)[2]
    )
    shutil.copy(ROOT / "pyproject.toml", ".")
    for argv in (["check"], ["format", "--check"]):
        result = run_command([sys.executable, "-m", "ruff", *argv, script.__file__])
        assert result.returncode == 0, result.stdout
    assert f"recipes/{name}.patch" in (ROOT / "docs" / "forking.md").read_text()


@every_recipe
@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_recipe_conforms(name, check, tmp_path):
    check(apply_recipe(name).__file__, tmp_path)


@pytest.mark.parametrize(("ending", "last"), [("terminated", [0, 0, 0]), ("truncated", [0.25, 0.5, 1])])
def test_n_step_returns_stay_within_episode(ending, last):
    overrides = {"env_id": "toy_envs:Counter-v0", "gamma": 0.5, "total_timesteps": 8}
    run_dir = run_training(
        apply_recipe("nstep"), "run", env_kwargs={"length": 4, "ending": ending}, **overrides
    )
    # Each step pays 1. The columns are obs, reward, next_obs and not_terminated.
    episode = torch.tensor([[0, 1, 2, 3], [1.75, 1.75, 1.5, 1], [3, 4, 4, 4], [0.25, *last]]).T
    assert torch.equal(load_checkpoint(run_dir)["buffer"]["rows"][:, [0, 2, 3, 4]], episode.repeat(2, 1))


def create_filled_buffer(capacity, rows):
    buffer, zero = apply_recipe("prioritised").ReplayBuffer(capacity, 1, 1, CPU), np.zeros(1)
    for reward in range(rows):
        buffer.add(zero, zero, reward, zero, False)
    return buffer


@pytest.mark.parametrize("capacity", [5, 8, 1000])
def test_sampling_follows_priorities_and_weights_undo_that(capacity):
    np.random.seed(0)
    buffer, priorities = create_filled_buffer(capacity, 5), np.array([1, 8, 0.5, 2, 4])
    buffer.set_priorities(np.arange(5), priorities)
    draws = np.concatenate([buffer.sample_by_priority(3, 1)[0] for _ in range(4000)])
    assert np.bincount(draws) / len(draws) == pytest.approx(priorities / priorities.sum(), abs=0.01)
    indices, batch = buffer.sample_by_priority(100, 0.5)
    assert batch.reward.flatten().tolist() == indices.tolist()
    assert batch.weight.flatten().tolist() == pytest.approx((0.5 / priorities[indices]) ** 0.5)
    assert buffer.sample(100).weight.unique().tolist() == [1]

    # It gets the highest priority, and may evict the first.
    buffer.add(*[np.zeros(1)] * 2, 5, np.zeros(1), False)
    assert buffer.get_sum_tree()[1] == priorities.sum() + 8 - (capacity == 5)


def test_draw_and_new_priority_touch_logarithmic_number_of_nodes(monkeypatch):
    class Counting(np.ndarray):
        def __getitem__(self, index):
            touched.append(np.size(found := np.asarray(self)[index]))
            return found

    buffer, touched = create_filled_buffer(2**20, 50), []
    monkeypatch.setattr(buffer, "get_sum_tree", lambda: buffer.sum_tree.numpy().view(Counting))
    buffer.set_priorities(buffer.sample_by_priority(1, 1)[0], np.ones(1))
    assert sum(touched) == 3 * 20 + 2


def test_priorities_are_td_errors_and_weight_scales_critics_loss(tmp_path, monkeypatch):
    script = apply_recipe("prioritised")
    given = spy_on_method(
        monkeypatch, script.ReplayBuffer, "set_priorities", lambda _, __, priorities: priorities
    )
    betas = spy_on_method(monkeypatch, script.ReplayBuffer, "sample_by_priority", lambda _, __, beta: beta)
    errors = load_checkpoint(run_training(script, tmp_path / "run"))["attributes"]["losses"]["td_error"]
    assert given[-1] == pytest.approx((errors.flatten().numpy() + 1e-6) ** 0.6)
    assert (betas[0], betas[-1]) == pytest.approx((0.4 + 0.6 * 7 / 60, 1))

    agent = script.Agent(make_test_args(script, gamma=0.0), 1, 1, CPU)
    batch = script.Batch(*torch.rand(6, 8, 1))
    q1, q2 = (q - batch.reward for q in agent.critic(batch.obs, batch.action))
    agent.update(batch)
    assert agent.losses["qf2_loss"].item() == pytest.approx((batch.weight * q2**2).mean().item())
    torch.testing.assert_close(agent.losses["td_error"], (q1.abs() + q2.abs()) / 2)


def test_without_its_flag_demonstrations_is_its_parent(tmp_path):
    child, parent = (
        run_training(apply_recipe("demonstrations"), tmp_path / "fork"),
        run_training(rud_td3, tmp_path / "parent"),
    )
    assert are_weights_equal(child, parent)
    assert read_eval_rows(child) == read_eval_rows(parent)


@pytest.mark.parametrize("capacity", [1000, 10])
def test_buffer_starts_with_newest_demonstrations_and_resumes_without_them(capacity, tmp_path):
    run_training(rud_td3, tmp_path / "teacher", seed=2, buffer_size=50, learning_starts=60)
    shown = load_checkpoint(run_training(rud_td3, tmp_path / "whole", seed=2, learning_starts=60))["buffer"][
        "rows"
    ]
    script, overrides = apply_recipe("demonstrations"), {"fill_from": "teacher", "buffer_size": capacity}
    uninterrupted = run_training(script, tmp_path / "uninterrupted", **overrides)
    train_until_interrupt(script, tmp_path / "resumed", 1, **overrides)
    assert torch.equal(load_checkpoint(tmp_path / "resumed")["buffer"]["rows"], shown[-min(capacity, 50) :])
    shutil.rmtree("teacher")
    assert are_weights_equal(run_training(script, tmp_path / "resumed", **overrides), uninterrupted)


@pytest.mark.parametrize(
    ("teacher", "env_id", "message"),
    [
        (rud_td3, "toy_envs:Counter-v0", "needs the spaces"),
        ("nstep", "toy_envs:Reach-v0", "plain transitions"),
        ("scaled", "toy_envs:Reach-v0", "plain transitions"),
        (ppo, "toy_envs:Reach-v0", "plain transitions"),
        (baselines, "toy_envs:Reach-v0", "plain transitions"),
    ],
)
def test_demonstrations_of_another_kind_are_rejected(teacher, env_id, message):
    if teacher == "scaled":
        flatten = "gym.wrappers.FlattenObservation(env)"
        teacher = create_modified_script(
            "scaled.py", flatten, f"gym.wrappers.TransformReward({flatten}, lambda reward: 5 * reward)"
        )
    run_training(apply_recipe(teacher) if teacher == "nstep" else teacher, "teacher", env_id=env_id)
    script = apply_recipe("demonstrations")
    with pytest.raises(script.RunError, match=message):
        run_training(script, "run", fill_from="teacher")
    assert not Path("run").exists()


def test_batch_normalization_is_where_original_has_it_and_targets_follow(tmp_path):
    script = apply_recipe("batch_norm")
    agent = script.Agent(script.Args(), 5, 2, CPU)
    widths = [
        [layer.num_features for layer in net.modules() if isinstance(layer, torch.nn.BatchNorm1d)]
        for net in (agent.actor, agent.critic)
    ]
    assert (widths, script.ALGORITHM) == ([[5, 400, 300], [5, 400]], rud_ddpg.ALGORITHM)
    networks = load_checkpoint(run_training(script, tmp_path / "run"))["networks"]
    for name in ("actor.net.0.running_var", "critic.obs_layer.0.running_var"):
        assert networks[f"target_{name}"] == networks[name] < 0.5
