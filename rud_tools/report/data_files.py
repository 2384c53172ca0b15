"""The report's data, as files for pandas, a spreadsheet or LaTeX."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rud_tools.report import stats, tables
from rud_tools.report.comparisons import Pair
from rud_tools.report.groups import RunGroup
from rud_tools.runs.reader import METRIC_NAMES, RunRecord

FILE_NAMES = ["summary.csv", "runs.csv", "curves.csv", "differences.csv", "aggregates.csv", "table.tex"]
SUMMARY_COLUMNS = [
    "env_id",
    "algorithm",
    "fixed_frames",
    "seeds",
    "steps",
    "final_mean",
    "final_std",
    "final_low",
]
SUMMARY_COLUMNS += ["final_high", "env_kwargs", "settings", "failed", "success_rate", "code", "scored_on"]
SUMMARY_COLUMNS += ["curve_mean", "task", "method"]
DIFFERENCE_COLUMNS = [
    "task",
    "method",
    "baseline",
    "seeds",
    "baseline_seeds",
    "steps",
    "difference",
    "low",
    "high",
]
DIFFERENCE_COLUMNS += [
    "detectable",
    "curve_difference",
    "curve_low",
    "curve_high",
    "probability_of_improvement",
]
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"}
LATEX_ESCAPES |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\`{}"}


def write_data_files(groups: list[RunGroup], pairs: list[Pair], aggregates: pd.DataFrame, out: Path) -> None:
    finished = [group for group in groups if group.finished]
    tables_by_file = [
        build_summary_table(finished),
        build_runs_table(groups),
        build_curves_table(groups),
        build_differences_table(pairs),
        aggregates.map(escape_csv_formula),
    ]
    for name, table in zip(FILE_NAMES, tables_by_file, strict=False):
        # The csv module quotes a line feed, but not a carriage return, at which readers end the row too.
        text = table.to_csv(index=False)
        if "\r" in text:
            text = table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
        (out / name).write_bytes(text.encode(errors="backslashreplace"))
    (out / "table.tex").write_text(format_latex_table(finished), encoding="utf-8", errors="backslashreplace")


def escape_csv_formula(value: Any) -> Any:
    """Convert a value to a cell, with an apostrophe before text that a spreadsheet would evaluate."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def build_summary_table(groups: list[RunGroup]) -> pd.DataFrame:
    rows = []
    for group in groups:
        finals = group.get_final_scores(group.length)
        mean = stats.estimate_mean(finals)
        row: list[Any] = [group.env_id, group.algorithm, group.fixed_frames, len(finals), group.length]
        row += [
            mean.value,
            pd.Series(finals).std(),
            mean.low,
            mean.high,
            group.env_kwargs,
            group.non_default_summary,
        ]
        row += [group.failed, group.get_final_scores(group.length, "success_rate").mean(), group.code]
        row += ["training" if group.from_training else "evaluation"]
        row += [group.get_curve_means(group.length).mean(), group.env_label, group.label]
        rows.append([escape_csv_formula(value) for value in row])
    return pd.DataFrame(rows, columns=SUMMARY_COLUMNS).astype({"fixed_frames": "Int64"})


def get_run_columns(group: RunGroup, run: RunRecord) -> dict[str, Any]:
    if run.finished:
        state = "finished" if run in group.runs else "not counted"
    else:
        state = "failed" if run.error_message else "unfinished"
    names = {
        "run": str(run.run_dir),
        "task": group.env_label,
        "method": group.label,
        "algorithm": group.algorithm,
    }
    return {name: escape_csv_formula(text) for name, text in names.items()} | {
        "seed": run.config["args"]["seed"],
        "state": state,
    }


def build_runs_table(groups: list[RunGroup]) -> pd.DataFrame:
    """Return a row for each run. Excluded runs have no scores, so a mean over the rows is the report's."""
    rows = []
    for group in groups:
        for run in group.runs + group.excluded_runs:
            row = get_run_columns(group, run) | {"code": escape_csv_formula(group.code), "steps": run.length}
            counts = row["state"] == "finished"
            row["final_score"] = run.compute_final_mean("return_mean", run.length) if counts else np.nan
            row["curve_mean"] = run.compute_curve_mean(run.length) if counts else np.nan
            row["success_rate"] = run.compute_final_mean("success_rate", run.length) if counts else np.nan
            row["warnings"] = escape_csv_formula(" ".join(run.warnings))
            hyperparameters = group.hyperparameters | run.config["args"] | {"fixed_frames": group.fixed_frames}
            del hyperparameters["seed"]
            row |= {
                escape_csv_formula(f"setting_{name}" if name in row else name): escape_csv_formula(
                    hyperparameters[name]
                )
                for name in hyperparameters
            }
            rows.append(row)
    return pd.DataFrame(rows, dtype=object)  # so that an integer beside an empty cell stays whole


def build_curves_table(groups: list[RunGroup]) -> pd.DataFrame:
    frames = []
    for group in groups:
        for run in group.runs + group.excluded_runs:
            frames.append(pd.DataFrame(get_run_columns(group, run) | {"step": run.steps} | run.metrics))
    table = pd.concat(frames)
    return table.drop(columns=[name for name in METRIC_NAMES[1:] if table[name].isna().all()])


def build_differences_table(pairs: list[Pair]) -> pd.DataFrame:
    rows = []
    for method_group, baseline in pairs:
        found = tables.compare_groups(method_group, baseline)
        row: list[Any] = [
            escape_csv_formula(method_group.env_label),
            escape_csv_formula(method_group.label),
            escape_csv_formula(baseline.label),
        ]
        row += [len(method_group.runs), len(baseline.runs), found.length]
        rows.append([*row, *found.final, found.detectable, *found.curve, found.probability])
    return pd.DataFrame(rows, columns=DIFFERENCE_COLUMNS)


def escape_latex(text: str) -> str:
    """Escape special characters, and consecutive hyphens, which TeX would join into a dash."""
    printable_text = " ".join(
        "".join(character if character.isprintable() else " " for character in text).split()
    )
    return re.sub(
        "-(?=-)", "-{}", "".join(LATEX_ESCAPES.get(character, character) for character in printable_text)
    )


def format_latex_table(groups: list[RunGroup]) -> str:
    """Return the final scores, as a tabular of environments by methods that needs no package."""
    header, *rows = tables.build_benchmark_table(groups)
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline"]
    lines += [" & ".join(map(escape_latex, header)) + r" \\", r"\hline"]
    for env_label, *numbers in rows:
        cells = [cell.replace("-", "$-$").replace("±", r"$\pm$") for cell in numbers]
        lines.append(" & ".join([escape_latex(env_label), *cells]) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])
