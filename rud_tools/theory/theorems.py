"""The paper's three theorems: each as a formula, and as a simulation that does not use the formula."""

import numpy as np
import torch

from rud_td3_continuous import ReplayBuffer


def compute_replay_counts(
    batch_size: int, total: int, fixed_frames: int, learning_starts: int | None = None
) -> np.ndarray:
    """Return the expected number of times that each of the T transitions is sampled. F = 1 is plain TD3.

    Every step after the warm-up (in the paper, from step N on) gets an update at its block's end, where a
    draw picks 1 of that many transitions.
    """
    frames = np.arange(1, total + 1)
    block_ends = np.minimum(np.ceil(frames / fixed_frames) * fixed_frames, total)
    draws = np.where(
        frames > (batch_size - 1 if learning_starts is None else learning_starts), batch_size / block_ends, 0
    )
    from_each_frame_on = draws[::-1].cumsum()[::-1]
    return from_each_frame_on[(frames - 1) // fixed_frames * fixed_frames]


def simulate_replay(batch_size: int, total: int, fixed_frames: int, repeats: int, start: int = 0) -> np.ndarray:
    """Return the mean sample counts of transitions start + 1 to T, with the scripts' own replay buffer."""
    counts = np.zeros(total - start + 1)
    nothing = np.zeros(0)
    buffer = ReplayBuffer(total, 0, 0, torch.device("cpu"))
    buffer.storage.zero_()
    for _ in range(repeats):
        buffer.num_added = start
        for step in range(start, total, fixed_frames):
            block = range(step + 1, min(step + fixed_frames, total) + 1)
            for frame in block:
                buffer.add(nothing, nothing, frame - start, nothing, False)  # The reward names the step.
            for frame in block:
                if frame >= batch_size:
                    np.add.at(counts, buffer.sample(batch_size).reward.long().numpy(), 1)
    return counts[1:] / repeats


def compute_minimum_bias(correlation: np.ndarray) -> np.ndarray:
    """Return the underestimation bias of the minimum of two Gaussian estimates, in standard deviations."""
    return np.sqrt((1 - correlation) / np.pi)


def simulate_minimum_bias(correlation: float, draws: int) -> float:
    first, other = torch.randn(2, draws, dtype=torch.float64)
    second = correlation * first + np.sqrt(1 - correlation**2) * other
    return -torch.min(first, second).mean().item()
