"""The matrix product of a mixture of experts.

A loop with a data-dependent length has no transpose, and a fixed one would save a copy of an
expert for every tile. Hence two primitives, whose derivatives are one another:

    grouped(x[M, K], w[G, K, N], bounds) -> [M, N]      x[rows of g] @ w[g]
    outer(x[M, K], y[M, N], bounds) -> [G, K, N]        x[rows of g].T @ y[rows of g]

Group `g` has the rows from `bounds[g, 0]` up to `bounds[g, 1]`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.typing import ArrayLike, DTypeLike

from jax_mx import checks
from jax_mx.array import MXArray, Operand, as_operand
from jax_mx.backend import current_backend, restore_backend
from jax_mx.moves import shaping
from jax_mx.primitives import base, sharding
from jax_mx.primitives.dequantize import check_shards, widened
from jax_mx.primitives.sharding import Split, axis_names, spec_of
from jax_mx.products.primitive import accumulating
from jax_mx.products.transforms import bilinear_jvp, sharding_like


def grouped_matmul(
    lhs: MXArray | ArrayLike,
    rhs: MXArray | ArrayLike,
    group_sizes: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Multiply each group of consecutive rows by its own expert, like `lax.ragged_dot`.

    `lhs` is `[M, K]`, `rhs` is `[G, K, N]`, and either may be an `MXArray`. The `G` group sizes
    may be traced, and may be zero. Rows after the last group give zeros. Only the experts that
    have rows are read, one at a time and still packed. Precision and derivatives are those of
    `scaled_matmul`, and it too is fastest with blocks along K.

    Sizes that are negative or overrun `M` are an error if known, and are cut to fit if traced.

    >>> experts = mx.quantize(jnp.arange(3.0).reshape(3, 1, 1), mx.mxfp4, axis=1)
    >>> mx.grouped_matmul(jnp.ones((4, 1)), experts, jnp.array([0, 2, 1])).tolist()
    [[1.0], [1.0], [2.0], [0.0]]
    """
    x, w = as_operand("grouped_matmul", "lhs", lhs), as_operand("grouped_matmul", "rhs", rhs)
    _check_operands(x, w)
    bounds = _bounds(group_sizes, rows=x.shape[0], groups=w.shape[0])
    dtype = checks.result_dtype("grouped_matmul", preferred_element_type, x.dtype, w.dtype)
    if isinstance(x, MXArray) and x.axis != -1:  # Tiles of rows would cut its blocks.
        x = widened(x)
    if (out_sharding := sharding.as_sharding("grouped_matmul", out_sharding, 2, x, w)) is None:
        columns = spec_of(w)[2]
        rows = tuple(name for name in axis_names(spec_of(x)[0]) if name not in axis_names(columns))
        out_sharding = sharding.explicit(sharding.mesh_of(x, w), jax.P(), (rows or None, columns))
    params = {"dtype": dtype, "out_sharding": out_sharding, "backend": current_backend()}
    return base.bind(grouped_p, x, w, bounds, **params)


def _check_operands(lhs: Operand, rhs: Operand) -> None:
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"grouped_matmul: expected lhs [M, K] and rhs [G, K, N], got {lhs.shape} and "
            f"{rhs.shape}. For experts stored as [G, outputs, inputs], pass `rhs.mT`."
        )
    if isinstance(rhs, MXArray) and rhs.axis == -3:
        raise ValueError(
            f"grouped_matmul: the blocks of {rhs!r} run across its experts, so one expert cannot "
            "be read alone. Quantize it with axis=1, the contracted axis."
        )


def _bounds(group_sizes: Any, rows: int, groups: int) -> jax.Array:
    """The rows at which each group starts and ends."""
    sizes = jnp.asarray(group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(
            f"grouped_matmul: group_sizes must be integers, got {sizes.dtype}. "
            "Count each expert's rows with jnp.bincount."
        )
    if sizes.shape != (groups,):
        raise ValueError(
            f"grouped_matmul: rhs has {groups} experts, but group_sizes has shape {sizes.shape}. "
            "Give one size per expert, with zero for an expert without rows."
        )
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(group_sizes)):
        known = np.asarray(group_sizes)
        if (known < 0).any() or (isinstance(rows, int) and known.sum() > rows):
            raise ValueError(
                f"grouped_matmul: group_sizes {known.tolist()} do not fit the {rows} rows of lhs. "
                f"None may be negative, and their sum must be at most {rows}."
            )
    sizes = sharding.resharded(sizes, sharding.mesh_of(sizes), jax.P(None)).astype(jnp.int32)
    edges = jnp.minimum(jnp.cumulative_sum(jnp.clip(sizes, 0, rows), include_initial=True), rows)
    return jnp.stack([edges[:-1], edges[1:]], -1)


def _type(shape: Sequence[int], operands: Any, dtype: Any, out_sharding: Any) -> ShapedArray:
    check_shards("grouped_matmul", *operands)
    result = sharding.result_type(operands, dtype, shape, jax.P())
    return result if out_sharding is None else result.update(sharding=out_sharding)


def _grouped_type(x: Any, w: Any, bounds: Any, *, dtype: Any, out_sharding: Any, **_: Any) -> Any:
    return _type((x.shape[0], w.shape[2]), (x, w), dtype, out_sharding)


def _outer_type(x: Any, y: Any, bounds: Any, *, dtype: Any, out_sharding: Any, **_: Any) -> Any:
    return _type((bounds.shape[0], x.shape[1], y.shape[1]), (x, y), dtype, out_sharding)


def _split(operands: list[str], result: str, *_: Any, **__: Any) -> Split:
    """The experts stay where they are, and rows move to meet them."""

    def localize(axes: Any, x: Any, y: Any, bounds: jax.Array, **params: Any) -> Any:
        if axes["g"]:
            count = len(bounds) // lax.axis_size(axes["g"])
            bounds = lax.dynamic_slice_in_dim(bounds, lax.axis_index(axes["g"]) * count, count)
        if axes["m"]:
            bounds = jnp.clip(bounds - lax.axis_index(axes["m"]) * x.shape[0], 0, x.shape[0])
        return accumulating([i for i in "gmk" if i not in result], axes, x, y, bounds, **params)

    return Split([*operands, (None, None)], [result], anchor="g", localize=localize)


def _bind_like(primitive: Primitive, aval: Any, *operands: Any, backend: Any) -> jax.Array:
    params = {"dtype": aval.dtype, "out_sharding": sharding_like(aval, operands)}
    return base.bind(primitive, *operands, backend=backend, **params)


def _grouped_transpose(ct: Any, x: Any, w: Any, bounds: Any, *, backend: Any, **_: Any) -> Any:
    if ad.is_undefined_primal(x):
        flipped = shaping.transpose("", w, (0, 2, 1)) if isinstance(w, MXArray) else w.mT
        return _bind_like(grouped_p, x.aval, ct, flipped, bounds, backend=backend)
    with restore_backend(backend):
        x = widened(x) if isinstance(x, MXArray) else x
    return _bind_like(outer_p, w.aval, x, ct, bounds, backend=backend)


def _outer_transpose(ct: Any, x: Any, y: Any, bounds: Any, *, backend: Any, **_: Any) -> Any:
    if ad.is_undefined_primal(x):
        return _bind_like(grouped_p, x.aval, y, ct.mT, bounds, backend=backend)
    return _bind_like(grouped_p, y.aval, x, ct, bounds, backend=backend)


def _batch(
    primitive: Primitive, leaves: Sequence[Any], dims: Sequence[Any], **params: Any
) -> tuple[jax.Array, int]:
    """Examples have their own groups, so they take turns. Shared operands are not copied."""
    mapped = {i: jnp.moveaxis(leaves[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def example(own: dict[int, jax.Array]) -> jax.Array:
        return primitive.bind(*(own.get(i, x) for i, x in enumerate(leaves)), **params)

    return lax.map(example, mapped), 0


def _define(name: str, type_rule: Any, transpose: Any, operands: list[str], result: str) -> Any:
    primitive = base.define(name, type_rule, functools.partial(_split, operands, result))
    base.define_jvp(primitive, functools.partial(bilinear_jvp, primitive))
    base.define_transpose(primitive, transpose)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


grouped_p = _define("mx_grouped_matmul", _grouped_type, _grouped_transpose, ["mk", "gkn"], "mn")
outer_p = _define("mx_grouped_outer", _outer_type, _outer_transpose, ["mk", "mn"], "gkn")
