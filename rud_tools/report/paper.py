"""The paper's methods, environments and hyperparameters. A test checks benchmark.sh against them."""

import re

ALGORITHM_NAMES = {"rud_td3": "RUD-TD3", "td3": "TD3", "rud_ddpg": "RUD-DDPG", "ddpg": "DDPG", "ppo": "PPO"}
ALGORITHM_NAMES |= {"baselines_ddpg": "Baselines' DDPG"}
# Their schedules are neither RUD's nor the classical one.
ALGORITHMS_WITHOUT_BLOCKS = (
    "ppo",
    "baselines_ddpg",
)
LOCOMOTION_ENVS = ["Ant", "Hopper", "HalfCheetah", "Walker2d"]
PENDULUM_ENVS = ["InvertedDoublePendulum", "InvertedPendulum"]
Q_FIGURE_ENVS = ["Hopper", "Walker2d"]  # of Figures 1 and 5
DEFAULT_FIXED_FRAMES = 1250
SWEEP_FIXED_FRAMES = [625, 1250, 2500, 5000, 10000]
TOTAL_TIMESTEPS = 1_000_000


def get_env_name(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def get_fixed_frames(algorithm: str, env_id: str) -> int:
    is_long = algorithm.startswith("rud_td3") and get_env_name(env_id) in ("HalfCheetah", "Walker2d")
    return 2500 if is_long else DEFAULT_FIXED_FRAMES


def get_baseline_args(env_id: str) -> dict[str, float]:
    """Return the flags with which td3_continuous.py is the paper's TD3 baseline."""
    learning_starts = 10_000 if get_env_name(env_id) in ("HalfCheetah", "Ant") else 1000
    return {"learning_rate": 1e-3, "batch_size": 100, "learning_starts": learning_starts}


def is_paper_env(env_id: str) -> bool:
    return get_env_name(env_id) in LOCOMOTION_ENVS + PENDULUM_ENVS
