"""The precision of matrix products: float32 by default, on every processor."""

import conformance
import numpy as np
import pytest
import torch
from project import CPU, OFF_POLICY_SCRIPTS, parametrize_scripts, ppo, rud_ddpg, rud_td3
from run_files import are_weights_equal, read_config
from spies import spy_on_method
from training import make_test_args, run_training, train_until_interrupt

LARGE = {"hidden_sizes": (192, 192), "batch_size": 256}
ZEN_3, ZEN_5 = {"avx512_bf16": False, "amx_bf16": False}, {"avx512_bf16": True, "amx_bf16": False}
XEON, ARM = {"avx512_bf16": True, "amx_bf16": True}, {"bf16": True}


def get_matmul_precision(*_):
    return torch.backends.mkldnn.matmul.fp32_precision


def mock_cpu_capabilities(monkeypatch, capabilities):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)


@pytest.mark.filterwarnings("ignore:--bf16 has no effect")
@pytest.mark.parametrize(
    ("cpu", "default", "with_flag"),
    [(ZEN_3, "ieee", "ieee"), (ZEN_5, "bf16", "bf16"), (XEON, "ieee", "bf16"), (ARM, "ieee", "ieee")],
)
def test_only_flag_permits_bfloat16_on_processor_that_would_use_it(cpu, default, with_flag, monkeypatch):
    mock_cpu_capabilities(monkeypatch, cpu)
    for script in OFF_POLICY_SCRIPTS:
        assert script.select_matmul_precision(script.Args(), CPU) == default
        assert script.select_matmul_precision(script.Args(bf16=True), CPU) == with_flag
    assert rud_td3.select_matmul_precision(rud_td3.Args(hidden_sizes=(999, 64)), CPU) == "ieee"
    assert ppo.select_matmul_precision(ppo.Args(), CPU) == "ieee"


def test_only_flag_permits_tf32_on_gpu():
    found = [rud_td3.select_matmul_precision(rud_td3.Args(bf16=x), torch.device("cuda")) for x in (False, True)]
    assert found == ["ieee", "tf32"]


@parametrize_scripts(rud_td3, rud_ddpg)
def test_at_default_sizes_this_processors_gradients_equal_those_in_float64(script):
    args = make_test_args(
        script, hidden_sizes=(400, 300), **({"policy_noise": 0.0} if script is rud_td3 else {})
    )
    actual, exact = script.Agent(args, 27, 8, CPU), script.Agent(args, 27, 8, CPU).double()
    exact.load_state_dict(actual.state_dict())
    columns = torch.rand(256, 64).split([27, 8, 1, 27, 1], dim=1)
    with script.open_run(args, None):
        actual.update(script.Batch(*columns))
    exact.update(script.Batch(*(column.double() for column in columns)))
    found, expected = (
        np.concatenate([w.grad.flatten() for w in agent.critic.parameters()]) for agent in (actual, exact)
    )
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


@parametrize_scripts(*OFF_POLICY_SCRIPTS)
def test_one_setting_serves_whole_run_and_callers_comes_back(script, tmp_path, monkeypatch):
    mock_cpu_capabilities(monkeypatch, ZEN_5)
    before = get_matmul_precision()
    seen = [
        spy_on_method(monkeypatch, script.Agent, name, get_matmul_precision) for name in ("update", "explore")
    ]
    run_training(script, tmp_path, total_timesteps=12, **LARGE)
    assert [set(own) for own in seen] == [{"bf16"}, {"bf16"}]
    assert (read_config(tmp_path)["route"], get_matmul_precision()) == ("onednn", before)


def test_evaluations_never_use_onednn_which_may_round_and_is_slow_on_one_observation(tmp_path, monkeypatch):
    uses = spy_on_method(monkeypatch, rud_td3.Actor, "forward", lambda _, obs: torch.backends.mkldnn.enabled)
    run_training(rud_td3, tmp_path, total_timesteps=1, bf16=True)
    assert (set(uses[:40]), torch.backends.mkldnn.enabled) == ({False}, True)


def test_setting_comes_back_after_error_too(tmp_path, monkeypatch):
    mock_cpu_capabilities(monkeypatch, ZEN_5)
    monkeypatch.setattr(rud_td3.Agent, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_training(rud_td3, tmp_path, **LARGE)
    assert torch.get_float32_matmul_precision() == "highest"


def test_large_run_resumes_bit_exact(tmp_path):
    train_until_interrupt(rud_td3, tmp_path / "resumed", 37, checkpoint_seconds=0, **LARGE)
    assert are_weights_equal(
        *(run_training(rud_td3, tmp_path / name, **LARGE) for name in ("resumed", "uninterrupted"))
    )


@pytest.mark.parametrize("check", conformance.CHECKS[:3], ids=lambda check: check.__name__)
def test_bf16_conforms(check, tmp_path):
    check(rud_td3.__file__, tmp_path, bf16=True)


def test_without_amx_flag_changes_nothing_and_says_so(tmp_path, monkeypatch, capsys):
    mock_cpu_capabilities(monkeypatch, ZEN_5)
    assert are_weights_equal(
        *(run_training(rud_td3, tmp_path / str(bf16), bf16=bf16) for bf16 in (False, True))
    )
    assert capsys.readouterr().err.count("--bf16 has no effect on this CPU") == 1
