"""--init-from starts a new run from another's networks."""

import contextlib
import shutil

import pytest
import torch
from project import DISTINCT_AGENT_SCRIPTS, parametrize_scripts, rud_td3, td3
from run_files import are_weights_equal, load_checkpoint, read_eval_rows
from script_edits import RELU_TO_ELU_EDIT, create_modified_script
from stored_runs import copy_fixture_run
from training import run_training, train_until_interrupt

from rud_tools.report.groups import group_runs
from rud_tools.runs.reader import find_runs


@parametrize_scripts(*DISTINCT_AGENT_SCRIPTS)
def test_every_network_and_parameter_is_taken_and_nothing_else(script, tmp_path):
    source = load_checkpoint(run_training(script, tmp_path / "source"))
    train_until_interrupt(script, tmp_path / "new", 1, init_from="source", seed=2)
    new = load_checkpoint(tmp_path / "new")
    torch.testing.assert_close(new["networks"], source["networks"], atol=0, rtol=0)
    assert (new["step"], new["attributes"]["update_count"], len(read_eval_rows(tmp_path / "new"))) == (0, 0, 1)


def test_init_from_accepts_edited_code_and_resumes_without_its_source(tmp_path):
    run_training(td3, tmp_path / "source")
    script = create_modified_script("mine.py", *RELU_TO_ELU_EDIT)
    uninterrupted = run_training(script, tmp_path / "uninterrupted", init_from="source")
    train_until_interrupt(script, tmp_path / "resumed", 37, init_from="source", checkpoint_seconds=0)
    shutil.rmtree(tmp_path / "source")
    assert are_weights_equal(run_training(script, tmp_path / "resumed", init_from="source"), uninterrupted)
    assert load_checkpoint(tmp_path / "resumed")["source"]["step"] == 60


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"init_from": "source", "hidden_sizes": (8, 9)}, "same networks and --hidden-sizes"),
        ({"init_from": "source", "env_id": "Pendulum-v1"}, "spaces of the same sizes"),
        ({"init_from": "absent"}, "(?s)cannot read .*absent/checkpoint.pt.*No such file"),
        ({"init_from": "old"}, "rud_tools migrate"),
    ],
)
def test_source_that_cannot_serve_is_rejected_with_hint(changes, hint, tmp_path):
    run_training(rud_td3, tmp_path / "source")
    copy_fixture_run(rud_td3, tmp_path / "old", 2)
    with pytest.raises(rud_td3.RunError, match=hint):
        run_training(rud_td3, tmp_path / "new", **changes)
    assert not (tmp_path / "new" / "config.json").exists()


def test_reports_group_by_sources_settings_and_not_by_its_path(tmp_path):
    for name, seed, gamma in [("a", 1, 0.9), ("b", 2, 0.9), ("c", 1, 0.5)]:
        run_training(td3, tmp_path / name, seed=seed, gamma=gamma)
        run_training(td3, tmp_path / "tuned" / name, seed=seed, init_from=name)
    run_training(td3, tmp_path / "tuned" / "from nothing")
    assert {group.label: len(group.runs) for group in group_runs(find_runs([tmp_path / "tuned"])[0])[0]} == {
        "TD3": 1,
        "TD3, init_from = td3 at 60 steps, init_from.gamma = 0.5": 1,
        "TD3, init_from = td3 at 60 steps, init_from.gamma = 0.9": 2,
    }


@pytest.mark.parametrize("seconds", [999, 0], ids=["at step 0", "in the warm-up"])
def test_source_that_was_killed_before_it_saved_update_is_rejected(seconds, tmp_path):
    train_until_interrupt(rud_td3, tmp_path / "source", 30 if seconds else 8, checkpoint_seconds=seconds)
    with pytest.raises(rud_td3.RunError, match="source is untrained"):
        run_training(rud_td3, tmp_path / "new", init_from="source")


def test_first_line_names_step_of_sources_checkpoint(tmp_path, capsys):
    train_until_interrupt(rud_td3, tmp_path / "source", 37, checkpoint_seconds=0)
    capsys.readouterr()
    run_training(rud_td3, tmp_path / "new", init_from="source")
    assert capsys.readouterr().out.splitlines()[0].endswith("with the networks of source at step 36")


@pytest.mark.parametrize("change", ["keys", "bounds", "shape", "range"])
def test_environment_is_rejected_if_networks_would_misread_it(change, tmp_path, monkeypatch):
    run_training(td3, tmp_path / "source", env_id="edge_case_envs:VariableSpacesEnv-v0")
    monkeypatch.setenv("CHANGED", change)
    with pytest.raises(td3.RunError, match="order of keys") if change != "range" else contextlib.nullcontext():
        run_training(td3, tmp_path / "new", env_id="edge_case_envs:VariableSpacesEnv-v0", init_from="source")
    # An observation's bounds are unused.
    assert (tmp_path / "new" / "eval.csv").exists() == (change == "range")
