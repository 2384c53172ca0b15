"""The commands and edits of docs/forking.md, run in a copy of the checkout."""

import re
import shutil
import sys
from pathlib import Path

import pandas as pd
from processes import SUBPROCESS_ENV, run_command
from project import ROOT

# The page's sweep, cut to seconds. It is an error if the page no longer has one of these.
SHORTENING_EDITS = {
    "SEEDS=1,2,3 STEPS=10000": "SEEDS=1 STEPS=30",
    "benchmark.sh quick": "benchmark.sh quick -- --learning-starts 20 --hidden-sizes 8 8",
    "make .venv/requirements-dev.done\n": "",
}


def run_shell(commands, exit_code=0):
    path = f"{Path(sys.executable).parent}:{SUBPROCESS_ENV['PATH']}"
    result = run_command(
        ["bash", "-ec", commands], env=SUBPROCESS_ENV | {"PATH": path, "PYTHONPATH": "", "PYTHON": "python"}
    )
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result.stdout + result.stderr


def edit_file(path, old, new):
    assert path.read_text().count(old) == 1, old
    path.write_text(path.read_text().replace(old, new))


def extract_code_blocks(page):
    return re.findall(r"(?s)```(sh|diff)\n(.*?)```", page.read_text())


def test_pages_edits_are_recipes():
    patch = (ROOT / "recipes" / "nstep.patch").read_text()
    edits = [block for kind, block in extract_code_blocks(ROOT / "docs" / "forking.md") if kind == "diff"]
    assert edits
    assert [block for block in edits if block not in patch] == []


def test_page_leads_from_copy_to_study(tmp_path):
    for name in ("rud_tools", "tests", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for path in [*ROOT.glob("*_continuous.py"), ROOT / "benchmark.sh", ROOT / "pyproject.toml"]:
        shutil.copy(path, tmp_path)
    page = Path(shutil.copy(ROOT / "docs" / "forking.md", "."))
    for old, new in SHORTENING_EDITS.items():
        edit_file(page, old, new)
    script, outputs = (
        Path("nstep_continuous.py"),
        [run_shell(block) for kind, block in extract_code_blocks(page) if kind == "sh"],
    )

    assert "4 passed" in outputs[1]
    report = Path("runs/nstep/report")
    assert pd.read_csv(report / "differences.csv")[["method", "baseline"]].to_numpy().tolist() == [
        [f"nstep, F = 250, n_steps = {n}", "RUD-TD3, F = 250"] for n in (2, 5)
    ]
    assert {"curves.png", "setting_n_steps.png", "table.tex"} <= {path.name for path in report.iterdir()}
    assert "claims" not in (report / "report.md").read_text()

    edit_file(script, "int, 1] = 3", "int, 1] = 5")
    sweep = next(block for _, block in extract_code_blocks(page) if "benchmark.sh" in block)
    assert run_shell(sweep, exit_code=1).count("was made by other code") == 2
