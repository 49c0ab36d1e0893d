"""`Weight`: what the interpreter holds in place of a dense array that it follows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mx import compat
from jax_mx.array import MXArray, dequantize, packing_of
from jax_mx.models.rotated import RotatedArray
from jax_mx.primitives.packing import from_stored
from jax_mx.training import Hadamard

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A dense weight under calibration, laid out like an MXArray's leaves."""

    values: jax.Array
    rows: jax.Array
    """For each row of `values`, its flat index among the rows of the tree's leaf."""
    path: str = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """An array held as rows along its block axis, so that moving rows about never unpacks it.

    Every leaf of `stored` has the shape `rows`, and at most one more axis, the block axis.
    """

    stored: MXArray | Probe
    axis: int = dataclasses.field(metadata=_STATIC)
    """Where the block axis appears in `shape`, counted from the end."""
    length: int = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    hadamard: Hadamard | None = dataclasses.field(default=None, metadata=_STATIC)

    @classmethod
    def of(cls, x: MXArray | RotatedArray) -> Weight:
        q, hadamard = (x, None) if isinstance(x, MXArray) else (x.packed, x.hadamard)
        packing_of("quantized", q)
        return cls(q, q.axis, x.shape[q.axis], q.dtype, hadamard)

    @property
    def _first_leaf(self) -> jax.Array:
        return self.stored.values if isinstance(self.stored, Probe) else self.stored.data

    @property
    def rows(self) -> tuple[int, ...]:
        return self._first_leaf.shape[:-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return from_stored((*self.rows, self.length), self.axis)

    @property
    def block_axis(self) -> int:
        return self.axis % len(self.shape)

    @property
    def is_sharded(self) -> bool:
        """Whether it is split over an Explicit mesh axis."""
        return any(jax.typeof(self._first_leaf).sharding.spec)

    def dense_type(self) -> jax.ShapeDtypeStruct:
        """The type of `dense()`, with its sharding."""
        leaf = self._first_leaf
        spec = from_stored(tuple(jax.typeof(leaf).sharding.spec), self.axis)
        return compat.type_like(leaf, self.shape, self.dtype, jax.P(*spec))

    def map(self, move: Callable[[jax.Array], jax.Array], block_axis: int | None = None) -> Weight:
        """Apply `move` to every leaf. `block_axis` is its place in the new shape, if it moves."""
        moved = dataclasses.replace(self, stored=jax.tree.map(move, self.stored))
        if block_axis is None:
            return moved
        return dataclasses.replace(moved, axis=block_axis - len(moved.rows) - 1)

    def packed(self) -> MXArray:
        """The packed values, still rotated if there is a rotation."""
        assert isinstance(self.stored, MXArray)
        return dataclasses.replace(self.stored, axis=self.axis, dtype=self.dtype)

    def dense(self) -> jax.Array:
        if isinstance(self.stored, Probe):
            return jnp.moveaxis(self.stored.values, -1, self.axis).astype(self.dtype)
        if self.hadamard:
            return dequantize(RotatedArray(self.packed(), self.hadamard, self.length))
        return dequantize(self.packed())


def is_weight(x: Any) -> bool:
    return isinstance(x, Weight)


def dense(x: Any) -> Any:
    return x.dense() if isinstance(x, Weight) else x
