"""JSON from configs, indexes and metadata, in which any value may stand at any level."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from jax_mx.checkpoints.errors import problem

MAX_BYTES = 100_000_000  # What the safetensors package allows a header.
_MAX_DEPTH = 64  # Deeper values may parse, and then overflow the stack when printed or written.


def lookup(config: Any, *keys: str) -> Any:
    """`config[key][key]...`, or None."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def entries(value: Any) -> list[Any]:
    """The members of a JSON array or object. Anything else has none."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def parse(where: object, text: str | bytes, key: str | None = None) -> dict[str, Any]:
    """The JSON object of a file, or of its metadata `key`."""
    holds = "holds" if key is None else f"its {key!r} metadata holds"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise problem(where, None, f"{holds} damaged JSON: {error}.") from error
    if not isinstance(value, dict):
        raise problem(where, None, f"{holds} a JSON {type(value).__name__} in place of an object.")
    level: list[Any] = [value]
    for _ in range(_MAX_DEPTH):
        level = [x for parent in level for x in entries(parent) if isinstance(x, dict | list)]
    if level:
        raise problem(where, None, f"{holds} JSON that is nested more than {_MAX_DEPTH} deep.")
    return value


def read(path: Path) -> dict[str, Any]:
    """The JSON object in a file. One that does not exist counts as empty."""
    if not path.exists() and not path.is_symlink():
        return {}
    if not path.is_file():
        raise problem(path, None, "is not a regular file.")
    if path.stat().st_size > MAX_BYTES:
        raise problem(path, None, f"is larger than the {MAX_BYTES:,} bytes that JSON may have.")
    return parse(path, path.read_bytes())
