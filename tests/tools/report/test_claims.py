"""The verdicts on the paper's claims."""

import numpy as np
import pytest
from spies import spy_on_method
from synthetic_runs import write_group, write_run

from rud_tools.report import claims, plotting
from rud_tools.report.groups import group_runs
from rud_tools.report.report import generate_report
from rud_tools.runs.reader import find_runs

SPREAD = np.array([-20, -10, 0, 10, 20])


def build_line(root, env_label, statement, baselines=("", claims.MATCHED_BASELINE)):
    groups, _ = group_runs(find_runs([root])[0])
    lines = [
        c
        for c in claims.evaluate_claims(groups)
        if c.env_label.startswith(env_label) and statement in c.statement
    ]
    (found,) = [c for c in lines if c.baseline in baselines]
    return found


@pytest.mark.parametrize(
    ("env_name", "agent", "statement", "lead", "verdict"),
    [
        ("Hopper", "td3", "RUD-TD3 beats TD3", 100, "supported"),
        ("Hopper", "td3", "RUD-TD3 beats TD3", 10, "inconclusive"),
        ("Hopper", "td3", "RUD-TD3 beats TD3", -100, "contradicted"),
        ("InvertedPendulum", "td3", "both do well", 100, "supported"),
        ("InvertedPendulum", "td3", "both do well", -40, "inconclusive"),
        ("InvertedPendulum", "td3", "both do well", -100, "contradicted"),
        ("Walker2d", "ddpg", "does not beat", -100, "supported"),
        ("Walker2d", "ddpg", "does not beat", 30, "contradicted"),
        ("Ant", "ddpg", "worst seed", 50, "supported"),
        ("Ant", "ddpg", "worst seed", 30, "inconclusive"),
        ("Ant", "ddpg", "worst seed", -50, "contradicted"),
        ("Hopper", "td3", "steadier", 100, "no verdict"),
    ],
)
def test_verdict_follows_its_rule(env_name, agent, statement, lead, verdict, tmp_path):
    write_group(tmp_path, f"rud_{agent}", 1000 + lead + SPREAD, env_id=f"{env_name}-v4")
    write_group(tmp_path, agent, 1000 + SPREAD, env_id=f"{env_name}-v4")
    found = build_line(tmp_path, env_name, statement)
    assert (found.verdict, found.frames, found.seeds) == (verdict, "1,000,000", "5, 5")


@pytest.mark.parametrize(
    ("leads", "best", "most"),
    [
        ({625: 100, 1250: 200, 2500: 100, 5000: 0, 10000: -100}, "supported", "supported"),
        ({625: -100, 1250: -100, 2500: -100, 5000: 0, 10000: 100}, "contradicted", "contradicted"),
        ({625: 0, 1250: 200, 2500: 0}, "inconclusive", "inconclusive"),
    ],
)
def test_claims_about_f_weigh_whole_sweep(leads, best, most, tmp_path):
    write_group(tmp_path, "td3", 1000 + SPREAD, env_id="Ant-v4")
    for frames, lead in leads.items():
        write_group(tmp_path, "rud_td3", 1000 + lead + SPREAD, env_id="Ant-v4", fixed_frames=frames)
    assert (build_line(tmp_path, "Ant", "best F").verdict, build_line(tmp_path, "Ant", "Most F").verdict) == (
        best,
        most,
    )


def test_each_claim_against_td3_stands_against_both_baselines(tmp_path):
    write_group(tmp_path, "rud_td3", 1000 + SPREAD)
    write_group(tmp_path, "td3", 2000 + SPREAD)
    for statement in ("beats TD3", "steadier", "q_std", "q_change"):
        assert build_line(tmp_path, "Hopper", statement, [claims.PAPER_BASELINE]).verdict == "not run"
    write_group(tmp_path, "td3", 500 + SPREAD, learning_rate=1e-3, batch_size=100, learning_starts=1000)
    assert build_line(tmp_path, "Hopper", "RUD-TD3 beats TD3").verdict == "contradicted"
    assert build_line(tmp_path, "Hopper", "beats TD3", [claims.PAPER_BASELINE]).verdict == "supported"


def test_only_papers_settings_for_that_environment_are_its_baseline(tmp_path):
    for env_id in ("Hopper-v4", "Ant-v4"):
        write_group(tmp_path, "rud_td3", 1000 + SPREAD, env_id=env_id)
        write_group(tmp_path, "td3", 500 + SPREAD, env_id=env_id, learning_rate=1e-3, batch_size=100)
    assert build_line(tmp_path, "Ant", "RUD-TD3 beats TD3").verdict == "not run"
    for statement in ("RUD-TD3 beats TD3", "Most F"):
        assert build_line(tmp_path, "Ant", statement, [claims.PAPER_BASELINE]).seeds == "5, 5"
    assert build_line(tmp_path, "Hopper", "RUD-TD3 beats TD3", [claims.PAPER_BASELINE]).verdict == "not run"
    assert build_line(tmp_path, "Hopper", "RUD-TD3 beats TD3").verdict == "not run"


def test_short_runs_few_seeds_and_no_runs_settle_nothing(tmp_path):
    write_group(tmp_path, "rud_td3", 2000 + SPREAD)
    write_group(tmp_path, "td3", 1000 + SPREAD, total=100_000)
    write_group(tmp_path, "ddpg", [10, 11])
    short, few = (build_line(tmp_path, "Hopper", f"RUD-TD3 beats {name}") for name in ("TD3", "DDPG"))
    assert (short.verdict, short.frames) == ("not run at full length", "100,000")
    assert short.evidence == "difference 1,000 (977 to 1,023)"
    assert few.verdict == "inconclusive"
    assert few.evidence.endswith("(no interval)")
    assert build_line(tmp_path, "Hopper", "beats PPO").verdict == "not run"


def test_claims_about_q_use_diagnostics(tmp_path):
    for seed in (1, 2, 3):
        write_run(tmp_path, "rud_td3", seed, 0, q=lambda steps, seed=seed: np.where(steps > 500_000, seed, 8))
        write_run(tmp_path, "td3", seed, 0, q=9 + seed)
    assert build_line(tmp_path, "Hopper", "q_std").verdict == "supported"
    fall = "8 at 300,000 and 2 at 1,000,000 against 11 at 300,000 and 11 at 1,000,000"
    assert build_line(tmp_path, "Hopper", "q_change")[2:4] == ("no verdict", fall)
    write_run(tmp_path, "td3", 4, 0, every=25_000)
    assert "not comparable" in build_line(tmp_path, "Hopper", "q_change").evidence


def test_with_no_true_difference_rule_finds_one_about_once_in_twenty(tmp_path):
    write_group(tmp_path, "rud_td3", SPREAD)
    write_group(tmp_path, "td3", SPREAD)
    (actual, baseline), _ = group_runs(find_runs([tmp_path])[0])
    generator, found = np.random.default_rng(0), 0
    for _ in range(2000):
        for group, deviation in ((actual, 300), (baseline, 600)):
            for run in group.runs:
                run.metrics["return_mean"][:] = generator.normal(3000, deviation)
        found += claims.check_higher_mean(actual, [baseline], 10**6).verdict != "inconclusive"
    assert 0.03 < found / 2000 < 0.065


def test_baselines_ddpg_has_claim_of_its_own_and_joins_figure_2(tmp_path):
    for algorithm, score in [("rud_td3", 1000), ("baselines_ddpg", 500), ("ddpg", 1500)]:
        write_group(tmp_path, algorithm, score + SPREAD)
    assert build_line(tmp_path, "Hopper", "RUD-TD3 beats Baselines' DDPG").verdict == "supported"
    assert build_line(tmp_path, "Hopper", "RUD-TD3 beats DDPG").verdict == "contradicted"
    with pytest.MonkeyPatch.context() as patch:
        drawn = spy_on_method(
            patch, plotting, "plot_curves", lambda title, _, panels, *__: (title[:9], panels["Hopper-v4"])
        )
        generate_report([tmp_path], tmp_path / "out")
    assert [group.label for group in dict(drawn)["Figure 2:"]] == [
        "RUD-TD3, F = 1250",
        "DDPG",
        "Baselines' DDPG",
    ]
