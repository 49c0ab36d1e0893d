"""The view of an `MXArray` that the moves work on, and the error for cutting a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mx.formats import Format
from jax_mx.primitives.packing import Leaves, from_stored


class Stored(NamedTuple):
    """Checked leaves, each with the block axis last, and what they mean."""

    leaves: Leaves
    format: Format
    dtype: np.dtype
    axis: int  # Counted from the end.
    length: int

    @property
    def rows(self) -> tuple[int, ...]:
        """The shape without the block axis."""
        return self.leaves.data.shape[:-1]

    @property
    def ndim(self) -> int:
        return len(self.rows) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        return from_stored((*self.rows, self.length), self.axis)

    @property
    def ragged(self) -> bool:
        return self.length % self.format.block_size != 0

    def map(self, move: Callable[[jax.Array], jax.Array], **changes: Any) -> Stored:
        """Apply `move` to each leaf."""
        return self._replace(leaves=jax.tree.map(move, self.leaves), **changes)


def extents(format: Format, length: int) -> Leaves:
    """The size of each leaf's last axis for `length` values. The tensor scale has no such axis."""
    blocks = format.blocks(length)
    return Leaves(blocks * format.block_bytes, blocks, None, length)


def each_leaf(move: Callable[..., Any], leaves: Leaves, *others: Leaves) -> Leaves:
    """Call `move` on each leaf that is present, with the matching entry of each of `others`."""
    entries = zip(leaves, *others, strict=True)
    return Leaves(*(None if leaf is None else move(leaf, *rest) for leaf, *rest in entries))


def cut_message(operation: str, x: Stored, what: str, fix: str) -> str:
    return (
        f"{operation}: {what} would cut a block. In this {x.format} array of shape {x.shape}, each "
        f"{x.format.block_size} values along axis {x.axis % x.ndim} share one scale. {fix}, "
        "quantize along another axis, or call mx.dequantize first."
    )
