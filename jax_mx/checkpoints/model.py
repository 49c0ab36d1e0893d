"""Checkpoints whose tensors are described up front and read only on demand."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jax_mx.array import MXArray
from jax_mx.checkpoints.errors import problem


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array that `read` produces. Nothing keeps the result, so conversions stream."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    file: object
    """Where the array comes from, for error messages."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        shape: tuple[int, ...] | None = None,
        dtype: Any = None,
    ) -> Lazy:
        """Defer `function`, whose result has this shape and dtype unless others are given."""
        return Lazy(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else np.dtype(dtype),
            lambda: np.asarray(function(self.read())),
            self.file,
        )

    def view(self, dtype: Any) -> Lazy:
        """Reinterpret as another dtype of the same size."""
        return self.map(lambda x: x.view(dtype), dtype=dtype)

    def reshape(self, *shape: int) -> Lazy:
        return self.map(lambda x: x.reshape(shape), shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def file_region(path: Path, name: str, offset: int, shape: tuple[int, ...], dtype: Any) -> Lazy:
    """The array at `offset` of a file. It is copied, as mapped pages would stay resident."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if len(shape) > 32 or math.prod(size or 1 for size in shape) >= 2**56:
        raise problem(path, name, f"has the impossible shape {list(shape[:32])}.")

    def read() -> np.ndarray:
        # XLA's CPU client adopts a buffer aligned to 64 bytes, and copies any other.
        spare = np.empty(nbytes + 64, np.uint8)
        buffer = spare[-spare.ctypes.data % 64 :][:nbytes]
        with open(path, "rb") as file:
            file.seek(offset)
            if file.readinto(buffer.data) != nbytes:
                raise problem(path, name, "is cut short: the file is truncated.")
        return buffer.view(dtype).reshape(shape)

    return Lazy(shape, np.dtype(dtype), read, path)


# A tensor as the user sees it. The leaves of the MXArray are `Lazy`.
Tensor = Lazy | MXArray


@dataclasses.dataclass
class Stored:
    """Tensors as files hold them, with scales apart from their elements."""

    where: object
    tensors: dict[str, Lazy] = dataclasses.field(default_factory=dict)
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The container's own key-value pairs."""
    quantization: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The `quantization_config` of a Hugging Face model."""
    types: dict[str, str] = dataclasses.field(default_factory=dict)
    """The container's type for each tensor that holds the bytes of block records."""

    def add(self, name: str, tensor: Lazy) -> None:
        if name in self.tensors:
            raise problem(self.where, name, "is the stored name of two tensors.")
        self.tensors[name] = tensor


@dataclasses.dataclass
class Checkpoint:
    """Tensors under their dense names, and what else should survive a conversion."""

    tensors: dict[str, Tensor]
    rotation: dict[str, int] = dataclasses.field(default_factory=dict)
    """The size of the block Hadamard transform of each rotated tensor."""
    rotated_arrays: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The "size", "seed" and "length" of each MXArray that belongs inside a `RotatedArray`."""
    layout: str | None = None
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The model's config.json."""
    files: tuple[Path, ...] = ()
    """The files that hold the tensors."""
    transposed: list[str] = dataclasses.field(default_factory=list)
    """The weights whose input axis has been moved to the end, from where their model has it."""
    quantization: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The source's `quantization_config`. A written checkpoint gets a new one."""

    @property
    def packed(self) -> dict[str, MXArray]:
        return {name: x for name, x in self.tensors.items() if isinstance(x, MXArray)}

    @property
    def dense(self) -> dict[str, Lazy]:
        return {name: x for name, x in self.tensors.items() if isinstance(x, Lazy)}
