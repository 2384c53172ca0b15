"""The speed benchmark's bookkeeping. No test here depends on how fast anything is."""

import sys

import pytest
from stored_runs import write_reference_script

from rud_tools.speed import simulators, speed


def test_gpus_benchmark_is_rejected_without_one(monkeypatch):
    monkeypatch.setattr(speed.torch.cuda, "is_available", lambda: False)
    with pytest.raises(speed.ToolError, match="needs a GPU"):
        speed.benchmark_throughput(cuda=True)


def test_ratios_pair_rounds_and_use_faster_schedule():
    rates = {implementation: [144, 72, 36] for implementation in speed.SCRIPTS}
    rates[speed.Implementation("SBX", "sbx", False)] = [72, 48, 9]
    rates[speed.Implementation("SBX", "sbx", True)] = [16, 16, 16]
    rates[speed.BF16] = [288, 144, 72]
    lines = [" ".join(line.split()) for line in speed.format_rates(rates)]
    assert "RUD-TD3 / SBX 2.00 (1.50 to 4.00), against its faster schedule" in lines
    remark = "which keeps its default precision"
    assert f"RUD-TD3 --bf16 / RUD-TD3 2.00 (2.00 to 2.00), {remark}" in lines
    assert f"RUD-TD3 --bf16 / SBX 4.00 (3.00 to 8.00), against its faster schedule, {remark}" in lines


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_stacks_and_earlier_release_are_timed_beside_scripts(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(speed.REFERENCE_LIBRARIES, "SBX", "no_such_library")
    options = {
        "cores": (1,),
        "hidden_sizes": (8,),
        "frames": 2,
        "rounds": 1,
        "multiseed": True,
        "seed_count": 2,
    }
    speed.benchmark_throughput(("Pendulum-v1",), also=write_reference_script("rud_td3", tmp_path), **options)
    output = capsys.readouterr().out
    for ratio in ("RUD-TD3 x 2 / RUD-TD3 ", " TD3 x 2 / TD3 ", "RUD-TD3 / rud_td3_continuous.py "):
        assert ratio in output


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_implementations_run_and_missing_library_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(
        speed, "REFERENCE_LIBRARIES", {"Stable-Baselines3": "stable_baselines3", "Absent": "no_such_peer"}
    )
    monkeypatch.setattr(speed, "SCRIPTS", speed.SCRIPTS[:1])
    monkeypatch.setattr(speed, "HIDDEN_SIZES", speed.HIDDEN_SIZES[1:])
    speed.benchmark_throughput(("Pendulum-v1",), cores=(1,), frames=2, rounds=1)
    output = capsys.readouterr().out
    assert "Absent is missing" in output
    assert "Pendulum-v1 at 64-64 on 1 core" in output
    assert "RUD-TD3 / Stable-Baselines3" in output


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_slow_simulators_are_timed_over_their_steps_and_one_evaluation(monkeypatch):
    protocol = simulators.EvalSchedule(frames=8, episodes=1, simulators=1)
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    assert simulators.time_script(simulators.serial, "Waits", protocol).memory == ""
    # The probe and the first evaluation are not timed. The last 8 steps are a replay.
    assert pauses.count(0.01) == 200 + 100 + 8 + 100 + 8
    monkeypatch.undo()
    assert "MB resident" in simulators.time_script(simulators.parallel, "Waits", protocol).memory
