"""The theorems' formulas, against the paper's figures and the simulations."""

import numpy as np
import pytest

from rud_tools import ToolError
from rud_tools.theory import theorems, theory


def test_theorem_1_gives_harmonic_sums():
    counts = theorems.compute_replay_counts(128, 10**6, 1)
    assert counts[[0, 127]] == pytest.approx([1147.83] * 2, abs=0.005)
    assert counts[-1] == pytest.approx(0.000128)


def test_theorem_2_gives_400_draws_against_about_200():
    rud, classical = (theorems.compute_replay_counts(256, 10**6, frames)[-1250:].sum() for frames in (1250, 1))
    assert rud == pytest.approx(256 * 1250**2 / 10**6)
    assert classical == pytest.approx(256 * sum(i / (10**6 - 1250 + i) for i in range(1, 1251)))


@pytest.mark.parametrize("frames", [1, 7, 50])
def test_replaying_buffer_gives_exact_counts(frames):
    exact, simulated = (
        theorems.compute_replay_counts(8, 30, frames),
        theorems.simulate_replay(8, 30, frames, 100),
    )
    assert simulated.sum() == pytest.approx(8 * 23)
    assert (np.abs(simulated - exact) < 4 * np.sqrt(exact / 100)).all()


@pytest.mark.parametrize(("correlation", "bias"), [(0, 0.5642), (0.75, 0.2821), (1, 0)])
def test_theorem_3_shrinks_with_correlation(correlation, bias):
    assert theorems.compute_minimum_bias(correlation) == pytest.approx(bias, abs=1e-4)
    assert theorems.simulate_minimum_bias(correlation, 200_000) == pytest.approx(bias, abs=0.01)


def test_command_prints_papers_figure_beside_exact_one_and_draws(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(theory, "REPEAT_COUNT", 3)
    theory.verify_theorems(tmp_path)
    assert "exact 1147.83; the paper's logarithm gives 1147.33" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == {"replay_counts.png", "minimum_bias.png"}


def test_command_answers_for_ones_own_settings(capsys):
    theory.verify_theorems(batch_size=10, total_timesteps=8, fixed_frames=4, learning_starts=2)
    rows = {line[:38].strip(): line[38:].split() for line in capsys.readouterr().out.splitlines()}
    assert rows["times that the policy changes"] == ["6", "2"]
    first = [sum(10 / t for t in range(3, 9)), 2 * 10 / 4 + 4 * 10 / 8]
    assert list(map(float, rows["replays of the first transition"])) == pytest.approx(first, rel=1e-5)
    assert rows["replays of the last one"] == ["1.25", "5"]
    with pytest.raises(ToolError, match="--total-timesteps above that"):
        theory.verify_theorems(total_timesteps=5000)


def test_wrong_formula_is_caught(monkeypatch):
    monkeypatch.setattr(theorems, "compute_minimum_bias", lambda correlation: 0 * correlation + 0.5642)
    with pytest.raises(ToolError, match="disagrees"):
        theory.plot_minimum_bias()
