"""The runs and scripts of earlier releases, in tests/fixtures."""

import shutil
from pathlib import Path

from project import FIXTURES
from run_files import load_checkpoint

FORMAT_2_SCRIPT = FIXTURES / "format-2" / "rud_td3" / "script.py"  # rud_td3_continuous.py at 69f1bb9
FORMAT_3_SCRIPT = FIXTURES / "format-3" / "rud_td3" / "script.py"  # and at 4552662


def copy_fixture_run(script, run_dir, version=1):
    """A run that the release of this format stopped at step 32 of 60. The fixtures are never regenerated."""
    shutil.copytree(FIXTURES / f"format-{version}" / script.ALGORITHM, run_dir)
    if version == 4:  # Its script.py is omitted from the repository, because the checkpoint has the same text.
        (run_dir / "script.py").write_text(load_checkpoint(run_dir)["source_code"])
    return run_dir


def write_reference_script(algorithm, directory):
    """Write the reference version of a script to `directory`, and return its path."""
    sections = [(FIXTURES / "reference" / f"{name}.txt").read_text() for name in (algorithm, "infrastructure")]
    path = Path(directory, f"{algorithm}_continuous.py")
    path.write_text("".join(sections))
    return path
