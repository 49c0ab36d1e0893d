"""The block Hadamard transform."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_mx.primitives import checks, noise
from jax_mx.primitives.sharding import resharded
from jax_mx.training import layout


def hadamard(
    x: ArrayLike, *, axis: int = -1, size: int = 32, key: jax.Array | None = None
) -> jax.Array:
    """Rotate each run of `size` values along `axis` by the orthonormal Hadamard matrix.

    This spreads an outlier over its run. Rotating both operands of a product along the contracted
    axis, with the same `size` and `key`, leaves the product unchanged. With `key`, one vector of
    `size` random signs first multiplies every run; without, the transform is its own inverse.

    A ragged axis is padded with zeros, so the result is longer. It has the dtype of `x`, and is
    computed in f32 or better. `size` is a power of two. The transform is linear and differentiable.

    >>> mx.hadamard(jnp.array([8.0, 0.0, 2.0]), size=4).tolist()
    [5.0, 5.0, 3.0, 3.0]
    """
    x = checks.wide_array("hadamard", "x", x)
    axis = checks.axis_from_end("hadamard", axis, x.shape)
    checks.require_static("hadamard", size=size)
    check_size("hadamard", size)
    noise.check_key("hadamard", key)
    layout.require_whole_blocks("hadamard", x, axis, size, "run")
    return rotate(x, axis, size, key).astype(x.dtype)


def check_size(operation: str, size: Any) -> None:
    if not isinstance(size, int | np.integer) or size < 1 or size & (size - 1):
        raise ValueError(f"{operation}: size must be a power of two, such as 32, got {size!r}.")


def rotate(x: layout.Operand, axis: int, size: int, key: jax.Array | None) -> jax.Array:
    """`hadamard` for checked arguments, with the result left in f32 or better."""
    x = layout.widened(x)
    return _apply(_resized(x, axis, x.shape[axis] + -x.shape[axis] % size), axis, size, key, False)


def unrotate(x: jax.Array, axis: int, size: int, key: jax.Array | None, length: int) -> jax.Array:
    """Undo `rotate` for an axis that had `length` values. This is also its transpose."""
    return _resized(_apply(x, axis, size, key, True), axis, length)


@functools.cache
def _sylvester(size: int) -> np.ndarray:
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(size)


def _resized(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Pad an axis with zeros, or cut it."""
    if length == x.shape[axis]:
        return x
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, length - x.shape[axis], 0)
    return lax.pad(x, np.zeros((), x.dtype), widths)


def _apply(x: jax.Array, axis: int, size: int, key: jax.Array | None, inverse: bool) -> jax.Array:
    matrix = jnp.asarray(_sylvester(size), x.dtype)
    if key is not None:
        matrix = jnp.where(jax.random.bernoulli(key, np.float32(0.5), (size, 1)), matrix, -matrix)
    if inverse:
        matrix = matrix.T
    axis %= x.ndim
    runs, spec = x.shape[axis] // size, layout.spec_of(x)
    split = layout.reshape(
        x,
        (*x.shape[:axis], runs, size, *x.shape[axis + 1 :]),
        (*spec[: axis + 1], None, *spec[axis + 1 :]),
    )
    if math.prod(x.shape[axis + 1 :]) < size:
        rotated = jnp.tensordot(split, matrix, (axis + 1, 0), precision=lax.Precision.HIGHEST)
        return layout.reshape(jnp.moveaxis(rotated, -1, axis + 1), x.shape, spec)
    # With a copy of the matrix for each run, nothing is transposed. On CPU that is several times
    # faster, and the copies are no larger than x.
    batch = tuple(range(axis + 1))
    copies = lax.broadcast(matrix.T, split.shape[: axis + 1])
    copies = resharded(copies, layout.mesh_of(x), (*spec[: axis + 1], None, None))
    numbers = (((axis + 2,), (axis + 1,)), (batch, batch))
    return layout.reshape(lax.dot_general(copies, split, numbers, "highest"), x.shape, spec)
