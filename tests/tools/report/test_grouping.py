"""A report of a user's own study."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from processes import run_command
from project import rud_td3, td3
from run_files import read_config, snapshot_directory
from script_edits import RELU_TO_ELU_EDIT, create_modified_script
from spies import spy_on_method
from synthetic_runs import edit_config, write_group, write_run
from training import run_training

from rud_tools import ToolError
from rud_tools.report import data_files, figures
from rud_tools.report.comparisons import build_comparisons
from rud_tools.report.groups import group_runs
from rud_tools.report.report import generate_report
from rud_tools.runs.reader import find_runs

SPECIAL_CHARACTERS = "=A1 & 50% of $x_1^2 #{~\\input{a}} [b] <c|d> -- `e`\n"


def load_groups(root):
    return group_runs(find_runs([root])[0])[0]


def load_comparisons(root):
    return {(actual.label, other.label) for actual, other in build_comparisons(load_groups(root))}


def test_fork_meets_its_parent_and_each_f_meets_1_at_matching_settings(tmp_path):
    mine = create_modified_script("mine_continuous.py", *RELU_TO_ELU_EDIT)
    for index, (script, frames, tau) in enumerate(
        [(mine, 1, 0.1), (mine, 4, 0.1), (mine, 4, 0.2), (mine, 4, 0.3), (rud_td3, 4, 0.1), (rud_td3, 4, 0.2)]
    ):
        run_training(script, tmp_path / str(index), fixed_frames=frames, tau=tau)
    run_training(td3, tmp_path / "classical", tau=0.2)
    assert load_comparisons(tmp_path) == {
        ("mine, F = 4, tau = 0.1", "mine, F = 1, tau = 0.1"),
        ("mine, F = 4, tau = 0.1", "RUD-TD3, F = 4, tau = 0.1"),
        ("mine, F = 4, tau = 0.2", "RUD-TD3, F = 4, tau = 0.2"),
        ("RUD-TD3, F = 4, tau = 0.2", "TD3, tau = 0.2"),
    }


def test_fork_whose_idea_is_new_default_meets_its_parents_default(tmp_path):
    run_training(create_modified_script("mine_continuous.py", "= 0.99", "= 0.9"), tmp_path / "mine")
    for gamma in (0.99, 0.5):
        run_training(rud_td3, tmp_path / str(gamma), gamma=gamma)
    assert load_comparisons(tmp_path) == {("mine, F = 4, gamma = 0.9", "RUD-TD3, F = 4, gamma = 0.99")}


def test_data_files_hold_each_run_each_evaluation_and_each_comparison(tmp_path):
    runs, options = tmp_path / "runs", {"total": 100, "every": 10, "tau": 0.1, "hidden_sizes": [8, 8]}
    write_group(
        runs,
        "rud_td3",
        [lambda steps, gain=gain: gain * np.minimum(steps, 20) for gain in (4, 5, 6)],
        **options,
    )
    write_group(runs, "td3", [lambda steps, gain=gain: gain * steps for gain in (0.9, 1, 1.1)], **options)
    write_run(runs, "td3", 4, 999, reached=50, **options)
    generate_report([runs], tmp_path / "out")
    table, curves, differences = (pd.read_csv(f"out/{name}.csv") for name in ("runs", "curves", "differences"))

    means = table.groupby("algorithm")[["final_score", "curve_mean"]].mean()
    assert means.to_numpy().tolist() == [[100, 90], [100, 50]]  # equal ends, but one learns sooner
    assert table.state.tolist() == ["finished"] * 6 + ["unfinished"]
    assert (table.tau[0], json.loads(table.hidden_sizes[0]), table.fixed_frames[3]) == (0.1, [8, 8], 1)
    assert len(curves) == 6 * 11 + 6
    assert curves[curves.run == table.run[4]].set_index("step").return_mean[30] == 30
    (row,) = differences.itertuples()
    assert (row.baseline, row.difference, row.curve_difference) == ("TD3", 0, 40)
    assert row.low < 0 < row.high
    welch = scipy.stats.ttest_ind([72, 90, 108], [45, 50, 55], equal_var=False).confidence_interval()
    assert (row.curve_low, row.curve_high) == pytest.approx(welch)
    assert (
        r"Hopper-v4 & 100 & 100 $\pm$ 20 (n = 3) & 100 $\pm$ 10 (n = 3) \\"
        in (tmp_path / "out" / "table.tex").read_text()
    )
    assert "90.0 " not in (tmp_path / "out" / "table.tex").read_text()
    assert "| 90 (45 to 135) |" in (tmp_path / "out" / "report.md").read_text()


def test_users_text_stays_text_in_every_data_file(tmp_path):
    for algorithm in ("rud_td3", "td3"):
        write_run(tmp_path / "runs", algorithm, 1, -5, env_id=SPECIAL_CHARACTERS, exp_name="@SUM(A1)")
    generate_report([tmp_path / "runs"], tmp_path / "out")
    for name in ("runs", "curves", "differences"):
        assert set(pd.read_csv(f"out/{name}.csv").task) == {"'" + SPECIAL_CHARACTERS}
    assert pd.read_csv("out/runs.csv")[["exp_name", "final_score"]].iloc[0].tolist() == ["'@SUM(A1)", -5]
    escaped = (
        r"=A1 \& 50\% of \$x\_1\textasciicircum{}2 \#\{\textasciitilde{}\textbackslash{}input\{a\}\} {[}b{]}"
    )
    assert f"\n{escaped} " in (tmp_path / "out" / "table.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_table_compiles_without_package(tmp_path):
    write_group(tmp_path / "runs", "td3", [-1, -2, -3], env_id=SPECIAL_CHARACTERS)
    generate_report([tmp_path / "runs"], tmp_path)
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    assert run_command(["pdflatex", "-halt-on-error", "paper.tex"]).returncode == 0


def test_both_scores_are_drawn_against_each_setting_that_varies(tmp_path, monkeypatch):
    for rate in (1e-3, 1e-4, 0.02):
        for tau in (0.1, 0.2):

            def rising(steps, top=rate * 1e4 + tau):  # Its mean is three quarters of its top.
                return top * np.minimum(steps / 500_000, 1)

            write_run(tmp_path / "runs", "td3", 1, rising, learning_rate=rate, tau=tau)
    saved = spy_on_method(
        monkeypatch, figures.style, "save_figure", lambda figure, _out, name, _plain: (name, figure.axes[0])
    )
    generate_report([tmp_path / "runs"], tmp_path / "out")
    assert {path.stem for path in tmp_path.glob("out/*.png")} == {
        "curves",
        "setting_learning_rate",
        "setting_tau",
        "curve_mean_learning_rate",
        "curve_mean_tau",
    }
    for prefix, name, share in [("setting", "Final score", 1), ("curve_mean", "Mean over the curve", 0.75)]:
        axes = dict(saved)[f"{prefix}_learning_rate"]
        assert axes.get_ylabel() == name
        assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0.0001", "0.001", "0.02"]
        assert {line.get_label(): line.get_ydata() / share for line in axes.get_lines()} == {
            "TD3, tau = 0.1": pytest.approx([1.1, 10.1, 200.1]),
            "TD3, tau = 0.2": pytest.approx([1.2, 10.2, 200.2]),
        }


@pytest.mark.parametrize(
    ("algorithm", "changes", "shown"),
    [
        ("rud_td3", {"fixed_frames": 77, "total": 500, "every": 100}, True),
        ("ppo", {"total": 500, "every": 100}, True),
        ("td3", {"learning_rate": 1e-3, "batch_size": 100, "learning_starts": 1000}, True),
        ("td3", {"learning_rate": 1e-3}, False),
        ("td3", {"env_id": "Humanoid-v4"}, False),
        ("td3", {"env_kwargs": '{"healthy_reward": 5}'}, False),
        ("rud_sac", {}, False),
    ],
)
def test_papers_figures_and_claims_appear_only_for_what_it_ran(algorithm, changes, shown, tmp_path):
    write_run(tmp_path / "runs", algorithm, 1, 0, **changes)
    generate_report([tmp_path / "runs"], tmp_path / "out")
    text = (tmp_path / "out" / "report.md").read_text()
    assert ["The paper's claims" in text, "not run" in text, (tmp_path / "out" / "figure2.png").exists()] == [
        shown
    ] * 3


def test_warning_and_run_without_update_stand_beside_their_scores(tmp_path):
    run_training(td3, tmp_path / "runs" / "hot", env_id="edge_case_envs:WarningEnv-v0")
    run_training(td3, tmp_path / "runs" / "short", total_timesteps=6)
    generate_report([tmp_path / "runs"], tmp_path / "out")
    text = (tmp_path / "out" / "report.md").read_text()
    assert "hot: the gearbox is hot" in text
    assert "short: it has had no update" in text
    assert text.count("| TD3 | 1 (1 warned) |") == 2
    assert pd.read_csv("out/runs.csv").warnings.notna().all()


def test_labels_show_only_arguments_that_differ_short_and_legible(tmp_path):
    mazes = [[[0] * 20] * 19 + [[wall] * 20] for wall in (0, 1)]
    for maze, city in [(mazes[0], "日本"), (mazes[1], "日本"), (mazes[1], "Zürich")]:
        kwargs = json.dumps({"key": "s3cret", "maze": maze, "city": city})
        write_run(tmp_path / "runs", "td3", 1, 0, env_kwargs=kwargs)
    env_labels = [group.env_label for group in load_groups(tmp_path)]
    assert len(set(env_labels)) == 3
    assert max(map(len, env_labels)) < 70
    generate_report([tmp_path / "runs"], tmp_path / "out")
    for name in ("report.md", "table.tex", "curves.csv"):
        text = (tmp_path / "out" / name).read_text()
        assert "日本" in text
        assert "s3cret" not in text


def test_setting_that_script_lacks_shows_in_label(tmp_path):
    first, _ = write_group(tmp_path, "td3", [0, 0])
    edit_config(first, args=read_config(first)["args"] | {"layer_norm": False})
    assert [group.label for group in load_groups(tmp_path)] == ["TD3", "TD3, layer_norm = False"]


def test_one_seed_on_side_has_empty_probability(tmp_path):
    write_group(tmp_path, "rud_td3", [1, 2, 3])
    write_run(tmp_path, "td3", 1, 0)
    assert data_files.build_differences_table(
        build_comparisons(load_groups(tmp_path))
    ).probability_of_improvement.isna().tolist() == [True]


def test_users_own_data_file_beside_older_report_is_not_overwritten(tmp_path):
    write_run(tmp_path / "runs", "rud_sac", 1, 0)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.md").write_text("# Report\n\nFinished runs: 1.")
    (tmp_path / "out" / "runs.csv").write_text("mine")
    before = snapshot_directory(tmp_path / "out")
    with pytest.raises(ToolError, match=r"runs\.csv, which no report wrote"):
        generate_report([tmp_path / "runs"], tmp_path / "out")
    assert snapshot_directory(tmp_path / "out") == before


def test_environment_that_reports_success_gets_curve_of_it(tmp_path):
    for env_id in ("edge_case_envs:FinalSuccessEnv-v0", "edge_case_envs:PointMassEnv-v0"):
        run_training(td3, tmp_path / "runs" / env_id, env_id=env_id)
    with pytest.MonkeyPatch.context() as patch:
        drawn = spy_on_method(
            patch, figures.plotting, "plot_curves", lambda _title, measure, panels, *_: (measure, list(panels))
        )
        generate_report([tmp_path / "runs"], tmp_path / "out")
    assert drawn[1] == ("success_rate", ["edge_case_envs:FinalSuccessEnv-v0"])
    assert "](success.png)" in (tmp_path / "out" / "report.md").read_text()
