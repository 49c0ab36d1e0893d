"""The casts and the scaling operations."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx.checks import is_wide
from jax_mx.formats import E8M0_BIAS, E8M0_DTYPE, E8M0_NAN, Element, float_element
from jax_mx.lowering_rules.portable import softfloat
from jax_mx.lowering_rules.portable.softfloat import Number
from jax_mx.primitives.noise import Strides, random_bits, wrapped
from jax_mx.primitives.scaling_extf import repeat_blocks
from jax_mx.primitives.tangents import warn_if_narrow


def random_like(
    shape: tuple[int, ...], seed: jax.Array | None, strides: Strides | None
) -> jax.Array | None:
    """The random bits of each element, or None when rounding to nearest."""
    if seed is None or strides is None:
        return None
    trailing = range(seed.ndim - 1, len(shape))
    counter, stream = (jnp.expand_dims(seed[..., i], trailing) for i in (0, 1))
    for axis, stride in enumerate(strides):
        counter += lax.broadcasted_iota(np.uint32, shape, axis) * wrapped(stride)
    return random_bits(counter, stream)


def _narrowed(x: Number, element: Element, dtype: np.dtype, **rounding: Any) -> jax.Array:
    codes = softfloat.encode(x, element, **rounding)
    if is_wide(dtype):
        return softfloat.write(softfloat.decode(codes, element), dtype)
    return softfloat.from_codes(codes, dtype)


def saturating_cast(
    x: jax.Array,
    seed: jax.Array | None,
    *,
    element: Element,
    dtype: np.dtype,
    keep_inf: bool,
    strides: Strides | None,
    **_: Any,
) -> jax.Array:
    value = softfloat.read(x, softfloat.working_format(x.dtype))
    random = random_like(x.shape, seed, strides)
    return _narrowed(value, element, dtype, saturate=True, keep_inf=keep_inf, random=random)


def tangent_cast(x: jax.Array, *, dtype: np.dtype, operation: str, **_: Any) -> jax.Array:
    warn_if_narrow(operation, dtype)
    value = softfloat.read(x, softfloat.working_format(x.dtype))
    return softfloat.write(value, dtype, saturate=not is_wide(dtype))


def e8m0_codes(exponent: jax.Array, source: Number, limit: int = E8M0_BIAS) -> jax.Array:
    """The codes of `2^min(exponent, limit)`, or NaN where `source` is not finite."""
    codes = lax.clamp(np.int32(0), exponent + E8M0_BIAS, np.int32(limit + E8M0_BIAS))
    return jnp.where(source.is_inf | source.is_nan, E8M0_NAN, codes).astype(jnp.uint8)


def to_e8m0(x: jax.Array, *, rounding: str) -> jax.Array:
    value = softfloat.read(x, softfloat.working_format(x.dtype))
    exponent = value.exponent
    if rounding != "toward_zero":
        exponent += value.reaches(1.5) if rounding == "nearest" else value.exceeds(1)
    codes = e8m0_codes(exponent, value)
    return lax.bitcast_convert_type(codes, E8M0_DTYPE)


def _scaled(
    x: jax.Array, scale: jax.Array, exponent_only: bool, divide: bool, sticky: bool
) -> Number:
    """`x * scale` or `x / scale`, still to be rounded. `sticky` is that of `softfloat.divide`."""
    if exponent_only:
        scale = to_e8m0(scale, rounding="toward_zero")
    work = softfloat.working_format(x.dtype, scale.dtype)
    value = softfloat.read(x, work)
    # Codes are repeated, since XLA may rewrite the NaNs of a narrow float array as it moves them.
    codes = repeat_blocks(softfloat.codes_of(scale), x.shape)
    if scale.dtype == E8M0_DTYPE:
        power = softfloat.decode_e8m0(codes)
        return value.times_power_of_two(-power.exponent if divide else power.exponent, power.is_nan)
    factor = softfloat.decode(codes, float_element(scale.dtype), work)
    return (
        softfloat.divide(value, factor, sticky=sticky)
        if divide
        else softfloat.multiply(value, factor)
    )


def scaling_truncf(
    x: jax.Array,
    scale: jax.Array,
    seed: jax.Array | None,
    *,
    element: Element,
    dtype: np.dtype,
    saturate: bool,
    exponent_only: bool,
    strides: Strides | None,
    **_: Any,
) -> jax.Array:
    quotient = _scaled(x, scale, exponent_only, divide=True, sticky=False)
    random = random_like(x.shape, seed, strides)
    return _narrowed(quotient, element, dtype, saturate=saturate, random=random)


def scaling_extf(
    x: jax.Array, scale: jax.Array, *, dtype: np.dtype, exponent_only: bool, divide: bool, **_: Any
) -> jax.Array:
    return softfloat.write_rounded(_scaled(x, scale, exponent_only, divide, sticky=True), dtype)
