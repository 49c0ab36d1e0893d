"""GGUF files, through the `gguf` package."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_mx.checkpoints.containers import gguf_header
from jax_mx.checkpoints.errors import problem, require
from jax_mx.checkpoints.model import Stored, file_region

SUFFIX = ".gguf"

_DTYPES: dict[str, np.dtype] = {
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_TYPES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_NAME, _MAX_AXES = 63, 4  # The limits of ggml.
_ARCHITECTURE = "general.architecture"
# Keys that describe one file, and would be wrong in another.
_FILE_KEYS = ("GGUF.", "split.", "general.alignment", "general.file_type")


def read(path: Path) -> Stored:
    """Metadata values are the package's `ReaderField`s."""
    reader = gguf_header.read(path)
    if (split := reader.get_field("split.count")) and len(split.parts) == 4:  # A scalar.
        count = split.contents()
        if count > 1 and f"-of-{count:05}" not in path.name:
            raise problem(path, None, f"is one of {count} shards, but its name does not say so.")
    fields = {key: x for key, x in reader.fields.items() if not key.startswith(_FILE_KEYS)}
    stored = Stored(path, metadata=fields)
    for tensor in reader.tensors:
        name, kind = tensor.name, tensor.tensor_type.name
        if kind in _DTYPES:
            shape, dtype = tuple(tensor.shape.tolist()[::-1]), _DTYPES[kind]
        else:
            shape, dtype = tensor.data.shape, np.dtype(np.uint8)
            stored.types[name] = kind
        stored.add(name, file_region(path, name, tensor.data_offset, shape, dtype))
    return stored


def text(field: Any) -> bytes:
    """The bytes of a metadata string. A value of another type has none."""
    is_string = field.types == [require("gguf").GGUFValueType.STRING]
    return bytes(field.parts[-1]) if is_string else b""


def _declare(writer: Any, stored: Stored, name: str) -> None:
    tensor = stored.tensors[name]
    kind = stored.types.get(name) or _TYPES.get(tensor.dtype)
    if kind is None:
        cause = f"has the dtype {tensor.dtype}, which GGUF cannot hold. Widen it."
        raise problem(stored.where, name, cause)
    if len(name.encode()) > _MAX_NAME or len(tensor.shape) > _MAX_AXES:
        cause = f"exceeds GGUF's limits of {_MAX_NAME} bytes per name and {_MAX_AXES} axes."
        raise problem(stored.where, name, cause)
    raw_dtype = require("gguf").GGMLQuantizationType[kind]
    writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, raw_dtype)


def _copy_metadata(writer: Any, stored: Stored) -> None:
    for key, field in stored.metadata.items():
        if isinstance(field, str):
            writer.add_string(key, field)
        elif key != _ARCHITECTURE and (value := gguf_header.contents(field)) != []:
            writer.add_key_value(key, value, *field.types)  # It cannot write an empty array.


def write(path: Path, stored: Stored, progress: Callable[[int], object]) -> None:
    gguf = require("gguf")
    architecture = text(stored.metadata[_ARCHITECTURE]) if _ARCHITECTURE in stored.metadata else b""
    writer = gguf.GGUFWriter(path, architecture.decode(errors="replace") or "unknown")
    _copy_metadata(writer, stored)
    for name in stored.tensors:
        _declare(writer, stored, name)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in stored.tensors.values():
            writer.write_tensor_data(tensor.read().ravel().view(np.uint8))
            progress(tensor.nbytes)
