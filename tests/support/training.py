"""Training runs that take a fraction of a second, in this process or as commands."""

import json
import sys

import pytest
from spies import spy_on_method


def make_test_config(script, **changes):
    """Return the Args values of a run that takes a fraction of a second."""
    overrides = {"env_id": "toy_envs:Reach-v0", "total_timesteps": 60, "hidden_sizes": (8, 8), "threads": 1}
    overrides |= {"eval_frequency": 20, "eval_episodes": 2, "cuda": False}
    overrides |= {"num_steps": 4, "num_updates": 2, "num_minibatches": 2, "update_epochs": 2}
    overrides |= {"learning_starts": 6, "batch_size": 8, "buffer_size": 1000, "fixed_frames": 4, "num_envs": 1}
    overrides = {name: value for name, value in overrides.items() if hasattr(script.Args, name)}
    overrides |= changes
    if isinstance(overrides.get("env_kwargs"), dict):
        overrides["env_kwargs"] = json.dumps(overrides["env_kwargs"])
    return overrides


def make_test_args(script, **changes):
    return script.Args(**make_test_config(script, **changes))


def run_training(script, run_dir, **changes):
    return script.train(make_test_args(script, run_dir=str(run_dir), **changes))


def build_script_argv(script, **changes):
    argv = []
    for name, value in make_test_config(script, **changes).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            argv += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return argv


def build_command(script, run_dir, **changes):
    return [sys.executable, script.__file__, *build_script_argv(script, run_dir=run_dir, **changes)]


class SimulatedInterrupt(BaseException):
    pass


def train_until_interrupt(script, run_dir, step, **changes):
    """Stops a run abruptly, in the block that holds step number `step`."""

    def stop(_run, block_end):
        if block_end >= step:
            raise SimulatedInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedInterrupt):
        spy_on_method(patch, script.Run, "record" if hasattr(script.Run, "record") else "end_iteration", stop)
        run_training(script, run_dir, **changes)
