"""Formatting the labels of environments and groups."""

import hashlib
import json
from typing import Any

MAX_VALUE_LENGTH = 32  # characters of a value
MISSING = "(no such setting)"


def shorten_value(value: Any) -> str:
    """Truncate a long value, and append part of its hash so that different values stay different."""
    text = value if isinstance(value, str) else str(value)
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{text[: MAX_VALUE_LENGTH - 12]}... #{digest[:6]}"


def format_args(hyperparameters: dict[str, Any]) -> str:
    return ", ".join(
        f"{shorten_value(name)} = {shorten_value(value)}" for name, value in hyperparameters.items()
    )


def canonicalize_value(value: Any) -> str:
    """Return a string that is the same for equal values, such as 1 and 1.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(canonicalize_value, value))}]"
    if isinstance(value, dict):
        return canonicalize_value(sorted([key, canonicalize_value(part)] for key, part in value.items()))
    return json.dumps(value)


def find_varying_keys(hyperparameters: list[dict[str, Any]]) -> list[str]:
    """Return the keys whose values differ between the dicts. A missing key counts as a value."""
    names = sorted({name for own in hyperparameters for name in own})
    return [
        name
        for name in names
        if len({canonicalize_value(own.get(name, MISSING)) for own in hyperparameters}) > 1
    ]


def has_label_prefix(label: str, beginning: str) -> bool:
    """Compare whole comma-separated parts, ignoring case and spaces, and treating _ as -."""
    actual, expected = ("".join(text.lower().replace("_", "-").split()) + "," for text in (label, beginning))
    return actual.startswith(expected)


def rename_label(label: str, renames: dict[str, str]) -> str:
    """Replace the longest prefix of `label` that is a key of `renames`."""
    old = max(
        (old for old in renames if has_label_prefix(label, old)), key=lambda old: old.count(","), default=None
    )
    return label if old is None else ",".join([renames[old], *label.split(",")[old.count(",") + 1 :]])
