"""The selectors of the conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_mx.array import MXArray, extents, to_stored
from jax_mx.lowering_rules.dispatch import Selector
from jax_mx.lowering_rules.matrices import buffers
from jax_mx.lowering_rules.portable import packing as bit_strings
from jax_mx.lowering_rules.portable import scales, softfloat
from jax_mx.lowering_rules.rocm import blocks, elementwise, rotation
from jax_mx.lowering_rules.rocm.builder import Program
from jax_mx.lowering_rules.rocm.selection import Prepared, selector
from jax_mx.lowering_rules.rocm.targets import Target
from jax_mx.primitives.hadamard import rotated_type

_FP4 = jnp.float4_e2m1fn


def _single(shape: tuple[int, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype)]


def _elementwise(build: Callable[..., Program]) -> Selector:
    """XLA does not say how it lays out fp4 for a custom call, so fp4 crosses it in bytes."""

    def prepare(target: Target, *avals: ShapedArray, dtype: np.dtype, **params: Any) -> Prepared:
        def run(call: Any, x: jax.Array, *others: jax.Array) -> jax.Array:
            shape, size = x.shape, x.size
            if x.dtype == _FP4:
                codes = jnp.pad(softfloat.codes_of(x).ravel(), (0, size % 2))
                x = bit_strings.pack(codes, bits=4)
            present = jax.tree.leaves(others)
            operands = [x, *(softfloat.codes_of(y) if y.dtype == _FP4 else y for y in present)]
            if dtype != _FP4:
                return call(operands, _single(shape, dtype))[0]
            (packed,) = call(operands, _single(((size + 1) // 2,), jnp.uint8))
            codes = bit_strings.unpack(packed, bits=4)[:size]
            return softfloat.from_codes(codes.reshape(shape), dtype)

        return build(target, *avals, dtype=dtype, **params), run

    return selector(prepare)


saturating_cast = _elementwise(elementwise.saturating_cast)
scaling_truncf = _elementwise(elementwise.scaling_truncf)
scaling_extf = _elementwise(elementwise.scaling_extf)


@selector
def tensor_scale(target: Target, x: ShapedArray, signs: Any, **params: Any) -> Prepared:
    """That of rotated values. `REDUCTIONS` is asked first, and takes every other."""
    program, batch = rotation.largest(target, x, signs, **params), x.shape[: params["batch_ndim"]]
    maxima = _single((*batch, program.sizes[-1] // 4 // math.prod(batch)), jnp.float32)
    return program, lambda call, *operands: scales.tensor_scale(call(operands, maxima)[0], **params)


@selector
def quantize(target: Target, x: ShapedArray, *others: ShapedArray, **params: Any) -> Prepared:
    format, shape = params["format"], rotated_type(x, params["rotation"]).shape
    *rows, length = to_stored(shape, params["axis"])
    sizes = extents(format, length)
    results = [
        *_single((*rows, sizes["data"]), jnp.uint8),
        *_single((*rows, sizes["scales"]), format.scale_dtype),
    ]
    program = blocks.quantize(target, x, *others, **params)
    return program, lambda call, *operands: call(operands, results)


@selector
def fake_quantize(target: Target, x: ShapedArray, *others: ShapedArray, **params: Any) -> Prepared:
    program = blocks.fake_quantize(target, x, *others, **params)
    return program, lambda call, *operands: call(operands, _single(x.shape, x.dtype))[0]


@selector
def dequantize(target: Target, q: MXArray, *, dtype: np.dtype, **_: Any) -> Prepared:
    result = _single(q.shape, dtype)
    return blocks.dequantize(target, q, dtype), lambda call, q: call(buffers(q), result)[0]
