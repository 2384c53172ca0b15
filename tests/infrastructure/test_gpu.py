"""The GPU path, beside test_graphs.py. These tests skip without a GPU."""

import conformance
import pytest
import torch
from project import CPU, OFF_POLICY_SCRIPTS, SINGLE_ENV_SCRIPTS, parametrize_scripts, rud_td3, td3
from run_files import load_weights, read_eval_rows
from spies import spy_on_method
from training import make_test_args, run_training, train_until_interrupt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")


# SAC cannot do without noise, which the two devices draw differently.
@parametrize_scripts(*OFF_POLICY_SCRIPTS[:4])
def test_updates_on_gpu_equal_those_on_cpu(script):
    args = make_test_args(script, **({"policy_noise": 0.0} if script in (td3, rud_td3) else {}))
    on_cpu, on_gpu = script.Agent(args, 3, 2, CPU), script.Agent(args, 3, 2, GPU)
    on_gpu.load_state_dict(on_cpu.state_dict())
    for _ in range(4):
        columns = torch.rand(16, 10).split([3, 2, 1, 3, 1], dim=1)
        on_cpu.update(script.Batch(*columns))
        on_gpu.update(script.Batch(*(column.to(GPU) for column in columns)))
    torch.testing.assert_close(on_gpu.state_dict(), on_cpu.state_dict(), atol=1e-5, rtol=0, check_device=False)


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_sampling_and_updating_never_wait_for_gpu(script):
    agent, buffer = script.Agent(make_test_args(script), 3, 2, GPU), script.ReplayBuffer(9, 3, 2, GPU)
    buffer.storage.uniform_()
    buffer.num_added = 9
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            agent.update(buffer.sample(16))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert agent.losses["actor_loss"].is_cuda


@parametrize_scripts(*SINGLE_ENV_SCRIPTS)
def test_checkpoint_moves_between_gpu_and_cpu(script, tmp_path, capsys):
    train_until_interrupt(script, tmp_path, 21, cuda=True, checkpoint_seconds=0)
    assert all(tensor.is_cpu for tensor in load_weights(tmp_path).values())
    train_until_interrupt(script, tmp_path, 41, cuda=False, checkpoint_seconds=0)
    run_training(script, tmp_path, cuda=True)
    assert "at step 40 on the GPU" in capsys.readouterr().out
    assert [row["step"] for row in read_eval_rows(tmp_path)] == ["0", "20", "40", "60"]


def test_acting_evaluating_and_buffer_stay_on_cpu(tmp_path, monkeypatch):
    acting = spy_on_method(
        monkeypatch, rud_td3.Agent, "explore", lambda _, policy, __: next(policy.parameters()).is_cpu
    )
    evaluating = spy_on_method(
        monkeypatch,
        rud_td3.ResumableEnv,
        "evaluate_policy",
        lambda _, actor, __: next(actor.parameters()).is_cpu,
    )
    storing = spy_on_method(
        monkeypatch, rud_td3.ReplayBuffer, "sample", lambda buffer, _: buffer.storage.is_cpu
    )
    updating = spy_on_method(monkeypatch, rud_td3.Agent, "update", lambda _, batch: batch.obs.is_cuda)
    run_training(rud_td3, tmp_path, cuda=True)
    assert [set(seen) for seen in (acting, evaluating, storing, updating)] == [{True}] * 4


@pytest.mark.parametrize("check", conformance.CHECKS[:3], ids=lambda check: check.__name__)
@parametrize_scripts(*SINGLE_ENV_SCRIPTS)
def test_conformance_holds_on_gpu(script, check, tmp_path):
    check(script.__file__, tmp_path, cuda=True)
