"""The block Hadamard transform, alone and as the first step of another primitive.

A primitive with the parameter `rotation` takes signs as its second operand. Unless that parameter
is None it reads `rotate(x)` in place of `x`, so that a kernel need not write the rotated values.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jax_mx import checks
from jax_mx.primitives import base, noise, sharding
from jax_mx.primitives.sharding import Labels, Split
from jax_mx.recipe import Hadamard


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
    checks.power_of_two("hadamard", size)
    noise.check_key("hadamard", key)
    return rotate(x, axis, int(size), None if key is None else random_signs(key, size), x.dtype)


def random_signs(key: jax.Array, size: int) -> jax.Array:
    """Which values of a run keep their sign. Both operands share a key, so it is not used up."""
    return jax.random.bernoulli(jax.random.clone(key), np.float32(0.5), (size,))


def fixed_signs(rotation: Hadamard) -> np.ndarray | None:
    """The `random_signs` of `jax.random.key(seed)` under JAX's default settings.

    Stored weights depend on them, so they are computed here, where no setting can change them.
    """
    if rotation.seed is None:
        return None
    # Threefry-2x32 (Salmon and others, 2011) of the counters (0, i), under the key (0, seed).
    seed = rotation.seed % 2**32
    keys = (0, seed, seed ^ 0x1BD11BDA)
    a: Any = np.zeros(rotation.size, np.uint32)
    b: Any = np.arange(rotation.size, dtype=np.uint32) + seed
    for i in range(5):
        for turn in ((13, 15, 26, 6), (17, 29, 16, 24))[i % 2]:
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + keys[(i + 1) % 3], b + keys[(i + 2) % 3] + (i + 1)
    return (a ^ b) < 2**31


def rotate(x: jax.Array, axis: int, size: int, signs: Any, dtype: Any = None) -> jax.Array:
    """`hadamard` along a negative `axis`. By default the result is left in f32 or better."""
    length = Rotation(axis, size).shape(x.shape)[axis]
    dtype = checks.work_dtype(x.dtype) if dtype is None else dtype
    params = {"axis": axis, "size": size, "length": length, "dtype": dtype}
    return base.bind(hadamard_p, x, signs, inverse=False, **params)


def unrotate(x: jax.Array, axis: int, size: int, signs: Any, length: int, dtype: Any) -> jax.Array:
    """Undo `rotate` for an axis that had `length` values. This is also its transpose."""
    params = {"axis": axis, "size": size, "length": length, "dtype": dtype}
    return base.bind(hadamard_p, x, signs, inverse=True, **params)


class Rotation(NamedTuple):
    """The static arguments of `rotate`."""

    axis: int
    size: int

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the rotated values, in which a ragged run is padded."""
        length = (shape[self.axis] + self.size - 1) // self.size * self.size
        return (*shape[: self.axis], length, *shape[self.axis :][1:])


def rotated_type(x: Any, rotation: Rotation | None) -> ShapedArray:
    """The type of the values that a primitive reads."""
    if rotation is None:
        return sharding.result_type([x], x.dtype)
    sharding.require_whole_blocks("hadamard", x, *rotation, "run")
    return sharding.result_type([x], checks.work_dtype(x.dtype), rotation.shape(x.shape))


def unfused(
    primitive: Primitive, x: jax.Array, signs: Any, *others: Any, rotation: Rotation, **params: Any
) -> Any:
    """What a primitive with a `rotation` stands for."""
    return base.bind(primitive, rotate(x, *rotation, signs), None, *others, rotation=None, **params)


def sign_labels(signs: Any) -> Labels:
    """For a `Split` in which the axes of `x` are labelled by their numbers."""
    if signs is None:
        return []
    return [*(None if n == 1 else i for i, n in enumerate(signs.shape[:-1])), None]


def _hadamard_type(
    x: ShapedArray, signs: Any, *, axis: int, size: int, length: int, dtype: np.dtype, **_: Any
) -> ShapedArray:
    sharding.require_whole_blocks("hadamard", x, axis, size, "run")
    return sharding.result_type([x], dtype, (*x.shape[:axis], length, *x.shape[axis:][1:]))


def _hadamard_split(
    x: ShapedArray, signs: Any, *, axis: int, size: int, length: int, **_: Any
) -> Split:
    def localize(axes: Any, shard: jax.Array, signs: Any, **params: Any) -> Any:
        return (shard, signs), params | ({"length": shard.shape[axis]} if axes[label] else {})

    labels, label = range(x.ndim), axis % x.ndim
    pieces = {label: sharding.whole(length, size) if length == x.shape[axis] else 1}
    return Split([labels, sign_labels(signs)], [labels], pieces, localize=localize)


def _hadamard_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return tuple(base.bind(hadamard_p, x[0], primals[1], **params) for x in (primals, tangents))


def _hadamard_transpose(ct: Any, x: Any, signs: Any, *, inverse: bool, **params: Any) -> jax.Array:
    params.update(length=x.aval.shape[params["axis"]], dtype=x.aval.dtype)
    return base.bind(hadamard_p, ct, signs, inverse=not inverse, **params)


# The signs are None, or `bool[*batch, size]` where `batch` broadcasts to leading axes of `x`.
hadamard_p = base.define("mx_hadamard", _hadamard_type, _hadamard_split)
base.define_jvp(hadamard_p, _hadamard_jvp)
base.define_transpose(hadamard_p, _hadamard_transpose)
base.define_batching(hadamard_p, shared=lambda position: position == 1)
