"""Rounding to a narrow float type, stopping at its largest finite value."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jax_mx import checks
from jax_mx.backend import current_backend
from jax_mx.checks import work_dtype
from jax_mx.formats import Element
from jax_mx.primitives import base, noise
from jax_mx.primitives.round_trip import bind_cast
from jax_mx.primitives.scaling_extf import widen_tangent
from jax_mx.primitives.sharding import Split, cast_operand, result_type
from jax_mx.primitives.tangents import cast_tangent


def saturating_cast(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    keep_inf: bool = False,
    key: jax.Array | None = None,
    store_as: DTypeLike | None = None,
) -> jax.Array:
    """Round to the narrow `dtype`, ties to even, stopping at its largest finite value.

    - `dtype`: float8_e4m3fn, float8_e5m2, their fnuz forms, float6_e2m3fn, float6_e3m2fn or
      float4_e2m1fn.
    - `keep_inf`: let an infinity through to the plain conversion, instead of saturating it.
    - `key`: a JAX random key, with which the rounding is stochastic.
    - `store_as`: a wide dtype that holds the rounded values. fp6 requires it, and it keeps
      gradients wide.

    NaN stays NaN, or becomes zero in fp4 and fp6. The gradient is straight-through, and zero where
    the value saturates.

    >>> float(mx.saturating_cast(1000.0, jnp.float8_e4m3fn))
    448.0
    """
    x = cast_operand("saturating_cast", "x", x)
    element, result = narrow_target("saturating_cast", dtype, store_as)
    seed, strides = noise.seed_and_strides("saturating_cast", key, x.shape)
    return bind_cast(
        saturating_cast_p,
        x,
        seed,
        element=element,
        dtype=result,
        keep_inf=bool(keep_inf),
        strides=strides,
        backend=current_backend(),
    )


def narrow_target(operation: str, dtype: Any, store_as: Any) -> tuple[Element, np.dtype]:
    """The element to round to, and the dtype of the array that holds the result."""
    element = checks.narrow_element(operation, dtype)
    if store_as is not None:
        return element, checks.wide_dtype(operation, "store_as", store_as)
    if element.bits == 6:
        raise TypeError(
            f"{operation}: XLA cannot hold {element.dtype} arrays. Pass `store_as=jnp.float32` to "
            "get its values in a wide array, or use mx.quantize for packed fp6."
        )
    return element, jnp.dtype(element.dtype)


def saturates(value: jax.Array, element: Element) -> jax.Array:
    """Where `value` lies beyond the element's range, and so passes no gradient."""
    return jnp.abs(lax.stop_gradient(value).astype(work_dtype(value.dtype))) > element.max


def _saturating_cast_type(x: ShapedArray, seed: Any, *, dtype: np.dtype, **_: Any) -> ShapedArray:
    return result_type([x], dtype)


def _saturating_cast_split(x: ShapedArray, seed: Any, **_: Any) -> Split:
    return noise.seeded(seed, [range(x.ndim)], [range(x.ndim)])


def _saturating_cast_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, jax.Array]:
    x, backend = primals[0], params["backend"]
    tangent = widen_tangent(
        "saturating_cast", tangents[0], work_dtype(x.dtype), backend, scaled=False
    )
    tangent = jnp.where(saturates(x, params["element"]), 0, tangent)
    return (
        base.bind(saturating_cast_p, *primals, **params),
        cast_tangent("saturating_cast", tangent, params["dtype"], backend, scaled=False),
    )


saturating_cast_p = base.define("mx_saturating_cast", _saturating_cast_type, _saturating_cast_split)
base.define_jvp(saturating_cast_p, _saturating_cast_jvp)
base.define_batching(saturating_cast_p, update=noise.batched)
