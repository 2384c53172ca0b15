"""Reading run directories."""

import csv
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rud_tools import ToolError

METRIC_NAMES = [
    "return_mean",
    "return_std",
    "updates",
    "q_mean",
    "q_std",
    "q_change",
    "clip_bias",
    "success_rate",
]
METRIC_NAMES += ["action_saturation"]
METRIC_NAMES += ["seconds"]  # last, because it alone may differ where a step was evaluated twice
FORMAT_VERSION = 5
UNTRAINED_WARNING = "it has had no update, so its score is an untrained policy's."


@dataclasses.dataclass(eq=False)
class RunRecord:
    run_dir: Path
    config: dict[str, Any]
    steps: np.ndarray
    metrics: dict[str, np.ndarray]  # a value for each step, NaN where there is none
    error_message: str = ""  # why its latest start ended in an error
    warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> int:
        return int(self.steps[-1])

    @property
    def finished(self) -> bool:
        return self.length >= self.config["args"]["total_timesteps"]

    def interpolate_metric(self, metric: str, steps: np.ndarray) -> np.ndarray:
        """Interpolate a metric between evaluations. It is NaN outside them."""
        known = ~np.isnan(self.metrics[metric])
        if not known.any():
            return np.full(len(steps), np.nan)
        return np.interp(steps, self.steps[known], self.metrics[metric][known], left=np.nan, right=np.nan)

    def compute_final_mean(self, metric: str, length: int) -> float:
        """Return the mean over the last tenth of `length` steps, or the value at `length` if it has none."""
        known = ~np.isnan(self.metrics[metric])
        steps = self.steps[known & (10 * self.steps > 9 * length) & (self.steps <= length)]
        return float(self.interpolate_metric(metric, steps if len(steps) else np.array([length])).mean())

    def compute_curve_mean(self, length: int) -> float:
        """Return the area under the learning curve up to step `length`, divided by its width."""
        steps = np.append(self.steps[self.steps < length], length)
        returns = self.interpolate_metric("return_mean", steps)
        steps = steps[~np.isnan(returns)]
        returns = returns[~np.isnan(returns)]
        if len(steps) < 2:
            return float(returns[0]) if len(returns) else math.nan
        return float(np.trapezoid(returns, steps) / (steps[-1] - steps[0]))


def find_run_dirs(roots: list[Path], messages: list[str]) -> Iterator[Path]:
    """Yield each run directory at or below `roots`, once."""
    seen = set()
    for root in roots:
        if not root.is_dir():
            raise ToolError(f"{root} is not a directory.")
        walk = os.walk(root, onerror=lambda error: messages.append(f"Left out: {error}."), followlinks=True)
        for name, children, files in walk:
            run_dir = Path(name)
            if run_dir.resolve() in seen:
                children.clear()
                continue
            seen.add(run_dir.resolve())
            children.sort()
            if "config.json" in files or "eval.csv" in files:
                yield run_dir


def find_runs(roots: list[Path]) -> tuple[list[RunRecord], list[str]]:
    """Return every run at or below `roots`, and a message for each that could not be read completely."""
    runs: list[RunRecord] = []
    messages: list[str] = []
    for run_dir in find_run_dirs(roots, messages):
        try:
            runs.append(read_run(run_dir, messages))
        except ToolError as error:
            messages.append(f"Left out: {error}")
    return runs, messages


def read_run(run_dir: Path, messages: list[str]) -> RunRecord:
    run = RunRecord(run_dir, read_config(run_dir), *read_evaluations(run_dir, messages), read_failure(run_dir))
    # Older formats kept no warnings, and an extension makes the script's own untrue.
    run.warnings = [line for line in read_lines(run_dir / "warnings.txt") if not line.startswith("no update")]
    if run.finished and run.metrics["updates"][-1] == 0:
        run.warnings.append(UNTRAINED_WARNING)
    return run


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a file, or none if it does not exist."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def summarize_warnings(warnings: list[str]) -> str:
    """Join a run's first warnings into one line."""
    remainder = f" ({len(warnings) - 3} more are in warnings.txt)" if len(warnings) > 3 else ""
    return " | ".join(warnings[:3]) + remainder


def read_failure(run_dir: Path) -> str:
    return " ".join(read_lines(run_dir / "failure.txt"))


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "config.json"
    try:
        config = json.loads(path.read_bytes())
        if config["format"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format {config['format']!r}, and this version reads up to {FORMAT_VERSION}"
            )
        check_types(config, algorithm=str, args=dict)
        check_types(config["args"], env_id=str, seed=int, total_timesteps=int)
        check_types({"fixed_frames": 1} | config["args"], fixed_frames=int)
        optional = {"defaults": {}, "may_change": [], "finished_at": 0, "spaces": {}, "versions": {}}
        optional |= {"overrides": {}, "earlier_versions": [], "stacked_seeds": []}
        check_types(optional | config, **{name: type(value) for name, value in optional.items()})
        if config.get("env_probe") is not None and np.array(config["env_probe"], float).shape != (3,):
            raise ValueError(f"env_probe must have three numbers, not {config['env_probe']!r}")
        if config["format"] == 2:
            for entry in config["code"] or [{}]:
                check_types(entry, script=str, fingerprint=str, step=int)
        if config["format"] >= 3:
            check_types(config, script=str, script_hash=str)
        # Normalize the JSON, so that whitespace and the order of keys split no group.
        kwargs = json.loads(config["args"].get("env_kwargs", "{}"))
        config["args"]["env_kwargs"] = json.dumps({**kwargs}, sort_keys=True, ensure_ascii=False)
    except KeyError as error:
        raise ToolError(f"{path} has no entry {error}.") from error
    except (OSError, ValueError, TypeError) as error:
        raise ToolError(f"{path} cannot be read: {error}.") from error
    return config


def check_types(entries: dict[str, Any], **kinds: type) -> None:
    for name, kind in kinds.items():
        if not isinstance(entries[name], kind):
            raise ValueError(f"{name} must be of type {kind.__name__}, not {entries[name]!r}")


def read_evaluations(run_dir: Path, messages: list[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    path = run_dir / "eval.csv"
    try:
        text = path.read_text(encoding="utf-8-sig")
        lines = [
            (n, cells) for n, cells in enumerate(csv.reader(text.splitlines()), 1) if "".join(cells).strip()
        ]
    except (OSError, ValueError, csv.Error) as error:
        raise ToolError(f"{path} cannot be read as UTF-8 CSV: {error}.") from error
    header = [name.strip().lower() for name in lines[0][1]] if lines else []
    if header.count("step") != 1 or header.count("return_mean") != 1:
        raise ToolError(
            f"{path} must begin with a comma-separated header that names step and return_mean once."
        )

    rows: dict[int, list[float]] = {}
    for number, cells in lines[1:]:
        try:
            step, values = read_row(header, cells)
        except ValueError as error:
            if number != lines[-1][0] or (text.endswith("\n") and len(cells) >= len(header)):
                raise ToolError(f"{path}, line {number}: {error}.") from error
            messages.append(f"Skipped: the half-written last line of {path}.")
            continue
        earlier = rows.setdefault(step, values)
        if earlier is not values and not np.array_equal(earlier[:-1], values[:-1], equal_nan=True):
            raise ToolError(f"{path}, line {number}: step {step} appears twice, with different values.")
    if not rows:
        raise ToolError(f"{path} has no evaluation yet.")
    steps = sorted(rows)
    return np.array(steps), dict(zip(METRIC_NAMES, np.array([rows[step] for step in steps]).T, strict=True))


def read_row(header: list[str], cells: list[str]) -> tuple[int, list[float]]:
    if len(cells) != len(header):
        raise ValueError(f"{len(cells)} cells under {len(header)} columns")
    row = dict(zip(header, cells, strict=True))
    values = [float(row.get(metric, "").strip() or "nan") for metric in METRIC_NAMES]
    # With --eval-episodes 0, an evaluation before which no episode ended has neither cell.
    no_episode = not (row["return_mean"].strip() or row.get("return_std", "?").strip())
    if not math.isfinite(values[0]) and not no_episode:
        raise ValueError(f"return_mean is '{row['return_mean']}', not a finite number")
    return int(row["step"]), values
