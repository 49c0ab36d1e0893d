"""How a block-scaled array is handed to a primitive: a static `Packing` and flat leaves."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jax_mx.formats import Format

T = TypeVar("T")


class Leaves(NamedTuple):
    """The arrays (or their types, or tangents) of one operand. Each has the block axis last."""

    data: Any  # uint8[*rows, blocks * block_bytes]
    scales: Any  # uint8 or f32 [*rows, blocks]
    tensor_scale: Any  # f32[*rows], or None
    carrier: Any  # wide[*rows, length], or None. Only its tangent is ever read.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The static description of a packed operand."""

    format: Format
    length: int
    straight_through: bool = False

    @property
    def count(self) -> int:
        """The number of leaves that are present."""
        return 2 + self.format.has_tensor_scale + self.straight_through

    def without_carrier(self, flat: Sequence[T]) -> Sequence[T]:
        """The leaves that hold the values."""
        return flat[: self.count - self.straight_through]

    def leaves(self, flat: Sequence[Any]) -> Leaves:
        tensor_scale = flat[2] if self.format.has_tensor_scale else None
        return Leaves(flat[0], flat[1], tensor_scale, flat[-1] if self.straight_through else None)


def to_stored(per_axis: Sequence[T], axis: int) -> tuple[T, ...]:
    """Reorder a shape, or any list with an entry per axis, so that the block axis is last."""
    items = list(per_axis)
    items.append(items.pop(axis))
    return tuple(items)


def from_stored(per_axis: Sequence[T], axis: int) -> tuple[T, ...]:
    """Undo `to_stored`."""
    items = list(per_axis[:-1])
    items.insert(axis % len(per_axis), per_axis[-1])
    return tuple(items)


_STORED_AXES = (
    "Every leaf of an MXArray stores the block axis last, so in_axes, scan and a PartitionSpec "
    "address stored axes, which match the array's own only before the block axis. "
    "mx.partition_specs translates a spec."
)


def check_leaves(
    operation: str, leaves: Leaves, format: Format, axis: int, length: int | None
) -> Packing:
    """Check that the leaves fit one another and the static part of their array."""
    if getattr(leaves.data, "dtype", None) == jax.dtypes.float0:
        raise TypeError(
            f"{operation}: this MXArray is a gradient, which has no codes. The gradient of the "
            "values is its `carrier` leaf, with the block axis last, if the array was quantized "
            "with straight_through=True."
        )
    for name, dtype in (("data", np.dtype(np.uint8)), ("scales", format.scale_dtype)):
        leaf = getattr(leaves, name)
        if getattr(leaf, "dtype", None) != dtype:
            raise TypeError(
                f"{operation}: {format} needs {dtype} {name}, got "
                f"{getattr(leaf, 'dtype', type(leaf).__name__)}. Pass the stored bits unconverted, "
                "and leave MXArray leaves out of tree-wide casts."
            )
    if len(leaves.scales.shape) < -axis:
        raise ValueError(
            f"{operation}: scales of shape {leaves.scales.shape} have no block axis {axis}. "
            "To map or scan over an axis, put it first and quantize along a later one. "
            + _STORED_AXES
        )
    *rows, blocks = leaves.scales.shape
    length = blocks * format.block_size if length is None else length
    if isinstance(length, float | str):
        raise TypeError(f"{operation}: length must be an integer, got {length!r}.")
    if length < 0 or format.blocks(length) != blocks:
        raise ValueError(
            f"{operation}: length {length} does not end in the last of {blocks} blocks of "
            f"{format.block_size}. Pass the size of the block axis before padding, and do not "
            "split a ragged block axis."
        )
    expected: dict[str, Any] = {"data": (*rows, blocks * format.block_bytes)}
    expected["tensor_scale"] = tuple(rows) if format.has_tensor_scale else None
    if leaves.carrier is not None:
        expected["carrier"] = (*rows, length)
    for name, shape in expected.items():
        actual = getattr(getattr(leaves, name), "shape", None)
        if actual != shape:
            raise ValueError(
                f"{operation}: with scales of shape {leaves.scales.shape}, {format} needs {name} "
                f"of shape {shape}, got {actual}. A block is {format.block_bytes} bytes. "
                + _STORED_AXES
            )
    if leaves.tensor_scale is not None and leaves.tensor_scale.dtype != np.float32:
        raise TypeError(
            f"{operation}: tensor_scale must be float32, got {leaves.tensor_scale.dtype}. "
            "Leave MXArray leaves out of tree-wide casts."
        )
    return Packing(format, length, leaves.carrier is not None)
