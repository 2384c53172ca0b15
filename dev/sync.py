"""`make sync`: copy the infrastructure section of rud_td3_continuous.py to the other or the named scripts."""

import sys
import tomllib
from pathlib import Path

from rud_tools.runs.scripts import SECTION_MARKER

ROOT = Path(__file__).parents[1]


def list_scripts() -> list[Path]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    return [ROOT / f"{module}.py" for module in project["tool"]["setuptools"]["py-modules"]]


def render_synced_source(path: Path) -> str:
    """Return the algorithm section of `path`, followed by the current infrastructure section."""
    algorithm_section, marker, _ = path.read_text(encoding="utf-8").partition(SECTION_MARKER)
    if not marker:
        sys.exit(f"error: {path} has no line that begins with '{SECTION_MARKER.strip()}'.")
    main_source = (ROOT / "rud_td3_continuous.py").read_text(encoding="utf-8")
    return algorithm_section + marker + main_source.partition(SECTION_MARKER)[2]


if __name__ == "__main__":
    for script_path in [*map(Path, sys.argv[1:])] or list_scripts():
        script_path.write_text(render_synced_source(script_path), encoding="utf-8")
