"""Multiplication by a scale, with one rounding to a wide type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_mx import checks
from jax_mx.backend import Backend, current_backend, restore_backend
from jax_mx.checks import work_dtype
from jax_mx.formats import E8M0_DTYPE
from jax_mx.primitives import base, noise
from jax_mx.primitives.round_trip import around_cast
from jax_mx.primitives.sharding import (
    Split,
    axis_names,
    cast_operand,
    mesh_of,
    repeat_along,
    require_whole_blocks,
    resharded,
    result_type,
    spec_of,
)
from jax_mx.primitives.tangents import cast_tangent, refuse_scaled_cotangent


def scaling_extf(
    x: ArrayLike, scale: ArrayLike, dtype: DTypeLike = jnp.float32, *, exponent_only: bool = False
) -> jax.Array:
    """Return `x * scale` as `dtype`: the IEEE f32 product (f64 if an operand is), rounded once.

    `scale` broadcasts against `x`, or has one value per block: the same rank, and each dimension
    dividing that of `x`. `exponent_only=True` uses `to_e8m0(scale)` in its place. Subnormals are
    kept. The result is differentiable in a wide `x` and `scale`, and through a narrow `x` that is
    the very result of `scaling_truncf` or `saturating_cast`. Any other narrow `x` would have to
    hold a scaled gradient, so reverse mode raises a TypeError.

    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0], jnp.float8_e4m3fn)
    >>> mx.scaling_extf(x, jnp.array([0.5, 10.0])).tolist()
    [0.5, 1.0, 30.0, 40.0]
    """
    params = {
        "dtype": checks.wide_dtype("scaling_extf", "dtype", dtype),
        "exponent_only": bool(exponent_only),
        "divide": False,
        "backend": current_backend(),
    }

    def widen(*operands: Any) -> jax.Array:
        return base.bind(scaling_extf_p, *scaled_operands("scaling_extf", *operands), **params)

    return around_cast(widen, x, scale)


def unscaled(x: jax.Array, dtype: Any) -> jax.Array:
    """The values of a narrow array. Unlike `astype`, this saturates its gradient, and warns."""
    backend = current_backend()

    @jax.custom_jvp
    def widen(x: jax.Array) -> jax.Array:
        with restore_backend(backend):
            return scaling_extf(x, 1.0, dtype)

    widen.defjvps(lambda dot, *_: widen_tangent("widening", dot, dtype, backend, scaled=False))
    return around_cast(widen, x)


def scaled_operands(operation: str, x: Any, scale: Any) -> tuple[jax.Array, jax.Array]:
    """Give `x` and `scale` one rank, with each dimension of `scale` dividing that of `x`."""
    # As in jax.numpy, a Python number does not promote the other operand to f64.
    work = work_dtype(*(v.dtype for v in (x, scale) if checks.has_own_dtype(v)))
    if checks.has_own_dtype(x) or checks.has_own_dtype(scale):
        x, scale = (checks.weak_as(v, work) for v in (x, scale))
    x = cast_operand(operation, "x", x)
    scale = cast_operand(operation, "scale", scale)
    rank = max(x.ndim, scale.ndim)
    sizes, counts = ((1,) * (rank - v.ndim) + v.shape for v in (x, scale))
    for size, count in zip(sizes, counts, strict=True):
        per_block = x.ndim == scale.ndim and 0 < count <= size and size % count == 0
        if not (per_block or size == count or 1 in (size, count)):
            raise ValueError(
                f"{operation}: a scale of shape {scale.shape} does not fit x of shape {x.shape}. "
                "It must broadcast against x, or have x's rank with each dimension dividing x's."
            )
    shape = tuple(count if size == 1 else size for size, count in zip(sizes, counts, strict=True))
    scale = jnp.expand_dims(scale, range(rank - scale.ndim))
    return x if x.shape == shape else jnp.broadcast_to(x, shape), scale


def repeat_blocks(scale: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Repeat a per-block array until it broadcasts against `shape`."""
    for axis, size in enumerate(shape):
        if scale.shape[axis] not in (1, size):
            scale = repeat_along(scale, size // scale.shape[axis], axis)
    return scale


def scale_tangent(
    operation: str, scale: jax.Array, tangent: jax.Array, like: jax.Array, params: dict[str, Any]
) -> jax.Array:
    """The tangent of the scale that is used, in the dtype of `like` and ready to broadcast."""
    tangent = widen_tangent(operation, tangent, like.dtype, params["backend"])
    if params["exponent_only"]:  # The exponent follows the magnitude.
        negative = jnp.signbit(lax.stop_gradient(scale).astype(like.dtype))
        tangent = jnp.where(negative, -tangent, tangent)
    repeated = repeat_blocks(tangent, like.shape)
    entries = zip(spec_of(like), repeated.shape, strict=True)
    return resharded(repeated, mesh_of(like), jax.P(*(None if n == 1 else e for e, n in entries)))


def widen_tangent(
    operation: str, tangent: jax.Array, dtype: Any, backend: Backend, *, scaled: bool = True
) -> jax.Array:
    if tangent.dtype == E8M0_DTYPE:
        raise TypeError(
            f"{operation}: cannot differentiate with respect to a float8_e8m0fnu array, which has "
            "no zero and no sign. Hold it constant with lax.stop_gradient, or learn a float32 "
            "scale and pass `exponent_only=True`."
        )
    return cast_tangent(operation, tangent, dtype, backend, scaled=scaled)


def scaled_type(operation: str, x: ShapedArray, scale: ShapedArray, dtype: np.dtype) -> ShapedArray:
    """The type of an elementwise result: each axis is split as in `x`, or else as in `scale`."""
    taken = set(axis_names(*spec_of(x)))
    spec = [
        own or (None if taken & set(axis_names(other)) else other)
        for own, other in zip(spec_of(x), spec_of(scale), strict=True)
    ]
    result = result_type([x, scale], dtype, spec=spec)
    for axis, count in enumerate(scale.shape):
        if spec[axis] is not None and count != 1:
            require_whole_blocks(operation, result, axis, x.shape[axis] // count)
    return result


def scaled_split(x: ShapedArray, scale: ShapedArray, seed: Any = None, **_: Any) -> Split:
    axes = range(x.ndim)
    return noise.seeded(seed, [axes, [None if scale.shape[i] == 1 else i for i in axes]], [axes])


def _scaling_extf_type(
    x: ShapedArray, scale: ShapedArray, *, dtype: np.dtype, **_: Any
) -> ShapedArray:
    return scaled_type("scaling_extf", x, scale, dtype)


def _scaling_extf_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (x, scale), (x_dot, scale_dot) = primals, tangents
    backend, work = params["backend"], work_dtype(x.dtype, scale.dtype)

    # Tangents go through this primitive too, because XLA's own arithmetic would flush the scale
    # of a zero block, 2^-127, to zero.
    def scaled(value: jax.Array, by: jax.Array, **changes: Any) -> jax.Array:
        return base.bind(scaling_extf_p, value, by, **{**params, "dtype": work, **changes})

    terms = []
    if not base.is_zero(x_dot):
        terms.append(scaled(widen_tangent("scaling_extf", x_dot, work, backend), scale))
    if not base.is_zero(scale_dot):
        if params["divide"]:
            slope = -scaled(scaled(x, scale), scale)
        else:
            slope = scaled(x, jnp.ones_like(scale, work))
        terms.append(slope * scale_tangent("scaling_extf", scale, scale_dot, slope, params))
    tangent = sum(terms[1:], terms[0]).astype(params["dtype"])
    return base.bind(scaling_extf_p, x, scale, **params), tangent


def _scaling_extf_transpose(ct: Any, x: Any, scale: Any, **params: Any) -> jax.Array:
    if not ad.is_undefined_primal(x):
        raise TypeError("scaling_extf: can be transposed in x only. Use jax.vjp for the scale.")
    refuse_scaled_cotangent("scaling_extf", x.aval.dtype)
    work = work_dtype(x.aval.dtype, scale.dtype)
    ct = base.bind(scaling_extf_p, ct, scale, **{**params, "dtype": work})
    ct = resharded(ct, mesh_of(x.aval, ct), x.aval.sharding.spec)
    return ct.astype(x.aval.dtype)


# `divide=True` gives `x / scale`. Only derivative rules use it.
scaling_extf_p = base.define("mx_scaling_extf", _scaling_extf_type, scaled_split)
base.define_jvp(scaling_extf_p, _scaling_extf_jvp)
base.define_transpose(scaling_extf_p, _scaling_extf_transpose)
base.define_batching(scaling_extf_p, shared=lambda position: position == 1)
