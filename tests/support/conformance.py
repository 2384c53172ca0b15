"""Checks that hold for any agent. They import a fresh copy of the script for each start."""

import collections
import contextlib
import importlib.util
import inspect
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from run_files import are_weights_equal, read_eval_rows
from spies import spy_on_method
from training import run_training, train_until_interrupt

INTERRUPT_STEP = 37  # in the middle of an episode, after an evaluation


def flatten_state(value, name, seen):
    """Yield the path and repr of each number, string and array that is reachable from `value`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield name, repr(value.tolist())
    elif isinstance(value, int | float | str | bytes | np.generic | None):
        yield name, repr(value)
    elif (
        id(value) not in seen
        and not isinstance(value, type | types.ModuleType)
        and not inspect.isroutine(value)
    ):
        seen[id(value)] = value
        if isinstance(value, list | tuple | collections.deque):
            parts = dict(enumerate(value))
        elif isinstance(value, dict):
            parts = {
                key if isinstance(key, str) else index: part for index, (key, part) in enumerate(value.items())
            }
        elif hasattr(value, "__dict__"):
            parts = vars(value)
        else:
            parts = {"repr": repr(value).split(" at 0x")[0]}
        for key, part in parts.items():
            inner = name if key in ("_modules", "_parameters", "_buffers") else f"{name}.{key}".lstrip(".")
            yield from flatten_state(part, inner, seen)


@contextlib.contextmanager
def import_script(path):
    """Import a fresh copy of a script under its own name, so that a worker can import it too."""
    path = Path(path).resolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        patch.setitem(sys.modules, path.stem, script := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(script)
        yield script, patch


def train_and_capture_state(path, run_dir, **overrides):
    """Train, and return the locals of train() and the script's globals just before INTERRUPT_STEP."""
    snapshot = {}

    def capture_state(env, _action):
        if env.step_count + 1 == INTERRUPT_STEP and not snapshot:
            frame = next(info.frame for info in inspect.stack(0) if info.frame.f_code is script.train.__code__)
            names = {name: value for name, value in (vars(script) | frame.f_locals).items() if "__" not in name}
            names.pop("PROCESS_START_TIME", None)
            names.pop("IMPORT_TIMES", None)
            excluded = [names.get(name) for name in ("args", "env", "run")]
            excluded.append(getattr(names.get("buffer"), "storage", 0))
            snapshot.update(flatten_state(names, "", {id(value): value for value in excluded}))

    with import_script(path) as (script, patch):
        spy_on_method(patch, script.ResumableEnv, "step", capture_state)
        run_training(script, run_dir, **overrides)
    return snapshot


def are_runs_equal(first, second):
    return are_weights_equal(first, second) and read_eval_rows(first) == read_eval_rows(second)


def check_seed_determinism(path, root, **overrides):
    for name, seed in [("first", 1), ("again", 1), ("other", 2)]:
        train_and_capture_state(path, root / name, seed=seed, **overrides)
    assert are_runs_equal(root / "first", root / "again"), "an RNG is unseeded: seed it from args.seed"
    assert not are_weights_equal(root / "first", root / "other")


def check_evaluation_has_no_side_effects(path, root, **overrides):
    train_and_capture_state(
        path, root / "frequent_eval", eval_frequency=4, eval_episodes=3, checkpoint_seconds=0, **overrides
    )
    train_and_capture_state(path, root / "rare_eval", eval_frequency=1000, **overrides)
    assert len(read_eval_rows(root / "frequent_eval")) > len(read_eval_rows(root / "rare_eval"))
    assert are_weights_equal(root / "frequent_eval", root / "rare_eval"), (
        "the actor's forward, or a diagnostic, changes state"
    )


def check_resume_is_bit_exact(path, root, **overrides):
    uninterrupted = train_and_capture_state(path, root / "uninterrupted", **overrides)
    with import_script(path) as (script, _):
        train_until_interrupt(script, root / "resumed", INTERRUPT_STEP, checkpoint_seconds=0, **overrides)
    resumed = train_and_capture_state(path, root / "resumed", **overrides)
    lost = [name for name in resumed if uninterrupted.get(name, resumed[name]) != resumed[name]]
    lost += [name for name in uninterrupted if name not in resumed and name.startswith(("agent.", "buffer."))]
    assert are_runs_equal(root / "resumed", root / "uninterrupted"), (
        f"a resumed run differs. State that was not saved: {', '.join(lost[:8]) or 'none found'}. "
        "Keep it in an attribute of the agent or the buffer."
    )


def check_update_count(path, root, **overrides):
    counts = set()
    with import_script(path) as (script, patch):
        calls = spy_on_method(patch, script.Agent, "update", lambda *_: None)
        for block_length in (1, 7, 100) if hasattr(script.Args, "fixed_frames") else [None]:
            calls.clear()
            block = {"fixed_frames": block_length} if block_length else {}
            run_dir = run_training(script, root / f"F{block_length}", **overrides, **block)
            updates = int(read_eval_rows(run_dir)[-1]["updates"])
            assert updates == len(calls) > 0, "agent.update_count must count the updates"
            counts.add(updates)
    assert len(counts) == 1, f"the number of updates depends on F: {counts}"
    return counts.pop()


CHECKS = [
    check_seed_determinism,
    check_evaluation_has_no_side_effects,
    check_resume_is_bit_exact,
    check_update_count,
]
