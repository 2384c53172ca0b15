"""The published results follow from the published runs."""

import re
from functools import partial

import pandas as pd
import pytest
from processes import run_tool
from project import ROOT
from run_files import read_eval_rows
from scipy.stats import ttest_ind, ttest_rel

from rud_tools.report import data_files, paper, stats, tables
from rud_tools.report.comparisons import build_comparisons
from rud_tools.report.groups import group_runs
from rud_tools.runs.reader import find_runs

RESULTS = ROOT / "results"


def test_published_summary_is_that_of_published_runs():
    runs, unreadable = find_runs([RESULTS / "runs"])
    groups, _ = group_runs(runs)
    rebuilt = data_files.build_summary_table([group for group in groups if group.finished])
    columns = ["seeds", "steps", "final_mean", "final_std"]
    published = pd.read_csv(RESULTS / "report" / "summary.csv")
    assert not unreadable
    pd.testing.assert_frame_equal(rebuilt[columns], published[columns], check_dtype=False)


@pytest.mark.parametrize("study", ["runs", "hopper", "no-l2"])
def test_published_runs_have_released_code_their_directories_settings_and_no_gaps_in_their_seeds(study):
    groups, messages = group_runs(find_runs([RESULTS / study])[0])
    assert groups
    assert not messages
    for group in groups:
        (run_dir,) = {run.run_dir.parent.name for run in group.runs}
        allowed = {
            study: {},
            "paper-baseline": paper.get_baseline_args(group.env_id),
            "baselines-ddpg": {},
            "no-l2": {"critic_weight_decay": 0},
            "sac-rate": {"learning_rate": 1e-3},
        }[run_dir]
        assert group.hyperparameters == {
            name: (group.defaults | allowed)[name] for name in group.hyperparameters
        }
        assert group.is_paper_baseline == (run_dir == "paper-baseline")
        assert group.released
        assert not group.is_shorter_run
        assert [run.config["args"]["seed"] for run in group.runs] == list(range(1, len(group.runs) + 1))


@pytest.fixture(scope="module")
def blocks():
    groups, messages = group_runs(find_runs([RESULTS / "blocks"])[0])
    assert not messages
    return groups


def test_study_of_blocks_has_released_code_its_suites_settings_and_all_its_seeds(blocks):
    assert len(blocks) == 15
    for group in blocks:
        assert (group.released, group.non_default_args) == (
            True,
            {"hidden_sizes": [64, 64], "learning_rate": 1e-3},
        )
        assert [run.config["args"]["seed"] for run in group.runs] == list(range(1, 21))


def test_published_differences_between_block_lengths_are_those_of_their_runs(blocks):
    rows = tables.build_comparison_table(build_comparisons(blocks))
    page = (ROOT / "docs" / "results.md").read_text().replace("*", "")
    assert re.findall(r"^\| \| (\d+) \| (.+) \| (.+) \|$", page, re.MULTILINE) == [
        (row["Method"].split()[-1], row["Difference over the curve"], row["Difference (95% interval)"])
        for row in rows
    ]


@pytest.mark.parametrize(
    ("compare", "level", "env_ids"),
    [
        (ttest_rel, 0.05, ["HalfCheetah-v4", "Hopper-v4"]),
        (partial(ttest_ind, equal_var=False), 0.05 / 12, ["HalfCheetah-v4"]),
    ],
    ids=["paired", "corrected"],
)
def test_losses_that_survive_pairing_and_correction_are_those_that_page_names(blocks, compare, level, env_ids):
    runs = data_files.build_runs_table(blocks).astype({"curve_mean": float})
    means = runs.pivot(index="seed", columns=["env_id", "fixed_frames"], values="curve_mean")
    found = [
        (env_label, f)
        for env_label, f in means
        if f > 1 and compare(means[env_label, f], means[env_label, 1]).pvalue < level
    ]
    assert found == [(env_label, 5000) for env_label in env_ids]


def test_published_comparison_of_stacked_and_single_seeds_is_that_of_their_runs(blocks):
    (stacked_group,), messages = group_runs(find_runs([RESULTS / "stacked"])[0])
    (single_group,) = [
        group for group in blocks if (group.env_id, group.label) == (stacked_group.env_id, stacked_group.label)
    ]
    assert (messages, stacked_group.released) == ([], True)
    assert stacked_group.hyperparameters == single_group.hyperparameters
    assert [len(run.config["stacked_seeds"]) for run in stacked_group.runs] == [10] * 20

    runs_tables = [data_files.build_runs_table([group]) for group in (stacked_group, single_group)]
    page = (ROOT / "docs" / "results.md").read_text()
    for metric, column in [("Mean over the curve", "curve_mean"), ("Final score", "final_score")]:
        stacked, single = (table[column].astype(float) for table in runs_tables)
        scores = " | ".join(f"{side.mean():,.0f} ± {side.std():,.0f}" for side in (stacked, single))
        difference, low, high = stats.estimate_difference(stacked.to_numpy(), single.to_numpy())
        assert f"| {metric} | {scores} | {difference:,.0f} | {low:,.0f} to {high:,.0f} |" in page


def test_recipes_published_differences_are_those_of_their_runs():
    rows = tables.build_comparison_table(build_comparisons(group_runs(find_runs([RESULTS / "recipes"])[0])[0]))
    assert [row["Method"].split(",")[0] for row in rows] == sorted(path.stem for path in ROOT.glob("recipes/*"))
    page = (ROOT / "docs" / "results.md").read_text()
    assert all(f"| {row['Difference (95% interval)']} | {row['Detectable']} |" in page for row in rows)


def test_policy_that_readme_records_is_trained_and_exports(tmp_path):
    (run_dir,) = re.findall(r"rud_tools enjoy (results/\S+)", (ROOT / "README.md").read_text())
    enjoy_result = run_tool("enjoy", ROOT / run_dir, "--episodes", 3)
    exported = run_tool("export", ROOT / run_dir, "--out", tmp_path / "policy.onnx")
    assert (enjoy_result.returncode, exported.returncode) == (0, 0), enjoy_result.stderr + exported.stderr
    recorded = float(read_eval_rows(ROOT / run_dir)[-1]["return_mean"])
    assert float(re.search(r"return (\S+)", enjoy_result.stdout)[1]) == pytest.approx(recorded, rel=0.05)


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_each_score_and_interval_that_page_quotes_is_in_report(page):
    number = r"-?\d[\d,.]*"
    quoted = re.findall(rf"{number} \({number} to {number}\)", " ".join((ROOT / page).read_text().split()))
    report = "".join(path.read_text() for path in (RESULTS / "report").glob("*.md"))
    assert quoted
    assert [estimate for estimate in quoted if f" {estimate}" not in report] == []
