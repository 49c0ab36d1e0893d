"""Between the axes of `lax.dot_general` and stacks of matrices, on any mesh."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_mx.array import MXArray, dequantize, packing_of
from jax_mx.primitives import checks, sharding
from jax_mx.primitives.packing import from_stored

Operand = jax.Array | MXArray
Groups = Sequence[Sequence[int]]


def as_operand(operation: str, name: str, x: Any) -> Operand:
    if isinstance(x, MXArray):
        packing_of(operation, x)
        return x
    return checks.wide_array(operation, name, x)


def spec_of(x: Operand) -> tuple[Any, ...]:
    """The Explicit mesh axes of each axis of `x.shape`."""
    if isinstance(x, MXArray):
        return from_stored(spec_of(x.data), x.axis)
    return tuple(jax.typeof(x).sharding.spec)


def mesh_of(*arrays: Any) -> Any:
    """The abstract mesh of the arrays, which is empty if they have none."""
    return sharding.mesh_of(*map(jax.typeof, jax.tree.leaves(arrays)))


def explicit(mesh: Any, spec: Sequence[Any]) -> NamedSharding | None:
    """An `out_sharding` argument: None unless the mesh has Explicit axes."""
    return NamedSharding(mesh, PartitionSpec(*spec)) if mesh.explicit_axes else None


def merged_spec(spec: Sequence[Any], groups: Groups) -> list[Any]:
    """The spec after each group of axes has become one axis."""
    return [sharding.axis_names(*(spec[i] for i in group)) or None for group in groups]


def reshape(x: jax.Array, shape: Sequence[int], spec: Sequence[Any]) -> jax.Array:
    if x.shape == tuple(shape):
        return x
    return lax.reshape(x, tuple(shape), out_sharding=explicit(mesh_of(x), spec))


def require_whole_blocks(operation: str, x: Operand, axis: int, size: int, unit: str) -> None:
    """Refuse an axis whose Explicit shards would cut a block, rather than gather it."""
    entry = spec_of(x)[axis]
    sharding.require_whole_blocks(operation, mesh_of(x), entry, x.shape[axis], size, unit)


def merge(x: Operand, groups: Groups) -> Operand:
    """Make each group of axes one axis, in the order given. An empty group has size 1.

    An MXArray stays packed if its blocks stay whole along one of the last two axes.
    """
    if isinstance(x, MXArray):
        packed = _merge_packed(x, groups)
        return merge(widened(x), groups) if packed is None else packed
    return _merge_dense(x, groups)


def widened(x: Operand) -> jax.Array:
    """The values of `x`, in at least f32."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    return dequantize(x, dtype) if isinstance(x, MXArray) else x.astype(dtype)


def _merge_dense(x: jax.Array, groups: Groups) -> jax.Array:
    shape = [math.prod(x.shape[i] for i in group) for group in groups]
    moved = jnp.transpose(x, [i for group in groups for i in group])
    return reshape(moved, shape, merged_spec(spec_of(x), groups))


def _merge_packed(q: MXArray, groups: Groups) -> MXArray | None:
    axis = q.axis % q.ndim
    position = next(i for i, group in enumerate(groups) if axis in group) - len(groups)
    joined = [i for i in groups[position] if i != axis]
    # Rows can be joined end to end only if none is padded or has a tensor scale of its own.
    joinable = groups[position][-1] == axis and q.length is None and q.tensor_scale is None
    if position < -2 or (joined and not joinable):
        return None
    stored = [[q.ndim - 1 if i == axis else i - (i > axis) for i in group] for group in groups]
    stored.append(stored.pop(position))
    leaves = jax.tree.map(lambda x: _merge_dense(x, stored if x.ndim == q.ndim else stored[:-1]), q)
    return dataclasses.replace(leaves, axis=position)
