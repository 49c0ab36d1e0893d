"""IEEE conversion and arithmetic in integer operations.

XLA's own float operations flush subnormals, divide by way of a reciprocal, merge constant factors
and may drop a narrowing cast. Integer operations mean the same on every platform, folded or not,
and they fuse into one loop all the same.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx.checks import work_dtype
from jax_mx.formats import (
    E8M0_BIAS,
    E8M0_DTYPE,
    E8M0_NAN,
    F32,
    F64,
    Element,
    Encoding,
    float_element,
)
from jax_mx.primitives.noise import FRACTION_BITS

# Zero takes an exponent so low that it rounds to zero under any scale.
_ZERO_EXPONENT = -(1 << 14)


class Number(NamedTuple):
    """`significand * 2^(exponent - top)`, with the leading one at bit `top` unless it is zero.

    The significand is uint32, or uint64 where f64 is involved. Its lowest bit may be sticky.
    """

    negative: jax.Array
    exponent: jax.Array
    significand: jax.Array
    is_inf: jax.Array
    is_nan: jax.Array

    @property
    def top(self) -> int:
        return 8 * self.significand.dtype.itemsize - 2

    @property
    def is_zero(self) -> jax.Array:
        return self.significand == 0

    def exceeds(self, significand: float) -> jax.Array:
        """Whether the significand, read as a number in [1, 2), is above the given one."""
        return self.significand > self.significand.dtype.type(int(significand * 2**self.top))

    def reaches(self, significand: float) -> jax.Array:
        return self.significand >= self.significand.dtype.type(int(significand * 2**self.top))

    def times_power_of_two(self, exponent: jax.Array, is_nan: jax.Array) -> Number:
        return self._replace(exponent=self.exponent + exponent, is_nan=self.is_nan | is_nan)


def working_format(*dtypes: Any) -> Element:
    """The format in which operands of these types are multiplied or divided."""
    return float_element(work_dtype(*dtypes))


def _word(bits: int) -> Any:
    return np.dtype(f"uint{bits}").type


def decode(codes: jax.Array, element: Element, work: Element = F32) -> Number:
    """Read unsigned codes, with room for arithmetic in `work`."""
    word, mantissa_bits = _word(work.bits), element.mantissa_bits
    codes, sign_bit = codes.astype(word), word(element.sign_bit)
    negative = codes >= sign_bit
    if element.encoding is Encoding.INTEGER:
        magnitude = jnp.where(negative, 2 * sign_bit - codes, codes)
        field, steps = jnp.ones_like(codes), magnitude
    else:
        magnitude = codes & (sign_bit - 1)
        field = jnp.maximum(magnitude >> mantissa_bits, 1)
        steps = magnitude - ((field - 1) << mantissa_bits)
    shift = jnp.maximum(lax.clz(steps), 1) - 1
    exponent = (field - shift).astype(jnp.int32) + (work.bits - 2 - mantissa_bits - element.bias)
    is_inf = is_nan = jnp.zeros_like(negative)
    if element.encoding is Encoding.IEEE:
        is_inf = magnitude == word(element.max_code + 1)
        is_nan = magnitude > word(element.max_code + 1)
    elif element.has_nan:
        is_nan = (magnitude if element.encoding is Encoding.FN else codes) == element.nan_code
    exponent = jnp.where(steps == 0, _ZERO_EXPONENT, exponent)
    return Number(negative, exponent, steps << shift, is_inf, is_nan)


def decode_e8m0(codes: jax.Array, work: Element = F32) -> Number:
    one = jnp.full_like(codes, 1 << (work.bits - 2), _word(work.bits))
    never = jnp.zeros_like(codes, bool)
    return Number(never, codes.astype(jnp.int32) - E8M0_BIAS, one, never, codes == E8M0_NAN)


def encode(
    x: Number,
    element: Element,
    *,
    saturate: bool = False,
    keep_inf: bool = False,
    random: jax.Array | None = None,
) -> jax.Array:
    """Round to nearest even, or by the uint32 `random`; return codes as wide as the significand."""
    word, mantissa_bits = x.significand.dtype.type, element.mantissa_bits
    exponent = jnp.clip(x.exponent, element.emin, element.emax + 1)
    # The number of significand bits below one step of the result.
    below = x.top - mantissa_bits + jnp.maximum(element.emin - x.exponent, 0)

    def shifted(value: jax.Array, by: jax.Array) -> jax.Array:
        return jnp.where(by <= x.top + 1, value >> jnp.minimum(by, x.top + 1).astype(word), 0)

    if random is None:
        place = jnp.minimum(below, x.top + 1).astype(word)
        under_half = (word(1) << (place - 1)) - 1
        steps = shifted(x.significand + under_half + ((x.significand >> place) & 1), below)
    else:
        threshold = (random >> (32 - FRACTION_BITS)).astype(word)
        steps = (shifted(x.significand, below - FRACTION_BITS) + threshold) >> FRACTION_BITS
    # A carry out of the mantissa steps into the next exponent by itself.
    magnitude = ((exponent - element.emin).astype(word) << mantissa_bits) + steps

    # The code after the largest one is what overflow gives: infinity, or else NaN.
    overflows = element.has_nan and not saturate
    magnitude = jnp.minimum(magnitude, word(element.max_code + overflows))
    infinite = word(element.max_code + (overflows or (element.has_nan and keep_inf)))
    magnitude = jnp.where(x.is_inf, infinite, magnitude)
    magnitude = jnp.where(x.is_nan, word(element.nan_code), magnitude)

    if element.encoding is Encoding.INTEGER:
        return jnp.where(x.negative, -magnitude, magnitude) & (2 * element.sign_bit - 1)
    if element.encoding is Encoding.FNUZ:
        negative = x.negative & (magnitude != 0)
    elif element.bits == 8:
        negative = x.negative
    else:  # A wide NaN is the positive quiet one, and the zero that stands for NaN is +0.
        negative = x.negative & ~x.is_nan
    return magnitude | (negative.astype(word) << (element.bits - 1))


def codes_of(x: jax.Array) -> jax.Array:
    """The bit patterns of a float array."""
    bits = 8 if x.dtype == E8M0_DTYPE else float_element(x.dtype).bits
    codes = lax.bitcast_convert_type(x, jnp.dtype(f"uint{bits}"))
    return codes.astype(jnp.uint8) if bits < 8 else codes


def from_codes(codes: jax.Array, dtype: Any) -> jax.Array:
    unsigned = jnp.dtype(f"uint{float_element(dtype).bits}")
    return lax.bitcast_convert_type(codes.astype(unsigned), dtype)


def read(x: jax.Array, work: Element = F32) -> Number:
    """Take a float array apart."""
    if x.dtype == E8M0_DTYPE:
        return decode_e8m0(codes_of(x), work)
    return decode(codes_of(x), float_element(x.dtype), work)


def constant(value: float) -> Number:
    return read(jnp.asarray(value, jnp.float32))


def write(x: Number, dtype: Any, *, saturate: bool = False) -> jax.Array:
    """Round to an array of a signed float dtype."""
    element = float_element(dtype)
    if element.bits > x.top + 2:
        x = x._replace(significand=x.significand.astype(jnp.uint64) << 32)
    return from_codes(encode(x, element, saturate=saturate), dtype)


def rounded(x: Number) -> Number:
    """Round to the working format: f32, or f64 for a 64-bit significand."""
    work = _work_of(x)
    return decode(encode(x, work), work, work)


def _work_of(x: Number) -> Element:
    return F64 if x.significand.dtype == np.uint64 else F32


def _integer_significand(x: Number) -> jax.Array:
    """The significand as a signed integer of the working format's precision."""
    work = _work_of(x)
    return (x.significand >> (x.top - work.mantissa_bits)).astype(f"int{work.bits}")


def _normalised(value: jax.Array, inexact: jax.Array, point: int, like: Number) -> tuple[Any, Any]:
    """Align an integer whose leading one is at bit `point` or the next; say which it was."""
    value = value.astype(like.significand.dtype)
    carry = value >> (point + 1)
    return (value << (like.top - point - carry)) | inexact.astype(value.dtype), carry != 0


def multiply(a: Number, b: Number) -> Number:
    """The IEEE product in the working format."""
    work = _work_of(a)
    p, q = _integer_significand(a), _integer_significand(b)
    # The float product gives the high part to within a few units. The exact remainder is then
    # small, so arithmetic that wraps around finds it.
    low_bits = work.mantissa_bits - 2
    high = (p.astype(work.dtype) * q.astype(work.dtype) * 2.0**-low_bits).astype(p.dtype)
    remainder = p * q - (high << low_bits)
    high += remainder >> low_bits
    inexact = (remainder & ((1 << low_bits) - 1)) != 0
    significand, carry = _normalised(high, inexact, work.mantissa_bits + 2, a)
    is_nan = a.is_nan | b.is_nan | (a.is_inf & b.is_zero) | (a.is_zero & b.is_inf)
    exponent = a.exponent + b.exponent + carry.astype(jnp.int32)
    return rounded(
        Number(a.negative ^ b.negative, exponent, significand, a.is_inf | b.is_inf, is_nan)
    )


def divide(a: Number, b: Number) -> Number:
    """The IEEE quotient in the working format. A NaN has the sign that a number would have."""
    work = _work_of(a)
    p, q = _integer_significand(a), jnp.maximum(_integer_significand(b), 1 << work.mantissa_bits)
    point = work.mantissa_bits + 2
    reciprocal = 1 / q.astype(work.dtype)
    # As in `multiply`: estimate in floats, then correct by the exact remainder.
    quotient = (p.astype(work.dtype) * reciprocal * 2.0 ** (point + 1)).astype(p.dtype)
    remainder = (p << (point + 1)) - quotient * q
    correction = jnp.round(remainder.astype(work.dtype) * reciprocal).astype(p.dtype)
    remainder -= correction * q
    quotient += correction - (remainder < 0).astype(p.dtype)
    significand, carry = _normalised(quotient, remainder != 0, point, a)
    exponent = jnp.where(b.is_inf, _ZERO_EXPONENT, a.exponent - b.exponent - 1 + carry)
    is_nan = a.is_nan | b.is_nan | (a.is_inf & b.is_inf) | (a.is_zero & b.is_zero)
    negative = a.negative ^ b.negative
    result = rounded(Number(negative, exponent, significand, a.is_inf | b.is_zero, is_nan))
    return result._replace(negative=negative)
