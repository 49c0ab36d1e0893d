"""The `gguf` package's reader, with the bounds that it lacks.

Unchecked, it trusts every count and offset, and builds an array object for each entry of a list, so
one damaged length costs minutes and gigabytes. The bounds go into its private methods, so
pyproject.toml allows only the versions that the tests have run on.
"""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_mx.checkpoints.errors import problem, require

_MAX_ENTRIES = 2**21  # In one metadata array. The largest vocabularies are well below.
_MAX_NAME_BYTES = 2**16
_MAX_AXES = 32
_LENGTH = struct.Struct("<Q")


class _BigEndian(Exception):
    pass


def _string_spans(data: memoryview, offset: int, count: int) -> Iterator[tuple[int, int]]:
    """Where each of `count` strings lies, of which the first has its length at `offset`."""
    for _ in range(count):
        start = offset + _LENGTH.size
        if start > len(data) or (offset := start + _LENGTH.unpack_from(data, offset)[0]) > len(
            data
        ):
            raise EOFError
        yield start, offset


@functools.cache
def _reader_class() -> Any:
    gguf = require("gguf")
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        tensors: list[Any]
        tensor: str | None = None  # The one being located.

        def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            if self.byte_order != "I":
                raise _BigEndian
            if int(offset) + np.dtype(dtype).itemsize * int(count) > self.data.size:
                raise EOFError
            return super()._get(offset, dtype, count, override_order)

        def _bounded(self, offset: int, dtype: Any, limit: int, claim: str) -> int:
            if (count := int(self._get(offset, dtype)[0])) > limit:
                raise ValueError(claim.format(count))
            return count

        def _name_bytes(self, offset: int) -> int:
            return self._bounded(offset, np.uint64, _MAX_NAME_BYTES, "a name claims {} bytes")

        def _build_fields(self, offset: int, count: int) -> int:
            for _ in range(count):
                self._name_bytes(offset)
                offset = super()._build_fields(offset, 1)
            return offset

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            """An array's entries are one part, which `contents` splits."""
            if kind != kinds.ARRAY:
                return super()._get_field_parts(offset, kind)
            entry, start = kinds(self._get(offset, np.uint32)[0]), offset + 12
            count = self._bounded(offset + 4, np.uint64, _MAX_ENTRIES, "an array claims {} entries")
            if entry == kinds.ARRAY:
                raise ValueError("a metadata array is nested")
            if entry == kinds.STRING:
                spans = _string_spans(self.data.data, start, count)
                end = max((stop for _, stop in spans), default=start)
                values = self._get(start, np.uint8, end - start)
            else:
                values = self._get(start, self.gguf_scalar_to_np[entry], count)
            parts = [self._get(offset, np.uint32), self._get(offset + 4, np.uint64), values]
            return 12 + values.nbytes, parts, [2], [kinds.ARRAY, entry]

        def _build_tensor_info(self, offset: int, count: int) -> tuple[int, list[Any]]:
            fields = {}
            for _ in range(count):
                axes = offset + _LENGTH.size + self._name_bytes(offset)
                self._bounded(axes, np.uint32, _MAX_AXES, "a tensor claims {} axes")
                offset, (field,) = super()._build_tensor_info(offset, 1)
                if field.name in fields:  # This also ends a count that runs on into zeros.
                    raise ValueError(f"two tensors are named {field.name!r}")
                fields[field.name] = field
            return offset, list(fields.values())

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            tensors: list[Any] = []
            for field in fields:
                self.tensor = field.name
                super()._build_tensors(start, [field])
                tensors += self.tensors
            self.tensors = tensors

    return Reader


def _check_extents(path: Path, reader: Any) -> None:
    """Tensors fill the file, but for padding. So a wrong offset, shape, type or count shows."""
    end, alignment = int(reader.data_offset), int(reader.alignment)
    for tensor in sorted(reader.tensors, key=lambda x: (x.data_offset, x.n_bytes)):
        if tensor.data_offset != end:
            cause = f"starts at byte {tensor.data_offset}, but what precedes it ends at {end}."
            raise problem(path, tensor.name, cause + " The header is damaged.")
        end += tensor.n_bytes + -tensor.n_bytes % alignment
    if (spare := reader.data.size - end) > 0:
        raise problem(path, None, f"has {spare} bytes after its last tensor. It is damaged.")


def read(path: Path) -> Any:
    """A `GGUFReader` whose tensors lie apart, inside the file. Read its fields by `contents`."""
    reader = object.__new__(_reader_class())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)  # An offset that overflows.
            reader.__init__(path)
    except _BigEndian:
        raise problem(path, None, "is big-endian. Convert it with gguf-convert-endian.") from None
    except EOFError as error:
        raise problem(path, reader.tensor, "is cut short: the file is truncated.") from error
    except (ValueError, LookupError, OverflowError, RuntimeWarning) as error:
        cause = f"is truncated, damaged or of an unknown GGUF version: {str(error)!r}."
        raise problem(path, reader.tensor, cause) from error
    _check_extents(path, reader)
    return reader


def contents(field: Any) -> Any:
    """A metadata value. Strings stay bytes, since they need not be UTF-8."""
    kinds, values = require("gguf").GGUFValueType, field.parts[-1]
    if field.types == [kinds.STRING]:
        return bytes(values)
    if field.types == [kinds.ARRAY, kinds.STRING]:
        spans = _string_spans(values.data, 0, int(field.parts[-2][0]))
        return [bytes(values.data[start:stop]) for start, stop in spans]
    return field.contents()
