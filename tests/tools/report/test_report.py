"""From run directories to the report."""

import json
import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb
from processes import SUBPROCESS_ENV, run_command, run_tool
from project import SINGLE_ENV_SCRIPTS, td3
from run_files import read_eval_rows, snapshot_directory
from spies import spy_on_method
from synthetic_runs import write_group, write_run
from training import run_training, train_until_interrupt

from rud_tools import ToolError
from rud_tools.report import data_files, paper_figures, plotting, style, tables
from rud_tools.report.comparisons import build_comparisons
from rud_tools.report.groups import group_by_env, group_runs
from rud_tools.report.output_files import MANIFEST_NAME
from rud_tools.report.report import escape_markdown, generate_report
from rud_tools.runs.reader import find_runs


def load_groups(*roots):
    runs, messages = find_runs(list(roots))
    groups, more = group_runs(runs)
    return groups, "\n".join(messages + more)


def plot_spec(plan, groups, smooth):
    colors = plotting.assign_colors(groups)
    return plotting.plot_curves(plan.title, plan.metric, group_by_env(groups), smooth, colors, plan.close_up)


def test_real_runs_of_all_scripts_give_studys_files(tmp_path):
    run_dirs = {
        script.ALGORITHM: run_training(script, tmp_path / "runs" / script.ALGORITHM)
        for script in SINGLE_ENV_SCRIPTS
    }
    run_training(SINGLE_ENV_SCRIPTS[0], tmp_path / "more" / "deep" / "down", fixed_frames=5)
    result = run_command([sys.executable, "-m", "rud_tools", "report", "runs", "more", "--out", "out"])
    assert (result.returncode, result.stderr) == (0, "")
    drawn = ("curves", "setting_fixed_frames", "curve_mean_fixed_frames")
    names = {f"{name}.{suffix}" for name in drawn for suffix in ("png", "pdf")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names | {
        *data_files.FILE_NAMES,
        "report.md",
        MANIFEST_NAME,
    }
    summary = pd.read_csv("out/summary.csv", dtype={"fixed_frames": str}, keep_default_na=False)
    assert summary.algorithm.tolist() == [
        "rud_td3",
        "rud_td3",
        "td3",
        "rud_ddpg",
        "ddpg",
        "rud_sac",
        "ppo",
        "baselines_ddpg",
    ]
    assert summary.fixed_frames.tolist() == ["4", "5", "1", "4", "1", "4", "", ""]
    assert summary.final_mean[6] == pytest.approx(float(read_eval_rows(run_dirs["ppo"])[-1]["return_mean"]))
    text = (tmp_path / "out" / "report.md").read_text()
    assert "| RUD-SAC, F = 4 |" in text
    # The environment is not the paper's.
    assert not any(phrase in text for phrase in ("claims", "not run", "Missing"))


def test_final_score_is_last_tenth_and_short_trial_stands_apart(tmp_path):
    write_group(tmp_path, "td3", [lambda steps: steps, lambda steps: 3 * steps], total=100, every=5)
    write_run(tmp_path, "td3", 3, lambda steps: steps, total=10, every=5)
    groups, _ = load_groups(tmp_path)
    row, trial = data_files.build_summary_table(groups).itertuples()
    assert (row.seeds, row.steps, row.final_mean) == (2, 100, 2 * 97.5)
    assert row.final_std == pytest.approx(np.std([97.5, 292.5], ddof=1))
    assert np.isnan(row.final_low)
    assert (trial.seeds, trial.final_mean, groups[1].label) == (1, 10, "TD3, T = 10")


def test_comparison_uses_shorter_length_and_baseline_with_same_settings(tmp_path):
    write_group(tmp_path, "rud_td3", [lambda steps: 2 * steps] * 3, total=100, every=5)
    write_group(tmp_path, "td3", [lambda steps: steps] * 3, total=400, every=40)
    write_group(tmp_path, "td3", [0] * 3, batch_size=100)
    groups, _ = load_groups(tmp_path)
    (row,) = tables.build_comparison_table(build_comparisons(groups))
    assert list(row.values())[2:6] == ["TD3, batch_size = 256", "3, 3", "100", "95.0 (95.0 to 95.0)"]
    assert (row["Difference over the curve"], row["Probability of improvement"]) == (
        "50.0 (50.0 to 50.0)",
        "1.00",
    )
    assert data_files.build_summary_table(groups).steps.tolist() == [100, 10**6, 400]


def test_unlike_runs_are_kept_apart_and_labelled_by_what_differs(tmp_path):
    changes = [
        {},
        {"fixed_frames": 625},
        {"learning_rate": 1e-3},
        {"env_id": "Hopper-v5"},
        {"env_kwargs": '{"a": 1}'},
    ]
    for change in changes:
        write_run(tmp_path, "rud_td3", 1, 0, **change)
    for total in (100_000, 200_000):
        write_run(tmp_path, "ppo", 1, 0, total=total)
    assert [(group.env_label, group.label) for group in load_groups(tmp_path)[0]] == [
        ("Hopper-v4", "RUD-TD3, F = 625, learning_rate = 0.0003"),
        ("Hopper-v4", "RUD-TD3, F = 1250, learning_rate = 0.0003"),
        ("Hopper-v4", "RUD-TD3, F = 1250, learning_rate = 0.001"),
        ("Hopper-v4", "PPO, total_timesteps = 100000"),
        ("Hopper-v4", "PPO, total_timesteps = 200000"),
        ("Hopper-v4 (a = 1)", "RUD-TD3, F = 1250, learning_rate = 0.0003"),
        ("Hopper-v5", "RUD-TD3, F = 1250, learning_rate = 0.0003"),
    ]


def test_like_runs_are_pooled_and_their_curves_never_extrapolated(tmp_path):
    write_run(tmp_path, "td3", 1, lambda steps: steps, total=20, every=10, env_kwargs='{"a":1,"b":2}', gamma=1)
    others = {
        "exp_name": "x",
        "threads": 3,
        "cuda": False,
        "eval_frequency": 15,
        "eval_episodes": 1,
        "gamma": 1.0,
    }
    write_run(
        tmp_path, "td3", 2, lambda steps: -steps, total=20, every=15, env_kwargs='{"b": 2, "a": 1}', **others
    )
    ((group,), _) = load_groups(tmp_path)
    steps, values = group.get_curves("return_mean")
    assert values.tolist() == [[0, 10, 15, 20], [0, -10, -15, -20]]
    assert steps.tolist() == [0, 10, 15, 20]
    assert group.get_curves("q_std")[0].tolist() == [15, 20]
    assert not len(group.get_curves("q_change")[0])


def test_seed_found_twice_counts_once_at_its_longest(tmp_path):
    short = write_run(tmp_path / "a", "td3", 1, 5, total=100_000)
    shutil.copytree(write_run(tmp_path / "b", "td3", 1, 7), tmp_path / "c")
    (group,), messages = load_groups(tmp_path, tmp_path / "a")
    assert group.get_final_scores(group.length).tolist() == [7]
    assert messages.count("Counted once") == 2
    assert str(short) in messages


def test_unfinished_run_is_named_and_in_no_score(tmp_path):
    write_group(tmp_path / "runs", "ppo", [1, 3])
    unfinished = write_run(tmp_path / "runs", "ppo", 3, 900, reached=50_000)
    write_run(tmp_path / "runs", "ddpg", 1, 900, reached=50_000)
    generate_report([tmp_path / "runs"], tmp_path / "out")
    assert pd.read_csv("out/summary.csv").iloc[:, 3:6].to_numpy().tolist() == [[2, 10**6, 2]]
    assert (
        f"{escape_markdown(str(unfinished))}, at 50,000 of 1,000,000 steps"
        in (tmp_path / "out" / "report.md").read_text()
    )
    assert "Missing: Ant: RUD-DDPG, DDPG; Hopper" in (tmp_path / "out" / "report.md").read_text()


def test_failed_run_is_counted_beside_its_groups_score(tmp_path):
    run_training(td3, tmp_path / "1")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(td3.RunError, match="diverged"):
        spy_on_method(patch, td3.Agent, "update", lambda _, batch: batch.reward.fill_(np.nan))
        run_training(td3, tmp_path / "2", seed=2)
    groups, messages = load_groups(tmp_path)
    assert (tables.build_score_table(groups)[0]["Seeds"], data_files.build_summary_table(groups).failed[0]) == (
        "1 (1 failed)",
        1,
    )
    assert (
        f"Failed, so in no score: {tmp_path / '2'}, at 0 of 60 steps. at step 9, training diverged" in messages
    )
    run_training(td3, tmp_path / "2", seed=2)
    assert tables.build_score_table(load_groups(tmp_path)[0])[0]["Seeds"] == "2"


def test_run_whose_extension_was_abandoned_counts_at_length_that_it_finished(tmp_path):
    run_training(td3, tmp_path)
    finished = data_files.build_summary_table(load_groups(tmp_path)[0])
    train_until_interrupt(td3, tmp_path, 110, total_timesteps=200)
    groups, messages = load_groups(tmp_path)
    pd.testing.assert_frame_equal(data_files.build_summary_table(groups), finished)
    assert "Counted at 60 steps" in messages


def test_report_replaces_only_what_report_wrote(tmp_path):
    write_run(tmp_path / "td3", "td3", 1, 0)
    write_run(tmp_path / "ddpg", "ddpg", 1, 0)
    out = tmp_path / "out"
    out.mkdir()
    (out / "figure3.pdf").write_text("mine")
    generate_report([tmp_path / "td3"], out)
    before = snapshot_directory(out)
    with pytest.raises(ToolError, match=r"figure3\.pdf, which no report wrote"):
        generate_report([tmp_path / "ddpg"], out)
    assert snapshot_directory(out) == before
    assert before["figure3.pdf"] == b"mine"
    (out / "figure3.pdf").rename(out / "figure4.pdf")
    generate_report([tmp_path / "ddpg"], out)
    assert {path.name for path in out.glob("*.pdf")} == {
        "curves.pdf",
        "figure2.pdf",
        "figure3.pdf",
        "figure4.pdf",
    }


def test_directory_whose_name_is_not_utf8_is_reported(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    write_run(odd, "ppo", 1, 7)
    write_run(odd, "ppo", 2, 0, reached=50_000)
    strict = SUBPROCESS_ENV | {"PYTHONIOENCODING": "utf-8:strict"}
    for argv in (["report", odd, "--out", odd / "out"], ["status", tmp_path]):
        result = run_tool(*argv, env=strict)
        assert result.returncode == 0, result.stderr
    assert "udce9" in (odd / "out" / "report.md").read_text()


def test_one_fixed_step_is_baseline_of_its_own_script(tmp_path):
    for frames, score in [(1, 10), (250, 13), (1250, 15)]:
        write_run(tmp_path, "rud_sac", 1, score, fixed_frames=frames)
    write_run(tmp_path, "td3", 1, 0)
    rows = [
        (r["Method"], r["Baseline"], r["Difference (95% interval)"][:1])
        for r in tables.build_comparison_table(build_comparisons(load_groups(tmp_path)[0]))
    ]
    assert rows == [("RUD-SAC, F = 250", "RUD-SAC, F = 1", "3"), ("RUD-SAC, F = 1250", "RUD-SAC, F = 1", "5")]


def test_any_group_can_be_baseline(tmp_path):
    for algorithm, overrides in [("ppo", {}), ("td3", {}), ("rud_td3", {}), ("rud_td3", {"fixed_frames": 125})]:
        write_run(tmp_path, algorithm, 1, 0, **overrides)
    groups, _ = load_groups(tmp_path)
    rows = tables.build_comparison_table(build_comparisons(groups, "rud_td3, F=125"))
    assert [row["Method"] for row in rows] == ["RUD-TD3, F = 1250", "TD3", "PPO"]
    assert {row["Baseline"] for row in rows} == {"RUD-TD3, F = 125"}
    for label, message in [("RUD-TD3", "several groups"), ("SAC", "none of the finished groups: RUD-TD3, F")]:
        with pytest.raises(ToolError, match=message):
            tables.build_comparison_table(build_comparisons(groups, label))


def test_each_variant_has_color_of_its_own(tmp_path):
    for batch_size in (256, *range(1, 12)):
        write_run(tmp_path, "td3", 1, 0, batch_size=batch_size)
    write_run(tmp_path, "rud_sac", 1, 0)
    groups, _ = load_groups(tmp_path)
    line_styles = plotting.assign_line_styles(group_by_env(groups), plotting.assign_colors(groups))
    colors = {group.label: capture_state["color"] for group, capture_state in line_styles.items()}
    assert len(set(colors.values())) == 13
    assert colors["TD3, batch_size = 256"] == style.COLORS["td3"]


def test_values_of_f_differ_in_hue_until_another_method_needs_colors(tmp_path):
    def get_block_colors():
        groups, _ = load_groups(tmp_path)
        line_styles = plotting.assign_line_styles(group_by_env(groups), plotting.assign_colors(groups))
        return np.array([to_rgb(line_styles[group]["color"]) for group in groups if group.is_rud])

    for fixed_frames in (1, 50, 250, 1250, 5000):
        write_run(tmp_path, "rud_td3", 1, 0, fixed_frames=fixed_frames)
    assert get_block_colors() == pytest.approx(np.array([to_rgb(hue) for hue in style.HUES]), abs=0.02)
    write_run(tmp_path, "td3", 1, 0)
    own_hue = rgb_to_hsv(to_rgb(style.COLORS["rud_td3"]))[0]
    assert rgb_to_hsv(get_block_colors())[:, 0] == pytest.approx([own_hue] * 5, abs=0.01)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.rstrip(),
        lambda text: text + "\n,,,\n",
        lambda text: text + "10500",
        lambda text: text + "1050000,1,1,12",
        lambda text: text + "1050000,1,1,12,0,1,1,1,1e-",
    ],
)
def test_resaved_or_half_written_table_reads_same(resave, tmp_path):
    path = write_run(tmp_path, "td3", 1, lambda steps: steps / 7) / "eval.csv"
    clean = data_files.build_summary_table(load_groups(tmp_path)[0])
    path.write_bytes(resave(path.read_text()).encode())
    pd.testing.assert_frame_equal(data_files.build_summary_table(load_groups(tmp_path)[0]), clean)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("eval.csv", lambda data: data.replace(b",", b";"), "comma-separated header"),
        ("eval.csv", lambda data: data.decode().encode("utf-16"), "UTF-8"),
        ("eval.csv", lambda data: data.replace(b",777,", b",nan,", 1), "line 2: return_mean is 'nan'"),
        ("eval.csv", lambda data: data.replace(b",777,", b",7,77,", 1), "line 2: 10 cells"),
        ("eval.csv", lambda data: data + b"0,0,0,1,0,,,,\n", "step 0 appears twice"),
        ("eval.csv", lambda data: data.splitlines(keepends=True)[0], "no evaluation yet"),
        ("eval.csv", None, "No such file"),
        ("config.json", None, "No such file"),
        ("config.json", lambda data: data[:50], "cannot be read"),
        ("config.json", lambda data: data.replace(b'"format": 1', b'"format": 6'), "format 6"),
        ("config.json", lambda data: data.replace(b'"seed"', b'"sown"'), "no entry 'seed'"),
    ],
)
def test_unreadable_run_is_named_with_its_cause_and_stops_no_other(name, damage, cause, tmp_path):
    path = write_group(tmp_path, "td3", [777, 5])[0] / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    (group,), messages = load_groups(tmp_path)
    assert group.get_final_scores(group.length).tolist() == [5]
    assert str(path) in messages
    assert cause in messages


@pytest.mark.parametrize(("directory", "message"), [("absent", "is not a directory"), (".", "no readable run")])
def test_directory_without_runs_is_error(directory, message, tmp_path):
    with pytest.raises(ToolError, match=message):
        generate_report([tmp_path / directory], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_names_from_config_stay_plain_text(tmp_path):
    name = "=$\\bad{$|<b>*x*_y_\n[a](b)"
    write_run(tmp_path / "runs", "ppo", 1, 0, env_id=name, env_kwargs=json.dumps({"|": 1}))
    generate_report([tmp_path / "runs"], tmp_path / "out")
    assert pd.read_csv("out/summary.csv").env_id[0] == "'" + name
    escaped = r"| =\$\\bad{\$\|&lt;b&gt;\*x\*\_y\_ \[a\](b) | PPO |"
    assert escaped in (tmp_path / "out" / "report.md").read_text()


def test_panel_shows_mean_band_seeds_and_smoothing(tmp_path):
    write_group(tmp_path, "td3", [lambda steps: steps**2, lambda steps: 3 * steps**2], total=2, every=1)
    figure = plot_spec(paper_figures.FIGURE_SPECS[2], load_groups(tmp_path)[0], smooth=3)
    (axes,) = figure.axes
    (curve,) = axes.get_lines()
    assert curve.get_ydata() == pytest.approx([1, 10 / 3, 5])
    assert (curve.get_label(), curve.get_color()) == ("TD3 (2 seeds)", style.COLORS["td3"])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        5 + np.std([2.5, 7.5], ddof=1)
    )
    assert "moving mean of 3" in figure.get_supxlabel()


def test_close_up_ends_with_rud_and_exists_only_while_baseline_is_longer(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    write_group(runs / "rud", "rud_td3", [lambda steps: steps], total=2, every=1)
    write_group(runs / "td3", "td3", [lambda steps: 100 * steps], total=20, every=1)
    for plan, end in [(paper_figures.FIGURE_SPECS[2], 20), (paper_figures.CLOSE_UP, 2)]:
        (axes,) = plot_spec(plan, load_groups(runs)[0], smooth=1).axes
        assert [line.get_xydata()[-1].tolist() for line in axes.get_lines()] == [[2, 2], [end, 100 * end]]
    generate_report([runs], out)
    assert (out / "figure2_close_up.png").exists()
    assert "figure2_close_up.png" in (out / "report.md").read_text()

    write_group(runs / "longer", "rud_td3", [lambda steps: steps], total=20, every=1)
    generate_report([runs], out)
    assert not list(out.glob("figure2_close_up.*"))
    assert "figure2_close_up" not in (out / "report.md").read_text()


@pytest.mark.parametrize("has_manifest", [True, False], ids=["current report", "report without a manifest"])
def test_figure_linked_by_user_is_kept(has_manifest, tmp_path):
    write_run(tmp_path / "ddpg", "ddpg", 1, 0)
    write_run(tmp_path / "td3", "td3", 1, 0)
    out = tmp_path / "out"
    generate_report([tmp_path / "ddpg"], out)
    if not has_manifest:
        (out / MANIFEST_NAME).unlink()
        (out / "aggregates.csv").unlink()
    user_files = ["my_plot.png", "my_plot.pdf", "setting_mine.png"]
    for name in user_files:
        (out / name).write_text("mine")
    with (out / "report.md").open("a") as file:
        file.write("\n## My plot\n\n![My plot](my_plot.png)\n\n![Mine](setting_mine.png)\n")
    generate_report([tmp_path / "td3"], out)
    assert [(out / name).read_text() for name in user_files] == ["mine"] * 3
    assert not (out / "figure3.png").exists()


def test_carriage_return_in_name_splits_no_csv_row(tmp_path):
    write_group(tmp_path / "runs", "ppo", [1, 2], exp_name="mine\r")
    generate_report([tmp_path / "runs"], tmp_path / "out")
    runs = pd.read_csv("out/runs.csv")
    assert (runs.exp_name.tolist(), runs.final_score.tolist()) == (["mine\r"] * 2, [1, 2])


def test_missing_glyphs_are_named(tmp_path, capsys):
    write_run(tmp_path / "runs", "ppo", 1, 0)
    generate_report([tmp_path / "runs"], tmp_path / "out", label=["PPO=基线"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "'基线'" in line
