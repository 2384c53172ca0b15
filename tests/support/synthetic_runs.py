"""Made-up run directories whose right answers are known."""

import importlib
import json

import numpy as np

COLUMNS = "step,updates,seconds,return_mean,return_std,q_mean,q_std,q_change,clip_bias"


def write_run(
    root, algorithm, seed, score, env_id="Hopper-v4", total=10**6, every=50_000, reached=None, q=1.0, **args
):
    """`score` and `q` are numbers, or functions of the steps. Directory names are arbitrary."""
    root.mkdir(parents=True, exist_ok=True)
    run_dir = root / f"run{len(list(root.iterdir()))}"
    run_dir.mkdir()
    script = importlib.import_module(f"{algorithm}_continuous")
    overrides = script.Args(env_id=env_id, seed=seed, total_timesteps=total, cuda=False)
    config = script.build_run_config(overrides)
    config["args"] |= args
    if algorithm != "rud_sac":  # The others are as old as format 1, so that the reports' tests read both.
        config = {"format": 1, "algorithm": algorithm, "args": config["args"], "versions": {}}
    (run_dir / "config.json").write_text(json.dumps(config))

    steps = np.array([*range(0, reached or total, every), reached or total])
    returns, qs = (value(steps) if callable(value) else np.full(len(steps), value) for value in (score, q))
    width = {"ppo": 5, "ddpg": 8, "rud_ddpg": 8, "baselines_ddpg": 8}.get(algorithm, 9)
    rows = [[t, t, t / 50, r, 0, *[q if t else ""] * 4] for t, r, q in zip(steps, returns, qs, strict=True)]
    lines = [",".join(map(str, row[:width])) for row in [COLUMNS.split(","), *rows]]
    (run_dir / "eval.csv").write_text("\n".join(lines) + "\n")
    return run_dir


def write_group(root, algorithm, scores, **options):
    return [write_run(root, algorithm, seed, score, **options) for seed, score in enumerate(scores, 1)]


def edit_config(run_dir, **entries):
    path = run_dir / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return run_dir
