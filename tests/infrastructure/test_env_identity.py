"""A run identifies its environment by a probe and by source hashes, and its algorithm by source."""

import importlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import edge_case_envs
import gymnasium as gym
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from processes import SUBPROCESS_ENV, run_command
from project import parallel, rud_td3
from run_files import are_weights_equal, load_checkpoint, read_config, read_returns, snapshot_directory
from script_edits import RELU_TO_ELU_EDIT, create_modified_script
from spies import spy_on_method
from stored_runs import copy_fixture_run
from training import build_script_argv, make_test_config, run_training, train_until_interrupt

from rud_tools import ToolError, policy
from rud_tools.policy.loading import read_eval_result
from rud_tools.report.groups import group_runs
from rud_tools.runs import scripts
from rud_tools.runs.migrate import migrate_runs
from rud_tools.runs.reader import find_runs

ENV_SOURCE = """
import gymnasium as gym, toy_envs
REWARD = 1
def get_reward():
    return REWARD
class Base(toy_envs.Counter):
    def step(self, action):  # a comment
        obs, _, *rest = super().step(action)
        return obs, 1 * get_reward(), *rest
class Edited(Base):
    debug_count = 0
class Outer(gym.Wrapper):
    extra = 0
class Unrelated:
    size = 0
gym.register("Edited-v0", lambda: Outer(Edited()), disable_env_checker=True)
"""
EDITED = {"env_id": "edited_env:Edited-v0"}
BEHAVIOR_ERROR = "behavior has changed.*--init-from.*--allow-env-change"


@pytest.fixture
def write_env(tmp_path, monkeypatch):
    """Return a function that writes edited_env.py, so that the next run imports it as a new process would."""

    def write_module(source=ENV_SOURCE, directory=tmp_path):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "edited_env.py").write_text(source)
        monkeypatch.syspath_prepend(directory)
        sys.modules.pop("edited_env", None)
        gym.registry.pop("Edited-v0", None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return write_module


@pytest.fixture
def register(monkeypatch):
    def register_env(entry_point, **options):
        monkeypatch.setitem(
            gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", entry_point, **options)
        )

    return register_env


def get_group_sizes(root, **options):
    return sorted(len(group.runs) for group in group_runs(find_runs([root])[0], **options)[0])


def assert_resume_raises(run_dir, message, **overrides):
    snapshot = snapshot_directory(run_dir)
    with pytest.raises(rud_td3.RunError, match=message):
        run_training(rud_td3, run_dir, **{"total_timesteps": 80} | overrides)
    assert snapshot_directory(run_dir) == snapshot


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a comment", "other words", None),
        ("class Edited(Base):\n", 'class Edited(Base):\n    """A docstring."""\n', None),
        ("size = 0", "size = 1", "source has changed in .*edited_env.py.*--allow-env-change"),
        ("debug_count = 0", "debug_count = 1", "source has changed in .*edited_env.py.*--allow-env-change"),
        ("extra = 0", "extra = 1", "source has changed"),
        ("Outer(Edited())", "gym.wrappers.TransformReward(Outer(Edited()), abs)", "source has changed"),
        ("disable_env", "max_episode_steps=2, disable_env", BEHAVIOR_ERROR),
        ("Outer(Edited())", "Outer(Edited(length=2))", BEHAVIOR_ERROR),
        ("1 * get", "2 * get", BEHAVIOR_ERROR),
        ("REWARD = 1", "REWARD = 100", BEHAVIOR_ERROR),
    ],
)
def test_edited_env_is_neither_resumed_nor_pooled(old, new, message, write_env, tmp_path):
    directory = tmp_path / "ros-packages"  # A path like that of an installed package is hashed too.
    write_env(directory=directory)
    run_training(rud_td3, tmp_path / "1", **EDITED)
    write_env(ENV_SOURCE.replace(old, new), directory)
    run_training(rud_td3, tmp_path / "2", seed=2, **EDITED)
    assert get_group_sizes(tmp_path) == ([1, 1] if message else [2])
    assert get_group_sizes(tmp_path, pool_code=True) == [2]

    if message:
        assert_resume_raises(tmp_path / "1", message, **EDITED)
    run_training(rud_td3, tmp_path / "1", total_timesteps=80, allow_env_change=True, **EDITED)
    assert (tmp_path / "1" / "warnings.txt").exists() == bool(message)
    assert "allow_env_change" not in read_config("1")["args"]
    run_training(rud_td3, tmp_path / "1", total_timesteps=100, **EDITED)
    assert read_config("1")["environment"] == read_config("2")["environment"]


def test_allowed_source_change_resumes_bit_exact(write_env, tmp_path):
    write_env()
    train_until_interrupt(rud_td3, tmp_path / "resumed", 37, checkpoint_seconds=0, **EDITED)
    write_env(ENV_SOURCE.replace("debug_count = 0", "debug_count = 1"))
    resumed = run_training(rud_td3, tmp_path / "resumed", allow_env_change=True, **EDITED)
    assert are_weights_equal(resumed, run_training(rud_td3, tmp_path / "uninterrupted", **EDITED))
    assert "buffer" not in (resumed / "warnings.txt").read_text()


@pytest.mark.parametrize("format_version", [4, 5])
def test_behavior_change_needs_flag_and_resets_best_policy(format_version, write_env, tmp_path, capsys):
    old_script = scripts.load_module(copy_fixture_run(rud_td3, tmp_path / "fixture", 4) / "script.py")
    write_env()
    run_dir = run_training(old_script if format_version == 4 else rud_td3, tmp_path / "runs" / "1", **EDITED)
    write_env(ENV_SOURCE.replace("REWARD = 1", "REWARD = -5"))
    with pytest.raises(ToolError):
        migrate_runs([run_dir], script=Path(rud_td3.__file__))
    assert "--init-from" in capsys.readouterr().err
    assert_resume_raises(run_dir, BEHAVIOR_ERROR, **EDITED)
    run_training(rud_td3, tmp_path / "fine-tuned", init_from=str(run_dir), **EDITED)

    run_training(rud_td3, run_dir, total_timesteps=80, allow_env_change=True, **EDITED)
    assert read_returns(run_dir) == [3, 3, 3, 3, -15]
    assert read_eval_result(run_dir, best=True) == (80, -15)
    torch.testing.assert_close(
        torch.load(run_dir / "best.pt"), torch.load(run_dir / "policy.pt"), atol=0, rtol=0
    )
    warning_text = (run_dir / "warnings.txt").read_text()
    assert ("replay buffer" in warning_text, "nondeterministic" in warning_text) == (True, False)
    run_training(rud_td3, tmp_path / "runs" / "2", seed=2, total_timesteps=80, **EDITED)
    assert get_group_sizes(tmp_path / "runs") == [1, 1]  # The first curve is from two environments.


def test_edited_model_file_is_detected_by_probe(tmp_path):
    model = (Path(gym.__file__).parent / "envs" / "mujoco" / "assets" / "inverted_pendulum.xml").read_text()
    overrides = {"env_id": "InvertedPendulum-v5", "env_kwargs": {"xml_file": str(tmp_path / "model.xml")}}
    for seed, timestep in [(1, "0.02"), (2, "0.02"), (3, "0.005")]:
        Path("model.xml").write_text(model.replace('timestep="0.02"', f'timestep="{timestep}"'))
        run_training(rud_td3, tmp_path / str(seed), seed=seed, **overrides)
    assert get_group_sizes(tmp_path) == [1, 2]
    assert_resume_raises(tmp_path / "1", BEHAVIOR_ERROR, **overrides)


class Settings:
    def __init__(self, data):
        self.data = data


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pd.Series,
        np.array,
        torch.tensor,
        list,
        set,
        lambda data: {"nested": Settings(np.array(data))},
    ],
)
def test_registered_data_is_hashed_by_all_its_values(convert, register, tmp_path):
    for seed, middle_value in [(1, 0.5), (2, 0.5), (3, 971.0)]:
        data = [*np.arange(1000.0).tolist(), middle_value + 0.25, *np.arange(1000.0).tolist()]
        register(
            lambda data: edge_case_envs.PointMassEnv(), kwargs={"data": convert(data)}, max_episode_steps=10
        )
        run_training(rud_td3, tmp_path / str(seed), seed=seed, env_id="Mine-v0", total_timesteps=8)
    assert get_group_sizes(tmp_path) == [1, 2]


def test_registration_outside_env_files_is_hashed(register, tmp_path):
    register("toy_envs:Counter")
    run_training(rud_td3, tmp_path, env_id="Mine-v0")
    for options in ({"kwargs": {"length": 3}}, {"max_episode_steps": 500}):
        register("toy_envs:Counter", **options)
        assert_resume_raises(tmp_path, "changed in the registration of Mine-v0", env_id="Mine-v0")


def test_moved_project_resumes_and_pools(write_env, tmp_path):
    source = ENV_SOURCE.replace("lambda: Outer(Edited())", "lambda path: Edited(), kwargs={'path': __file__}")
    write_env(source, tmp_path / "old")
    run_training(rud_td3, tmp_path / "1", total_timesteps=40, **EDITED)
    write_env(source, tmp_path / "new")
    run_training(rud_td3, tmp_path / "1", **EDITED)
    run_training(rud_td3, tmp_path / "2", seed=2, **EDITED)
    assert get_group_sizes(tmp_path) == [2]


@pytest.mark.parametrize(
    "overrides",
    [
        {"env_id": "edge_case_envs:UnseededEnv-v0"},
        {"env_id": "edge_case_envs:GlobalRngEnv-v0"},
        {"eval_episodes": 0},
    ],
    ids=["nondeterministic", "constructor draws", "no evaluation"],
)
def test_null_probe_is_never_repeated(overrides, tmp_path, monkeypatch):
    assert read_config(run_training(rud_td3, tmp_path, **overrides))["env_probe"] is None
    probes = spy_on_method(monkeypatch, rud_td3.ResumableEnv, "probe_env", lambda _: None)
    run_training(rud_td3, tmp_path, total_timesteps=80, **overrides)
    assert not probes


def test_parallel_script_records_serial_probe(tmp_path):
    configs = [read_config(run_training(script, tmp_path / script.ALGORITHM)) for script in (rud_td3, parallel)]
    assert configs[0]["env_probe"][0] == 10
    assert len({json.dumps([config["env_probe"], config["environment"]]) for config in configs}) == 1


def test_report_clusters_probes_with_tolerance(tmp_path):
    def copy_run(seed, scale):
        config = read_config(shutil.copytree(original, tmp_path / "runs" / str(seed)))
        config["args"]["seed"] = seed
        config["env_probe"] = scale and [value * scale for value in config["env_probe"]]
        (tmp_path / "runs" / str(seed) / "config.json").write_text(json.dumps(config))

    original = run_training(rud_td3, tmp_path / "original")
    for seed, scale in enumerate([1, 1 + 1e-9, None]):
        copy_run(seed, scale)
    assert get_group_sizes(tmp_path / "runs") == [3]
    copy_run(3, 1.001)  # The run without a probe could now belong to either cluster.
    assert get_group_sizes(tmp_path / "runs") == [1, 1, 2]


def test_report_never_pools_different_spaces(tmp_path, monkeypatch):
    run_training(rud_td3, tmp_path / "1", env_id="edge_case_envs:VariableSpacesEnv-v0")
    monkeypatch.setenv("CHANGED", "range")
    run_training(rud_td3, tmp_path / "2", seed=2, env_id="edge_case_envs:VariableSpacesEnv-v0")
    assert get_group_sizes(tmp_path, pool_code=True) == [1, 1]


def test_resume_with_other_versions_records_all(tmp_path, monkeypatch, capsys):
    first_version = rud_td3.mujoco.__version__
    run_training(rud_td3, tmp_path / "1", total_timesteps=20)
    monkeypatch.setattr(rud_td3.mujoco, "__version__", "9.9")
    for total_timesteps in (40, 60):
        config = read_config(run_training(rud_td3, tmp_path / "1", total_timesteps=total_timesteps))
    assert capsys.readouterr().out.count(f"mujoco 9.9; the run last used {first_version}") == 1
    assert [versions["mujoco"] for versions in [*config["earlier_versions"], config["versions"]]] == [
        first_version,
        "9.9",
    ]
    run_training(rud_td3, tmp_path / "2", seed=2)
    assert get_group_sizes(tmp_path) == [1, 1]


IMPORT = "import edited_env"
EDIT = "time.sleep(0.05); open('edited_env.py', 'a').write('REWARD = 2;')"
IDLE = "time.sleep(3)"  # The process's CPU time then no longer gives its start time.
SCRIPT = "import rud_td3_continuous as script"
TRAIN = "script.train(script.tyro.cli(script.Args))"
REWRITE = "text = open('edited_env.py').read(); open('edited_env.py', 'w').write(text); time.sleep(0.05)"


@pytest.mark.parametrize(
    ("lines", "is_rejected"),
    [
        ([IMPORT, EDIT, IDLE, SCRIPT, TRAIN], True),
        ([REWRITE, IMPORT, SCRIPT, TRAIN, REWRITE, TRAIN], False),
        ([SCRIPT, ENV_SOURCE, "sys.argv += ['--env-id', 'Edited-v0']", TRAIN], False),
    ],
    ids=["edited before the script's import", "rewritten with the same text", "without a source file"],
)
def test_env_imported_before_script_is_checked_by_its_bytecode(lines, is_rejected):
    Path("edited_env.py").write_text(ENV_SOURCE)
    argv = [
        sys.executable,
        "-c",
        "\n".join(["import sys, time", *lines]),
        *build_script_argv(rud_td3, **EDITED),
    ]
    result = run_command(argv, env=SUBPROCESS_ENV | {"PYTHONDONTWRITEBYTECODE": ""})
    assert result.returncode == is_rejected, result.stderr
    assert ("importlib.reload(edited_env)" in result.stderr) == is_rejected


def test_unloaded_edit_is_rejected_until_reload(write_env, register, tmp_path):
    def edit_reward(reward):
        time.sleep(0.05)  # A file's modification time is coarse.
        Path("edited_env.py").write_text(ENV_SOURCE.replace("REWARD = 1", f"REWARD = {reward}"))

    write_env()
    module = importlib.import_module("edited_env")
    for reward in (2, 3):
        edit_reward(reward)
        with pytest.raises(rud_td3.RunError, match=r"edited_env.py .* importlib.reload\(edited_env\)"):
            run_training(rud_td3, tmp_path / str(reward), **EDITED)
        register(module.Edited)
        with pytest.warns(UserWarning, match="Overriding"):
            importlib.reload(module)
        assert (
            read_returns(run_training(rud_td3, tmp_path / str(reward), seed=reward, **EDITED))[0] == 3 * reward
        )
    assert get_group_sizes(tmp_path) == [1, 1]
    with pytest.raises(rud_td3.RunError, match=r"Mine-v0 uses .* gym.register"):
        run_training(rud_td3, tmp_path / "stale", env_id="Mine-v0")


def test_file_with_future_modification_time_trains(write_env, tmp_path):
    write_env()
    os.utime("edited_env.py", (time.time() + 3600,) * 2)
    assert read_returns(run_training(rud_td3, tmp_path / "run", **EDITED))[0] == 3


ENV_CELL = """
TARGET = 0.5
BONUS_STEP = 500  # later than the probe reaches
class Slider(gym.Env):
    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed = seed
        self.step_count = 0
        return np.zeros(1, np.float32), {}
    def step(self, action):
        self.step_count += 1
        reward = -abs(action[0] - TARGET) + 1 * (self.step_count == BONUS_STEP)
        return np.zeros(1, np.float32), reward, False, False, {}
gym.register("Slider-v0", Slider, max_episode_steps=5)
"""
SETUP_CELL = f"""
import gymnasium as gym, numpy as np
import rud_td3_continuous as script
def train(run_seed, **overrides):
    args = {make_test_config(rud_td3, env_id="Slider-v0")} | overrides
    script.train(script.Args(seed=run_seed, run_dir=f"runs/{{run_seed}}", **args))
"""
OVERRIDE_CELL = """
class MyAgent(script.Agent):
    def update_actor(self, batch):
        pass
script.Agent = MyAgent
train(7, exp_name="frozen_actor")
"""


def test_notebook_edits_give_separate_groups(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SUBPROCESS_ENV["PYTHONPATH"])
    monkeypatch.setenv("HOME", str(tmp_path))
    cells = [SETUP_CELL, ENV_CELL, "seed = 1; train(1, total_timesteps=40)"]
    cells += ["# a comment" + ENV_CELL, "seed = 2; train(1); train(2)"]
    cells += [ENV_CELL.replace("-abs(", "-2 * abs("), "train(3); train(4)"]
    cells += [ENV_CELL.replace("+ 1 *", "+ 2 *"), "train(5)", ENV_CELL, "BONUS_STEP = 600; train(6)"]
    cells += [ENV_CELL, OVERRIDE_CELL]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300).execute()

    groups, _ = group_runs(find_runs([tmp_path / "runs"])[0])
    labels = {tuple(run.config["args"]["seed"] for run in group.runs): group.label for group in groups}
    assert sorted(labels) == [(1, 2), (3, 4), (5,), (6,), (7,)]
    assert labels[7,] == "frozen_actor, F = 4"
    assert policy.load("runs/3")(np.zeros(1)).shape == (1,)


@pytest.mark.parametrize("name", ["Actor.forward", "Actor.eval", "soft_update", "Critic"])
def test_run_with_replaced_definition_counts_as_fork(name, tmp_path):
    class MyCritic(rud_td3.Critic):
        pass

    replacements = {
        "Actor.forward": lambda actor, obs: actor.net(obs).sin(),
        "Actor.eval": lambda actor: actor,
        "soft_update": lambda *_: None,
        "Critic": MyCritic,
    }
    run_training(rud_td3, tmp_path / "1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"rud_td3_continuous.{name}", replacements[name])
        run_training(rud_td3, tmp_path / "2", seed=2, total_timesteps=40)
        for seed in (2, 3):
            run_training(rud_td3, tmp_path / str(seed), seed=seed)
    assert name in read_config("2")["overrides"]
    assert get_group_sizes(tmp_path) == [1, 2]
    assert_resume_raises(tmp_path / "2", f"other code for .*{name}", seed=2)
    for script in (None, tmp_path / "2" / "script.py"):
        with pytest.raises(ToolError, match=f"{name}.* replaced at run time"):
            policy.load(tmp_path / "2", script=script)


def test_edited_script_rejects_finished_run_without_checkpoint(tmp_path):
    run_dir = run_training(rud_td3, tmp_path / "run")
    assert load_checkpoint(run_dir)["step"] == 60
    (run_dir / "checkpoint.pt").unlink()
    run_training(create_modified_script("commented.py", "# Delayed", "# A comment. Delayed"), run_dir)
    edited = create_modified_script("edited.py", *RELU_TO_ELU_EDIT)
    with pytest.raises(edited.RunError, match="other code"):
        run_training(edited, run_dir)
    (run_dir / "script.py").unlink()
    with pytest.raises(edited.RunError, match=r"script\.py"):
        run_training(edited, run_dir)
