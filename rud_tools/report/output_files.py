"""Replacing an earlier report, without touching any file that a report did not write."""

import json
import re
import shutil
from pathlib import Path

from rud_tools import ToolError

MANIFEST_NAME = ".report-manifest.json"
REPORT_HEADER = "# Report\n\nFinished runs:"


def read_manifest(output_dir: Path) -> set[str]:
    """Return the names of the files that the report in `output_dir` wrote."""
    path = output_dir / MANIFEST_NAME
    if not path.exists():
        return infer_manifest(output_dir / "report.md")
    try:
        return {Path(name).name for name in json.loads(path.read_bytes())}
    except (ValueError, TypeError) as error:
        raise ToolError(f"cannot read {path}: {error}. Choose another --out.") from error


def infer_manifest(report_path: Path) -> set[str]:
    """A report from before format 5 has no manifest. Its files have known names, and sections in report.md."""
    text = report_path.read_text(encoding="utf-8-sig", errors="replace") if report_path.is_file() else ""
    if not text.startswith(REPORT_HEADER):
        return set()
    figure_names = r"curves|success|figure[1-5](?:_clip_bias|_close_up)?|(?:setting|curve_mean)_\w+"
    sections = re.findall(rf"(?m)^## (.*)\n\n!\[\1\]\(({figure_names})\.png\)$", text)
    data_files = re.findall(r"\[((?:runs|curves|differences)\.csv|table\.tex)\]\(\1\)", text)
    figure_files = [f"{name}.{suffix}" for _, name in sections for suffix in ("png", "pdf")]
    return {"report.md", "summary.csv", *data_files, *figure_files}


def replace_report_files(staging_dir: Path, output_dir: Path) -> None:
    """Copy the new report to `output_dir`, and delete the earlier report's other files."""
    old_names = read_manifest(output_dir)
    new_names = {path.name for path in staging_dir.iterdir()}
    foreign_names = sorted(name for name in new_names - old_names if (output_dir / name).exists())
    if foreign_names:
        raise ToolError(
            f"{output_dir} holds {', '.join(foreign_names)}, which no report wrote. Choose another --out."
        )

    output_dir.mkdir(parents=True, exist_ok=True)
    for name in old_names - new_names:
        (output_dir / name).unlink(missing_ok=True)
    (output_dir / MANIFEST_NAME).write_text(json.dumps(sorted(new_names)) + "\n")
    for name in new_names:
        shutil.copyfile(staging_dir / name, output_dir / name)
