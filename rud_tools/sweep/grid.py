"""GRID: the values to try for each flag, and their combinations."""

import hashlib
import itertools
import re

from rud_tools import ToolError

GridPoint = dict[str, str]  # a value, as it was typed, for each flag
EXAMPLE = "For example: GRID='learning-rate=1e-4,1e-3 tau=0.005,0.02'."
SYNTAX_HINT = "Commas separate runs, and spaces the numbers of one run: GRID='hidden-sizes=64 64,256 256'."


def split_top_level(text: str, separator: str) -> list[str]:
    """Split `text` at the pattern `separator`, except within brackets or double quotes, as in JSON."""
    parts = []
    start = 0
    depth = 0
    for match in re.finditer(rf'"(?:\\.|[^"\\])*"|[\[\]{{}}]|(?P<separator>{separator})', text):
        if match["separator"] and not depth:
            parts.append(text[start : match.start()])
            start = match.end()
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
    return [part.strip() for part in [*parts, text[start:]]]


def expand_grid(text: str) -> list[GridPoint]:
    """Return every combination of the values. An empty grid has one empty combination."""
    values: dict[str, list[str]] = {}
    for entry in filter(None, split_top_level(text, r"\s+(?=[\w-]+=)")):
        name, _, values_text = entry.partition("=")
        name = name.removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"\w[\w-]*", name) or not all(split_top_level(values_text, ",")):
            raise ToolError(f"GRID needs a flag's name, =, and its values, but has '{entry}'. {EXAMPLE}")
        if name in values:
            raise ToolError(f"GRID names {name} twice.")
        values[name] = split_top_level(values_text, ",")
        if len(set(values[name])) < len(values[name]):
            raise ToolError(f"GRID repeats a value in '{entry}'. {SYNTAX_HINT}")
    return [dict(zip(values, selected, strict=True)) for selected in itertools.product(*values.values())]


def format_name_suffix(grid_point: GridPoint) -> str:
    """Format a grid point for a directory name. If that alters it, a hash keeps different points apart."""
    typed = "".join(f"__{name}={grid_point[name]}" for name in sorted(grid_point))
    plain = re.sub(r"[^\w.=+-]", "-", typed, flags=re.ASCII)[:120]
    return (
        typed if plain == typed else f"{plain}-{hashlib.sha256(typed.encode(errors='replace')).hexdigest()[:8]}"
    )
