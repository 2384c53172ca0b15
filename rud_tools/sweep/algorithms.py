"""For benchmark.sh: print NAME:ALGORITHM for each script name in a list."""

import re
import sys

from rud_tools import ToolError
from rud_tools.runs import scripts


def resolve_algorithm(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name) or not scripts.get_script_path(name).is_file():
        raise ToolError(f"there is no {name}_continuous.py.")
    constants = scripts.extract_constants(
        scripts.parse_algorithm_section(scripts.read_source(scripts.get_script_path(name))).body
    )
    return f"{name}:" + re.sub(r"\W", "_", str(constants.get("ALGORITHM", name)))


if __name__ == "__main__":
    try:
        print(*map(resolve_algorithm, sys.argv[1].replace(",", " ").split()))
    except ToolError as error:
        sys.exit(f"error: {error}")
