"""The two primitives behind `grouped_matmul`, each a loop of `scaled_matmul` over tiles of rows.

A loop with a data-dependent length has no transpose, and a fixed one would save a copy of an
expert for every tile. Hence primitives, whose derivatives are one another:

    product(x[M, K], w[G, K, N], bounds) -> [M, N]      x[rows of g] @ w[g]
    outer(x[M, K], y[M, N], bounds) -> [G, K, N]        x[rows of g].T @ y[rows of g]

Group `g` has the rows from `bounds[g]` up to `bounds[g + 1]`. Both results are f32 or f64.
The lowerings are here because they know no backend: each `scaled_matmul` in them picks its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_mx.array import MXArray, leaves_of, packing_of, scaled_matmul
from jax_mx.backend import Backend, restore_backend
from jax_mx.primitives import base
from jax_mx.primitives.dequantize import stored_tangent
from jax_mx.primitives.sharding import result_type
from jax_mx.training import layout
from jax_mx.training.layout import Operand

# A tile should hold an average group: larger ones waste rows, and smaller ones reread the expert.
_MIN_TILE, _MAX_TILE = 4, 256


def product(x: Operand, w: Operand, bounds: jax.Array, **params: Any) -> jax.Array:
    """Takes `dtype` and `backend`. A packed `x` must have its blocks along K."""
    leaves, tree = jax.tree.flatten((x, w, bounds))
    return base.bind(_product_p, *leaves, tree=tree, **params)


def _outer(x: jax.Array, y: jax.Array, bounds: jax.Array, **params: Any) -> jax.Array:
    return base.bind(_outer_p, x, y, bounds, **params)


def _over_tiles(
    visit: Callable[..., jax.Array], result: ShapedArray, rows: int, bounds: jax.Array
) -> jax.Array:
    """Fold `visit(result, group, take, start, inside)` over the tiles of the groups with rows.

    `take` cuts the tile that begins at `start` from an operand; `inside` marks the group's rows.
    """
    zeros, _ = base.varying_alike((jnp.zeros(result.shape, result.dtype), bounds))
    groups = len(bounds) - 1
    if not rows or not groups:
        return zeros
    size = min(rows, _MAX_TILE, max(_MIN_TILE, -(-rows // groups)))
    counts = (jnp.diff(bounds) + size - 1) // size
    ends = jnp.cumsum(counts)

    def step(tile: jax.Array, result: jax.Array) -> jax.Array:
        group = jnp.sum(ends <= tile)
        first = bounds[group] + (tile - ends[group] + counts[group]) * size
        start = jnp.minimum(first, rows - size)
        index = start + jnp.arange(size, dtype=start.dtype)[:, None]

        def take(x: Operand) -> Any:
            return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), x)

        return visit(result, group, take, start, (first <= index) & (index < bounds[group + 1]))

    return lax.fori_loop(jnp.zeros_like(ends[-1]), ends[-1], step, zeros)


def _multiply(a: Operand, b: Operand, dtype: Any, backend: Backend) -> jax.Array:
    with restore_backend(backend):
        return scaled_matmul(a, b, preferred_element_type=dtype)


def _product_loop(*leaves: jax.Array, tree: Any, **params: Any) -> jax.Array:
    x, w, bounds = tree.unflatten(leaves)

    def visit(result: jax.Array, group: Any, take: Any, start: Any, inside: Any) -> jax.Array:
        expert = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, group, 0, False), w)
        tile = jnp.where(inside, _multiply(take(x), expert, **params), take(result))
        return lax.dynamic_update_slice_in_dim(result, tile, start, 0)

    result = _product_abstract_eval(*map(jax.typeof, leaves), tree=tree, **params)
    return _over_tiles(visit, result, x.shape[0], bounds)


def _outer_loop(x: jax.Array, y: jax.Array, bounds: jax.Array, **params: Any) -> jax.Array:
    def visit(result: jax.Array, group: Any, take: Any, start: Any, inside: Any) -> jax.Array:
        # Both are masked, since zero times another group's infinity would be NaN.
        a, b = (jnp.where(inside, take(v), 0) for v in (x, y))
        total = lax.dynamic_index_in_dim(result, group, 0, False) + _multiply(a.T, b, **params)
        return lax.dynamic_update_index_in_dim(result, total, group, 0)

    result = _outer_abstract_eval(*map(jax.typeof, (x, y, bounds)), **params)
    return _over_tiles(visit, result, x.shape[0], bounds)


def _product_abstract_eval(*leaves: ShapedArray, tree: Any, dtype: Any, **_: Any) -> ShapedArray:
    x, w, _bounds = tree.unflatten(leaves)
    return result_type(leaves, dtype, (x.shape[0], w.shape[2]), [None] * 2)


def _outer_abstract_eval(
    x: ShapedArray, y: ShapedArray, bounds: ShapedArray, *, dtype: Any, **_: Any
) -> ShapedArray:
    return result_type([x, y], dtype, (bounds.shape[0] - 1, x.shape[1], y.shape[1]), [None] * 3)


def _tangent_of_values(x: Operand, dot: Any, **params: Any) -> jax.Array | None:
    if not isinstance(x, MXArray):
        return None if base.is_zero(dot) else dot
    leaves, dots = ([leaf for leaf in leaves_of(q) if leaf is not None] for q in (x, dot))
    stored = stored_tangent(leaves, dots, packing_of("grouped_matmul", x), **params)
    return None if stored is None else jnp.moveaxis(stored, -1, x.axis)


def _bilinear_jvp(
    function: Callable[..., jax.Array], primals: Any, tangents: Any, **params: Any
) -> tuple[jax.Array, Any]:
    a, b, bounds = primals
    result, terms = function(a, b, bounds, **params), []
    if (dot := _tangent_of_values(a, tangents[0], **params)) is not None:
        terms.append(function(dot, b, bounds, **params))
    if (dot := _tangent_of_values(b, tangents[1], **params)) is not None:
        terms.append(function(a, dot, bounds, **params))
    return result, sum(terms[1:], terms[0]) if terms else base.zero_tangent(result)


def _product_jvp(primals: Any, tangents: Any, *, tree: Any, **params: Any) -> Any:
    return _bilinear_jvp(product, tree.unflatten(primals), tree.unflatten(tangents), **params)


def _product_transpose(ct: Any, *leaves: Any, tree: Any, **params: Any) -> list[Any]:
    x, w, bounds = tree.unflatten(leaves)
    cotangents: list[Any] = [None] * len(leaves)
    if base.is_zero(ct):
        return cotangents
    if ad.is_undefined_primal(x):
        cotangents[0] = product(ct, w.mT, bounds, **params).astype(x.aval.dtype)
    else:
        cotangents[-2] = _outer(layout.widened(x), ct, bounds, **params).astype(w.aval.dtype)
    return cotangents


def _outer_transpose(ct: Any, x: Any, y: Any, bounds: Any, **params: Any) -> list[Any]:
    if base.is_zero(ct):
        return [None, None, None]
    if ad.is_undefined_primal(x):
        return [product(y, ct.mT, bounds, **params).astype(x.aval.dtype), None, None]
    return [None, product(x, ct, bounds, **params).astype(y.aval.dtype), None]


def _batch(
    primitive: Primitive, leaves: Sequence[Any], dims: Sequence[Any], **params: Any
) -> tuple[jax.Array, int]:
    """Examples have their own groups, so they take turns. Shared operands are not copied."""
    mapped = {i: jnp.moveaxis(leaves[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def example(own: dict[int, jax.Array]) -> jax.Array:
        return base.bind(primitive, *(own.get(i, x) for i, x in enumerate(leaves)), **params)

    return lax.map(example, mapped), 0


_product_p = base.define("mx_grouped_matmul", _product_abstract_eval)
ad.primitive_jvps[_product_p] = _product_jvp
ad.primitive_transposes[_product_p] = _product_transpose
batching.primitive_batchers[_product_p] = functools.partial(_batch, _product_p)
mlir.register_lowering(_product_p, mlir.lower_fun(_product_loop, multiple_results=False))

_outer_p = base.define("mx_grouped_outer", _outer_abstract_eval)
ad.primitive_jvps[_outer_p] = functools.partial(_bilinear_jvp, _outer)
ad.primitive_transposes[_outer_p] = _outer_transpose
batching.primitive_batchers[_outer_p] = functools.partial(_batch, _outer_p)
mlir.register_lowering(_outer_p, mlir.lower_fun(_outer_loop, multiple_results=False))
