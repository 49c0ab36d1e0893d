"""The primitives behind `grouped_matmul`.

A loop with a data-dependent length has no transpose, and a fixed one would save a copy of an
expert for every tile. Hence two primitives, whose derivatives are one another:

    grouped(x[M, K], w[G, K, N], bounds) -> [M, N]      x[rows of g] @ w[g]
    outer(x[M, K], y[M, N], bounds) -> [G, K, N]        x[rows of g].T @ y[rows of g]

Group `g` has the rows from `bounds[g, 0]` up to `bounds[g, 1]`. With `flipped`, `w` is
`[G, N, K]`, so that the gradient in `x` needs no transposed copy of the experts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_mx.array import MXArray
from jax_mx.backend import restore_backend
from jax_mx.primitives import base, sharding
from jax_mx.primitives.dequantize import check_shards, widened
from jax_mx.primitives.sharding import Split
from jax_mx.products.primitive import accumulating
from jax_mx.products.transforms import bilinear_jvp, narrowed, sharding_like


def _type(shape: Sequence[int], operands: Any, dtype: Any, out_sharding: Any) -> ShapedArray:
    check_shards("grouped_matmul", *operands)
    result = sharding.result_type(operands, dtype, shape, jax.P())
    return result if out_sharding is None else result.update(sharding=out_sharding)


def grouped_type(x: Any, w: Any, bounds: Any, *, flipped: bool, **params: Any) -> Any:
    shape = (x.shape[0], w.shape[1 if flipped else 2])
    return _type(shape, (x, w), params["dtype"], params["out_sharding"])


def _outer_type(x: Any, y: Any, bounds: Any, *, dtype: Any, out_sharding: Any, **_: Any) -> Any:
    return _type((bounds.shape[0], x.shape[1], y.shape[1]), (x, y), dtype, out_sharding)


def _split(operands: list[str], result: str, *_: Any, flipped: bool = False, **__: Any) -> Split:
    """The experts stay where they are, and rows move to meet them."""

    def localize(axes: Any, x: Any, y: Any, bounds: jax.Array, **params: Any) -> Any:
        if axes["g"]:
            count = len(bounds) // lax.axis_size(axes["g"])
            bounds = lax.dynamic_slice_in_dim(bounds, lax.axis_index(axes["g"]) * count, count)
        if axes["m"]:
            bounds = jnp.clip(bounds - lax.axis_index(axes["m"]) * x.shape[0], 0, x.shape[0])
        return accumulating([i for i in "gmk" if i not in result], axes, x, y, bounds, **params)

    operands = [operands[0], "gnk"] if flipped else operands
    return Split([*operands, (None, None)], [result], anchor="g", localize=localize)


def bind_like(primitive: Primitive, aval: Any, *operands: Any, **params: Any) -> jax.Array:
    params |= {"dtype": aval.dtype, "out_sharding": sharding_like(aval, operands)}
    return base.bind(primitive, *operands, **params)


def _grouped_transpose(
    ct: Any, x: Any, w: Any, bounds: Any, *, flipped: bool, **params: Any
) -> Any:
    ct, options = narrowed(ct, params)
    if ad.is_undefined_primal(x):
        return bind_like(grouped_p, x.aval, ct, w, bounds, flipped=not flipped, **options)
    with restore_backend(params["backend"]):
        x = widened(x) if isinstance(x, MXArray) else x
    return bind_like(outer_p, w.aval, *((ct, x) if flipped else (x, ct)), bounds, **options)


def _outer_transpose(ct: Any, x: Any, y: Any, bounds: Any, **params: Any) -> Any:
    ct, options = narrowed(ct, params)
    if ad.is_undefined_primal(x):
        return bind_like(grouped_p, x.aval, y, ct, bounds, flipped=True, **options)
    return bind_like(grouped_p, y.aval, x, ct, bounds, flipped=False, **options)


def _batch(
    primitive: Primitive, leaves: Sequence[Any], dims: Sequence[Any], **params: Any
) -> tuple[jax.Array, int]:
    """Examples have their own groups, so they take turns. Shared operands are not copied."""
    mapped = {i: jnp.moveaxis(leaves[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    if any(sharding.spec_of(x)[0] for x in mapped.values()):
        raise ValueError(
            "grouped_matmul: cannot vmap over an axis that is sharded on an Explicit mesh axis. "
            "Use jax.shard_map over that axis, or sort the whole batch's rows into one call."
        )

    def example(own: dict[int, jax.Array]) -> jax.Array:
        return primitive.bind(*(own.get(i, x) for i, x in enumerate(leaves)), **params)

    return lax.map(example, mapped), 0


def _define(name: str, type_rule: Any, transpose: Any, operands: list[str], result: str) -> Any:
    primitive = base.define(name, type_rule, functools.partial(_split, operands, result))
    base.define_jvp(primitive, functools.partial(bilinear_jvp, primitive))
    base.define_transpose(primitive, transpose)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


grouped_p = _define("mx_grouped_matmul", grouped_type, _grouped_transpose, ["mk", "gkn"], "mn")
outer_p = _define("mx_grouped_outer", _outer_type, _outer_transpose, ["mk", "mn"], "gkn")
