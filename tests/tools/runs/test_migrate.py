"""Run directories of the released formats, brought up to date."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from processes import run_command, run_tool
from project import FIXTURES, baselines, parallel, ppo, rud_ddpg, rud_sac, rud_td3
from run_files import (
    are_weights_equal,
    load_checkpoint,
    load_weights,
    read_config,
    read_eval_rows,
    read_returns,
    snapshot_directory,
)
from script_edits import AGENT_INIT_LINE, RELU_TO_ELU_EDIT, create_modified_script
from spies import spy_on_method
from stored_runs import FORMAT_2_SCRIPT, FORMAT_3_SCRIPT, copy_fixture_run
from synthetic_runs import edit_config
from training import build_script_argv, run_training, train_until_interrupt

from rud_tools import ToolError, policy
from rud_tools.policy.enjoy import evaluate_saved_policy
from rud_tools.policy.export import export_policy
from rud_tools.report.groups import group_runs
from rud_tools.runs import migrate, provenance, scripts
from rud_tools.runs.reader import find_runs

RELEASED = [(script, version) for version in (1, 2, 3, 4) for script in (rud_td3, rud_ddpg, ppo)]
RELEASED += [(rud_sac, 2), (rud_sac, 3), (rud_sac, 4), (baselines, 4)]


@pytest.mark.parametrize(("script", "version"), RELEASED, ids=lambda x: getattr(x, "ALGORITHM", x))
def test_migrated_run_resumes_to_weights_of_uninterrupted_one(script, version, tmp_path, capsys):
    run_dir = copy_fixture_run(script, tmp_path / "deep" / "down", version)
    rows = read_eval_rows(run_dir)
    migrate.migrate_runs([tmp_path])
    assert (read_config(run_dir)["format"], (run_dir / "script.py").read_text()) == (5, script.SCRIPT_SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        frames = spy_on_method(patch, script.Agent, "explore", lambda *_: None)
        run_training(script, run_dir)
    assert len(frames) == 60 - 32
    assert all(old.items() <= new.items() for old, new in zip(rows, read_eval_rows(run_dir)[:2], strict=True))
    assert not capsys.readouterr().err
    # Another processor or library version may round differently, but not by as much as lost state would.
    uninterrupted = run_training(script, tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(run_dir), load_weights(uninterrupted), atol=2e-5, rtol=1e-3)
    for name in ("q_change", "return_mean") if script is not ppo else ():
        assert float(read_eval_rows(run_dir)[2][name]) == pytest.approx(
            float(read_eval_rows(uninterrupted)[2][name]), rel=1e-3
        )


@pytest.mark.parametrize("episodes", [2, 0])
@pytest.mark.parametrize(
    "path", [FORMAT_2_SCRIPT, FORMAT_3_SCRIPT, None], ids=["format 2", "format 3", "format 4"]
)
def test_on_one_machine_migrated_run_is_exact_and_keeps_its_best_policy(path, episodes, tmp_path):
    overrides = {"buffer_size": 25, "eval_episodes": episodes}
    path = path or copy_fixture_run(rud_td3, tmp_path / "fixture", 4) / "script.py"
    train_until_interrupt(scripts.load_module(path), tmp_path / "old", 37, checkpoint_seconds=0, **overrides)
    migrate.migrate_runs([tmp_path / "old"])
    old, new = (run_training(rud_td3, tmp_path / name, **overrides) for name in ("old", "new"))
    assert are_weights_equal(old, new)
    assert read_eval_rows(old)[2:] == read_eval_rows(new)[2:]
    torch.testing.assert_close(torch.load(old / "best.pt"), torch.load(new / "best.pt"), atol=0, rtol=0)


def test_latest_policy_of_format_1_is_kept_if_it_is_best(tmp_path):
    run_dir = copy_fixture_run(rud_td3, tmp_path / "run")
    old, latest = load_checkpoint(run_dir), torch.load(run_dir / "policy.pt")
    old["evaluations"][-1]["return_mean"] = 99.0
    torch.save(old, run_dir / "checkpoint.pt")
    migrate.migrate_runs([run_dir])
    assert max(read_returns(run_training(rud_td3, run_dir, total_timesteps=80))) == 99
    torch.testing.assert_close(policy.load(run_dir, best=True).actor.state_dict(), latest, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["checkpoint.pt", "config.json", "script.py"])
def test_stop_at_any_file_leaves_run_that_opens_and_migrates(name, tmp_path, monkeypatch):
    def replace(partial, path):
        if path.name == name:
            raise OSError(28, "No space left on device")
        return partial.rename(path)

    run_dir, whole = (copy_fixture_run(rud_td3, tmp_path / which, 2) for which in ("stopped", "whole"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ToolError, match="not migrated"):
        patch.setattr(Path, "replace", replace)
        migrate.migrate_runs([run_dir])
    assert provenance.get_run_code_id(run_dir, read_config(run_dir)) == provenance.RELEASED
    assert policy.load(run_dir).actor
    assert not list(run_dir.glob(".*partial"))
    migrate.migrate_runs([tmp_path])
    assert are_weights_equal(run_training(rud_td3, run_dir), run_training(rud_td3, whole))


def test_what_needs_no_migration_or_cannot_have_one_is_unchanged(tmp_path):
    (copy_fixture_run(rud_td3, tmp_path / "no checkpoint") / "checkpoint.pt").unlink()
    run_training(rud_td3, tmp_path / "current")
    run_training(create_modified_script("mine.py", *RELU_TO_ELU_EDIT, of=FORMAT_2_SCRIPT), tmp_path / "fork")
    (copy_fixture_run(rud_td3, tmp_path / "damaged", 2) / "checkpoint.pt").write_text("damaged")
    copy_fixture_run(rud_td3, tmp_path / "in use", 2)
    before = [snapshot_directory(run.run_dir) for run in find_runs([tmp_path])[0]]
    with rud_td3.filelock.FileLock(tmp_path / "in use" / ".lock"):
        result = run_tool("migrate", ".")
    assert result.returncode == 1
    for argv in ("no checkpoint: has no checkpoint", "current: is up to date", "fork: is a fork's"):
        assert argv in result.stdout
    assert "checkpoint.pt is damaged" in result.stderr
    assert "in use: another process" in result.stderr
    assert [snapshot_directory(run.run_dir) for run in find_runs([tmp_path])[0]] == before


def test_finished_run_without_checkpoint_still_says_so(tmp_path, capsys):
    run_dir = copy_fixture_run(rud_td3, tmp_path / "run")
    (run_dir / "checkpoint.pt").unlink()
    edit_config(run_dir, args=read_config(run_dir)["args"] | {"total_timesteps": 20})
    run_training(rud_td3, run_dir, total_timesteps=20)
    assert "already at step 20" in capsys.readouterr().out


DRIFT = (AGENT_INIT_LINE, "        self.update_count, self.drift = 0, np.zeros(1)\n")
UPDATE = "    def update(self, batch: Batch) -> None:\n"
DRIFT += (UPDATE, UPDATE + "        self.drift += 0.1\n        batch.reward.add_(self.drift[0])\n")


def test_user_may_confirm_old_fork_that_has_moved_to_new_script(tmp_path):
    train_until_interrupt(
        create_modified_script(
            "old.py", *(text.replace("update_count", "updates") for text in DRIFT), of=FORMAT_2_SCRIPT
        ),
        tmp_path / "run",
        37,
        checkpoint_seconds=0,
    )
    script = create_modified_script("new.py", *DRIFT)
    migrate.migrate_runs([tmp_path / "run"], script=Path("new.py"))
    assert are_weights_equal(
        run_training(script, tmp_path / "run"), run_training(script, tmp_path / "uninterrupted")
    )
    assert "at step 36, `migrate --script new.py` confirmed" in (tmp_path / "run" / "warnings.txt").read_text()
    assert [path.read_text() for path in tmp_path.glob("run/script-*.py")] == [Path("old.py").read_text()]


def test_script_that_does_not_fit_is_rejected_and_nothing_changes(tmp_path):
    before = snapshot_directory(run_training(rud_td3, tmp_path / "run"))
    create_modified_script(
        "wider.py", "create_mlp(obs_dim, action_dim, args)", "create_mlp(obs_dim, action_dim + 1, args)"
    )
    shutil.copy(FORMAT_2_SCRIPT, "old.py")
    for path in ("wider.py", "old.py", ppo.__file__, "absent.py"):
        with pytest.raises(ToolError, match="not migrated"):
            migrate.migrate_runs([tmp_path / "run"], script=Path(path))
    assert snapshot_directory(tmp_path / "run") == before


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_released_run_evaluates_and_exports_as_it_is(version, tmp_path, capsys):
    before = snapshot_directory(run_dir := copy_fixture_run(rud_td3, tmp_path / "run", version))
    evaluate_saved_policy(run_dir)
    export_policy(run_dir, tmp_path / "a.onnx")
    assert "over 10 episodes" in capsys.readouterr().out
    assert snapshot_directory(run_dir) == before


@pytest.mark.parametrize("version", [3, 4])
def test_released_parallel_run_resumes_with_its_new_script(version, tmp_path):
    migrate.migrate_runs([run_dir := copy_fixture_run(parallel, tmp_path / "run", version)])
    result = run_command([sys.executable, run_dir / "script.py", *build_script_argv(parallel, run_dir=run_dir)])
    assert result.returncode == 0, result.stderr
    uninterrupted = run_training(parallel, tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(run_dir), load_weights(uninterrupted), atol=2e-5, rtol=1e-3)


def test_old_bf16_run_goes_on_in_either_precision_and_reports_keep_all_three_apart(tmp_path, capsys):
    own, migrated = (shutil.copytree(FIXTURES / "format-3" / "bf16", tmp_path / name) for name in "ab")
    run_training(scripts.load_module(own / "script.py"), own, bf16=True)
    migrate.migrate_runs([migrated])
    capsys.readouterr()
    run_training(rud_td3, migrated, bf16=True)
    assert "at step 32, --bf16 took its new meaning" in capsys.readouterr().err
    run_training(rud_td3, tmp_path / "c", bf16=True)
    migrate.migrate_runs([own])
    labels = [group.label.partition("bf16 = ")[2] for group in group_runs(find_runs([tmp_path])[0])[0]]
    assert labels == ["True", "old", "old until step 32"]


def assert_migration_rejected(run_dir, reason, capsys, **options):
    before = snapshot_directory(run_dir)
    with pytest.raises(ToolError, match="not migrated"):
        migrate.migrate_runs([run_dir], **options)
    assert snapshot_directory(run_dir) == before
    assert re.search(f"{run_dir}: .*{reason}", "".join(capsys.readouterr()))


@pytest.mark.parametrize("own", [{"n_steps": 3}, {"exp_name": "mine_continuous"}], ids=["a flag", "a name"])
def test_forks_run_of_format_1_is_unchanged(own, tmp_path, capsys):
    run_dir = copy_fixture_run(rud_td3, tmp_path / "run")
    assert_migration_rejected(
        edit_config(run_dir, args=read_config(run_dir)["args"] | own), "is a fork's", capsys
    )


@pytest.mark.parametrize(
    ("env_id", "reason"),
    [
        ("NormalizedReward", "running statistics"),
        ("Absent", "cannot create"),
        ("FailingConstructorEnv", "no hinge"),
    ],
)
def test_run_whose_environment_current_script_rejects_is_unchanged(env_id, reason, tmp_path, capsys):
    run_dir = copy_fixture_run(rud_td3, tmp_path / "run", 2)
    args = read_config(run_dir)["args"] | {"env_id": f"edge_case_envs:{env_id}-v0"}
    torch.save(load_checkpoint(run_dir) | {"args": args}, run_dir / "checkpoint.pt")
    assert_migration_rejected(edit_config(run_dir, args=args), reason, capsys)


@pytest.mark.parametrize("version", [3, 4])
def test_old_run_with_edited_env_source_needs_confirmation(version, tmp_path, capsys):
    run_dir = copy_fixture_run(rud_td3, tmp_path / "run", version)
    torch.save(load_checkpoint(run_dir) | {"environment": "an earlier hash"}, run_dir / "checkpoint.pt")
    assert_migration_rejected(run_dir, "environment's source has changed", capsys)
    migrate.migrate_runs([run_dir], script=Path(rud_td3.__file__))
    assert (
        read_config(run_dir)["environment"]
        == read_config(run_training(rud_td3, tmp_path / "new"))["environment"]
    )


def test_chosen_script_takes_only_its_own_runs(tmp_path):
    run_training(create_modified_script("mine_continuous.py", *RELU_TO_ELU_EDIT), tmp_path / "runs" / "mine")
    run_training(create_modified_script("other_continuous.py", "= 0.99", "= 0.9"), tmp_path / "runs" / "other")
    others = [tmp_path / "runs" / "other", run_training(rud_td3, tmp_path / "runs" / "stock")]
    others += [copy_fixture_run(rud_td3, tmp_path / "runs" / str(version), version) for version in (1, 2, 3)]
    before = [snapshot_directory(run_dir) for run_dir in others]
    for dirs in ([tmp_path / "runs"], sorted((tmp_path / "runs").iterdir())):
        script = create_modified_script("mine_continuous.py", RELU_TO_ELU_EDIT[0], f"nn.ELU({len(dirs)})")
        migrate.migrate_runs(dirs, script=Path("mine_continuous.py"))
        assert [snapshot_directory(run_dir) for run_dir in others] == before
        assert (tmp_path / "runs" / "mine" / "script.py").read_text() == script.SCRIPT_SOURCE


def test_fork_that_holds_its_environment_resumes_with_its_script_py_after_migration(tmp_path):
    env_label = (
        "import toy_envs\nclass Mine(toy_envs.Counter): pass\ngym.register('InTheScript-v0', Mine)\nclass Batch"
    )
    create_modified_script("mine_continuous.py", "class Batch", env_label)
    argv = build_script_argv(rud_td3, env_id="InTheScript-v0", run_dir="run")
    assert run_command([sys.executable, "mine_continuous.py", *argv]).returncode == 0
    create_modified_script("mine_continuous.py", "class Batch", env_label, *RELU_TO_ELU_EDIT)
    assert run_tool("migrate", "run", "--script", "mine_continuous.py").returncode == 0
    result = run_command([sys.executable, "run/script.py", *argv, "--total-timesteps", "80"])
    assert (result.returncode, read_eval_rows(tmp_path / "run")[-1]["step"]) == (0, "80"), result.stderr


@pytest.mark.parametrize(("old", "new"), [("num_added", "count"), ("storage", "data")])
def test_renamed_buffer_attribute_is_rejected_by_name(old, new, tmp_path, capsys):
    run_dir = run_training(rud_td3, tmp_path / "run")
    algorithm_section, *rest = rud_td3.SCRIPT_SOURCE.partition(scripts.SECTION_MARKER)
    Path("mine.py").write_text("".join([algorithm_section.replace(f"self.{old}", f"self.{new}"), *rest]))
    assert_migration_rejected(
        run_dir, f"missing keys .'{new}'., unexpected keys .'(added|rows)'.", capsys, script=Path("mine.py")
    )
