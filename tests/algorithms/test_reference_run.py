"""Each script gives the weights of its reference version, bit for bit. `make release` requires these tests.

tests/fixtures/reference has the algorithm sections of commit 3775fd9, and their common infrastructure section.
"""

import torch
from project import ALL_SCRIPTS, parametrize_scripts
from run_files import load_checkpoint, read_eval_rows
from stored_runs import write_reference_script
from training import run_training

from rud_tools.runs import scripts


def read_tensors(run_dir):
    """Return the networks, the optimizer states and the buffer in order, because their names may change."""
    saved = load_checkpoint(run_dir)
    optimizers = [state["state"] for name, state in saved["attributes"].items() if name.endswith("optimizer")]
    return [list(saved["networks"].values()), optimizers, saved["buffer"].get("rows", [])]


@parametrize_scripts(*ALL_SCRIPTS)
def test_script_matches_reference_version(script, tmp_path):
    overrides = {"env_id": "Hopper-v4", "total_timesteps": 150, "eval_frequency": 50, "hidden_sizes": (24, 16)}
    if hasattr(script.Args, "num_envs"):
        overrides["num_envs"] = 2
    current = run_training(script, "current", **overrides)
    with scripts.temporary_import(write_reference_script(script.ALGORITHM, tmp_path)) as reference_script:
        reference = run_training(reference_script, "reference", **overrides)

    torch.testing.assert_close(read_tensors(current), read_tensors(reference), atol=0, rtol=0)
    for row, expected in zip(read_eval_rows(current), read_eval_rows(reference), strict=True):
        assert expected.items() <= row.items()


@parametrize_scripts(*ALL_SCRIPTS)
def test_script_keeps_reference_defaults(script, tmp_path):
    expected = scripts.extract_default_args(write_reference_script(script.ALGORITHM, tmp_path))
    assert expected.items() <= scripts.extract_default_args(scripts.get_script_path(script.ALGORITHM)).items()
