"""Verified loading and atomic writing, with the scripts' own functions."""

from pathlib import Path
from typing import Any

from rud_tools import ToolError
from rud_tools.runs import scripts


def load_tensors(path: Path) -> Any:
    """Load `path` if its checksums match, and never as pickled code."""
    if not path.is_file():
        raise ToolError(f"{path} does not exist.")
    try:
        return scripts.import_main_script().load_state(path)
    except scripts.import_main_script().RunError as error:
        raise ToolError(
            f"{path} is damaged, or holds something other than tensors: {error.__cause__}"
        ) from error


def write_atomic(path: Path, contents: str | bytes | dict[str, Any]) -> None:
    """Write text, bytes or tensors. An interrupt or a full disk leaves the previous file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with scripts.reraise_as_tool_error():
        if isinstance(contents, dict):
            scripts.import_main_script().save_state(path, contents)
        else:
            scripts.import_main_script().write_text(path, contents)
