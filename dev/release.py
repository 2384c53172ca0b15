"""`make release`: record the scripts' hashes, so that the tools pool their runs with earlier releases'."""

import subprocess
import sys
import textwrap
from pathlib import Path

from dev.sync import ROOT, list_scripts
from rud_tools.runs import releases, scripts

REFERENCE_TESTS = "tests/algorithms/test_reference_run.py"


def render_release_table(paths: list[Path]) -> str:
    """Return the source of releases.py, with the hashes of the scripts at `paths` appended."""
    table = {name: list(hashes) for name, hashes in releases.RELEASE_HASHES.items()}
    for path in paths:
        source = scripts.read_source(path)
        hashes = table.setdefault(scripts.parse_script_name(path.name), [])
        current_hashes = [scripts.hash_algorithm(source), scripts.hash_text(source)[:12]]
        hashes += [current_hash for current_hash in current_hashes if current_hash not in hashes]

    header = Path(releases.__file__).read_text(encoding="utf-8").partition("# fmt: off")[0]
    lines = [header + "# fmt: off", "RELEASE_HASHES = {"]
    for name, hashes in table.items():
        entry = f"{name!r}: {hashes!r},".replace("'", '"')
        lines += textwrap.wrap(entry, 112, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join([*lines, "}\n"])


def main() -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", REFERENCE_TESTS]
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(f"error: {REFERENCE_TESTS} failed, so no hash was recorded.")
    Path(releases.__file__).write_text(render_release_table(list_scripts()), encoding="utf-8")


if __name__ == "__main__":
    main()
