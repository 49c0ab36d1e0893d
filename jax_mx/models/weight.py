"""The weights that the interpreter follows in place of dense arrays.

Each is an `MXArray`, or holds one as `packed`. Moves apply to that, and need nothing else.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jax_mx import compat
from jax_mx.array import MXArray, RotatedArray
from jax_mx.formats import Format
from jax_mx.primitives.dequantize import dequantize
from jax_mx.primitives.sharding import type_of

_NORMAL = 1 << 23  # Added to a row's number, it makes the bits of a normal f32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A dense weight under calibration, which knows where in the tree's leaf each row is from.

    It moves as a packed array with one block to a row, whose carrier holds the values and whose
    scale holds the row's number. Nothing reads its codes, so XLA drops them.
    """

    packed: MXArray
    path: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, path: str, w: jax.Array, axis: int) -> Probe:
        values = jnp.moveaxis(w, axis, -1)
        *rows, length = values.shape
        format = Format("int2", length // 8 * 8 + 8, "f32")
        numbers = jnp.arange(math.prod(rows), dtype=jnp.int32).reshape(*rows, 1) + _NORMAL
        data = jnp.zeros_like(values, jnp.uint8, shape=(*rows, format.block_bytes))
        scales = numbers.view(jnp.float32)
        return cls(MXArray(data, scales, None, values, format, w.dtype, axis, length), path)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.shape

    @property
    def rows(self) -> jax.Array:
        """For each row, its flat index among those of the tree's leaf."""
        return self.packed.scales[..., 0].view(jnp.int32) - _NORMAL


Weight: TypeAlias = MXArray | RotatedArray | Probe


def is_weight(x: Any) -> bool:
    return isinstance(x, Weight)


def packed_of(w: Weight) -> MXArray:
    """The packed array of `w`, still rotated if there is a rotation."""
    return w if isinstance(w, MXArray) else w.packed


def with_packed(w: Weight, q: MXArray) -> Weight:
    return q if isinstance(w, MXArray) else dataclasses.replace(w, packed=q)


def block_axis(w: Weight) -> int:
    return packed_of(w).axis % packed_of(w).ndim


def dense(x: Any) -> Any:
    if isinstance(x, Probe):
        values: Any = x.packed.carrier
        return jnp.moveaxis(values, -1, x.packed.axis).astype(x.packed.dtype)
    return dequantize(x) if is_weight(x) else x


def dense_type(w: Weight) -> jax.ShapeDtypeStruct:
    """The type of `dense(w)`, with its sharding."""
    q = packed_of(w)
    return compat.type_like(q.data, w.shape, q.dtype, type_of(q).sharding.spec)
