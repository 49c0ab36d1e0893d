"""The matrix product of packed or dense operands, on their stored layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching
from jax.sharding import NamedSharding, PartitionSpec

from jax_mx import compat
from jax_mx.backend import Backend
from jax_mx.primitives import base
from jax_mx.primitives.dequantize import check_shards, stored_tangent, stored_values
from jax_mx.primitives.packing import Packing
from jax_mx.primitives.sharding import axis_names, mesh_of, result_type, spec_of


@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a product: a dense wide array if `packing` is None, else packed leaves.

    It is stored as `[*batch, rows, K]`, or with `across` as `[*batch, K, rows]`, where the sum
    over K runs across blocks. Both sides have the same rank, and batch axes of size 1 broadcast.
    """

    packing: Packing | None
    across: bool

    @property
    def count(self) -> int:
        return self.packing.count if self.packing else 1

    def rows_and_depth(self, first_leaf: Any) -> tuple[int, int]:
        """The sizes of the free axis and of K."""
        outer = first_leaf.shape[-2]
        inner = self.packing.length if self.packing else first_leaf.shape[-1]
        return (inner, outer) if self.across else (outer, inner)

    def spec(self, first_leaf: ShapedArray) -> tuple[Any, ...]:
        """The Explicit mesh axes of the batch axes, of the free axis and of K."""
        *batch, outer, inner = spec_of(first_leaf)
        return (*batch, inner, outer) if self.across else (*batch, outer, inner)

    def flipped(self) -> Operand:
        """The same leaves, contracted along their other axis."""
        return Operand(self.packing, not self.across)


def split(flat: Sequence[Any], a: Operand) -> tuple[Sequence[Any], Sequence[Any]]:
    """The leaves of each side."""
    return flat[: a.count], flat[a.count :]


def _scaled_matmul_abstract_eval(
    *flat: ShapedArray,
    a: Operand,
    b: Operand,
    dtype: np.dtype,
    out_sharding: NamedSharding | None,
    **_: Any,
) -> ShapedArray:
    lhs, rhs = (leaves[0] for leaves in split(flat, a))
    for side, data in ((a, lhs), (b, rhs)):
        if side.packing:
            check_shards("scaled_matmul", data, side.packing)
    batch = jnp.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    shape = (*batch, a.rows_and_depth(lhs)[0], b.rows_and_depth(rhs)[0])
    if out_sharding is None:
        return result_type(flat, dtype, shape, _default_spec(a.spec(lhs), b.spec(rhs)))
    return result_type(flat, dtype, shape, [None] * len(shape)).update(sharding=out_sharding)


def _default_spec(a: tuple[Any, ...], b: tuple[Any, ...]) -> list[Any]:
    pairs = list(zip(a[:-2], b[:-2], strict=True))
    spec = [*(i or j for i, j in pairs), a[-2], b[-2]]
    names = axis_names(*spec)
    if a[-1] and b[-1]:
        cause = f"the contracted axes are sharded, over {a[-1]!r} and {b[-1]!r}"
    elif len(set(names)) < len(names) or any(i and j and i != j for i, j in pairs):
        cause = f"the operands' other axes are sharded in conflict, as {a[:-1]} and {b[:-1]}"
    else:
        return spec
    raise ValueError(
        f"scaled_matmul: the result's sharding is ambiguous, because {cause}. "
        "Call mx.scaled_matmul(a, b, out_sharding=jax.P(...))."
    )


def _explicit_sharding(aval: ShapedArray, mesh: Any) -> NamedSharding | None:
    return NamedSharding(mesh, aval.sharding.spec) if mesh.explicit_axes else None


def _scaled_matmul_jvp(
    primals: Any, tangents: Any, *, a: Operand, b: Operand, **params: Any
) -> tuple[jax.Array, Any]:
    (lhs, rhs), (lhs_dots, rhs_dots) = split(primals, a), split(tangents, a)

    def dense_tangent(side: Operand, leaves: Sequence[Any], dots: Sequence[Any]) -> Any:
        if side.packing:
            return stored_tangent(leaves, dots, side.packing, params["dtype"], params["backend"])
        return None if base.is_zero(dots[0]) else dots[0]

    result = base.bind(scaled_matmul_p, *primals, a=a, b=b, **params)
    terms = []
    if (dot := dense_tangent(a, lhs, lhs_dots)) is not None:
        terms.append(
            base.bind(scaled_matmul_p, dot, *rhs, a=Operand(None, a.across), b=b, **params)
        )
    if (dot := dense_tangent(b, rhs, rhs_dots)) is not None:
        terms.append(
            base.bind(scaled_matmul_p, *lhs, dot, a=a, b=Operand(None, b.across), **params)
        )
    return result, sum(terms[1:], terms[0]) if terms else base.zero_tangent(result)


def _scaled_matmul_transpose(ct: Any, *flat: Any, a: Operand, b: Operand, **params: Any) -> Any:
    lhs, rhs = split(flat, a)
    on_left = ad.is_undefined_primal(lhs[0])
    linear, other, leaves = (a, b, rhs) if on_left else (b, a, lhs)
    if linear.packing or any(map(ad.is_undefined_primal, leaves)):
        raise TypeError("scaled_matmul: can be transposed in one dense operand only. Use jax.vjp.")
    cotangents: list[Any] = [None] * len(flat)
    if base.is_zero(ct):
        return cotangents
    position = 0 if on_left else -1
    aval = flat[position].aval
    params["out_sharding"] = _explicit_sharding(aval, mesh_of(aval, jax.typeof(ct)))
    # The cotangent is [M, N]. The other operand's rows are now the contracted axis.
    sides = [(Operand(None, across=not on_left), [ct]), (other.flipped(), leaves)]
    (first, first_leaves), (second, second_leaves) = sides[::-1] if linear.across else sides
    if aval.shape[:-2] == ct.shape[:-2]:
        product = base.bind(
            scaled_matmul_p, *first_leaves, *second_leaves, a=first, b=second, **params
        )
    else:
        product = _summed_product(first, first_leaves, second, second_leaves, aval.shape, **params)
    cotangents[position] = product.astype(aval.dtype)
    return cotangents


def _summed_product(
    a: Operand,
    lhs: Sequence[Any],
    b: Operand,
    rhs: Sequence[Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    backend: Backend,
    out_sharding: NamedSharding | None,
) -> jax.Array:
    """A product summed over the batch axes that have size 1 in `shape`, as a shared weight needs.

    Those axes join the contraction, since a product per example would be far larger.
    """
    batch = jnp.broadcast_shapes(lhs[0].shape[:-2], rhs[0].shape[:-2])
    summed = [i for i, size in enumerate(batch) if size != shape[i]]
    kept = tuple(i for i in range(len(batch)) if i not in summed)

    def dense(side: Operand, leaves: Sequence[Any]) -> jax.Array:
        x = stored_values(leaves, side.packing, dtype, backend) if side.packing else leaves[0]
        return jnp.broadcast_to(x.astype(dtype), (*batch, *x.shape[-2:]))

    contracted = tuple((*summed, len(batch) + (not side.across)) for side in (a, b))
    numbers: Any = (contracted, (kept, kept))
    if out_sharding is not None:
        spec = [entry for i, entry in enumerate(out_sharding.spec) if i not in summed]
        out_sharding = out_sharding.update(spec=PartitionSpec(*spec))
    product = lax.dot_general(
        dense(a, lhs), dense(b, rhs), numbers, lax.Precision.HIGHEST, out_sharding=out_sharding
    )
    return jnp.expand_dims(product, summed)


def _scaled_matmul_batch(
    axis_data: Any, flat: Sequence[Any], dims: Sequence[Any], *, a: Operand, **params: Any
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return base.bind(scaled_matmul_p, *flat, a=a, **params), None
    shared = [all(dim is None for dim in side) for side in split(dims, a) for _ in side]
    leaves = base.batch_at_front(axis_data, flat, dims, shared)
    if (sharding := params["out_sharding"]) is not None:
        spec = PartitionSpec(compat.batch_mesh_axis(axis_data), *sharding.spec)
        params["out_sharding"] = sharding.update(spec=spec)
    return base.bind(scaled_matmul_p, *leaves, a=a, **params), 0


# The result is `[*batch, rows of a, rows of b]` in `dtype`, the accumulator's: f32 or f64.
scaled_matmul_p = base.define("mx_scaled_matmul", _scaled_matmul_abstract_eval)
ad.primitive_jvps[scaled_matmul_p] = _scaled_matmul_jvp
ad.primitive_transposes[scaled_matmul_p] = _scaled_matmul_transpose
batching.fancy_primitive_batchers[scaled_matmul_p] = _scaled_matmul_batch
