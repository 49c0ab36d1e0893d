"""Between bit patterns and f32 values, with ordinary instructions that every target has."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from jax_mx.formats import E8M0_DTYPE, Element, Encoding, float_element
from jax_mx.lowering_rules.rocm.values import F32, I8, I16, I32, Type, Value, integer, select, stack

SIGN, EXPONENT, QUIET_NAN = 0x80000000, 0x7F800000, 0x7FC00000

_MLIR_NAMES = {
    "float32": "f32",
    "bfloat16": "bf16",
    "float16": "f16",
    "e4m3": "f8E4M3FN",
    "e5m2": "f8E5M2",
    "e4m3fnuz": "f8E4M3FNUZ",
    "e5m2fnuz": "f8E5M2FNUZ",
    "e2m3": "f6E2M3FN",
    "e3m2": "f6E3M2FN",
    "e2m1": "f4E2M1FN",
}
E8M0 = Type("f8E8M0FNU", 8)


def mlir_type(element: Element) -> Type:
    return Type(_MLIR_NAMES[element.name], element.bits)


def bits_of(dtype: np.dtype) -> int:
    return 8 if dtype == E8M0_DTYPE else float_element(dtype).bits


@dataclasses.dataclass(frozen=True)
class Exponent:
    """A power of two: the exponent field of the f32 `carrier`, whose other bits mean nothing.

    The scaled conversions read a scale in just this way, so they accept nothing but this class.
    A scale that counts by its value is a plain `Value`, and cannot reach them by mistake.
    """

    carrier: Value

    @classmethod
    def from_e8m0(cls, code: Value) -> Exponent:
        return cls((code << 23).view(F32))

    def _field(self) -> Value:
        return self.carrier.view(I32) & EXPONENT

    def is_nan(self) -> Value:
        return self._field().equals(EXPONENT)

    def value(self) -> Value:
        """Field 0 stands for the subnormal 2^-127, and field 255 for NaN."""
        return select(self.is_nan(), QUIET_NAN, self._field().at_least(1 << 22)).view(F32)

    def reciprocal(self) -> Value:
        """The exact reciprocal. That of NaN is meaningless."""
        return ((254 << 23) - self._field()).at_least(1 << 22).view(F32)


def unpack(words: Value, bits: int, count: int) -> Value:
    """The first `count` codes of a bit string, one to an i32."""
    # A lone byte goes by shifts: on a vector of one, LLVM's gfx1250 back end can loop for ever.
    if bits >= 8 and bits * count > 8:
        return words.view(integer(bits))[:count].to(I32)
    codes = []
    for word, shift in (divmod(i * bits, 32) for i in range(count)):
        code = words[word] >> shift
        codes.append(code | (words[word + 1] << (32 - shift)) if shift + bits > 32 else code)
    return stack(codes) & ((1 << bits) - 1)


def pack(codes: Value, bits: int) -> Value:
    """The bit string of i32 codes of at most 8 bits, in words."""
    if bits == 8:
        return codes.to(I8).padded(len(codes) + -len(codes) % 4).view(I32)
    words: list[Value] = []
    for i in range(len(codes)):
        if (shift := i * bits % 32) == 0:
            words.append(codes[i])
            continue
        words[-1] |= codes[i] << shift
        if shift + bits > 32:
            words.append(codes[i] >> (32 - shift))
    return stack(words)


def binade_of(magnitude: Value, element: Element) -> Value:
    """The bits of the power of two that sets the element's spacing at `magnitude`."""
    return (magnitude.view(I32) & EXPONENT).at_least((127 + element.emin) << 23)


def encode(values: Value, element: Element) -> Value:
    """The i32 codes nearest to `values`, ties to even, saturated. That of NaN is meaningless.

    Adding a number whose last bit is worth one step rounds, and leaves the count of steps there.
    """
    spare_bits = 23 - element.mantissa_bits
    if element.encoding is Encoding.INTEGER:  # A negative count borrows from the added half.
        total = values.at_least(-element.max).at_most(element.max) + 1.5 * 2.0**spare_bits
        return total.view(I32) & ((1 << element.bits) - 1)
    magnitude = abs(values).at_most(element.max)
    binade = binade_of(magnitude, element)
    large = binade + (spare_bits << 23)
    steps = (magnitude + large.view(F32)).view(I32) - large
    # The leading one, and a carry out of the mantissa, step into the next exponent by themselves.
    codes = ((binade - ((127 + element.emin) << 23)) >> spare_bits) + steps
    signed = codes | ((values.view(I32) >> (32 - element.bits)) & element.sign_bit)
    return select(codes.equals(0), 0, signed) if element.encoding is Encoding.FNUZ else signed


def decode(codes: Value, element: Element) -> Value:
    """The exact f32 value of i32 codes. A NaN keeps the sign bit of its code."""
    if element.bits == 32:
        return codes.view(F32)
    if element.bits == 16:
        if element.bias == 127:
            return (codes << 16).view(F32)
        return codes.to(I16).view(mlir_type(element)).to(F32)
    if element.encoding is Encoding.INTEGER:
        return ((codes ^ element.sign_bit).to(F32) - element.sign_bit) * 2.0**-element.mantissa_bits
    # Aligned with f32's fields, a code is its value under the wrong bias, subnormals included.
    magnitude = codes & (element.sign_bit - 1)
    aligned = (magnitude << (23 - element.mantissa_bits)).view(F32)
    bits = (aligned * 2.0 ** (127 - element.bias)).view(I32)
    if element.encoding is Encoding.FNUZ:
        bits = select(codes.equals(element.nan_code), QUIET_NAN, bits)
    elif element.has_nan:
        bits = select(magnitude > element.max_code, QUIET_NAN, bits)
    if element.encoding is Encoding.IEEE:
        bits = select(magnitude.equals(element.max_code + 1), EXPONENT, bits)
    return (bits | sign_of(codes, element)).view(F32)


def decode_dtype(codes: Value, dtype: np.dtype) -> Value:
    if dtype == E8M0_DTYPE:
        return Exponent.from_e8m0(codes).value()
    return decode(codes, float_element(dtype))


def sign_of(codes: Value, element: Element) -> Value:
    """The sign bit of i32 codes, where f32 has it."""
    return (codes & element.sign_bit) << (32 - element.bits)


def with_sign(magnitude: Value, sign: Value) -> Value:
    return ((magnitude.view(I32) & (SIGN - 1)) | sign).view(F32)


def is_inf(values: Value) -> Value:
    return abs(values).equals(math.inf)


def wide_words(values: Value, dtype: np.dtype) -> Value:
    """Round f32 values to a wide dtype, with every NaN the positive quiet one."""
    element = float_element(dtype)
    bits = values.to(mlir_type(element)).view(integer(element.bits))
    return select(values.is_nan(), element.nan_code, bits).view(I32)
