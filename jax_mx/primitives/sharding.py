"""How arrays are split over a mesh: their types on Explicit axes, and a primitive's `Split`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_mx import checks
from jax_mx.array import MXArray, from_stored

# One per axis. Axes with one label are split alike, and one labelled None is never split.
Labels = Sequence[Hashable]


class Split(NamedTuple):
    """How a primitive's work divides among devices, in the manner of einsum's subscripts."""

    operands: Sequence[Labels]
    """For each operand, over its shape. Labels beyond its last axis are ignored."""
    results: Sequence[Labels]
    pieces: Mapping[Hashable, int] = {}
    """For a label whose shards must hold whole blocks, the number of those, by `whole`."""
    combine: Callable[..., Any] = lax.psum
    """The collective that joins the results along the labels that they lack."""
    anchor: Hashable = None
    """A label that keeps its mesh axes, whatever else must then move."""
    localize: Callable[..., tuple[Any, dict[str, Any]]] | None = None
    """From each label's mesh axes, a shard's operands and the parameters, those to bind."""


def axis_by_axis(x: Any, **_: Any) -> Split:
    """The `Split` of a primitive with one operand, whose result is split as that is."""
    return Split([range(x.ndim)], [range(x.ndim)])


def whole(length: int, block: int) -> int:
    """The number of parts into which an axis can be cut. A ragged one stays in one piece."""
    return length // block if length % block == 0 else 1


def type_of(x: Any) -> Any:
    """The type of an array, or of the values of an `MXArray`. Either may hold types already."""
    if not isinstance(x, MXArray):
        return x if isinstance(x, ShapedArray) else jax.typeof(x)
    # The carrier receives the gradient, so it says over which axes that stays unreduced.
    like = type_of(x.data if x.carrier is None else x.carrier)
    return result_type([like], x.dtype, x.shape, spec_of(x))


def mesh_of(*arrays: Any) -> AbstractMesh:
    """The arrays' mesh. Those that were never placed have none, and take the current one."""
    meshes = (type_of(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def spec_of(x: Any) -> tuple[Any, ...]:
    """The Explicit mesh axes of each axis: None, a name or a tuple of names."""
    if isinstance(x, MXArray):
        return from_stored(spec_of(x.data), x.axis)
    return tuple(type_of(x).sharding.spec.partitions)


def axis_names(*entries: Any) -> tuple[Any, ...]:
    """The mesh axes that entries of a spec name."""
    groups = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return tuple(name for group in groups for name in group if name is not None)


def shard_count(mesh: AbstractMesh, *entries: Any) -> int:
    return math.prod(mesh.shape[name] for name in axis_names(*entries))


def require_whole_blocks(
    operation: str, x: Any, axis: int, block: int, unit: str = "block"
) -> None:
    """Refuse an axis whose Explicit shards would cut a block, rather than gather it."""
    entry, length = spec_of(x)[axis], x.shape[axis]
    shards = shard_count(mesh_of(x), entry)
    if shards > 1 and length % (shards * block):
        raise ValueError(
            f"{operation}: an axis of {length} is split into {shards} shards over {entry!r}, which "
            f"cuts a {unit} of {block}. Pad it to a multiple of {shards * block}, or shard "
            "another axis."
        )


def require_summed(operation: str, *operands: Any) -> None:
    for x in jax.tree.leaves(operands):
        if (spec := type_of(x).sharding.spec).unreduced:
            raise ValueError(
                f"{operation}: an operand with the sharding {spec} is a sum that is still to be "
                "taken. Take it first, with jax.sharding.reshard to a spec without `unreduced`."
            )


def result_type(
    operands: Sequence[Any],
    dtype: Any,
    shape: Sequence[int] | None = None,
    spec: Sequence[Any] | PartitionSpec | None = None,
) -> ShapedArray:
    """The type of a result. What is not given follows the first operand, `reduced` included."""
    like = type_of(operands[0])
    if not isinstance(spec, PartitionSpec):
        spec = like.sharding.spec.update(partitions=spec_of(like) if spec is None else spec)
    return like.update(
        shape=like.shape if shape is None else tuple(shape),
        dtype=jnp.dtype(dtype),
        weak_type=False,
        sharding=NamedSharding(mesh_of(operands), spec),
    )


def as_sharding(operation: str, sharding: Any, rank: int, *operands: Any) -> NamedSharding | None:
    """Check a user's `out_sharding`, and give it a mesh and an entry for every axis."""
    if sharding is None:
        return None
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    elif isinstance(sharding, PartitionSpec):
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
        mesh = mesh_of(operands) if mesh.empty else mesh
    else:
        raise TypeError(
            f"{operation}: out_sharding must be a jax.P or a NamedSharding, got {sharding!r}."
        )
    named = {*axis_names(*spec.partitions), *spec.reduced, *spec.unreduced}
    if len(spec) > rank or not named <= set(mesh.explicit_axes):
        raise ValueError(
            f"{operation}: out_sharding {spec} does not fit a result of rank {rank} on a mesh "
            f"whose Explicit axes are {mesh.explicit_axes}. On Auto axes, use "
            "lax.with_sharding_constraint."
        )
    return explicit(mesh, spec, (*spec.partitions, *[None] * (rank - len(spec))))


def explicit(mesh: Any, like: PartitionSpec, entries: Sequence[Any]) -> NamedSharding | None:
    """An `out_sharding`, reduced or unreduced as `like` is. None unless there are Explicit axes."""
    return NamedSharding(mesh, like.update(partitions=entries)) if mesh.explicit_axes else None


def resharded(x: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    if jax.typeof(x).sharding.spec == spec:
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, spec)


def replicated(x: jax.Array) -> jax.Array:
    return resharded(x, mesh_of(x), PartitionSpec(*[None] * x.ndim))


def unmarked(x: jax.Array) -> jax.Array:
    """`x` without the `reduced` mark, which `jnp.where` and bitcasts refuse. No data moves."""
    return resharded(x, mesh_of(x), PartitionSpec(*spec_of(x)))


def cast_operand(operation: str, name: str, x: Any) -> jax.Array:
    """Accept a float array for an elementwise conversion."""
    x = checks.float_array(operation, name, x)
    require_summed(operation, x)
    return unmarked(x)


def reshaped(x: jax.Array, shape: Sequence[int], entries: Sequence[Any] | None) -> jax.Array:
    """Reshape to a result that is split as `entries` say. With None, JAX infers that."""
    like = jax.typeof(x).sharding
    sharding = None if entries is None else explicit(like.mesh, like.spec, entries)
    return x if x.shape == tuple(shape) else lax.reshape(x, tuple(shape), out_sharding=sharding)


def repeat_along(x: jax.Array, times: int, axis: int) -> jax.Array:
    """`jnp.repeat`, in a form that keeps the sharding of `axis`."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis:][1:]
    spread = jnp.broadcast_to(jnp.expand_dims(x, len(before) + 1), (*before, size, times, *after))
    return reshaped(spread, (*before, size * times, *after), spec_of(x))
