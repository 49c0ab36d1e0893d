"""The products that XLA hands to a vendor's library: dense ones, and the "xla" backend's.

That backend uses `lax.scaled_dot`. Without such a library, it multiplies elements by scales in
bf16. So only formats whose values are exact in bf16 go there, and a dense operand only if it is
bf16 already.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx.array import MXArray
from jax_mx.formats import E4M3, E8M0_DTYPE, Element, Encoding
from jax_mx.lowering_rules.dispatch import Candidate, Declined, Kernel
from jax_mx.lowering_rules.matrices import Matrices, on_matrices
from jax_mx.lowering_rules.portable import matmul, softfloat
from jax_mx.lowering_rules.portable.packing import unpack
from jax_mx.products.primitive import product_p

_ELEMENTS = ("e4m3", "e5m2", "e2m1")


def _refusal(side: Matrices) -> str | None:
    if not (format := side.format):
        is_exact = side.array.dtype == jnp.bfloat16
        return None if is_exact else f"lax.scaled_dot would round a {side.array.dtype} operand"
    if side.across:
        return "an operand's blocks do not run along the contracted axis"
    if format.element.name not in _ELEMENTS:
        return f"lax.scaled_dot takes OCP fp8 and fp4 elements, not {format.element}"
    return "lax.scaled_dot would round f32 scales" if format.scale == "f32" else None


@on_matrices
def _select_scaled_dot(a: Matrices, b: Matrices, *, dtype: np.dtype, **_: Any) -> Kernel | Declined:
    if dtype != np.float32:
        return Declined(f"lax.scaled_dot does not accumulate in {dtype}")
    reason = _refusal(a) or _refusal(b)
    return Declined(reason) if reason else Kernel("lax.scaled_dot", _scaled_dot)


def _select(lhs: Any, rhs: Any, keys: None, **params: Any) -> Kernel | Declined | None:
    if not isinstance(lhs, MXArray) and not isinstance(rhs, MXArray):
        return Kernel("XLA's dense product", matmul.product)
    return _select_scaled_dot(lhs, rhs, keys, **params) if params["backend"].name == "xla" else None


def _halved(codes: jax.Array, element: Element) -> jax.Array:
    """Halve the codes from 2 upward, which is exact, and flush the others to zero."""
    magnitude, binade = codes & (element.sign_bit - 1), 1 << element.mantissa_bits
    halved = jnp.where(magnitude >= (element.bias + 1) * binade, codes - binade, 0)
    if element.encoding is Encoding.FINITE:
        return halved
    return jnp.where(magnitude > element.max_code, codes, halved)


def _elements_and_scales(side: Matrices, depth: int) -> tuple[jax.Array, jax.Array | None]:
    """One side as `[*batch, rows, depth]`, padded with zeros, and its scales."""

    def padded(x: jax.Array, size: int) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])

    if not side.format:
        return padded(side.array.mT if side.across else side.array, depth), None
    format, element = side.format, side.format.element
    codes = padded(unpack(side.array.data, bits=element.bits)[..., : side.depth], depth)
    scales = padded(side.array.scales, depth // format.block_size)
    if format.scale == "e8m0":
        # XLA flushes the scale 2^-127, a subnormal, and with it values as large as 2^-112. Such a
        # block gets twice the scale; what it cannot halve is below 2^-126 and may count as zero.
        is_lowest = jnp.repeat(scales == 0, format.block_size, axis=-1)
        codes = jnp.where(is_lowest, _halved(codes, element), codes)
        scales = lax.bitcast_convert_type(jnp.maximum(scales, 1), E8M0_DTYPE)
    else:
        scales = softfloat.from_codes(scales, E4M3.dtype)
    return softfloat.from_codes(codes, element.dtype), scales


def _scaled_dot(a: Matrices, b: Matrices, **_: Any) -> jax.Array:
    # scaled_dot infers each block size from the shapes, so K must be whole blocks of both sides.
    block = int(np.lcm.reduce([x.format.block_size for x in (a, b) if x.format]))
    depth = -(-a.depth // block) * block
    (x, x_scales), (y, y_scales) = jax.tree.map(
        lambda v: v.reshape(-1, *v.shape[-2:]) if a.batch else v,
        [_elements_and_scales(side, depth) for side in (a, b)],
    )
    product = lax.scaled_dot(
        x,
        y,
        lhs_scale=x_scales,
        rhs_scale=y_scales,
        dimension_numbers=(((2,), (2,)), ((0,), (0,))) if a.batch else (((1,), (1,)), ((), ())),
        preferred_element_type=jnp.float32,
    ).reshape(*a.batch, a.rows, b.rows)
    factors = [
        softfloat.read(jnp.expand_dims(side.array.tensor_scale, axis))
        for side, axis in ((a, -1), (b, -2))
        if side.format and side.format.has_tensor_scale
    ]
    if not factors:
        return product
    # Exponents are kept apart, since one tensor scale alone can overflow where both do not.
    value = softfloat.read(product)
    for factor in factors:
        fraction = factor._replace(exponent=jnp.zeros_like(factor.exponent))
        value = softfloat.rounded(softfloat.multiply(value, fraction))
    exponent = value.exponent + sum(factor.exponent for factor in factors)
    return softfloat.write(value._replace(exponent=exponent), jnp.float32)


PRODUCTS = Candidate({product_p: _select}, opaque=False)
