"""The paths and the scripts of the project."""

from pathlib import Path

import pytest
import torch

import baselines_ddpg_continuous as baselines
import ddpg_continuous as ddpg
import ppo_continuous as ppo
import rud_ddpg_continuous as rud_ddpg
import rud_sac_continuous as rud_sac
import rud_td3_continuous as rud_td3
import rud_td3_parallel_continuous as parallel
import td3_continuous as td3

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
OFF_POLICY_SCRIPTS = [rud_td3, td3, rud_ddpg, ddpg, rud_sac]
SINGLE_ENV_SCRIPTS = [*OFF_POLICY_SCRIPTS, ppo, baselines]  # all but the parallel script
DISTINCT_AGENT_SCRIPTS = [rud_td3, rud_ddpg, rud_sac, ppo, baselines]  # one script for each agent
ALL_SCRIPTS = [*SINGLE_ENV_SCRIPTS, parallel]
FIXTURES = ROOT / "tests" / "fixtures"
MUJOCO_ENV_IDS = [
    f"{name}-v4"
    for name in ("Ant", "Hopper", "HalfCheetah", "Walker2d", "InvertedDoublePendulum", "InvertedPendulum")
]


def parametrize_scripts(*scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.ALGORITHM)
