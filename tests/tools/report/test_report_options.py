"""--only, --label and --plain reach every figure and table."""

from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from processes import run_tool
from synthetic_runs import write_group

from rud_tools import ToolError
from rud_tools.report.report import generate_report


@pytest.fixture(autouse=True)
def runs(tmp_path):
    for env_id in ("Hopper-v4", "Ant-v4"):
        options = {"env_id": env_id, "total": 1000, "every": 100}
        write_group(tmp_path / "runs", "td3", [1, 2, 3], **options)
        for frames in (625, 1250):
            write_group(tmp_path / "runs", "rud_td3", [2, 3, 4], fixed_frames=frames, **options)
    write_group(tmp_path / "runs", "ddpg", [1, 2, 3], total=1000, every=100)


def collect_report_texts(**options):
    """What each figure shows, and what each sheet and the page hold, but for the paper's own claims."""

    def shown(figure, _path):
        return "\n".join(text.get_text() for text in figure.findobj(Text) if text.get_visible())

    with pytest.MonkeyPatch.context() as patch:
        figures, save = [], Figure.savefig
        patch.setattr(Figure, "savefig", lambda *a, **k: figures.append(shown(*a)) or save(*a, **k))
        generate_report([Path("runs")], Path("out"), **options)
    sheets = [path.read_text() for path in Path("out").iterdir() if path.suffix in (".csv", ".tex")]
    return figures, [*sheets, Path("out/report.md").read_text().partition("## The paper's claims")[0]]


def test_only_keeps_groups_that_hold_any_of_texts():
    figures, tables = collect_report_texts(only=["F = 1250", "DDPG"])
    assert not [text for text in figures + tables if "F = 625" in text]
    assert set(pd.read_csv("out/runs.csv").method) == {"RUD-TD3, F = 1250", "DDPG"}
    assert "were not run" not in Path("out/report.md").read_text()


def test_label_replaces_beginning_of_default_everywhere_and_plain_drops_titles_and_captions():
    figures, tables = collect_report_texts(
        label=["RUD-TD3=Ours", "td3=Theirs, 1 = 1"], baseline="Theirs", plain=True
    )
    assert not [text for text in figures + tables if "TD3" in text]
    assert all("Ours" in text for text in tables)
    assert set(pd.read_csv("out/aggregates.csv").baseline.dropna()) == {"Theirs, 1 = 1"}
    assert set(pd.read_csv("out/differences.csv").baseline) == {"Theirs, 1 = 1"}
    assert len(figures) >= 10
    assert not [text for text in figures if "Figure" in text or "curves" in text or "mean over" in text]
    assert not [text for text in figures if "Aggregate" in text or "profile" in text or "bootstrap" in text]
    assert sum("Hopper-v4" not in text for text in figures) == 4  # the two figures over environments, twice


def test_whole_label_may_be_replaced_and_users_text_stays_text():
    mine = "=$x_1$ & <b>|"
    figures, tables = collect_report_texts(label=[f"RUD-TD3, F = 1250={mine}"], baseline="TD3")
    assert not [text for text in figures + tables if "F = 1250" in text]
    assert f"'{mine}" in set(pd.read_csv("out/summary.csv").method)
    assert r"=\$x\_1\$ \& \textless{}b\textgreater{}\textbar{}" in Path("out/table.tex").read_text()
    assert r"=\$x_1\$ &amp; &lt;b&gt;\|" in tables[-1]
    assert f"RUD-TD3, F = 625 / {mine}" in "".join(figures)
    assert "Learning curves" in figures[0]


@pytest.mark.parametrize(
    "options",
    [
        {"only": ["SAC"]},
        {"label": ["SAC=Mine"]},
        {"label": ["TD3"]},
        {"label": ["TD3="]},
        {"label": ["TD3=DDPG"]},
    ],
)
def test_what_matches_nothing_or_merges_groups_is_rejected_with_labels(options):
    with pytest.raises(ToolError, match="RUD-TD3, F = 625; RUD-TD3, F = 1250; "):
        generate_report([Path("runs")], Path("out"), **options)
    assert not Path("out").exists()


def test_flags_repeat_on_command_line():
    argv = [
        "--only",
        "DDPG",
        "--only",
        "F = 625",
        "--label",
        "DDPG=a",
        "--label",
        "RUD-TD3, F = 625=b",
        "--plain",
    ]
    assert run_tool("report", "runs", "--out", "out", *argv).returncode == 0
    assert set(pd.read_csv("out/summary.csv").method) == {"a", "b"}
