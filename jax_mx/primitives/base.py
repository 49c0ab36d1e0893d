"""What every primitive shares: binding, eager evaluation, derivatives and batching.

A primitive is bound to the leaves of its operands, with their structure as the parameter `tree`.
Every rule gets the operands back as they were given: arrays, `MXArray`s, and None for absent ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_mx import compat
from jax_mx.array import plain
from jax_mx.primitives.sharding import Split, mesh_of, resharded, spec_of

T = TypeVar("T")

# Each primitive's sharding rule, which takes its flat operands and its parameters.
SPLITS: dict[Primitive, Callable[..., Split]] = {}


def on_leaves(rule: Callable[..., T]) -> Callable[..., T]:
    """Adapt a function of the operands to take their leaves and `tree`."""

    def flat(*leaves: Any, tree: Any, **params: Any) -> T:
        return rule(*tree.unflatten(leaves), **params)

    return flat


def define(
    name: str,
    type_rule: Callable[..., Any],
    split_rule: Callable[..., Split],
    *,
    multiple_results: bool = False,
) -> Primitive:
    """Create a primitive that runs eagerly by compiling itself."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(on_leaves(type_rule))
    SPLITS[primitive] = on_leaves(split_rule)

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Callable[..., Any]:
        return compat.jit_of_primitive(lambda *leaves: primitive.bind(*leaves, **params), name)

    def evaluate(*leaves: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*leaves)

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


def bind(primitive: Primitive, *operands: Any, **params: Any) -> Any:
    leaves, tree = jax.tree.flatten(tuple(map(plain, operands)))
    return primitive.bind(*varying_alike(leaves), tree=tree, **params)


def is_zero(tangent: Any) -> bool:
    """Whether a tangent or cotangent is known at trace time to be zero."""
    return type(tangent) is ad.Zero


def zero_tangent(x: jax.Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def define_jvp(primitive: Primitive, rule: Callable[..., tuple[Any, Any]]) -> None:
    """`rule` takes the operands, their tangents in the same structure, and the parameters."""

    def flat(primals: Any, tangents: Any, *, tree: Any, **params: Any) -> tuple[Any, Any]:
        return rule(tree.unflatten(primals), tree.unflatten(tangents), **params)

    ad.primitive_jvps[primitive] = flat


def define_transpose(primitive: Primitive, rule: Callable[..., jax.Array]) -> None:
    """`rule` takes the result's cotangent and the operands, and gives the undefined one's."""

    def flat(cotangent: Any, *leaves: Any, tree: Any, **params: Any) -> list[Any]:
        operands, linear = tree.unflatten(leaves), list(map(ad.is_undefined_primal, leaves))
        if sum(linear) != 1 or not any(map(ad.is_undefined_primal, operands)):
            raise TypeError(
                f"{name_of(primitive)}: can be transposed in one dense operand only. Use jax.vjp."
            )
        result = None if is_zero(cotangent) else rule(cotangent, *operands, **params)
        return [result if is_linear else None for is_linear in linear]

    ad.primitive_transposes[primitive] = flat


def name_of(primitive: Primitive) -> str:
    return primitive.name.removeprefix("mx_")


def batch_at_front(
    axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], shared: Sequence[bool]
) -> list[jax.Array]:
    """Put the `vmap` axis first, split as it is on the mesh even in an operand never placed there.

    An operand that is `shared` gets an axis of size one instead, and is not copied.
    """
    mesh, entry = mesh_of(operands), compat.batch_mesh_axis(axis_data)

    def moved(x: jax.Array, dim: int | None, is_shared: bool) -> jax.Array:
        if is_shared:
            return x[None]
        x = compat.batch_at_front(axis_data, x, dim)
        spec = spec_of(x)
        return resharded(x, mesh, jax.P(entry, *spec[1:])) if entry and not spec[0] else x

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
        result = primitive.bind(*varying_alike(operands), **params)
        dim = 0 if batched else None
        return result, [dim] * len(result) if primitive.multiple_results else dim

    batching.fancy_primitive_batchers[primitive] = rule
