"""The report command: from run directories to figures, tables and report.md."""

import collections
import html
import re
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import tyro

from rud_tools import ToolError
from rud_tools.report import aggregates, claims, data_files, labels, style, tables
from rud_tools.report.aggregate_figures import plot_aggregate_figures
from rud_tools.report.comparisons import build_comparisons, format_labels
from rud_tools.report.env_labels import FROM_TRAINING
from rud_tools.report.figures import plot_study_figures
from rud_tools.report.groups import RunGroup, group_runs
from rud_tools.report.output_files import REPORT_HEADER, replace_report_files
from rud_tools.report.paper_figures import plot_paper_figures
from rud_tools.report.plotting import FigureInfo, assign_colors
from rud_tools.runs.reader import find_runs

CLAIM_COLUMNS = ["Environment", "Statement", "Baseline", "Verdict", "Evidence", "Steps", "Seeds"]
SCORES = """\
A run's final score is the mean of its evaluations in the last tenth of the steps shown. Its mean over the
curve covers all of those steps, and so is higher for a run that learns sooner. Intervals are t intervals over
seeds. With one or two seeds there is no interval. A failed seed is in no score, so a group that has one looks
better than it is. The warnings of a seed that warned are at the top of this page.
"""
TRAINING = f"""\
An environment marked *({FROM_TRAINING})* was run with `--eval-episodes 0`. Its returns include exploration
noise and come from a policy that was still changing, so they are kept apart from evaluations.
"""
COMPARISONS = """\
The difference is the method's mean final score minus its baseline's, with Welch's interval. Both are taken at
the shorter of their lengths, by interpolation if a run has no evaluation in that last tenth. *Detectable* is
the smallest true difference that these seeds, with their spread, would find four times in five. The probability
of improvement is the share of pairs of runs that the method wins, ties as half; it needs two seeds a side.
"""
AGGREGATES = """\
These are the aggregates of Agarwal et al. (arXiv 2108.13264), over normalized final scores. On each
environment, all methods share one normalization: 1 is the best run of any of them, and 0 is a return of zero,
or the worst run if that is lower. The interquartile mean is over all runs, and the mean and the median are over
the environments' means. The probability of improvement is averaged over environments. Intervals are 95%
stratified percentile bootstrap intervals, which resample seeds within each environment. With fewer than about
ten seeds they are too narrow, and no verdict rests on them.
"""
BENCHMARK = "Each cell has the mean and the standard deviation of the final scores, and the number of seeds.\n"


def generate_report(
    runs_dirs: tyro.conf.Positional[list[Path]],
    out: Path,
    smooth: int = 1,
    baseline: str | None = None,
    pool_code: bool = False,
    only: tyro.conf.UseAppendAction[list[str]] = [],  # noqa: B006
    label: tyro.conf.UseAppendAction[list[str]] = [],  # noqa: B006
    plain: bool = False,
) -> None:
    """Turn directories of runs into figures, tables and report.md.

    Args:
        runs_dirs: directories that hold runs, at any depth
        out: the directory to write to
        smooth: the number of evaluations in the figures' moving mean; scores are never smoothed
        baseline: a group's label or its prefix; every other group of an environment is compared with it
        pool_code: pool runs that differ in their script's code, their environment's, or the simulator's version
        only: keep only the groups whose label holds this text; give it again to keep more
        label: OLD=NEW, where OLD is a group's label or its beginning; give it again for more
        plain: draw figures with no title or caption
    """
    if smooth < 1 or not runs_dirs:
        raise ToolError("name at least one directory of runs, and a --smooth of at least 1.")
    runs, messages = find_runs(runs_dirs)
    groups, group_messages = group_runs(runs, pool_code)
    messages += group_messages
    for message in messages:
        print(message, file=sys.stderr)
    if not groups:
        raise ToolError(
            f"there is no readable run (config.json and eval.csv) in {', '.join(map(str, runs_dirs))}."
        )

    groups = filter_and_rename_groups(groups, only, label)
    finished = [group for group in groups if group.finished]
    count = sum(len(group.runs) for group in finished)
    pairs = build_comparisons(finished, baseline)
    comparison_title = "Comparisons" if baseline is None else f"Against {escape_markdown(baseline)}"
    comparison_table = format_markdown_table(tables.build_comparison_table(pairs))
    sections = [
        f"{REPORT_HEADER} {count}. Groups: {len(finished)}.\n",
        f"Data: {', '.join(f'[{name}]({name})' for name in data_files.FILE_NAMES)}.\n",
        "".join(f"- {escape_markdown(message)}\n" for message in messages),
        f"## Final scores\n\n{SCORES}\n{format_markdown_table(tables.build_score_table(finished))}",
        TRAINING if any(group.from_training for group in groups) else "",
        f"## {comparison_title}\n\n{COMPARISONS}\n{comparison_table}",
    ]
    benchmark = aggregates.select_benchmark(finished)
    aggregate_table = aggregates.build_aggregate_table(benchmark, pairs)
    if benchmark.groups or benchmark.exclusions:
        sections.append(format_aggregate_section(finished, benchmark, aggregate_table))
    if claims.select_paper_groups(groups):
        sections.append(format_claims_section(finished, is_complete=not only))
    with tempfile.TemporaryDirectory() as name:
        staging_dir = Path(name)
        sections += map(
            format_figure_section, plot_figures(groups, benchmark, aggregate_table, staging_dir, smooth, plain)
        )
        data_files.write_data_files(groups, pairs, aggregate_table, staging_dir)
        text = "\n".join(filter(None, sections))
        (staging_dir / "report.md").write_text(text, encoding="utf-8", errors="backslashreplace")
        replace_report_files(staging_dir, out)
    print(f"Wrote {out / 'report.md'}. Finished runs: {count}.")


def filter_and_rename_groups(groups: list[RunGroup], only: list[str], renames: list[str]) -> list[RunGroup]:
    """Return the groups that --only selects, with the labels that --label gives them."""
    for text in only:
        if not any(text in group.label for group in groups):
            raise ToolError(f"--only '{text}' is in none of the labels: {format_labels(groups)}.")
    groups = [group for group in groups if not only or any(text in group.label for text in only)]
    new: dict[str, str] = {}
    for text in renames:  # A label may hold = itself, so each is tried.
        splits = [(text[: match.start()], text[match.end() :].strip()) for match in re.finditer("=", text)]
        splits = [
            pair
            for pair in splits
            if pair[1] and any(labels.has_label_prefix(g.label, pair[0]) for g in groups)
        ]
        if not splits:
            raise ToolError(
                f"--label '{text}' must be OLD=NEW, where OLD begins one of: {format_labels(groups)}."
            )
        new.update(splits[-1:])
    distinct = len({(group.env_label, group.label) for group in groups})
    for group in groups:
        group.renames = new
    if len({(group.env_label, group.label) for group in groups}) < distinct:
        raise ToolError(f"--label gives two groups of an environment the same label: {format_labels(groups)}.")
    return groups


@style.apply_style
def plot_figures(
    groups: list[RunGroup],
    benchmark: aggregates.Benchmark,
    aggregate_table: pd.DataFrame,
    out: Path,
    smooth: int,
    plain: bool,
) -> list[FigureInfo]:
    colors = assign_colors(groups)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught_warnings:
        figure_infos = plot_study_figures(groups, out, smooth, colors, plain)
        figure_infos += plot_aggregate_figures(benchmark, aggregate_table, out, colors, plain)
        figure_infos += plot_paper_figures(groups, out, smooth, colors, plain)
    print_figure_warnings([str(warning.message) for warning in caught_warnings or []])
    return figure_infos


def print_figure_warnings(messages: list[str]) -> None:
    """Print Matplotlib's warnings, with one line for all the glyphs that its font lacks."""
    missing_glyphs: dict[str, None] = {}
    for message in dict.fromkeys(messages):
        if match := re.match(r"Glyph (\d+) .* missing", message):
            missing_glyphs[chr(int(match[1]))] = None
        else:
            print(f"warning: {message}", file=sys.stderr)
    if missing_glyphs:
        print(
            f"warning: the figures show boxes for {''.join(missing_glyphs)!r}, which their font lacks. "
            "Set font.family in a matplotlibrc file to a font that has these glyphs.",
            file=sys.stderr,
        )


def format_aggregate_section(
    groups: list[RunGroup], benchmark: aggregates.Benchmark, table: pd.DataFrame
) -> str:
    header, *rows = tables.build_benchmark_table(groups)
    parts = ["## Across environments\n", BENCHMARK, format_markdown_lines([header, *rows])]
    if benchmark.groups:
        parts += [AGGREGATES, f"Aggregated: {escape_markdown(benchmark.describe_envs())}.\n"]
        parts.append(format_markdown_table(tables.format_aggregate_rows(table)))
    else:
        parts.append(
            "Aggregates need two environments that all methods have finished. Select methods with `--only`.\n"
        )
    if benchmark.exclusions:
        parts.append(f"Left out of the aggregates: {escape_markdown('; '.join(benchmark.exclusions))}.\n")
    return "\n".join(parts)


def format_claims_section(groups: list[RunGroup], is_complete: bool) -> str:
    evaluated_claims = []
    not_run = collections.defaultdict(list)
    for claim in claims.evaluate_claims(groups):
        if claim.verdict == "not run":
            statement = f"{claim.statement} ({claim.baseline})" if claim.baseline else claim.statement
            not_run[statement].append(claim.env_label)
        else:
            cells = [claim.env_label, claim.statement, claim.baseline, claim.verdict, claim.evidence]
            cells += [claim.frames, claim.seeds]
            evaluated_claims.append(dict(zip(CLAIM_COLUMNS, cells, strict=True)))
    rest = "; ".join(f"{statement} on {', '.join(env_labels)}" for statement, env_labels in not_run.items())
    ending = f"\nThese were not run: {escape_markdown(rest)}.\n" if rest and is_complete else ""
    return f"## The paper's claims\n\n{claims.RULES}\n{format_markdown_table(evaluated_claims)}{ending}"


def escape_markdown(text: str) -> str:
    """Escape the characters that Markdown would interpret. An underscore within a word needs no escape."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<!\w)_+|_+(?!\w)", lambda match: "\\" + "\\".join(match[0]), text)
    return html.escape(" ".join(escaped.split()), quote=False)


def format_markdown_table(rows: tables.Rows) -> str:
    if not rows:
        return "These runs allow none.\n"
    return format_markdown_lines([list(rows[0]), *(list(row.values()) for row in rows)])


def format_markdown_lines(rows: list[list[str]]) -> str:
    """Format a table whose first row is its header."""
    header, *body = [[escape_markdown(cell) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def format_figure_section(figure_info: FigureInfo) -> str:
    title = escape_markdown(figure_info.title)
    picture = (
        f"![{title}]({figure_info.name}.png)" if figure_info.drawn else "Not drawn: these runs do not allow it."
    )
    missing = f"\nMissing: {escape_markdown('; '.join(figure_info.missing))}.\n" if figure_info.missing else ""
    return f"## {title}\n\n{picture}\n{missing}"
