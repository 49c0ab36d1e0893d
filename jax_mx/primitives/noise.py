"""The counter hash behind stochastic rounding, and how a primitive receives its key.

A stochastic primitive takes a last operand `seed` and a parameter `strides`. The seed is
`uint32[*batch, 2]`, where `batch` is the leading axes that `vmap` added to the input. An element's
counter is `seed[..., 0] + sum(index * strides)` modulo 2^32. The strides are those of the whole
array as the user sees it, and zero along `batch`, so a shard only adds its offset to the seed.
Both are None when rounding to nearest.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx.primitives.sharding import Labels, Split

Strides = tuple[int, ...]

# Rounding compares the top bits of the hash with this many bits of the fraction of a step.
FRACTION_BITS = 24

_GOLDEN = np.uint32(0x9E3779B9)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser, a bijection."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def random_bits(counter: jax.Array, stream: jax.Array) -> jax.Array:
    """Hash a counter. `stream` is the seed's second word."""
    spread = counter * _GOLDEN
    return _mix((spread ^ (spread >> 15)) + stream)


@jax.jit
def _digest(words: jax.Array) -> jax.Array:
    # Keys as close as (0, 0) and (0, 1) must give unrelated streams, so both words depend on all
    # of the key. For a key of two words the map is one to one.
    offset = stream = jnp.asarray(_GOLDEN)
    for word in words:
        offset = _mix(offset ^ word)
        stream = _mix(stream + offset)
    return jnp.stack([offset, stream])


def check_key(operation: str, key: Any) -> None:
    """Accept None, or one key of either of JAX's kinds."""
    if key is None:
        return
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        shape = key.shape
    elif is_array and key.dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):
        shape = key.shape[:-1]
    else:
        got = repr(key) if isinstance(key, int | float | str) else type(key).__name__
        got = f"{key.dtype}{list(key.shape)}" if is_array else got
        fix = " Call it to draw a key." if callable(key) else ""
        raise TypeError(f"{operation}: key must come from jax.random.key(seed), got {got}.{fix}")
    if shape:
        raise ValueError(
            f"{operation}: expected one key, got an array of {shape} keys. "
            "Map over them with jax.vmap."
        )


def seed_and_strides(
    operation: str, key: Any, shape: tuple[int, ...]
) -> tuple[jax.Array | None, Strides | None]:
    """The operand and the parameter that round an array of `shape` with `key`, if there is one."""
    if key is None:
        return None, None
    check_key(operation, key)
    words = key if key.dtype == np.uint32 else jax.random.key_data(key)
    return _digest(words), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def wrapped(count: Any) -> Any:
    """A size, which may be symbolic, modulo 2^32."""
    if jax.export.is_symbolic_dim(count):
        return jnp.asarray(count).astype(np.uint32)
    return np.uint32(count % 2**32)


def batched(*, strides: Strides | None, **params: Any) -> dict[str, Any]:
    """The parameters under `vmap`: the mapped axis does not advance the counter."""
    return {**params, "strides": None if strides is None else (0, *strides)}


def seeded(seed: Any, operands: list[Labels], results: list[Labels], **options: Any) -> Split:
    """The `Split` of a primitive whose seed follows `operands`, and rounds the first of them."""
    if seed is None:
        return Split([*operands, ()], results, **options)

    def localize(axes: Any, x: jax.Array, *others: Any, **params: Any) -> Any:
        offset = np.uint32(0)  # The counter of this shard's first element.
        for label, size, stride in zip(operands[0], x.shape, params["strides"], strict=True):
            if axes[label]:
                offset += lax.axis_index(axes[label]).astype(np.uint32) * wrapped(size * stride)
        return (x, *others[:-1], others[-1].at[..., 0].add(offset)), params

    labels = [*operands[0][: seed.ndim - 1], None]
    return Split([*operands, labels], results, localize=localize, **options)
