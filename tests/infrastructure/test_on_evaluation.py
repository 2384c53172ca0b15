"""train(args, on_evaluation=f)."""

import csv
import random
import traceback
import warnings

import numpy as np
import pytest
import torch
from project import ALL_SCRIPTS, parametrize_scripts, rud_td3
from run_files import are_weights_equal, load_checkpoint, read_eval_rows
from training import make_test_args, run_training

from rud_tools.runs.status import get_run_status


def train_with_callback(script, run_dir, on_evaluation, **changes):
    return script.train(make_test_args(script, run_dir=str(run_dir), **changes), on_evaluation=on_evaluation)


@parametrize_scripts(*ALL_SCRIPTS)
def test_it_gets_each_row_and_stop_resumes_bit_exact(script, tmp_path):
    rows = []

    def callback(row):
        rows.append(dict(row))
        torch.rand(1), np.random.rand(), random.random(), row.clear()  # None of this reaches the run.
        return rows[-1]["step"] in (0, 20)

    for step in (0, 20):
        assert train_with_callback(script, tmp_path / "resumed", callback) == tmp_path / "resumed"
        assert (
            load_checkpoint(tmp_path / "resumed")["step"],
            get_run_status(tmp_path / "resumed", "").state,
        ) == (
            step,
            "stopped",
        )
    resumed, uninterrupted = (
        train_with_callback(script, tmp_path / "resumed", callback),
        run_training(script, tmp_path / "uninterrupted"),
    )
    assert are_weights_equal(resumed, uninterrupted)
    assert read_eval_rows(resumed) == read_eval_rows(uninterrupted)
    written = csv.DictReader((resumed / "eval.csv").read_text().splitlines())
    assert rows == [{name: float(cell) for name, cell in row.items() if cell} for row in written]


def test_its_exception_keeps_its_traceback_and_loses_no_work(tmp_path):
    def raise_at_step_40(row):
        return 1 / (row["step"] - 40) is None

    with pytest.raises(ZeroDivisionError) as caught:
        train_with_callback(rud_td3, tmp_path / "resumed", raise_at_step_40)
    assert traceback.extract_tb(caught.tb)[-1].name == "raise_at_step_40"
    assert load_checkpoint(tmp_path / "resumed")["step"] == 40
    resumed, uninterrupted = (run_training(rud_td3, tmp_path / name) for name in ("resumed", "uninterrupted"))
    assert are_weights_equal(resumed, uninterrupted)
    assert read_eval_rows(resumed) == read_eval_rows(uninterrupted)


def test_stop_at_last_evaluation_leaves_finished_run(tmp_path):
    assert (
        get_run_status(train_with_callback(rud_td3, tmp_path, lambda row: row["step"] == 60), "").state
        == "finished"
    )


@pytest.mark.parametrize("exception_type", [SystemExit, KeyboardInterrupt])
def test_exit_in_callback_saves_first(exception_type, tmp_path):
    def exit_at_step_40(row):
        if row["step"] == 40:
            raise exception_type

    with pytest.raises(exception_type):
        train_with_callback(rud_td3, tmp_path, exit_at_step_40)
    assert load_checkpoint(tmp_path)["step"] == 40
    assert not (tmp_path / "failure.txt").exists()


def test_warning_in_callback_reaches_caller(tmp_path):
    def warn(_row):
        warnings.warn("from the callback", stacklevel=1)

    with pytest.warns(UserWarning, match="from the callback"):
        train_with_callback(rud_td3, tmp_path / "shown", warn)
    assert not (tmp_path / "shown" / "warnings.txt").exists()
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(UserWarning):
        train_with_callback(rud_td3, tmp_path / "raised", warn)
