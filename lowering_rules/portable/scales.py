"""The scale rules: from a block's largest magnitude to its stored scale, and back to a divisor."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx import compat
from jax_mx.formats import (
    E4M3,
    E8M0_BIAS,
    F32,
    MIN_TENSOR_SCALE,
    Element,
    Format,
    float_element,
    largest_exponent,
    largest_factor,
)
from jax_mx.lowering_rules.portable import softfloat
from jax_mx.lowering_rules.portable.elementwise import e8m0_codes
from jax_mx.lowering_rules.portable.softfloat import Number
from jax_mx.primitives.block_scales import spoiled


def settled(scales: jax.Array) -> jax.Array:
    """The same scales. Fused into each of their uses, their long formulas would compile slowly."""
    bits = lax.bitcast_convert_type(scales, f"uint{8 * scales.dtype.itemsize}")
    return lax.bitcast_convert_type(compat.computed_once(bits), scales.dtype)


def magnitude_codes(x: jax.Array) -> jax.Array:
    """Bits that order as `abs(x)` does, with NaN on top. A float maximum may drop NaN."""
    codes = softfloat.codes_of(x)
    return codes & codes.dtype.type(float_element(x.dtype).sign_bit - 1)


def read_magnitude(codes: jax.Array, dtype: np.dtype) -> Number:
    value = softfloat.decode(codes, float_element(dtype), softfloat.working_format(dtype))
    return value._replace(negative=False)


def _in_f32(largest: Number) -> Number:
    """A magnitude that is taken to be finite."""
    if largest.significand.dtype != np.uint32:
        largest = softfloat.read(softfloat.write(largest, np.float32, saturate=True))
    return largest.finite()._replace(negative=False)


def tensor_scale(
    x: jax.Array, signs: None = None, *, element: Element, batch_ndim: int, **_: Any
) -> jax.Array:
    codes = magnitude_codes(x)
    finite = jnp.where(codes > codes.dtype.type(float_element(x.dtype).max_code), 0, codes)
    largest = jnp.max(finite, axis=range(batch_ndim, x.ndim), initial=0)
    top = E4M3.max * element.max
    scale = softfloat.divide(_in_f32(read_magnitude(largest, x.dtype)), softfloat.constant(top))
    return settled(
        jnp.clip(softfloat.write(scale, np.float32), MIN_TENSOR_SCALE, largest_factor(top))
    )


class TensorScale(NamedTuple):
    """One per row. A computed one is so large that no subnormal scale can matter beside it."""

    values: jax.Array
    is_computed: bool


def candidate_scales(
    magnitudes: jax.Array,
    source: np.dtype,
    format: Format,
    rule: str,
    tensor_scale: TensorScale | None,
    stochastic: bool,
) -> list[jax.Array]:
    """Each block's stored scale; for "mse", every scale to try, the preferred one first."""
    largest = read_magnitude(magnitudes, source)
    element, is_spoiled = format.element, largest.is_inf | largest.is_nan
    if format.scale == "e8m0":
        return _e8m0_candidates(largest, element, rule, largest_exponent(element, source))

    def over(top: float, *, sticky: bool) -> Number:
        return softfloat.divide(_in_f32(largest), softfloat.constant(top), sticky=sticky)

    if tensor_scale is None:
        bits = softfloat.encode(over(element.max, sticky=True), F32)
        bits = jnp.minimum(bits, largest_factor(element.max).view(np.uint32))
        return [spoiled(bits.view(np.float32), format, is_spoiled)]

    def e4m3_code(top: float) -> jax.Array:
        scale = over(top, sticky=not tensor_scale.is_computed)
        if tensor_scale.is_computed:
            by = softfloat.read_normal(tensor_scale.values[..., None])
        else:
            scale, by = (
                _in_f32(softfloat.rounded(scale)),
                softfloat.read(tensor_scale.values[..., None]),
            )
        ratio = softfloat.divide(scale, by)
        # A scale that was rounded down would clip, and clipping is biased. Full noise rounds up.
        random = np.uint32(2**32 - 1) if stochastic else None
        ratio = ratio._replace(negative=False, is_nan=False)
        return jnp.maximum(softfloat.encode(ratio, E4M3, saturate=True, random=random), 1)

    codes = [e4m3_code(element.max)]
    if rule == "mse":
        neighbours = jnp.maximum(codes[0] - 1, 1), jnp.minimum(codes[0] + 1, E4M3.max_code)
        codes += [*neighbours, e4m3_code(2.0**element.emax)]
    return [spoiled(code.astype(jnp.uint8), format, is_spoiled) for code in codes]


def _e8m0_candidates(largest: Number, element: Element, rule: str, limit: int) -> list[jax.Array]:
    floor = largest.exponent - element.emax
    if rule == "mse":
        floor = jnp.clip(floor, -E8M0_BIAS, E8M0_BIAS)
        return [e8m0_codes(floor + step, largest, limit) for step in (0, -1, 1)]
    up: Any = {
        "floor": False,
        "ceil": largest.exceeds(1),
        "rceil": largest.exceeds(element.max / 2.0**element.emax),
        "even": largest.reaches(2 - 2.0 ** -(element.mantissa_bits + 1)),
    }[rule]
    return [e8m0_codes(floor + up, largest, limit)]


def read_scales(scales: jax.Array, format: Format, work: Element = F32) -> Number:
    """The values of stored block scales."""
    if format.scale == "e8m0":
        return softfloat.decode_e8m0(scales, work)
    if format.scale == "e4m3":
        return softfloat.decode(scales, E4M3, work)
    return softfloat.read(scales, work)


def divided(x: jax.Array, scales: jax.Array, format: Format, tensor_scale: Any) -> Number:
    """Blocks `x[..., blocks, block_size]` over their scales, wherever those are not NaN."""
    work = softfloat.working_format(x.dtype)
    value, divisor = softfloat.read(x, work).finite(), scales[..., None]
    if format.scale == "e8m0":
        return value.times_power_of_two(-read_scales(divisor, format).exponent)
    if tensor_scale and tensor_scale.is_computed:
        divisor = softfloat.floats(divisor, E4M3) * tensor_scale.values[..., None, None]
        divisor = settled(jnp.where(divisor > 0, divisor, 1))
        if work is F32:
            by = softfloat.read_normal(divisor)._replace(is_inf=divisor == np.inf)
            return softfloat.divide(value, by)
    elif tensor_scale:
        scale = read_scales(divisor, format).finite()._replace(negative=False)
        product = softfloat.multiply(scale, softfloat.read(tensor_scale.values[..., None, None]))
        divisor = settled(softfloat.write(product._replace(is_nan=False), np.float32))
    # Only a block of zeros, or of values too small to matter, has a scale of zero.
    by = softfloat.read(jnp.where(magnitude_codes(divisor) == 0, 1, divisor), work)
    return softfloat.divide(value, by._replace(is_zero=False, is_nan=False))
