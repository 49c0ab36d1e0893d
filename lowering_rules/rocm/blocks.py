"""The kernels that quantize and dequantize. A thread holds one whole block in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray

from jax_mx.array import MXArray
from jax_mx.formats import E4M3, E8M0_BIAS, E8M0_NAN, Format, largest_exponent, largest_factor
from jax_mx.lowering_rules.rocm import codes, convert, rounding
from jax_mx.lowering_rules.rocm.builder import Buffer, Builder, Program, Unsupported
from jax_mx.lowering_rules.rocm.codes import EXPONENT, QUIET_NAN, SIGN, Exponent, bits_of
from jax_mx.lowering_rules.rocm.memory import Run, Tail, ceil_div
from jax_mx.lowering_rules.rocm.rounding import Noise, Rounding
from jax_mx.lowering_rules.rocm.targets import Target
from jax_mx.lowering_rules.rocm.values import F32, I32, Value, select
from jax_mx.primitives.noise import Strides

THREADS = 256
MAX_BLOCK_SIZE = 128
# For where each element also needs random bits or, along any axis but the last, an address.
MAX_COSTLY_BLOCK_SIZE = 32


class _Blocks:
    """The blocks of a wide array `[outer, length, inner]`, stored as `[outer, inner, blocks]`.

    Neighbouring threads take neighbours in the wide array, which has most of the bytes.
    """

    def __init__(
        self, name: str, target: Target, shape: Sequence[int], axis: int, format: Format
    ) -> None:
        self._format, self._size, length = format, math.prod(shape), shape[axis]
        self._inner = inner = math.prod(shape[axis:][1:])
        if format.block_size > (limit := MAX_BLOCK_SIZE if inner == 1 else MAX_COSTLY_BLOCK_SIZE):
            raise Unsupported(f"along this axis, a block of more than {limit} overflows registers")
        self._rows, blocks = self._size // length, format.blocks(length)
        self._count = self._rows * blocks
        name = f"{name}_{format.element}"
        self.kernel = kernel = Builder(name, target, ceil_div(self._count, THREADS), THREADS)
        index = kernel.workgroup * THREADS + kernel.thread
        outer, block, column = index // (inner * blocks), index // inner % blocks, index % inner
        self.is_active = index < self._count
        self.first = (outer * length + block * format.block_size) * inner
        if inner > 1:
            self.first += column
        self._tail = Tail(block.equals(blocks - 1), length % format.block_size)
        self._row = outer * inner + column
        self._stored = self._row * blocks + block

    def wide(self, dtype: np.dtype) -> Run:
        """Declare the wide array as the next argument, and find this thread's part."""
        buffer, count = self.kernel.buffer(self._size * dtype.itemsize), self._format.block_size
        offset = self.first * dtype.itemsize
        return Run(buffer, bits_of(dtype), offset, count, self._inner, self._tail)

    def data(self) -> Run:
        size = self._format.block_bytes
        return Run(self.kernel.buffer(self._count * size), 8, self._stored * size, size)

    def scale(self) -> Run:
        size = self._format.scale_dtype.itemsize
        return Run(self.kernel.buffer(self._count * size), 8 * size, self._stored * size, 1)

    def tensor_scales(self) -> Buffer | None:
        return self.kernel.buffer(4 * self._rows) if self._format.has_tensor_scale else None

    def tensor_scale(self, buffer: Buffer | None) -> Value | None:
        return buffer.load(self._row * 4, F32) if buffer else None


def _e8m0_scale(largest: Value, source: np.dtype, format: Format, rule: str) -> Value:
    """Each rule is a threshold on the mantissa, and adding `carry` turns that into an exponent."""
    element = format.element
    top_mantissa = int((element.max / 2.0**element.emax - 1) * 2**23)
    carry = {
        "floor": 0,
        "ceil": 2**23 - 1,
        "rceil": 2**23 - 1 - top_mantissa,
        "even": 2 ** (22 - element.mantissa_bits),
    }[rule]
    code = ((largest + carry) >> 23).at_least(element.emax) - element.emax
    return code.at_most(E8M0_BIAS + largest_exponent(element, source))


def _e4m3_scale(target: Target, ratio: Value, round_up: bool) -> Value:
    ratio = abs(ratio).at_most(E4M3.max)
    code = convert.narrow(target, ratio.splat(1), E4M3, None)[0] & 0xFF
    if round_up:
        code += (codes.decode(code, E4M3) < ratio).to(I32)
    return code.at_least(1)


def _encode(
    target: Target,
    values: Value,
    source: np.dtype,
    format: Format,
    rule: str,
    tensor_scale: Value | None,
    random: Value | None,
) -> tuple[Value, Value]:
    """The packed codes of a block, and the bits of its scale."""
    element = format.element
    largest = (values.view(I32) & (SIGN - 1)).largest()
    if format.scale == "e8m0":
        scale, nan = _e8m0_scale(largest, source, format, rule), E8M0_NAN
        words = rounding.encode_finite(target, values, element, Exponent.from_e8m0(scale), random)
    else:
        exact = largest.view(F32) / element.max
        if tensor_scale is None:
            scale = exact.view(I32).at_most(int(largest_factor(element.max).view(np.int32)))
            divisor, nan = scale.view(F32), QUIET_NAN
        else:
            scale = _e4m3_scale(target, exact / tensor_scale, random is not None)
            divisor, nan = codes.decode(scale, E4M3) * tensor_scale, E4M3.nan_code
        divisor = select(divisor.equals(0), 1, divisor)
        words = Rounding(target, element).encode(rounding.quotient(values, divisor), None, random)
    is_finite = largest < EXPONENT
    return select(is_finite, words, 0), select(is_finite, scale, nan)


def _decode(
    target: Target, words: Value, scale: Value, format: Format, tensor_scale: Value | None
) -> Value:
    element, count = format.element, format.block_size
    if format.scale == "e8m0":
        return convert.widen(target, words, element, count, Exponent.from_e8m0(scale))
    values = convert.widen(target, words, element, count)
    if tensor_scale is None:
        return values * scale.view(F32)
    return values * codes.decode(scale, E4M3) * tensor_scale


def _quantize(
    name: str,
    target: Target,
    x: ShapedArray,
    _tensor_scale: Any,
    given: Any,
    seed: Any,
    *,
    format: Format,
    axis: int,
    scale_rule: str,
    block_rows: int,
    strides: Strides | None,
    **_: Any,
) -> Program:
    if scale_rule == "mse":
        raise Unsupported("the 'mse' scale rule has no ROCm kernel")
    if given is not None:
        raise Unsupported("given scales have no ROCm kernel")
    if block_rows > 1:
        raise Unsupported("blocks of several rows have no ROCm kernel")
    if strides is not None and format.block_size > MAX_COSTLY_BLOCK_SIZE:
        raise Unsupported(
            f"with a key, a block of more than {MAX_COSTLY_BLOCK_SIZE} overflows registers"
        )
    blocks = _Blocks(name, target, x.shape, axis, format)
    source, tensor_scales = blocks.wide(x.dtype), blocks.tensor_scales()
    noise = None if strides is None else Noise(blocks.kernel, x.shape, seed.shape, strides)
    with blocks.kernel.when(blocks.is_active):
        count, tensor_scale = format.block_size, blocks.tensor_scale(tensor_scales)
        values = codes.decode_dtype(codes.unpack(source.load(), source.bits, count), x.dtype)
        random = noise.along(blocks.first, count, strides[axis]) if noise and strides else None
        words, scale = _encode(target, values, x.dtype, format, scale_rule, tensor_scale, random)
        if name == "quantize":
            blocks.data().store(words)
            blocks.scale().store(scale.splat(1))
        else:
            values = _decode(target, words, scale, format, tensor_scale)
            blocks.wide(x.dtype).store(codes.wide_words(values, x.dtype))
    return blocks.kernel.finish()


def quantize(target: Target, *operands: Any, **params: Any) -> Program:
    return _quantize("quantize", target, *operands, **params)


def fake_quantize(target: Target, *operands: Any, **params: Any) -> Program:
    return _quantize("fake_quantize", target, *operands, **params)


def dequantize(target: Target, q: MXArray, dtype: np.dtype) -> Program:
    format, blocks = q.format, _Blocks("dequantize", target, q.shape, q.axis, q.format)
    with blocks.kernel.when(blocks.is_active):
        words, scale = blocks.data().load(), blocks.scale().load()[0]
        tensor_scale = blocks.tensor_scale(blocks.tensor_scales())
        values = _decode(target, words, scale, format, tensor_scale)
        blocks.wide(dtype).store(codes.wide_words(values, dtype))
    return blocks.kernel.finish()
