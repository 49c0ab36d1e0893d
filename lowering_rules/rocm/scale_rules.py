"""A block's scale inside a kernel: the rules that choose it, and coding values under it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from jax_mx.formats import E4M3, E8M0_BIAS, E8M0_NAN, Format, largest_exponent, largest_factor
from jax_mx.lowering_rules.portable.blocks import MIN_SQUARED_ERROR
from jax_mx.lowering_rules.rocm import codes, convert, rounding
from jax_mx.lowering_rules.rocm.codes import EXPONENT, QUIET_NAN, SIGN, Exponent
from jax_mx.lowering_rules.rocm.targets import Target
from jax_mx.lowering_rules.rocm.values import F32, I32, Value, select

_NANS = {"e8m0": E8M0_NAN, "e4m3": E4M3.nan_code, "f32": QUIET_NAN}


def _sum_by_halves(values: Value) -> Value:
    """The sum, in the order of the portable lowering."""
    values = values.padded(1 << (len(values) - 1).bit_length())
    while half := len(values) // 2:
        values = values[:half] + values[half:]
    return values[0]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The block scales of one row. A `scale` is the stored bits, and `largest` those of an f32."""

    target: Target
    format: Format
    tensor_scale: Value | None

    def candidates(self, largest: Value, source: np.dtype, rule: str, up: bool) -> list[Value]:
        """The rule's scale, or for "mse" each one to try. `up` keeps E4M3 scales from clipping."""
        element = self.format.element
        if self.format.scale == "e8m0":
            limit = E8M0_BIAS + largest_exponent(element, source)
            return [code.at_most(limit) for code in self._exponents(largest, rule)]
        if self.format.scale == "f32":
            exact = largest.view(F32) / element.max
            return [exact.view(I32).at_most(int(largest_factor(element.max).view(np.int32)))]
        first = self._e4m3(largest, element.max, up)
        if rule != "mse":
            return [first]
        neighbours = (first - 1).at_least(1), (first + 1).at_most(E4M3.max_code)
        return [first, *neighbours, self._e4m3(largest, 2.0**element.emax, up)]

    def _exponents(self, largest: Value, rule: str) -> list[Value]:
        """Each rule is a threshold on the mantissa, which adding `carry` turns into an exponent."""
        element = self.format.element
        top_mantissa = int((element.max / 2.0**element.emax - 1) * 2**23)
        carry = {
            "ceil": 2**23 - 1,
            "rceil": 2**23 - 1 - top_mantissa,
            "even": 2 ** (22 - element.mantissa_bits),
        }.get(rule, 0)
        if element.emax == 0:
            # The top binade of the subnormals gets the least scale, and can carry out of it.
            doubled = (largest << 1).at_least(2**23) - 2**23
            largest = select(largest < 2**23, doubled, largest)
        code = ((largest + carry) >> 23).at_least(element.emax) - element.emax
        return [code, code.at_least(1) - 1, code + 1] if rule == "mse" else [code]

    def _e4m3(self, largest: Value, top: float, up: bool) -> Value:
        assert self.tensor_scale is not None
        ratio = abs(largest.view(F32) / top / self.tensor_scale).at_most(E4M3.max)
        code = convert.narrow(self.target, ratio.splat(1), E4M3, None)[0] & 0xFF
        if up:
            code += (codes.decode(code, E4M3) < ratio).to(I32)
        return code.at_least(1)

    def least_squares(
        self, values: Value, candidates: list[Value], across_rows: Callable[[Value], Value]
    ) -> Value:
        """The first candidate with the least squared error under rounding to nearest."""
        element, totals = self.format.element, []
        for scale in candidates:
            quotient = self._quotient(values, scale)
            words = convert.narrow(self.target, quotient, element, None)
            error = quotient - convert.widen(self.target, words, element, len(values))
            # Errors are in units of the scale. Weights put them on one footing without overflow.
            if self.format.scale == "e8m0":
                error *= ((scale + E8M0_BIAS - candidates[0]) << 23).view(F32)
            else:
                error *= codes.decode(scale, E4M3)
            total = _sum_by_halves((error * error).at_least(MIN_SQUARED_ERROR))
            totals.append(_sum_by_halves(across_rows(total)))
        best, least = candidates[0], totals[0]
        for scale, total in zip(candidates[1:], totals[1:], strict=True):
            best, least = select(total < least, scale, best), select(total < least, total, least)
        return best

    def _quotient(self, values: Value, scale: Value) -> Value:
        if self.format.scale == "e8m0":
            return values * Exponent.from_e8m0(scale).reciprocal()
        divisor = scale.view(F32)
        if self.tensor_scale is not None:
            # Zero times an infinite tensor scale counts as infinite.
            divisor = (codes.decode(scale, E4M3) * self.tensor_scale).at_most(math.inf)
        return values / select(divisor.equals(0), 1, divisor)

    def encode(
        self, values: Value, largest: Value, scale: Value, random: Value | None
    ) -> tuple[Value, Value]:
        """The packed codes and the scale: zeros and NaN, unless block and scale are finite."""
        by, nan = None, _NANS[self.format.scale]
        if self.format.scale == "e8m0":
            by = Exponent.from_e8m0(scale)
        else:
            values = self._quotient(values, scale)
        words = rounding.encode_finite(self.target, values, self.format.element, by, random)
        is_finite = (largest < EXPONENT) & (scale < min(nan, EXPONENT))
        return select(is_finite, words, 0), select(is_finite, scale, nan)

    def decode(self, words: Value, scale: Value, count: int) -> Value:
        element = self.format.element
        if self.format.scale == "e8m0":
            return convert.widen(self.target, words, element, count, Exponent.from_e8m0(scale))
        values = convert.widen(self.target, words, element, count)
        if self.tensor_scale is None:
            return values * scale.view(F32)
        return values * codes.decode(scale, E4M3) * self.tensor_scale


def magnitudes(values: Value) -> Value:
    """Bits that order as `abs(values)` does, with NaN on top."""
    return values.view(I32) & (SIGN - 1)
