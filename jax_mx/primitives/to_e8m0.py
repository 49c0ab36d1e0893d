"""Rounding to a power-of-two scale."""

from __future__ import annotations

from typing import Any

import jax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jax_mx.formats import E8M0_DTYPE
from jax_mx.primitives import base, tangents
from jax_mx.primitives.sharding import axis_by_axis, cast_operand, result_type

_ROUNDINGS = ("toward_zero", "nearest", "up")


def to_e8m0(x: ArrayLike, *, rounding: str = "toward_zero") -> jax.Array:
    """Round `abs(x)` to a `float8_e8m0fnu`: "toward_zero", "nearest" (ties up) or "up".

    Finite values stay within bytes 0 to 254, so zero gives 2^-127. Infinity and NaN give NaN.
    The result is a constant to differentiation, with a warning.

    >>> float(mx.to_e8m0(3.0)), float(mx.to_e8m0(3.0, rounding="nearest"))
    (2.0, 4.0)
    """
    if rounding not in _ROUNDINGS:
        raise ValueError(
            f"to_e8m0: unknown rounding {rounding!r}. Use one of {', '.join(_ROUNDINGS)}."
        )
    return base.bind(to_e8m0_p, cast_operand("to_e8m0", "x", x), rounding=rounding)


def _to_e8m0_type(x: ShapedArray, *, rounding: str) -> ShapedArray:
    return result_type([x], E8M0_DTYPE)


def _to_e8m0_jvp(primals: Any, _: Any, *, rounding: str) -> tuple[jax.Array, Any]:
    tangents.warn(
        "to_e8m0: float8_e8m0fnu has no zero and no sign, so it cannot carry a gradient and this "
        "scale is held constant. Say so with `to_e8m0(lax.stop_gradient(x))`, or learn the scale "
        "by passing it in float32 with `exponent_only=True`."
    )
    scale = base.bind(to_e8m0_p, jax.lax.stop_gradient(primals[0]), rounding=rounding)
    return scale, base.zero_tangent(scale)


to_e8m0_p = base.define("mx_to_e8m0", _to_e8m0_type, axis_by_axis)
base.define_jvp(to_e8m0_p, _to_e8m0_jvp)
base.define_batching(to_e8m0_p)
