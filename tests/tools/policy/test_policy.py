"""A policy outside training gives the actions that reached the environment in training's own evaluation."""

import re
import sys
from pathlib import Path

import edge_case_envs
import numpy as np
import onnx
import onnxruntime
import pytest
from processes import run_command, run_tool
from project import (
    ROOT,
    SINGLE_ENV_SCRIPTS,
    baselines,
    parametrize_scripts,
    ppo,
    rud_ddpg,
    rud_sac,
    rud_td3,
    td3,
)
from run_files import snapshot_directory
from script_edits import LAST_WRAPPER_CALL, RELU_TO_ELU_EDIT, create_modified_script
from stored_runs import FORMAT_2_SCRIPT, copy_fixture_run
from training import run_training

from rud_tools import ToolError, policy
from rud_tools.policy.enjoy import evaluate_saved_policy
from rud_tools.policy.export import export_policy

LAST_WRAPPER = LAST_WRAPPER_CALL
STACK = "gym.wrappers.FrameStackObservation(env, 2)"


def train_on_arm(script, parts="dict"):
    """The raw observations and the actions of the last evaluation."""
    run_training(script, "run", env_id="edge_case_envs:StructuredSpacesEnv-v0", env_kwargs={"parts": parts})
    observations, actions = zip(*edge_case_envs.StructuredSpacesEnv.log[-20:], strict=True)
    assert np.ptp(actions, axis=0)[0].min() > 1e-3
    return observations, np.array(actions)


def create_script_with_wrapper(wrapper):
    return create_modified_script("mine.py", LAST_WRAPPER, f"    env = gym.wrappers.{wrapper}\n{LAST_WRAPPER}")


@parametrize_scripts(*SINGLE_ENV_SCRIPTS)
@pytest.mark.parametrize("parts", edge_case_envs.StructuredSpacesEnv.PARTS)
def test_load_gives_actions_of_evaluation_without_making_environment(script, parts, monkeypatch):
    observations, actions = train_on_arm(script, parts)
    monkeypatch.setattr(edge_case_envs.StructuredSpacesEnv, "__init__", None)
    act = policy.load("run")
    found = np.array([act(observation) for observation in observations])
    np.testing.assert_allclose(found, actions, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("script", "parts"),
    [(rud_td3, "dict"), (ppo, "dict"), (rud_sac, "box"), (rud_ddpg, "nested"), (baselines, "dict")],
)
def test_onnx_file_gives_actions_of_evaluation_at_any_batch_size(script, parts):
    observations, actions = train_on_arm(script, parts)
    export_policy(Path("run"), Path("out/policy.onnx"))
    session = onnxruntime.InferenceSession("out/policy.onnx")
    readers = {
        "dict": {key: lambda obs, key=key: obs[key] for key in ("wrist", "elbow", "gear")},
        "box": {"observation": lambda obs: obs},
        "nested": {
            "z.y": lambda obs: obs["z"]["y"],
            "z.x": lambda obs: obs["z"]["x"],
            "a": lambda obs: obs["a"],
        },
    }[parts]
    for size in (1, 3, 20):
        inputs = {name: np.array([read(obs) for obs in observations[:size]]) for name, read in readers.items()}
        np.testing.assert_allclose(session.run(["action"], inputs)[0], actions[:size], atol=1e-5, strict=True)
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    model = onnx.load("out/policy.onnx")
    onnx.checker.check_model(model)
    assert (model.ir_version, [entry.version for entry in model.opset_import]) == (8, [18])
    assert str(ROOT).encode() not in Path("out/policy.onnx").read_bytes()


def test_forks_own_actor_is_exported_from_command_line():
    observations, actions = train_on_arm(create_modified_script("mine.py", *RELU_TO_ELU_EDIT), "box")
    result = run_tool("export", "run", "--out", "a.onnx", "--script", "run/script.py")
    assert (result.returncode, result.stderr) == (0, "")
    found = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": np.array(observations)})[0]
    np.testing.assert_allclose(found, actions, atol=1e-5)


@pytest.mark.parametrize(
    ("wrapper", "refusal"),
    [
        ("TransformObservation(env, lambda obs: obs / 9, observation_space)", "change observations"),
        ("TransformAction(env, lambda action: -action, env.action_space)", "actions differ"),
    ],
)
def test_forks_own_wrapper_is_followed_by_load_and_rejected_by_export(wrapper, refusal):
    observations, actions = train_on_arm(create_script_with_wrapper(wrapper))
    np.testing.assert_allclose(policy.load("run", script="mine.py")(observations[0]), actions[0], atol=1e-5)
    with pytest.raises(ToolError, match=refusal):
        export_policy(Path("run"), Path("a.onnx"), script=Path("mine.py"))
    assert not list(Path().glob("*onnx*"))


def test_wrapper_with_memory_is_rejected():
    observations, _ = train_on_arm(
        create_modified_script(
            "mine.py",
            "    observation_space = gym",
            f"    env = gym.wrappers.FlattenObservation({STACK})\n    observation_space = gym",
        )
    )
    with pytest.raises(ToolError, match="remember earlier steps"):
        policy.load("run", script="mine.py")(observations[0])


def test_space_that_onnx_cannot_express_is_rejected_by_name_and_old_file_stays():
    train_on_arm(td3, "tuple")
    Path("a.onnx").write_text("old")
    with pytest.raises(ToolError, match="pair, which is a Tuple"):
        export_policy(Path("run"), Path("a.onnx"))
    assert Path("a.onnx").read_text() == "old"


def test_observation_of_another_form_is_rejected():
    obs, act = train_on_arm(td3)[0][0], policy.load("run")
    for wrong, message in [
        (obs | {"wrist": np.zeros(4)}, r"wrist must have the shape \(2, 2\)"),
        (np.zeros(10), "a dict that has wrist"),
        (obs | {"elbow": np.full(3, np.nan)}, "observation=.*nan"),
    ]:
        with pytest.raises(ToolError, match=message):
            act(wrong)


@parametrize_scripts(rud_td3, ppo)
@pytest.mark.parametrize("version", [1, 2])
def test_released_run_is_evaluated_loaded_and_exported_as_it_is(script, version, capsys):
    run_dir, obs = copy_fixture_run(script, Path("run"), version), np.float32([0.3])
    before = snapshot_directory(run_dir)
    evaluate_saved_policy(run_dir)
    assert "over 10 episodes" in capsys.readouterr().out
    export_policy(run_dir, Path("a.onnx"))
    found = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": obs[None]})[0]
    np.testing.assert_allclose(found[0], policy.load(run_dir)(obs), atol=1e-6)
    assert snapshot_directory(run_dir) == before


@pytest.mark.parametrize(("scores", "kept"), [((1, 2), True), ((2, 1), False)])
def test_released_run_has_its_best_policy_only_if_that_is_its_last(scores, kept):
    run_dir, obs = copy_fixture_run(rud_td3, Path("run")), np.float32([0.3])
    (run_dir / "eval.csv").write_text("step,return_mean\n0,{}\n20,{}\n".format(*scores))
    if kept:
        assert policy.load(run_dir, best=True)(obs) == policy.load(run_dir)(obs)
    else:
        with pytest.raises(ToolError, match="the policy of step 0 was not kept"):
            policy.load(run_dir, best=True)


def test_manuals_episode_needs_onnxruntime_alone():
    run_training(td3, "run", env_id="Hopper-v4")
    export_policy(Path("run"), Path("hopper.onnx"))
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())
    with_onnx = next(block for block in blocks if "onnxruntime" in block)
    result = run_command([sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{with_onnx}"])
    assert result.returncode == 0, result.stderr

    act = policy.load("run")
    env, total, over = td3.gym.make("Hopper-v4"), 0, False
    obs, _ = env.reset(seed=0)
    while not over:
        obs, reward, terminated, truncated, _ = env.step(act(obs))
        total, over = total + reward, terminated or truncated
    assert float(result.stdout) == pytest.approx(total, rel=1e-3)


WATCH_THE_IMPORT = """
import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.getenv("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
del os.environ["ORT_DISABLE_TELEMETRY"]
sys.meta_path.insert(0, Watch())
"""


def test_telemetry_is_off_before_export_or_manual_imports_onnxruntime():
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text())
    manual = next(block for block in blocks if "onnxruntime" in block)
    for program in (manual, f"import {export_policy.__module__}"):
        assert run_command([sys.executable, "-c", WATCH_THE_IMPORT + program]).stdout == "1\n"


def test_fork_of_69f1bb9_is_evaluated_in_environments_units_and_exported(capsys):
    script = create_modified_script(
        "old.py", *RELU_TO_ELU_EDIT, "float(np.asarray(reward).item())", "5 * float(reward)", of=FORMAT_2_SCRIPT
    )
    run_dir = run_training(script, "run", env_id="toy_envs:Counter-v0")
    evaluate_saved_policy(run_dir, script=run_dir / "script.py")
    assert "return 3 +- 0" in capsys.readouterr().out
    export_policy(run_dir, Path("a.onnx"), script=run_dir / "script.py")
    found = onnxruntime.InferenceSession("a.onnx").run(None, {"observation": np.float32([[2]])})[0]
    np.testing.assert_allclose(found[0], policy.load(run_dir, script="old.py")(np.float32([2])), atol=1e-6)
