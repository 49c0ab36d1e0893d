"""GGUF files, through the `gguf` package."""

from __future__ import annotations

import contextlib
import functools
import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_mx.checkpoints.containers import gguf_header
from jax_mx.checkpoints.errors import problem, require
from jax_mx.checkpoints.model import Entry, Stored, file_region

SUFFIX = ".gguf"
UNKNOWN = "unknown"  # The architecture of a file that only holds tensors.

_DTYPES: dict[str, np.dtype] = {
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_TYPES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_NAME, _MAX_AXES = 63, 4  # The limits of ggml.
_ARCHITECTURE = "general.architecture"
# Keys that describe one file, and would be wrong in another.
_FILE_KEYS = ("GGUF.", "split.", "general.alignment")
_OURS = ("jax_mx.transposed", "jax_mx.settings")


def read(path: Path) -> Stored:
    reader = gguf_header.read(path)
    if (split := reader.get_field("split.count")) and len(split.parts) == 4:  # A scalar.
        count = split.contents()
        if count > 1 and f"-of-{count:05}" not in path.name:
            raise problem(path, None, f"is one of {count} shards, but its name does not say so.")
    stored = Stored(path)
    for key, field in reader.fields.items():
        entry = Entry(tuple(map(int, field.types)), functools.partial(gguf_header.contents, field))
        if key in _OURS:
            stored.metadata[key] = _text(entry)
        elif not key.startswith(_FILE_KEYS):
            stored.gguf[key] = entry
    for tensor in reader.tensors:
        name, kind = tensor.name, tensor.tensor_type.name
        if kind in _DTYPES:
            shape, dtype = tuple(tensor.shape.tolist()[::-1]), _DTYPES[kind]
        else:
            shape, dtype = tensor.data.shape, np.dtype(np.uint8)
            stored.types[name] = kind
        stored.add(name, file_region(path, name, tensor.data_offset, shape, dtype))
    return stored


def _text(entry: Entry | None) -> str:
    """A value of another type than a string has none."""
    value = entry and entry.read()
    return value.decode(errors="replace") if isinstance(value, bytes) else ""


def architecture(entries: Mapping[str, Entry]) -> str:
    return _text(entries.get(_ARCHITECTURE)) or UNKNOWN


def entries_of(fill: Callable[[Any], object], architecture: str) -> dict[str, Entry]:
    """The metadata that `fill` adds to a `GGUFWriter`."""
    gguf = require("gguf")
    fill(writer := gguf.GGUFWriter(None, architecture))

    def entry(x: Any) -> Entry:
        is_array = x.type == gguf.GGUFValueType.ARRAY
        items = [x.sub_type or gguf.GGUFValueType.get_type(x.value[0])] if is_array else []
        return Entry(
            (x.type, *items), lambda: x.value.encode() if type(x.value) is str else x.value
        )

    return {key: entry(x) for key, x in writer.kv_data[0].items()}


def as_json(entries: Mapping[str, Entry]) -> str:
    """For a safetensors header. Latin-1 gives each byte of a string a character."""
    values = {key: [x.types, x.read()] for key, x in entries.items()}
    return json.dumps(values, default=lambda text: text.decode("latin-1"), separators=(",", ":"))


def from_json(values: Mapping[str, Any]) -> dict[str, Entry]:
    def decoded(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(decoded, x))
        return x.encode("latin-1") if isinstance(x, str) else x

    def entry(types: Any, x: Any) -> Entry:
        value = decoded(x)
        return Entry(tuple(types), lambda: value)

    return {key: entry(*pair) for key, pair in values.items()}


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


def _write_metadata(writer: Any, stored: Stored) -> None:
    for key, entry in stored.gguf.items():
        if key != _ARCHITECTURE and (value := entry.read()) != []:  # It cannot write an empty one.
            writer.add_key_value(key, value, *map(require("gguf").GGUFValueType, entry.types))
    for key in filter(stored.metadata.__contains__, _OURS):
        writer.add_string(key, stored.metadata[key])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()


def write(path: Path, stored: Stored, progress: Callable[[int], object]) -> None:
    writer = require("gguf").GGUFWriter(path, architecture(stored.gguf))
    for name in stored.tensors:
        _declare(writer, stored, name)
    with contextlib.closing(writer):
        try:
            _write_metadata(writer, stored)
        except (struct.error, ValueError, TypeError, OverflowError) as error:
            cause = f"cannot hold the source's GGUF metadata, which is damaged: {str(error)!r}."
            raise problem(stored.where, None, cause) from error
        writer.write_ti_data_to_file()
        for tensor in stored.tensors.values():
            writer.write_tensor_data(tensor.read().ravel().view(np.uint8))
            progress(tensor.nbytes)
