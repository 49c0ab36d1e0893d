"""How checkpoint code fails."""

from __future__ import annotations

import importlib
from typing import Any

_MAX_QUOTED = 1000  # A damaged name or value can be as long as its file.


class CheckpointError(ValueError):
    """A checkpoint is damaged, ambiguous or unsupported, or a layout cannot hold a tensor.

    The message names the file, the tensor if one is at fault, and the cause.
    """


def _clipped(text: str) -> str:
    half = _MAX_QUOTED // 2
    return text if len(text) <= _MAX_QUOTED else f"{text[:half]} ... {text[-half:]}"


def problem(where: object, name: str | None, cause: str) -> CheckpointError:
    """An error that names the file and the tensor. `repr` keeps control characters inert."""
    subject = "" if name is None else f"{_clipped(repr(name))} "
    return CheckpointError(f"{_clipped(str(where))}: {subject}{_clipped(cause)}")


def unsupported(where: object, name: str | None, scheme: str) -> CheckpointError:
    """For a sound file of a kind that is not read."""
    return problem(
        where,
        name,
        f"is quantized with {scheme}, which jax-mx does not support. Start from the unquantized "
        "model, or pass layout='dense' to get the tensors as they are stored.",
    )


def require(package: str) -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"This needs the package {package}. Install jax-mx with its `checkpoints` extra."
        ) from error
