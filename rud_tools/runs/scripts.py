"""Reading, hashing and loading the files of training scripts."""

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import json
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rud_tools import ToolError

SCRIPTS_DIR = Path(__file__).parents[2]  # the checkout, or wherever pip put the scripts
SECTION_MARKER = "\n# The algorithm ends here"


def get_script_path(name: str) -> Path:
    return SCRIPTS_DIR / f"{name}_continuous.py"


def parse_script_name(file_name: str) -> str:
    return Path(file_name).name.removesuffix(".py").removesuffix("_continuous")


def read_source(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
        hash_algorithm(source)
    except (OSError, SyntaxError, ValueError) as error:
        raise ToolError(f"{path} cannot be read as a Python script: {error}.") from error
    return source


def hash_text(source: str) -> str:
    """Return the SHA-256 of `source`, as a script records it in script_hash."""
    return hashlib.sha256(source.encode()).hexdigest()


def parse_algorithm_section(source: str) -> ast.Module:
    return ast.parse(source.partition(SECTION_MARKER)[0])


@functools.cache
def hash_algorithm(source: str, with_flags: bool = True) -> str:
    """Hash the algorithm section without comments, docstrings and formatting, equally in every Python version.

    Format 2 recorded the fingerprint without the fields of Args.
    """

    def counts(part: Any, node: ast.AST) -> bool:
        if isinstance(node, ast.JoinedStr):
            return getattr(part, "value", None) != ""  # Some Pythons pad f-strings with empty text.
        if isinstance(part, ast.AnnAssign) and vars(node).get("name") == "Args":
            return with_flags
        return not (isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant))

    def plain(node: Any) -> Any:
        if not isinstance(node, ast.AST):
            return node
        fields = {
            name: [plain(part) for part in value if counts(part, node)] if type(value) is list else plain(value)
            for name, value in ast.iter_fields(node)
        }
        return type(node).__name__, sorted(item for item in fields.items() if item[1] not in (None, []))

    return hash_text(ascii(plain(parse_algorithm_section(source))))[:12]


def extract_constants(statements: list[ast.stmt]) -> dict[str, Any]:
    """Return the names that `statements` bind to literals, with their values."""
    found = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with contextlib.suppress(ValueError):
                found[ast.unparse(target)] = ast.literal_eval(node.value)
    return found


def extract_default_args(path: Path) -> dict[str, Any]:
    """Return a script's defaults as config.json holds them, without executing it, which takes seconds."""
    (args,) = [
        node
        for node in parse_algorithm_section(read_source(path)).body
        if isinstance(node, ast.ClassDef) and node.name == "Args"
    ]
    return to_json_value(extract_constants(args.body))


def to_json_value(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Convert flags as a script does when it records them."""
    return json.loads(
        json.dumps(hyperparameters, default=lambda x: None if x is dataclasses.MISSING else str(x))
    )


def load_module(path: Path, name: str = "") -> ModuleType:
    name = name or f"_rud_script_{hash_algorithm(read_source(path))}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or spec.loader is None:
        raise ToolError(f"{path} must be a .py file.")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)  # dataclasses look for it there
    spec.loader.exec_module(script)
    for needed in ("ALGORITHM", "Args", "RunError", "make_env", "Agent"):
        if not hasattr(script, needed):
            raise ToolError(f"{path} is no training script: it has no {needed}.")
    return script


@contextlib.contextmanager
def temporary_import(path: Path) -> Iterator[ModuleType]:
    """Load a script under its own module name, so that the parallel script's workers can import it too."""
    earlier = sys.modules.pop(path.stem, None)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield load_module(path, path.stem)
    finally:
        sys.path.remove(str(path.resolve().parent))
        sys.modules.pop(path.stem, None)
        sys.modules.update({path.stem: earlier} if earlier else {})


@contextlib.contextmanager
def reraise_as_tool_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "RunError":  # Each script has a class of its own.
            raise ToolError(error) from error
        raise


def import_main_script() -> Any:
    """Import the current main script for its infrastructure. It is late because MuJoCo reads MUJOCO_GL then."""
    return importlib.import_module("rud_td3_continuous")


def get_mutable_args(script: ModuleType) -> set[str]:
    """Return the flags that may change on resume. Up to format 4, a script named them MAY_CHANGE."""
    return vars(script).get("RESUME_MUTABLE_ARGS") or script.MAY_CHANGE


def rebuild_args(script: ModuleType, saved: dict[str, Any]) -> Any:
    """Create Args from recorded flags, in which tuples are lists, and paths and Enum members are strings."""

    def convert_value(value: Any, hint: Any) -> Any:
        for kind in (hint, *typing.get_args(hint)):
            if isinstance(value, list) and tuple in (kind, typing.get_origin(kind)):
                return tuple(value)
            if kind is Path and isinstance(value, str):
                return Path(value)
            if isinstance(kind, enum.EnumType):
                members: list[Any] = list(kind)
                return next((member for member in members if str(member) == str(value)), value)
        return value

    hints = typing.get_type_hints(script.Args)
    return script.Args(**{name: convert_value(saved[name], hints[name]) for name in saved if name in hints})


def read_args(script: ModuleType, run_dir: Path) -> Any:
    """Return a run's Args as they were given. read_config would sort the keys of env_kwargs."""
    return rebuild_args(script, json.loads((run_dir / "config.json").read_bytes())["args"])
