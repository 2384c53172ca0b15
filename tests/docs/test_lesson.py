"""The lesson: its script gives the main script's weights, and its notebook runs."""

import runpy

import gymnasium as gym
import nbclient
import nbformat
import pytest
import torch
from project import ROOT, rud_td3
from run_files import read_eval_rows
from training import run_training

MINIMAL = runpy.run_path(ROOT / "examples" / "minimal_rud_td3.py", run_name=__name__)


@pytest.mark.parametrize(("env_id", "fixed_frames"), [("Hopper-v4", 7), ("Pendulum-v1", 1)])
def test_minimal_script_is_bit_exact_with_main_script(env_id, fixed_frames, tmp_path):
    args = MINIMAL["Args"](seed=3, total_timesteps=150, fixed_frames=fixed_frames, learning_starts=30)
    args.buffer_size = 100
    args.eval_frequency = 60
    curve, actor = MINIMAL["train"](lambda: gym.make(env_id, max_episode_steps=40), args)
    assert not list(tmp_path.iterdir())

    run_training(rud_td3, tmp_path, env_id=env_id, env_kwargs={"max_episode_steps": 40}, **vars(args))
    torch.testing.assert_close(actor.state_dict(), torch.load(tmp_path / "policy.pt"), atol=0, rtol=0)
    assert curve == pytest.approx(
        {int(row["step"]): float(row["return_mean"]) for row in read_eval_rows(tmp_path)}
    )


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "message"),
    [
        ("CartPole-v1", {}, r"action_space .* Discrete\(2\)"),
        ("toy_envs:Spaces-v0", {"actions": "unbounded"}, "action_space .*inf"),
        ("toy_envs:Spaces-v0", {"actions": "integer"}, "action_space .*int64"),
        ("toy_envs:Spaces-v0", {"observations": "dict"}, "observation_space .* Dict"),
    ],
)
def test_minimal_script_rejects_other_spaces(env_id, env_kwargs, message):
    with pytest.raises(ValueError, match=message):
        MINIMAL["train"](lambda: gym.make(env_id, **env_kwargs), MINIMAL["Args"]())


def test_notebook_runs_in_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = (ROOT / "examples" / "rud.ipynb").read_text()
    assert text.count("TOTAL_TIMESTEPS = 8000") == 1
    notebook = nbformat.reads(text.replace("TOTAL_TIMESTEPS = 8000", "TOTAL_TIMESTEPS = 1100"), as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(len({curve[1100] for curve in curves.values()}))"))
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": ROOT / "examples"}}
    ).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert outputs[-1].text == "3\n"
