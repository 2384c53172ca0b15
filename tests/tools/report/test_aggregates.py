"""The aggregates over environments, against calculations by hand and by simulation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats as scipy_stats
from synthetic_runs import write_group

from rud_tools.report import aggregate_figures, aggregates
from rud_tools.report.aggregates import compute_iqm, estimate_metric
from rud_tools.report.report import generate_report


def write_benchmark(root):
    """Normalized, RUD-TD3 has [0.4, 0.6, 1], [0.25, 0.5, 0.75] and [0.9, 1, 1]."""
    for env_id, fixed_frames, rud_scores, td3_scores in [
        ("Ant-v4", 1250, [400, 600, 1000], [200, 400, 500]),
        ("HalfCheetah-v4", 2500, [-1, 0, 1], [-2, 2, 2]),
        ("Hopper-v4", 1250, [9, 10, 10], [1, 2, 3]),
    ]:
        write_group(root, "rud_td3", rud_scores, env_id=env_id, fixed_frames=fixed_frames)
        write_group(root, "td3", td3_scores, env_id=env_id)


def test_report_values_equal_calculation_by_hand(tmp_path):
    write_benchmark(tmp_path / "runs")
    generate_report([tmp_path / "runs"], tmp_path / "out")
    table = pd.read_csv("out/aggregates.csv").set_index(["method", "metric"])
    assert table.value.to_dict() == pytest.approx(
        {
            ("RUD-TD3, the paper's F", "iqm"): (0.5 + 0.6 + 0.75 + 0.9 + 1) / 5,
            ("RUD-TD3, the paper's F", "mean"): (2 + 1.5 + 2.9) / 9,
            ("RUD-TD3, the paper's F", "median"): 2 / 3,
            ("RUD-TD3, the paper's F", "probability_of_improvement"): (7.5 + 3 + 9) / 27,
            ("TD3", "iqm"): (0.2 + 0.2 + 0.3 + 0.4 + 0.5) / 5,
            ("TD3", "mean"): (1.1 + 2 + 0.6) / 9,
            ("TD3", "median"): 1.1 / 3,
        }
    )
    assert ((table.low < table.value) & (table.value < table.high)).all()
    assert (set(table.baseline.dropna()), set(table.environments), set(table.runs)) == ({"TD3"}, {3}, {9})
    assert {"aggregates.png", "performance_profile.pdf"} <= {path.name for path in Path("out").iterdir()}
    assert Path("out/table.tex").read_text().splitlines()[2:5:2] == [
        r"Environment & Steps & RUD-TD3, the paper's F & TD3 \\",
        r"Ant-v4 & 1,000,000 & 667 $\pm$ 306 (n = 3) & 367 $\pm$ 153 (n = 3) \\",
    ]


def test_incomplete_environments_and_methods_are_named_and_left_out(tmp_path):
    runs_dir = tmp_path / "runs"
    write_benchmark(runs_dir)
    write_group(runs_dir, "td3", [1], env_id="InvertedPendulum-v4")
    write_group(runs_dir, "td3", [1], env_id="Walker2d-v4")
    write_group(runs_dir, "rud_td3", [1], env_id="Walker2d-v4", fixed_frames=2500, total=100_000)
    write_group(runs_dir, "ddpg", [10**6], env_id="Ant-v4")
    generate_report([runs_dir], tmp_path / "out")
    table = pd.read_csv("out/aggregates.csv")
    assert (set(table.environments), table.value[2]) == ({3}, pytest.approx(2 / 3))
    text = Path("out/report.md").read_text()
    assert "DDPG has only Ant-v4; InvertedPendulum-v4 has no finished run of RUD-TD3" in text
    assert "Walker2d-v4 has runs of 100,000 and 1,000,000 steps" in text


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([[2, 4], [1]], [0.5, 1, 0.25]), ([[-9, -1], [-5], [-7]], [0, 1, 0.5, 0.25]), ([[0], [0]], [0, 0])],
)
def test_normalization_keeps_order_of_scores_of_any_sign(scores, expected):
    assert np.concatenate(aggregates.normalize_scores(list(map(np.array, scores)))).tolist() == expected


def test_bootstrap_resamples_seeds_and_never_environments():
    assert estimate_metric(compute_iqm, [np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_bootstrap_is_seeded_and_has_theoretical_width():
    scores = scipy_stats.norm.ppf((np.arange(400) + 0.5) / 400)
    estimate = estimate_metric(compute_iqm, [scores])
    assert estimate == estimate_metric(compute_iqm, [scores])
    # The interquartile mean of n standard normal values has a variance of 1.195 / n.
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * np.sqrt(1.195 / 400), rel=0.05)


@pytest.mark.parametrize(
    ("metric", "means", "true_value"),
    [
        (compute_iqm, [-1, 0, 0, 1], 0),
        (aggregates.compute_mean, [0, 1, 2, 5], 2),
        (aggregates.compute_median, [-5, 0, 9], 0),
        (aggregates.compute_improvement_probability, [1, 0, 8, 7], scipy_stats.norm.cdf(1 / np.sqrt(2))),
    ],
)
def test_interval_covers_true_value_in_simulation(metric, means, true_value, monkeypatch):
    monkeypatch.setattr(aggregates, "RESAMPLE_COUNT", 300)
    rng = np.random.default_rng(0)
    estimates = [estimate_metric(metric, [rng.normal(mean, 1, 20) for mean in means]) for _ in range(200)]
    assert 0.89 <= np.mean([low <= true_value <= high for _, low, high in estimates]) <= 0.98


def test_profile_weights_environments_equally():
    profile = aggregate_figures.compute_profile(np.array([0.1, 0.6, 0.6, 1]), np.array([0.3, 0.8]))
    assert profile[[0, 50, 100, 150, 200]].tolist() == [1, 0.875, 0.625, 0.375, 0]
