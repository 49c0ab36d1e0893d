"""What every primitive shares: eager evaluation, binding, result types and batching."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_mx import compat
from jax_mx.primitives.sharding import mesh_of, resharded, spec_of

T = TypeVar("T")


def define(
    name: str, abstract_eval: Callable[..., Any], *, multiple_results: bool = False
) -> Primitive:
    """Create a primitive that runs eagerly by compiling itself."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)

    @functools.cache
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def evaluate(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(evaluate)
    return primitive


def varying_alike(tree: T) -> T:
    """Make all leaves vary over the same `shard_map` axes.

    Outside a custom derivative, this leaves it to JAX to sum the gradient of a shared operand.
    """
    varying = frozenset().union(*map(compat.varying_axes, jax.tree.leaves(tree)))

    def aligned(x: jax.Array) -> jax.Array:
        missing = varying - compat.varying_axes(x)
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(aligned, tree) if varying else tree


def bind(primitive: Primitive, *operands: jax.Array | None, **params: Any) -> Any:
    """Apply `primitive` to the operands that are present, aligned for `shard_map`."""
    return primitive.bind(*varying_alike([x for x in operands if x is not None]), **params)


def is_zero(tangent: Any) -> bool:
    """Whether a tangent or cotangent is known at trace time to be zero."""
    return type(tangent) is ad.Zero


def zero_tangent(x: jax.Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def batch_at_front(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], shared: Sequence[bool]
) -> list[jax.Array]:
    """Put the `vmap` axis first, split as it is on the mesh even in an operand never placed there.

    An operand that is `shared` gets an axis of size one instead, and is not copied.
    """
    mesh, entry = mesh_of(*map(jax.typeof, operands)), compat.batch_mesh_axis(axis_data)

    def moved(x: jax.Array, dim: int | None, is_shared: bool) -> jax.Array:
        if is_shared:
            return x[None]
        x = compat.batch_at_front(axis_data, x, dim)
        spec = spec_of(jax.typeof(x))
        return resharded(x, mesh, (entry, *spec[1:])) if entry and not spec[0] else x

    def move_all(operands: Sequence[Any]) -> list[jax.Array]:
        return [moved(*each) for each in zip(operands, dims, shared, strict=True)]

    # Outside jit and jax.set_mesh, only the other operands say which devices the mesh has.
    unplaced = entry and any(jax.typeof(x).sharding.mesh.empty for x in operands)
    return (jax.jit(move_all) if unplaced else move_all)(operands)


def define_batching(
    primitive: Primitive,
    *,
    shared: Callable[[int], bool] = lambda position: False,
    update: Callable[..., dict[str, Any]] = lambda **params: params,
) -> None:
    """Batch `primitive` over a new leading axis.

    An unbatched operand is broadcast, unless `shared` says that the primitive takes it with an
    axis of size one. `update` gives the parameters for operands with one more axis.
    """

    def rule(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        batched = any(dim is not None for dim in dims)
        if batched:
            kept = [dim is None and shared(i) for i, dim in enumerate(dims)]
            operands = batch_at_front(axis_data, operands, dims, kept)
            params = update(**params)
        result = bind(primitive, *operands, **params)
        dim = 0 if batched else None
        return result, [dim] * len(result) if primitive.multiple_results else dim

    batching.fancy_primitive_batchers[primitive] = rule
