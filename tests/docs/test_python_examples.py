"""The code of docs/python.md, cut to seconds. The notebook's cells run in a real kernel."""

import ctypes.util
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from processes import run_command
from project import ROOT
from run_files import read_eval_rows

from rud_tools.runs.status import get_run_status


def blocks(heading, **shorter):
    page = (ROOT / "docs" / "python.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for old, new in shorter.items():
        assert old in page, old
        page = page.replace(old, new)
    return re.findall(r"(?s)```python\n(.*?)```", page)


HANDLERS = "[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], sys.excepthook"
INTERRUPT_CELL = """
def press(row):
    if row["step"]:
        os.kill(os.getpid(), signal.SIGINT)
try:
    train(Args(**vars(args) | {"run_dir": "stopped", "eval_frequency": 250}), press)
except KeyboardInterrupt:
    print("stopped at", torch.load("stopped/checkpoint.pt")["step"])
"""


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_notebook_trains_plots_records_and_reads_its_run(tmp_path, monkeypatch):
    install, *cells, with_run = blocks(
        "In a notebook", **{"60000": "1100", "12000": "30", "seconds 4": "seconds 0.2"}
    )
    assert install.startswith("%pip install")  # which test_install.py stands for
    Path("rud").symlink_to(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HOME", str(tmp_path))
    cells += [*blocks("Reading a run"), f"import os, signal; before = {HANDLERS}", INTERRUPT_CELL]
    cells += [with_run, f"assert before == ({HANDLERS})"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300).execute()

    plot, video, read, _, stopped, ran, _ = (cell.outputs for cell in notebook.cells)
    assert any("image/png" in output.get("data", {}) for output in plot)
    assert "image/gif" in video[-1].data
    assert "step        30" in "".join(output.get("text", "") for output in ran)
    assert read[0].text.endswith(" 1100\n")
    assert "stopped at 250" in "".join(output.get("text", "") for output in stopped)


def test_search_prunes_in_several_processes(tmp_path):
    # Whether a trial is below the median depends on chance, so here every second one is pruned.
    pruner = "type('Odd', (optuna.pruners.BasePruner,), {'prune': lambda _, __, trial: trial.number % 2})()"
    shorter = {
        "60000": "1050",
        "[10, 10]": "[2, 2]",
        "optuna.pruners.MedianPruner(n_warmup_steps=20000)": pruner,
    }
    (program,) = blocks("A search with Optuna", **shorter)
    Path("search.py").write_text(program)
    result = run_command([sys.executable, "search.py"])
    assert result.returncode == 0, result.stderr
    assert "'learning_rate':" in result.stdout.splitlines()[-1]

    trials = optuna.load_study(
        study_name="rud", storage=JournalStorage(JournalFileBackend("search.log"))
    ).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "PRUNED"] * 2
    run_dirs = [tmp_path / "runs" / "search" / str(number) for number in range(4)]
    assert [get_run_status(run_dir, "").state for run_dir in run_dirs] == ["finished", "stopped"] * 2
    assert list(trials[0].intermediate_values) == [int(row["step"]) for row in read_eval_rows(run_dirs[0])]
