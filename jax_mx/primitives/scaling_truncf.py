"""Division by a scale, with one rounding to a narrow float type."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jax_mx.backend import current_backend
from jax_mx.checks import work_dtype
from jax_mx.primitives import base, noise
from jax_mx.primitives.round_trip import bind_cast
from jax_mx.primitives.saturating_cast import narrow_target, saturates
from jax_mx.primitives.scaling_extf import (
    scale_tangent,
    scaled_operands,
    scaled_split,
    scaled_type,
    scaling_extf_p,
    widen_tangent,
)
from jax_mx.primitives.tangents import cast_tangent


def scaling_truncf(
    x: ArrayLike,
    scale: ArrayLike,
    dtype: DTypeLike,
    *,
    saturate: bool = True,
    exponent_only: bool = False,
    key: jax.Array | None = None,
    store_as: DTypeLike | None = None,
) -> jax.Array:
    """Round `x / scale`, the IEEE f32 quotient (f64 if an operand is), to the narrow `dtype`.

    `scale` and `exponent_only` are as in `scaling_extf`; `key` and `store_as` are as in
    `saturating_cast`. With `saturate=False`, fp8 overflows to infinity or NaN; fp4 and fp6 always
    saturate. The gradient is that of the quotient, in `x` and in a wide `scale`, and zero where
    the value saturates. In reverse mode a narrow result must go straight into `scaling_extf` or a
    product; otherwise pass `store_as`.

    >>> x = jnp.array([1200.0, 9000.0])
    >>> mx.scaling_truncf(x, 240.0, jnp.float4_e2m1fn, store_as=jnp.float32).tolist()
    [4.0, 6.0]
    """
    x, scale = scaled_operands("scaling_truncf", x, scale)
    element, result = narrow_target("scaling_truncf", dtype, store_as)
    seed, strides = noise.seed_and_strides("scaling_truncf", key, x.shape)
    return bind_cast(
        scaling_truncf_p,
        x,
        scale,
        seed,
        element=element,
        dtype=result,
        saturate=bool(saturate) or not element.has_nan,
        exponent_only=bool(exponent_only),
        strides=strides,
        backend=current_backend(),
    )


def _scaling_truncf_type(
    x: ShapedArray, scale: ShapedArray, seed: Any, *, dtype: np.dtype, **_: Any
) -> ShapedArray:
    return scaled_type("scaling_truncf", x, scale, dtype)


def _scaling_truncf_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    (x, scale), (x_dot, scale_dot) = primals[:2], tangents[:2]
    backend, work = params["backend"], work_dtype(x.dtype, scale.dtype)

    def divided(value: jax.Array) -> jax.Array:
        options = {"exponent_only": params["exponent_only"], "backend": backend}
        return base.bind(scaling_extf_p, value, scale, dtype=work, divide=True, **options)

    quotient = divided(x)

    def unsaturated(value: jax.Array) -> jax.Array:
        if not params["saturate"]:
            return value
        return jnp.where(saturates(quotient, params["element"]), 0, value)

    # d(x / s) = (dx - (x / s) ds) / s. A saturated quotient may be infinite, so it is masked
    # before it meets a zero cotangent.
    terms = []
    if not base.is_zero(x_dot):
        terms.append(widen_tangent("scaling_truncf", x_dot, work, backend))
    if not base.is_zero(scale_dot):
        change = scale_tangent("scaling_truncf", scale, scale_dot, quotient, params)
        terms.append(-unsaturated(quotient) * change)
    tangent = unsaturated(divided(sum(terms[1:], terms[0])))
    return (
        base.bind(scaling_truncf_p, *primals, **params),
        cast_tangent("scaling_truncf", tangent, params["dtype"], backend),
    )


scaling_truncf_p = base.define("mx_scaling_truncf", _scaling_truncf_type, scaled_split)
base.define_jvp(scaling_truncf_p, _scaling_truncf_jvp)
base.define_batching(scaling_truncf_p, shared=lambda position: position == 1, update=noise.batched)
