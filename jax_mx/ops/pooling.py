"""Pooling and argmax, computed on wide values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_mx import checks
from jax_mx.array import MXArray, as_operand
from jax_mx.checks import integers
from jax_mx.primitives.dequantize import widened
from jax_mx.primitives.saturating_cast import saturating_cast
from jax_mx.primitives.scaling_truncf import scaling_truncf

Padding = str | Sequence[tuple[int, int]]


class _Window(NamedTuple):
    """The arguments of `lax.reduce_window`, with an entry for every axis."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[Any, ...]


def _window(
    operation: str, shape: tuple[int, ...], window_shape: Any, strides: Any, padding: Any
) -> _Window:
    window = integers(operation, "window_shape", window_shape)
    strides = (1,) * len(window) if strides is None else integers(operation, "strides", strides)
    batch = len(shape) - len(window) - 1
    if batch < 0:
        raise ValueError(
            f"{operation}: window_shape {window} has too many axes for shape {shape}. "
            "Give sizes for the spatial axes only, which come before a last axis of channels."
        )
    if len(strides) != len(window) or min(window + strides, default=1) < 1:
        raise ValueError(
            f"{operation}: got window_shape {window} and strides {strides}. "
            "Give each of them one positive size per spatial axis."
        )
    if isinstance(padding, str) and padding.upper() in ("VALID", "SAME", "SAME_LOWER"):
        padding = lax.padtype_to_pads(shape[batch:-1], window, strides, padding.upper())
    listed = np.iterable(padding) and not isinstance(padding, str)
    pairs = [integers(operation, "padding", pair) for pair in padding] if listed else None
    if (
        pairs is None
        or [len(pair) for pair in pairs] != [2] * len(window)
        or any(not 0 <= n < size for pair, size in zip(pairs, window, strict=True) for n in pair)
    ):
        raise ValueError(
            f"{operation}: padding {padding!r} does not fit window_shape {window}. Use 'VALID', "
            "'SAME', 'SAME_LOWER', or a (before, after) pair per spatial axis, each from 0 to "
            "one less than the window, so that no window holds padding alone."
        )
    ones = (1,) * batch
    return _Window((*ones, *window, 1), (*ones, *strides, 1), (*[(0, 0)] * batch, *pairs, (0, 0)))


def _counts(shape: tuple[int, ...], window: _Window) -> jax.Array:
    """The number of values in each window, padding apart. It broadcasts against the result."""
    counts = jnp.ones((), jnp.int32)
    for size, width, stride, (before, after) in zip(shape, *window, strict=True):
        inside = jnp.full(1, width, jnp.int32)
        if before or after:
            starts = jnp.arange((before + size + after - width) // stride + 1) * stride - before
            inside = (jnp.minimum(starts + width, size) - jnp.maximum(starts, 0)).astype(jnp.int32)
        counts = counts[..., None] * jnp.expand_dims(inside, range(counts.ndim))
    return counts


def avg_pool(
    x: MXArray | ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
) -> jax.Array:
    """Average over windows of `x[*batch, *spatial, channels]`. `strides` are 1 by default.

    Sums are in f32 or better and padding is not counted. The result is rounded once to `x.dtype`,
    and is a plain array also for an `MXArray`. `padding` is "VALID", "SAME", "SAME_LOWER", or a
    (before, after) pair per spatial axis, each less than the window. It is differentiable in a
    dense or straight-through `x`.

    >>> mx.ops.avg_pool(jnp.ones((7, 7, 1), jnp.float8_e4m3fn), (7, 7))
    Array([[[1]]], dtype=float8_e4m3fn)
    """
    x = as_operand("avg_pool", "x", x, checks.float_array)
    window = _window("avg_pool", x.shape, window_shape, strides, padding)
    values = widened(x)
    sums = lax.reduce_window(values, 0.0, lax.add, *window)
    counts = _counts(x.shape, window).astype(sums.dtype)
    if not checks.is_wide(x.dtype):
        return scaling_truncf(sums, counts, x.dtype, saturate=False)
    # XLA would multiply by a constant's reciprocal, and average 41 ones to 0.99999994.
    counts = lax.optimization_barrier(jnp.zeros_like(sums) + counts)

    def without_overflow() -> jax.Array:
        room = 2.0 ** math.prod(window.shape).bit_length()
        small = lax.reduce_window(values / room, 0.0, lax.add, *window)
        return jnp.where(jnp.isfinite(sums), sums / counts, small / (counts / room))

    finite = jnp.isfinite(sums).all()
    return lax.cond(finite, lambda: sums / counts, without_overflow).astype(x.dtype)


def max_pool(
    x: MXArray | ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
) -> jax.Array:
    """The maximum over windows of `x[*batch, *spatial, channels]`. `strides` are 1 by default.

    Padding never wins, and a NaN always does. The result is a plain array of `x.dtype`.
    `padding` is as in `avg_pool`. The gradient goes to each window's maximum.

    >>> x = jnp.array([[-3.0], [-2.0], [-448.0]], jnp.float8_e4m3fn)
    >>> mx.ops.max_pool(x, (2,), padding="SAME").ravel().tolist()
    [-2.0, -2.0, -448.0]
    """
    x = as_operand("max_pool", "x", x, checks.float_array)
    window = _window("max_pool", x.shape, window_shape, strides, padding)
    values = widened(x)
    largest = lax.reduce_window(values, -np.inf, lax.max, *window)
    # JAX 0.10.2 drops NaN from the maxima of a large array on CPU.
    has_nan = lax.reduce_window(jnp.isnan(values), False, lax.bitwise_or, *window)
    largest = jnp.where(has_nan, np.nan, largest)
    if checks.is_wide(x.dtype):
        return largest.astype(x.dtype)
    return saturating_cast(largest, x.dtype, keep_inf=True)


def argmax(x: MXArray | ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> jax.Array:
    """The index of the first largest value or the first NaN, like `jnp.argmax`.

    >>> int(mx.ops.argmax(mx.quantize(jnp.array([1.0, 6.0, 5.9]), mx.mxfp4)))
    1
    """
    x = as_operand("argmax", "x", x, checks.float_array)
    if axis is not None:
        axis = checks.axis_from_end("argmax", axis, x.shape)
    values = widened(lax.stop_gradient(x))
    return jnp.argmax(values, axis, keepdims=keepdims)
