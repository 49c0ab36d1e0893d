"""Packing by shifts, masks and interleaves. JAX 0.10.2 bitcasts constant bytes wrongly."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _regroup(x: jax.Array, from_bits: int, to_bits: int) -> jax.Array:
    """Cut a bit string, held in uint8 fields of one width, into fields of another."""
    if from_bits == to_bits:
        return x
    group_bits = math.lcm(from_bits, to_bits)
    word = np.uint8 if group_bits == 8 else np.uint32
    *rows, length = x.shape
    groups, fields = length * from_bits // group_bits, group_bits // from_bits
    x = x.reshape(*rows, groups, fields).astype(word)

    def offsets(bits: int) -> jax.Array:
        return jnp.expand_dims(jnp.arange(0, group_bits, bits, word), range(len(rows) + 1))

    # A sum, since XLA can take seconds to compile strided slices of a transposed array.
    joined = (x << offsets(from_bits)).sum(-1, word, keepdims=True)
    cut = (joined >> offsets(to_bits)) & ((1 << to_bits) - 1)
    return cut.astype(jnp.uint8).reshape(*rows, length * from_bits // to_bits)


def pack(codes: jax.Array, *, bits: int) -> jax.Array:
    return _regroup(codes.astype(jnp.uint8) & ((1 << bits) - 1), bits, 8)


def unpack(data: jax.Array, *, bits: int, signed: bool = False) -> jax.Array:
    codes = _regroup(data, 8, bits)
    if not signed:
        return codes
    return lax.bitcast_convert_type(codes << (8 - bits), jnp.int8) >> (8 - bits)
