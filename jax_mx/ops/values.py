"""The operands that the operators accept, and their values in a wide array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_mx.array import MXArray, dequantize, packing_of
from jax_mx.primitives import checks
from jax_mx.primitives.scaling_extf import scaling_extf

Padding = str | Sequence[tuple[int, int]]


def operand(operation: str, name: str, x: Any) -> MXArray | jax.Array:
    """Accept an `MXArray` or an array of any float type."""
    if not isinstance(x, MXArray):
        return checks.float_array(operation, name, x)
    packing_of(operation, x)
    return x


def widen(x: MXArray | jax.Array, dtype: np.dtype) -> jax.Array:
    """The values of `x` in f32 or f64."""
    if isinstance(x, MXArray):
        return dequantize(x, dtype)
    # Unlike `astype`, this saturates a narrow gradient and warns about it.
    return x.astype(dtype) if checks.is_wide(x.dtype) else scaling_extf(x, 1.0, dtype)
