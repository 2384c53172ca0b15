"""What `check` says of an environment, and the hints that the manual gives."""

import contextlib
import json
import re

import edge_case_envs
import gymnasium as gym
import numpy as np
import pytest
from processes import run_tool
from project import ROOT, rud_td3, td3
from run_files import load_checkpoint, read_eval_rows
from script_edits import create_modified_script
from training import run_training

from rud_tools import ToolError, policy
from rud_tools.check import check_environment


def extract_doc_example(kind, marker):
    page = (ROOT / "docs" / "environments.md").read_text()
    return next(block for block in re.findall(rf"(?s)```{kind}\n(.*?)```", page) if marker in block)


@pytest.mark.parametrize(
    ("name", "can_train", "expected_output"),
    [
        ("PointMassEnv", True, r"\A(ok .*\n)+.*can be trained on\.\n"),
        ("GlobalRngEnv", True, "ok .*resuming is bit-exact.*\nok .*share no state"),
        ("CurriculumEnv", True, "warning .*rewards depend on earlier episodes"),
        ("LazyInitEnv", True, "warning .*first episode.*\n.*[Rr]eset it once"),
        ("UnseededEnv", True, "warning .*\n.*self.np_random"),
        ("SharedStateEnv", True, "note .*share one simulator.*--num-envs"),
        ("SingleInstanceEnv", True, "note .*one instance.*--num-envs"),
        ("NormalizedObservation", False, "FAULT .*running statistics"),
        ("IntegerSpaceEnv", False, "FAULT .*not representable"),
        ("UnstableMujoco", False, "FAULT .*unstable"),
        ("HugeBoundsEnv", False, "FAULT .*must be bounded"),
        ("SmallSeedEnv", False, r"FAULT .*32 bits.*\n.*% 2\*\*31"),
        ("ConnectionErrorEnv", False, "(?s)FAULT .*edge_case_envs.py.*ConnectionResetError"),
        ("FailingConstructorEnv", False, "(?s)FAULT .*edge_case_envs.py.*no hinge"),
        ("OldResetEnv", False, "FAULT .*reset has the old Gym interface"),
        ("OldStepEnv", False, "FAULT .*step has the old Gym interface"),
        ("WrongShapeEnv", False, r"FAULT .*\(1,\), but its space declares \(3,\)"),
        ("VectorRewardEnv", False, "FAULT .*reward is not one number"),
        ("Clipped", False, "FAULT .*ClipAction"),
        ("Absent", False, "FAULT .*cannot create"),
    ],
)
def test_check_tells_errors_apart(name, can_train, expected_output, capsys):
    if can_train:
        check_environment(f"edge_case_envs:{name}-v0")
    else:
        with pytest.raises(ToolError, match="cannot be trained on"):
            check_environment(f"edge_case_envs:{name}-v0")
    output = capsys.readouterr().out
    assert re.search(expected_output, output), output
    assert len(re.findall("(?m)^(FAULT|warning)", output)) <= 1


def test_endless_episode_is_error_as_it_is_in_training(monkeypatch, capsys):
    monkeypatch.setattr(rud_td3, "MAX_EVAL_EPISODE_STEPS", 50)
    with pytest.raises(ToolError):
        check_environment("toy_envs:Counter-v0", '{"ending": "never"}')
    assert "exceeded 50 steps" in capsys.readouterr().out


def test_check_exits_non_zero_on_error():
    assert run_tool("check", "edge_case_envs:NormalizedReward-v0").returncode == 1


def test_measured_constants_in_manuals_wrapper_hint_scales(capsys):
    kwargs = json.dumps({"level": 101_325, "reward_scale": 1e-3})
    check_environment("edge_case_envs:RescaledEnv-v0", kwargs)
    output = capsys.readouterr().out
    assert re.search(r"warning +Observation 1 has a scale of 101,325", output)
    assert re.search(r"warning +Its rewards have a scale of 0\.000", output)

    names = {"gym": gym, "np": np, "MySimulator": edge_case_envs.RescaledEnv}
    exec(extract_doc_example("python", "OBS_MEAN"), names)
    exec("\n".join(re.findall(r"[A-Z_]+ = .*", output)), names)
    check_environment("Scaled-v0", kwargs)
    assert "workable scales" in capsys.readouterr().out


def test_manuals_normalizer_lives_in_policy(tmp_path):
    edits = []
    for hunk in extract_doc_example("diff", "register_buffer").split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        edits += ["".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"]
    run_dir = run_training(
        create_modified_script("mine.py", *edits),
        tmp_path / "run",
        env_id="edge_case_envs:RescaledEnv-v0",
        env_kwargs={"level": 1e5},
    )
    networks = load_checkpoint(run_dir)["networks"]
    means = [tensor[1].item() for name, tensor in networks.items() if name.endswith("mean")]
    assert means == pytest.approx([1e5] * len(means), abs=2)
    assert abs(policy.load(run_dir, script="mine.py")(np.float32([0, 1e5]))[0]) < 0.9  # and not saturated


def test_manuals_wrapper_folds_seeds(tmp_path, monkeypatch):
    imports = "import gymnasium as gym\nfrom edge_case_envs import SmallSeedEnv as MySimulator\n"
    (tmp_path / "folding.py").write_text(imports + extract_doc_example("python", "2**31"))
    monkeypatch.syspath_prepend(tmp_path)
    assert read_eval_rows(run_training(td3, tmp_path / "run", env_id="folding:Folded-v0"))[-1]["step"] == "60"
    check_environment("folding:Folded-v0")


@pytest.mark.parametrize("gigabytes", [32, 512])
def test_image_gets_few_lines_and_fails_where_its_buffer_cannot_fit(gigabytes, monkeypatch, capsys):
    monkeypatch.setattr("rud_tools.check.get_total_memory", lambda: gigabytes * 10**9)
    monkeypatch.setattr("rud_tools.check.SCALE_STEPS", 20)
    with pytest.raises(ToolError) if gigabytes == 32 else contextlib.nullcontext():
        check_environment("edge_case_envs:ImageObservationEnv-v0")
    output = capsys.readouterr().out
    assert len(output) < 1500
    assert ("a buffer of 169 GB" if gigabytes == 32 else "OBS_MEAN = [127.") in output


@pytest.mark.parametrize("is_installed", [True, False])
def test_environment_of_old_gym_is_named_as_one(is_installed, tmp_path):
    (tmp_path / "old_task.py").write_text("import gym\ngym.register('Old-v0')")
    if is_installed:
        (tmp_path / "gym.py").write_text("register = print")
    result = run_tool("check", "old_task:Old-v0")
    assert result.returncode == 1
    assert re.search("FAULT .*old `gym` package.*\n.*import gymnasium as gym", result.stdout)


def test_world_that_remembers_late_in_episode_is_not_called_exact(tmp_path, capsys):
    kwargs = '{"max_episode_steps": 100}'
    check_environment("edge_case_envs:CrossEpisodeStateEnv-v0", kwargs)
    assert re.search("warning .*depend on those before.*not be bit-exact", capsys.readouterr().out)
    run_training(
        td3,
        tmp_path,
        env_id="edge_case_envs:CrossEpisodeStateEnv-v0",
        env_kwargs=kwargs,
        total_timesteps=90,
        eval_frequency=80,
    )
    assert "not bit-exact" in (tmp_path / "warnings.txt").read_text()


@pytest.mark.parametrize(("high", "level"), [([1, 0], "warning"), ([0, 0], "FAULT")])
def test_action_without_range_is_named(high, level, monkeypatch, capsys):
    monkeypatch.setattr(
        edge_case_envs.PointMassEnv, "action_space", gym.spaces.Box(np.float32([0, 0]), np.float32(high))
    )
    with pytest.raises(ToolError) if level == "FAULT" else contextlib.nullcontext():
        check_environment("edge_case_envs:PointMassEnv-v0")
    assert re.search(rf"{level} .*1\] have low == high.*\n.*ctrlrange", capsys.readouterr().out)


@pytest.mark.parametrize("inner_limit", [None, -1])
def test_shorter_inner_time_limit_is_named(inner_limit, monkeypatch, capsys):
    def make_pendulum():
        return gym.make("Pendulum-v1", max_episode_steps=inner_limit)

    spec = gym.envs.registration.EnvSpec("Nested-v0", make_pendulum, max_episode_steps=500)
    monkeypatch.setitem(gym.registry, "Nested-v0", spec)
    check_environment("Nested-v0")
    output = capsys.readouterr().out
    assert bool(re.search("warning .*is 500, but an inner TimeLimit .* 200", output)) == (inner_limit is None)
    assert f"in {500 if inner_limit else 200} steps" in output
