"""rud_tools resume."""

from pathlib import Path

import pytest
from processes import run_tool
from project import parallel, ppo, rud_td3
from run_files import are_weights_equal, read_eval_rows, snapshot_directory
from script_edits import FIRST_IMPORT_LINE, RELU_TO_ELU_EDIT, create_modified_script
from stored_runs import copy_fixture_run
from training import run_training, train_until_interrupt

from rud_tools import ToolError
from rud_tools.runs.resume import resume_run

pytestmark = pytest.mark.usefixtures("restore_process_state")


def test_resume_uses_recorded_flags_and_extends(tmp_path):
    overrides = {"seed": 4, "gamma": 0.5, "env_kwargs": {"max_episode_steps": 7}}
    train_until_interrupt(rud_td3, tmp_path / "resumed", 37, checkpoint_seconds=0, **overrides)
    resume_run(["resumed"])
    assert read_eval_rows(tmp_path / "resumed")[-1]["step"] == "60"
    resume_run(["resumed", "--total-timesteps", "80"])
    assert are_weights_equal(
        tmp_path / "resumed", run_training(rud_td3, "uninterrupted", total_timesteps=80, **overrides)
    )


def test_command_resumes_parallel_script(tmp_path):
    run_training(parallel, tmp_path)
    result = run_tool("resume", tmp_path, "--total-timesteps", 80)
    assert (result.returncode, read_eval_rows(tmp_path)[-1]["step"]) == (0, "80"), result.stderr


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--seed", "2"], r"--seed 1 \(now 2\)"),
        (["--total-timesteps", "80"], r"--total-timesteps 60 \(now 80\)"),
        (["--run-dir", "other"], "--run-dir"),
        (["--env-kwargs", "{"], "--env-kwargs"),
    ],
)
def test_flag_that_cannot_change_is_rejected(argv, message, tmp_path):
    snapshot = snapshot_directory(run_training(ppo, tmp_path))
    with pytest.raises(ToolError, match=message):
        resume_run([str(tmp_path), *argv])
    assert snapshot_directory(tmp_path) == snapshot


def test_stored_script_is_executed_only_with_script_flag(tmp_path):
    script = create_modified_script(
        "mine.py", *RELU_TO_ELU_EDIT, FIRST_IMPORT_LINE, "import copy\nopen('executed', 'w').close()\n"
    )
    run_dir = run_training(script, tmp_path / "run")
    Path("executed").unlink()
    with pytest.raises(ToolError, match=f"--script {run_dir / 'script.py'}"):
        resume_run(["run", "--total-timesteps", "80"])
    assert not Path("executed").exists()
    resume_run(["run", "--script", "run/script.py", "--total-timesteps", "80"])
    assert read_eval_rows(run_dir)[-1]["step"] == "80"


@pytest.mark.parametrize("version", [1, 4])
def test_run_of_earlier_release_is_migrated_first(version, tmp_path):
    resume_run([str(copy_fixture_run(rud_td3, tmp_path / "run", version))])
    assert read_eval_rows(tmp_path / "run")[-1]["step"] == "60"
