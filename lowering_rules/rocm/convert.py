"""The conversion instructions of each target, behind one pair of functions."""

from __future__ import annotations

from jax_mx.formats import E8M0_BIAS, Element
from jax_mx.lowering_rules.rocm import codes
from jax_mx.lowering_rules.rocm.builder import intrinsic
from jax_mx.lowering_rules.rocm.codes import E8M0, Exponent, mlir_type
from jax_mx.lowering_rules.rocm.memory import ceil_div
from jax_mx.lowering_rules.rocm.targets import Conversions, Target
from jax_mx.lowering_rules.rocm.values import (
    BF16,
    F32,
    I16,
    I32,
    Type,
    Value,
    concatenate,
    constant,
)

_AMD_NAMES = {"e4m3": "fp8", "e5m2": "bf8", "e2m3": "fp6", "e3m2": "bf6", "e2m1": "fp4"}


def _chunk(target: Target, element: Element) -> int:
    """The elements in one operation. More than 8 of fp4 or fp8 only add register pressure."""
    if element.bits != 6:
        return 8
    return 32 if target.conversions is Conversions.SCALED_PAIRS else 16


def _carrier(scale: Exponent | None, like: Value) -> Value:
    return constant(like.kernel, 1.0, F32) if scale is None else scale.carrier


def _scaling(operation: str, source: Value, scale: Value, scalar: Type) -> Value:
    scales, result = scale.splat(len(source)), scalar[len(source)]
    types = f"{source.type}, {scales.type} to {result}"
    return source.kernel.emit(f"arith.scaling_{operation} {source}, {scales} : {types}", result)


def narrow(target: Target, values: Value, element: Element, scale: Exponent | None) -> Value:
    """Pack `values / scale`, rounded to nearest even and saturated, into words.

    The codes are meaningless for NaN, under a NaN scale, and for an infinity under a scale that
    takes the element's range past f32's. `rounding.encode` covers those.
    """
    is_native = target.is_native(element)
    if scale is not None and (target.conversions is Conversions.UNSCALED or not is_native):
        values, scale = values * scale.reciprocal(), None
    if not is_native:
        return codes.pack(codes.encode(values, element), element.bits)
    if element.bits != 4:  # Only fp4 is known to saturate in hardware.
        limit = element.max if scale is None else scale.value() * element.max
        values = values.at_least(-limit).at_most(limit)
    parts = [_narrow(target, x, element, scale) for x in values.chunks(_chunk(target, element))]
    return concatenate(parts)[: ceil_div(len(values) * element.bits, 32)]


def _narrow(target: Target, values: Value, element: Element, scale: Exponent | None) -> Value:
    words, by = len(values) * element.bits // 32, _carrier(scale, values)
    if target.conversions is Conversions.SCALED_PACKS:
        # Sources differ on whether this reads the exponent or divides by the whole f32. The exact
        # power of two, which for exponent 0 is the subnormal 0x00400000, is right either way.
        by = by if scale is None else scale.value()
        name = f"amdgcn.cvt.scalef32.pk{len(values)}.{_AMD_NAMES[element.name]}.f32"
        return intrinsic(name, I32[words if words > 1 else None], values, by).splat(words)
    if element.bits == 6:
        # MLIR has no lowering for fp6. The instruction interleaves its two vectors.
        name = f"amdgcn.cvt.scalef32.2xpk16.{_AMD_NAMES[element.name]}.f32"
        return intrinsic(name, I32[words], values[0::2], values[1::2], by)
    if scale is None and element.bits == 8:
        return values.to(mlir_type(element)).view(I32)
    return _scaling("truncf", values, by, mlir_type(element)).view(I32)


def widen(
    target: Target,
    words: Value,
    element: Element,
    count: int,
    scale: Exponent | None = None,
    to: Type = F32,
) -> Value:
    """The first `count` elements of `words`, times `scale`, as f32 or as bf16 that is exact."""
    if target.widens and target.is_native(element):
        size = _chunk(target, element) * element.bits // 32
        if target.conversions is Conversions.SCALED_PAIRS:
            parts = [_widen_scaled(x, element, _carrier(scale, x), to) for x in words.chunks(size)]
            return concatenate(parts)[:count]
        values = concatenate([_widen(target, x, element) for x in words.chunks(size)])[:count]
    else:
        values = codes.decode(codes.unpack(words, element.bits, count), element)
    if scale is not None:
        values = values * scale.value()
    return upper_halves(values) if to == BF16 else values


def upper_halves(values: Value) -> Value:
    """f32 values that bf16 holds exactly, as bf16."""
    return values.view(I16)[1::2].view(BF16)


def _widen_scaled(words: Value, element: Element, scale: Value, to: Type) -> Value:
    if element.bits == 6:
        name = f"amdgcn.cvt.scalef32.pk32.{to}.{_AMD_NAMES[element.name]}"
        return intrinsic(name, to[32], words, scale)
    return _scaling("extf", words.view(mlir_type(element)), scale, to)


def _widen(target: Target, words: Value, element: Element) -> Value:
    source = words.view(mlir_type(element))
    if target.conversions is Conversions.UNSCALED:
        return source.to(F32)
    # This instruction takes its scale from another lane, and here each lane has a block of its
    # own. So every lane offers 2^0, and the caller multiplies.
    ones, result = constant(words.kernel, E8M0_BIAS * 0x01010101, I32).view(E8M0), F32[len(source)]
    return words.kernel.emit(
        f"amdgpu.scaled_ext_packed_matrix {source} scale({ones}) blockSize(32) firstScaleLane(0) "
        f"firstScaleByte(0) : {source.type}, {ones.type} -> {result}",
        result,
    )
