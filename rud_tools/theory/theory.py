"""The theory command: prints and draws the theorems beside their simulations."""

import math
from pathlib import Path

import numpy as np
import torch
from matplotlib import ticker
from matplotlib.figure import Figure

from rud_tools import ToolError
from rud_tools.report import paper, style
from rud_tools.theory import theorems

MILLION = 1_000_000
# N, T and F of a run that is short enough to simulate many times
SMALL_BATCH = 32
SMALL_TOTAL = 1000
SMALL_FRAMES = 100
REPEAT_COUNT = 40
SAMPLE_COUNT = 400_000
MAX_TIMESTEPS = 50 * MILLION  # There is a count for each step, and so about 2 GB of them.
LOOPS = {"classical loop": "td3", "RUD": "rud_td3"}


@style.apply_style
def verify_theorems(
    out: Path | None = None,
    batch_size: int = 256,
    total_timesteps: int = MILLION,
    fixed_frames: int = paper.DEFAULT_FIXED_FRAMES,
    learning_starts: int = 10_000,
) -> None:
    """Print how blocks change replay counts. With --out, also check and plot the paper's theorems.

    Args:
        out: the directory for the figures
        batch_size: N
        total_timesteps: T
        fixed_frames: F
        learning_starts: the warm-up, whose steps get no update
    """
    print_replay_statistics(batch_size, total_timesteps, fixed_frames, learning_starts)
    if out is None:
        return
    print()
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    style.save_figure(plot_replay_counts(), out, "replay_counts")
    verify_theorem_2()
    style.save_figure(plot_minimum_bias(), out, "minimum_bias")
    print(f"\nEvery simulation is within four standard errors. The figures are in {out}.")


def print_replay_statistics(batch_size: int, total: int, frames: int, learning_starts: int) -> None:
    if not (1 <= batch_size <= MILLION and frames >= 1 and 0 <= learning_starts < total <= MAX_TIMESTEPS):
        raise ToolError(
            f"--batch-size must be from 1 to {MILLION:,}, --fixed-frames at least 1, --learning-starts at "
            f"least 0, and --total-timesteps above that and at most {MAX_TIMESTEPS:,}."
        )
    print(
        f"With N = {batch_size:,}, T = {total:,}, F = {frames:,}, "
        f"a warm-up of {learning_starts:,} and a buffer of T"
    )
    frames = min(frames, total)
    classical, rud = (
        theorems.compute_replay_counts(batch_size, total, each, learning_starts) for each in (1, frames)
    )
    newest = (total - 1) // frames * frames
    rows = {
        "times that the policy changes": (
            total - learning_starts,
            math.ceil(total / frames) - learning_starts // frames,
        ),
        "replays of the first transition": (classical[0], rud[0]),
        "replays of the middle one": (classical[total // 2], rud[total // 2]),
        "replays of the last one": (classical[-1], rud[-1]),
        f"draws of the last block of {total - newest:,}": (classical[newest:].sum(), rud[newest:].sum()),
    }
    print(f"  {'':36}{'classical loop':>16}{'RUD':>16}")
    for description, pair in rows.items():
        print(
            f"  {description:36}" + "".join(f"{x:>16,}" if isinstance(x, int) else f"{x:>16,.6g}" for x in pair)
        )
    moved = np.abs(rud - classical).sum() / 2 / classical.sum()
    print(f"  RUD moves {100 * moved:.3g}% of all draws to other transitions.")


def check_simulation(what: str, exact: float, simulated: float, standard_error: float) -> None:
    print(f"  {what:44} exact {exact:9.4f}   simulated {simulated:9.4f}")
    if abs(simulated - exact) > 4 * standard_error:
        raise ToolError(f"the simulation of '{what}' disagrees with its formula.")


def check_count(description: str, exact: float, simulated: float, repeats: int) -> None:
    # A sum of rare draws varies by at most its mean.
    check_simulation(description, exact, simulated, math.sqrt(exact / repeats))


def plot_replay_counts() -> Figure:
    counts = theorems.compute_replay_counts(128, MILLION, 1)
    print("Theorem 1. Replays of a transition in the classical loop, with N = 128 and T = 1,000,000")
    print(
        f"  the first: exact {counts[0]:.2f}; the paper's logarithm gives {128 * math.log(MILLION / 128):.2f}"
    )
    print(f"  the last: {counts[-1]:.6f}")
    print(f"Mean of {REPEAT_COUNT} runs: N = {SMALL_BATCH}, T = {SMALL_TOTAL} and F = {SMALL_FRAMES} for RUD")

    figure = Figure(figsize=(8.5, 3.4), layout="constrained")
    small, full = figure.subplots(1, 2)
    frames = np.arange(1, SMALL_TOTAL + 1)
    for (name, algorithm), small_frames, full_frames in zip(
        LOOPS.items(), (1, SMALL_FRAMES), (1, 1250), strict=True
    ):
        exact = theorems.compute_replay_counts(SMALL_BATCH, SMALL_TOTAL, small_frames)
        simulated = theorems.simulate_replay(SMALL_BATCH, SMALL_TOTAL, small_frames, REPEAT_COUNT)
        for frame in (1, SMALL_TOTAL // 2, SMALL_TOTAL - 50):
            check_count(f"{name}, step {frame}", exact[frame - 1], simulated[frame - 1], REPEAT_COUNT)
        color = style.COLORS[algorithm]
        small.plot(frames, exact, color=color, linewidth=1.2, label=f"{name}, exact")
        small.plot(
            frames[9::20], simulated[9::20], ".", color=color, label=f"{name}, mean of {REPEAT_COUNT} runs"
        )
        exact = theorems.compute_replay_counts(256, MILLION, full_frames)
        dashes = "-" if full_frames == 1 else "--"
        full.semilogy(np.arange(1, MILLION + 1), exact, dashes, color=color, label=f"{name}, exact")

    small.set_title(f"A short run: N = {SMALL_BATCH}, F = {SMALL_FRAMES}")
    full.set_title("A full run: N = 256, F = 1250")
    full.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    full.yaxis.set_major_formatter("{x:g}")
    for axes in (small, full):
        axes.set(xlabel="Frame at which the transition arrives", ylabel="Times replayed")
        axes.legend(loc="upper right" if axes is small else "lower left")
    return figure


def verify_theorem_2() -> None:
    print("\nTheorem 2. Draws of the newest F = 1250 transitions, among the 320,000 of the last F updates")
    print("With N = 256 and t = 1,000,000. The paper shows only that RUD's number is the larger.")
    draws = []
    for name, frames in zip(LOOPS, (1, 1250), strict=True):
        draws.append(theorems.compute_replay_counts(256, MILLION, frames)[-1250:].sum())
        simulated = theorems.simulate_replay(256, MILLION, frames, repeats=10, start=MILLION - 1250).sum()
        check_count(f"{name}, mean of 10 runs", draws[-1], simulated, 10)
    print(f"  ratio {draws[1] / draws[0]:.4f}")


def plot_minimum_bias() -> Figure:
    print("\nTheorem 3. How far the minimum of two estimates lies below the truth, in standard deviations")
    print(f"The paper's 1 / sqrt(pi) = {1 / math.sqrt(math.pi):.4f} holds for independent errors alone.")
    correlations = np.array([-0.5, 0, 0.25, 0.5, 0.75, 0.9, 0.99])
    simulated = [theorems.simulate_minimum_bias(correlation, SAMPLE_COUNT) for correlation in correlations]
    for correlation, exact, found in zip(
        correlations, theorems.compute_minimum_bias(correlations), simulated, strict=True
    ):
        check_simulation(f"correlation {correlation:g}", exact, found, 1 / math.sqrt(SAMPLE_COUNT))

    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.subplots()
    all_values = np.linspace(-1, 1, 1000)
    axes.axhline(1 / math.sqrt(math.pi), color="grey", linestyle="--", label="the paper: independent errors")
    axes.plot(all_values, theorems.compute_minimum_bias(all_values), color="black", label="exact")
    axes.plot(correlations, simulated, "o", color=style.COLORS["td3"], label=f"mean of {SAMPLE_COUNT:,} draws")
    axes.set(xlabel="Correlation of the two critics' errors", ylabel="Underestimate, in standard deviations")
    axes.set(title="The bias of the minimum", ylim=(0, None))
    axes.legend(loc="lower left")
    return figure
