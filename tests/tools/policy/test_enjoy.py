"""Evaluating and filming a trained policy."""

import ctypes.util
import os
import sys

import edge_case_envs
import imageio.v2 as imageio
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from processes import SUBPROCESS_ENV, run_command, run_tool
from project import SINGLE_ENV_SCRIPTS, parametrize_scripts, ppo, td3
from training import run_training

from rud_tools import ToolError
from rud_tools.policy.enjoy import evaluate_saved_policy

HEADLESS = {name: value for name, value in SUBPROCESS_ENV.items() if name not in ("DISPLAY", "MUJOCO_GL")}


@parametrize_scripts(*SINGLE_ENV_SCRIPTS)
def test_return_is_that_of_saved_policy(script, tmp_path, capsys):
    run_training(script, tmp_path, env_id="toy_envs:Spaces-v0")
    policy = torch.load(tmp_path / "policy.pt", weights_only=True)
    policy["net.4.bias"].fill_(99)  # every action at its upper end, which pays 1 + 5 + 0.4 for each of 4 steps
    torch.save(policy, tmp_path / "policy.pt")
    evaluate_saved_policy(tmp_path, episodes=3)
    assert "return 25.6 +- 0 over 3 episodes\n" in capsys.readouterr().out


def test_flipped_bit_in_policy_is_rejected(tmp_path):
    path = run_training(td3, tmp_path) / "policy.pt"
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path, weights_only=True)["net.2.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(ToolError, match="damaged"):
        evaluate_saved_policy(tmp_path)


def test_best_is_measured_afresh(tmp_path, capsys):
    best = torch.load(run_training(td3, tmp_path, env_id="toy_envs:Spaces-v0") / "best.pt", weights_only=True)
    best["net.4.bias"].fill_(99)
    torch.save(best, tmp_path / "best.pt")
    evaluate_saved_policy(tmp_path, best=True)
    evaluate_saved_policy(tmp_path)
    lines = [line for line in capsys.readouterr().out.splitlines() if "episodes" in line]
    assert ["return 25.6" in line for line in lines] == [True, False]


def test_environment_without_frame_rate_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")  # so that enjoy's own setting does not outlive the test
    evaluate_saved_policy(
        run_training(td3, tmp_path / "run", env_id="edge_case_envs:NoFrameRateEnv-v0"),
        1,
        video=tmp_path / "a.gif",
        width=32,
    )
    assert len(imageio.mimread(tmp_path / "a.gif")) == 10


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_model_with_no_camera_named_track_is_recorded(tmp_path):
    run_training(td3, tmp_path / "run", env_id="Reacher-v5", env_kwargs={"max_episode_steps": 4})
    result = run_tool("enjoy", "run", "--video", "a.mp4", "--episodes", 1, "--width", 64, env=HEADLESS)
    assert result.returncode == 0, result.stderr
    assert np.ptp(imageio.mimread("a.mp4")) > 50


def test_pickled_code_is_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Code(), run_training(td3, tmp_path) / "policy.pt")
    with pytest.raises(ToolError, match="other than tensors"):
        evaluate_saved_policy(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("episodes", "video", "message"),
    [(0, None, "--episodes"), (1, "a.avi", ".mp4 or .gif"), (1, None, "config.json")],
)
def test_bad_input_is_named(episodes, video, message, tmp_path):
    with pytest.raises(ToolError, match=message):
        evaluate_saved_policy(tmp_path, episodes, video=video and tmp_path / video)


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
def test_video_made_without_display_follows_robot(name, tmp_path):
    # The cheetah starts many metres from the origin, out of the view of a camera that stands still.
    (tmp_path / "far.py").write_text(
        "import gymnasium\nfrom gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv\n"
        "class Far(HalfCheetahEnv):\n"
        "    def step(self, action):\n        self.data.qpos[0] += 3\n        return super().step(action)\n"
        "gymnasium.register('Far-v0', Far, max_episode_steps=6)\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        run_training(ppo, tmp_path / "run", env_id="far:Far-v0", total_timesteps=4)
    argv = ["enjoy", "run", "--video", name, "--episodes", "1", "--width", "100"]
    result = run_command([sys.executable, "-m", "rud_tools", *argv], env=HEADLESS)
    assert result.returncode == 0, result.stderr
    frames = np.array([frame[..., :3] for frame in imageio.mimread(name)], dtype=int)
    assert frames.shape == (6, 100, 100, 3)
    robot = frames[..., 0] > frames[..., 1] + 15  # It is orange, in a scene of green, grey and black.
    assert robot.sum(axis=(1, 2)).min() > 50


def test_failure_to_render_names_what_to_install_and_keeps_old_video(tmp_path):
    run_training(td3, tmp_path / "run", env_id="InvertedPendulum-v4")
    (tmp_path / "video.gif").write_text("old")
    argv = [sys.executable, "-m", "rud_tools", "enjoy", "run", "--video", "video.gif"]
    result = run_command(argv, env=HEADLESS | {"MUJOCO_GL": "absent"})
    assert result.returncode == 1
    assert "libosmesa6" in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "video.gif").read_text() == "old"


def test_runs_own_score_and_working_directory_stand_beside_result(tmp_path, monkeypatch, capsys):
    for name, reward in [("home", 5), ("away", 35)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "reward.txt").write_text(str(reward))
    monkeypatch.chdir("home")
    run_dir = run_training(td3, tmp_path / "run", env_id="edge_case_envs:FileRewardEnv-v0")
    monkeypatch.chdir("../away")
    capsys.readouterr()
    evaluate_saved_policy(run_dir)
    result, own, where = capsys.readouterr().out.splitlines()
    assert "return 350 +- 0" in result
    assert "scored 50 on" in own
    assert f"{tmp_path / 'home'}; this is {tmp_path / 'away'}" in where


def test_policy_evaluates_changed_environment_and_writes_row_for_each_episode(tmp_path):
    run_training(td3, "run", env_id="toy_envs:Counter-v0", env_kwargs={"length": 3, "max_episode_steps": 6})
    for options, length in [
        ({}, 3),
        ({"env_kwargs": '{"length": 5}'}, 5),
        ({"env_kwargs": '{"length": 9}'}, 6),  # The run's own limit still holds.
        ({"env_id": "edge_case_envs:TransientSuccessEnv-v0"}, 10),
    ]:
        evaluate_saved_policy(tmp_path / "run", episodes=2, out=tmp_path / "new" / "episodes.csv", **options)
        table = pd.read_csv("new/episodes.csv")
        assert table.length.tolist() == [length] * 2
        if "env_id" in options:
            assert table.success.tolist() == [1, 1]
        else:
            assert table["return"].tolist() == [length] * 2
            assert table.success.isna().all()


def test_environment_of_other_shapes_is_rejected_naming_both(tmp_path):
    both = (
        r"Reach-v0 has observation \(1,\) and action \(1,\), but Hopper-v4 has observation \(11,\) and action"
    )
    with pytest.raises(ToolError, match=both):
        evaluate_saved_policy(run_training(td3, tmp_path), env_id="Hopper-v4")
    for options, message in [({"env_kwargs": "[1]"}, "JSON object"), ({"out": tmp_path / "eval.csv"}, "--out")]:
        with pytest.raises(ToolError, match=message):
            evaluate_saved_policy(tmp_path, **options)


def test_video_runs_in_simulated_time_whatever_render_fps_says(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setitem(edge_case_envs.NoFrameRateEnv.metadata, "render_fps", 10)
    monkeypatch.setattr(edge_case_envs.NoFrameRateEnv, "dt", 0.02, raising=False)
    evaluate_saved_policy(
        run_training(td3, tmp_path / "run", env_id="edge_case_envs:NoFrameRateEnv-v0"),
        1,
        video=tmp_path / "a.gif",
        width=32,
    )
    with Image.open("a.gif") as video:
        assert video.n_frames * video.info["duration"] == 10 * 20  # in milliseconds


@pytest.mark.parametrize("brightness", [0, 1])
def test_black_video_is_named(brightness, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setattr(
        edge_case_envs.NoFrameRateEnv, "render", lambda _: np.full((32, 32, 3), brightness, np.uint8)
    )
    evaluate_saved_policy(
        run_training(td3, tmp_path / "run", env_id="edge_case_envs:NoFrameRateEnv-v0"),
        1,
        video=tmp_path / "a.gif",
        width=32,
    )
    assert ("every frame of a.gif is black" in capsys.readouterr().err) == (brightness == 0)


@pytest.mark.parametrize(
    "env_id", ["toy_envs:Counter-v0", "toy_envs:Reach-v0", "edge_case_envs:PointMassEnv-v0"]
)
def test_env_that_does_not_render_is_named(env_id, tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    with pytest.raises(ToolError, match="-v0 does not render"):
        evaluate_saved_policy(run_training(td3, tmp_path / "run", env_id=env_id), 1, video=tmp_path / "a.gif")
    assert not (tmp_path / "a.gif").exists()
