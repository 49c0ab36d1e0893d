"""safetensors files, read and written one tensor at a time.

The `safetensors` package validates every file, in both directions. It cannot hand fp8 tensors to
NumPy, and its writer needs all tensors in memory at once, so the bytes are moved here.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_mx.checkpoints import documents
from jax_mx.checkpoints.errors import problem, require
from jax_mx.checkpoints.model import Stored, file_region

SUFFIX = ".safetensors"

_DTYPES: dict[str, np.dtype] = {
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The JSON header, and the offset at which the data begins."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > min(documents.MAX_BYTES, path.stat().st_size):
            raise ValueError("the header is longer than the file")
        return json.loads(file.read(size)), 8 + size


def _first_cut_tensor(path: Path) -> str | None:
    """The tensor at which a rejected file ends early, if its header can tell."""
    try:
        header, start = _header(path)
        ends = [(x["data_offsets"][1], name) for name, x in header.items() if name != _METADATA]
        return min(entry for entry in ends if start + entry[0] > path.stat().st_size)[1]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def read(path: Path) -> Stored:
    safetensors = require("safetensors")
    try:
        with safetensors.safe_open(path, framework="numpy"):
            header, start = _header(path)
    except safetensors.SafetensorError as error:
        if (name := _first_cut_tensor(path)) is not None:
            raise problem(path, name, "is cut short: the file is truncated.") from error
        cause = f"is truncated, damaged or not a safetensors file: {str(error)!r}."
        raise problem(path, None, cause) from error
    stored = Stored(path, metadata=header.pop(_METADATA, None) or {})
    for name, entry in header.items():
        if not isinstance(entry, dict):
            raise problem(path, name, "has a damaged header entry.")
        if (dtype := _DTYPES.get(str(entry["dtype"]))) is None:
            cause = f"has the dtype {entry['dtype']}, whose packing order is not defined."
            raise problem(path, name, cause)
        offset = start + entry["data_offsets"][0]
        stored.add(name, file_region(path, name, offset, tuple(entry["shape"]), dtype))
    return stored


def write(path: Path, stored: Stored, progress: Callable[[int], object]) -> None:
    require("safetensors")
    header: dict[str, Any] = {_METADATA: stored.metadata}
    end = 0
    # With the widest dtypes first, every tensor is aligned.
    for name, tensor in sorted(stored.tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if name == _METADATA:
            raise problem(stored.where, name, "is a name that safetensors reserves.")
        if tensor.dtype not in _CODES:
            cause = f"has the dtype {tensor.dtype}, which safetensors cannot hold. Widen it."
            raise problem(stored.where, name, cause)
        span = [end, end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        end = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        # In the given order, which keeps the leaves of one array together.
        for name, tensor in stored.tensors.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(tensor.read().ravel().view(np.uint8).data)
            progress(tensor.nbytes)
