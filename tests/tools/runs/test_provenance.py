"""A run knows which code made it, and so do the tools."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from project import rud_td3
from run_files import are_weights_equal, read_config, snapshot_directory
from script_edits import FIRST_IMPORT_LINE, RELU_TO_ELU_EDIT, create_modified_script
from stored_runs import FORMAT_2_SCRIPT, FORMAT_3_SCRIPT, copy_fixture_run
from synthetic_runs import edit_config
from training import run_training, train_until_interrupt

from rud_tools import ToolError, policy
from rud_tools.report import claims
from rud_tools.report.groups import group_runs
from rud_tools.runs import scripts
from rud_tools.runs.reader import find_runs

SAMPLE = '''"""A docstring."""
import math
class Args:
    rate: float = 1.0
    def half(self):
        return self.rate / 2
def update(x, *, scale=0):
    """Another."""
    return [f"{x!r:>{scale}} é", -x**2, lambda: None, {1: b"a"}, x[1:, ...], "a"]  # a comment
# The algorithm ends here
INFRASTRUCTURE = 1
'''


def count_runs_by_label(root, **options):
    return {group.label: len(group.runs) for group in group_runs(find_runs([root])[0], **options)[0]}


def test_fingerprint_is_same_on_every_python():
    assert scripts.hash_algorithm(SAMPLE, with_flags=False) == "35ad133560bc"


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("a comment", "other words", True),
        ('    """Another."""\n', "", True),
        ("-x**2, ", "\n  -(x ** 2),\n", True),
        ('"a"]', "'a',]", True),
        ("\n", "\r\n", True),
        ('"""A doc', '\ufeff"""A doc', True),
        ("rate: float = 1.0", "rate: float = 2.0", False),
        ("INFRASTRUCTURE = 1", "INFRASTRUCTURE = 2", True),
        ("rate / 2", "rate / 3", False),
        ("scale=0", "scale=0.0", False),
        ("scale=0", "scale=None", False),
        ("-x**2", "(-x)**2", False),
        ('"a"]', '"a", ""]', False),
        ("import math", "import cmath as math", False),
    ],
)
def test_script_and_tools_agree_on_what_is_same_code(old, new, same, tmp_path):
    assert old in SAMPLE
    (tmp_path / "edited.py").write_bytes(SAMPLE.replace(old, new).encode())
    edited = scripts.read_source(tmp_path / "edited.py")
    assert (scripts.hash_algorithm(edited) == scripts.hash_algorithm(SAMPLE)) == same
    algorithm_sections = [
        rud_td3.normalize_source(text.partition("\n# The algorithm ends here")[0]) for text in (edited, SAMPLE)
    ]
    assert (algorithm_sections[0] == algorithm_sections[1]) == same


def test_same_code_resumes_under_any_name_and_is_pooled(tmp_path, capsys):
    train_until_interrupt(rud_td3, tmp_path / "1", 37, checkpoint_seconds=0)
    copy = create_modified_script("copy.py", "# Delayed policy", "# My own comment. Delayed policy")
    assert are_weights_equal(run_training(copy, tmp_path / "1"), run_training(rud_td3, tmp_path / "again"))
    run_training(copy, tmp_path / "2", seed=2)
    assert not capsys.readouterr().err
    assert count_runs_by_label(tmp_path) == {"RUD-TD3, F = 4": 2}
    assert read_config(tmp_path / "1")["script"] == "rud_td3_continuous.py"


@pytest.mark.parametrize("edit", [RELU_TO_ELU_EDIT, ("= 0.99", "= 0.9")], ids=["a layer", "a default"])
@pytest.mark.parametrize("name", ["rud_td3_continuous.py", "run/script.py"])
def test_edited_script_is_rejected_with_hints(edit, name, tmp_path):
    train_until_interrupt(rud_td3, tmp_path / "run", 37, checkpoint_seconds=0)
    script = create_modified_script(name, *edit)
    shutil.rmtree("run/__pycache__", ignore_errors=True)
    before = snapshot_directory(tmp_path / "run")
    with pytest.raises(script.RunError, match=r"other code.*script\.py.*--init-from.*migrate"):
        run_training(script, tmp_path / "run", gamma=0.99)
    assert snapshot_directory(tmp_path / "run") == before


def test_other_code_is_group_of_its_own_unless_it_is_pooled(tmp_path):
    overrides = {"env_id": "Hopper-v4", "env_kwargs": {"max_episode_steps": 5}}
    run_training(rud_td3, tmp_path / "1", **overrides)
    edited = create_modified_script("rud_td3_continuous.py", *RELU_TO_ELU_EDIT)
    run_training(edited, tmp_path / "2", seed=2, **overrides)
    run_training(
        create_modified_script("mine_continuous.py", "= 0.99", "= 0.990001"),
        tmp_path / "3",
        gamma=0.99,
        **overrides,
    )
    new = scripts.hash_algorithm(edited.SCRIPT_SOURCE)
    assert count_runs_by_label(tmp_path) == {
        "RUD-TD3, F = 4": 1,
        f"rud_td3, F = 4, code {new}": 1,
        "mine, F = 4": 1,
    }
    assert count_runs_by_label(tmp_path, pool_code=True) == {"RUD-TD3, F = 4": 2, "mine, F = 4": 1}
    assert not claims.select_paper_groups(group_runs(find_runs([tmp_path])[0])[0])


def test_releases_are_one_code_with_or_without_their_copy_of_script(tmp_path):
    old = create_modified_script("rud_td3_continuous.py", of=FORMAT_2_SCRIPT)
    run_training(old, copy_fixture_run(rud_td3, tmp_path / "1"))
    run_training(old, tmp_path / "2", seed=2)
    run_training(rud_td3, tmp_path / "3", seed=3)
    run_training(create_modified_script("rud_td3_continuous.py", of=FORMAT_3_SCRIPT), tmp_path / "4", seed=4)
    assert count_runs_by_label(tmp_path) == {"RUD-TD3, F = 4": 4}
    for path in tmp_path.glob("*/script.py"):
        path.unlink()
    assert count_runs_by_label(tmp_path) == {"RUD-TD3, F = 4": 4}


def test_versions_of_simulator_split_groups_and_what_was_not_recorded_does_not(tmp_path):
    for seed in (1, 2):
        run_training(rud_td3, tmp_path / str(seed), seed=seed)
    edit_config(tmp_path / "1", versions={"torch": "1.0"}, environment=None)
    assert count_runs_by_label(tmp_path) == {"RUD-TD3, F = 4": 2}
    edit_config(tmp_path / "1", versions={"mujoco": "3.0"})
    env_labels = [group.env_label for group in group_runs(find_runs([tmp_path])[0])[0]]
    assert env_labels == [
        f"toy_envs:Reach-v0 (MuJoCo {version})" for version in ("3.0", rud_td3.mujoco.__version__)
    ]


def test_policy_of_other_code_is_rejected_with_flag_that_works(tmp_path):
    run_dir = run_training(
        create_modified_script(
            "mine.py", *RELU_TO_ELU_EDIT, FIRST_IMPORT_LINE, "import copy\nopen('ran', 'w').close()\n"
        ),
        tmp_path / "run",
    )
    Path("ran").unlink()
    with pytest.raises(ToolError, match=f"--script {run_dir / 'script.py'}$"):
        policy.load(run_dir)
    with pytest.raises(ToolError, match="this policy needs"):
        policy.load(run_dir, script=rud_td3.__file__)
    assert not Path("ran").exists()
    assert isinstance(policy.load(run_dir, script=run_dir / "script.py").actor.net[1], torch.nn.ELU)


def test_policy_of_format_2_is_loaded_by_code_that_had_trained_it_by_then(tmp_path, monkeypatch):
    run_dir = run_training(
        create_modified_script("rud_td3_continuous.py", of=FORMAT_2_SCRIPT), tmp_path / "run"
    )
    edited = create_modified_script("rud_td3_continuous.py", *RELU_TO_ELU_EDIT, of=FORMAT_2_SCRIPT)
    monkeypatch.setattr(edited, "evaluate", lambda *given: given[-1].update({0: {}}) or np.array([-99.0]))
    run_training(edited, run_dir, total_timesteps=80)
    assert isinstance(policy.load(run_dir, best=True).actor.net[1], torch.nn.ReLU)
    with pytest.raises(ToolError, match="--script"):
        policy.load(run_dir)
    assert "code released then " in next(iter(count_runs_by_label(tmp_path)))
