"""Moves that put several arrays together, and the agreement that their scales need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mx.moves.guard import guarded
from jax_mx.moves.stored import Stored, cut_message, each_leaf, extents
from jax_mx.primitives.packing import Leaves, to_stored


def compatible(operation: str, parts: Sequence[Stored], dtype: Any) -> list[Stored]:
    """Check that `parts` can share an array of `dtype`. If one has a carrier, give each one."""
    first = parts[0]
    for part in parts:
        if part.format != first.format:
            raise ValueError(
                f"{operation}: cannot join {first.format} with {part.format}, since their codes "
                "mean different values. Quantize all parts to one format, or dequantize them."
            )
        if part.axis != first.axis:
            raise ValueError(
                f"{operation}: cannot join blocks along axis {first.axis} with blocks along axis "
                f"{part.axis}. Quantize all parts along the same axis."
            )
    if all(part.leaves.carrier is None for part in parts):
        return [part._replace(dtype=dtype) for part in parts]

    def carrying(x: Stored) -> Stored:
        carrier = x.leaves.carrier
        if carrier is None:
            carrier = jnp.zeros_like(x.leaves.data, dtype, shape=(*x.rows, x.length))
        return x._replace(leaves=x.leaves._replace(carrier=carrier.astype(dtype)), dtype=dtype)

    return [carrying(part) for part in parts]


def in_use(scales: jax.Array) -> jax.Array:
    """Which rows depend on their tensor scale: those with a block scale that is not zero."""
    return jnp.any(scales != 0, axis=-1)


def common_tensor_scale(operation: str, candidates: jax.Array, used: jax.Array) -> jax.Array:
    """The one value along the last axis of `candidates` on which those that are `used` agree."""
    positions = jnp.expand_dims(jnp.arange(used.shape[-1]), range(used.ndim - 1))
    first = positions == jnp.argmax(used, axis=-1, keepdims=True)
    chosen = jnp.where(first, candidates, 0).sum(-1)
    bits, chosen_bits = (
        lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint32) for x in (candidates, chosen)
    )
    return guarded(
        chosen,
        used & (bits != chosen_bits[..., None]),
        f"{operation}: cannot join different tensor scales along the block axis, where all blocks "
        "share one. Pass the same `tensor_scale=` to each mx.quantize, or join along another axis.",
    )


def concatenate(operation: str, parts: Sequence[Stored], axis: int) -> Stored:
    """Join along `axis`, which is counted from the end."""
    parts = compatible(operation, parts, jnp.result_type(*(part.dtype for part in parts)))
    first = parts[0]
    if any(
        part.ndim != first.ndim
        or to_stored(part.shape, axis)[:-1] != to_stored(first.shape, axis)[:-1]
        for part in parts
    ):
        raise ValueError(
            f"{operation}: cannot join shapes {[part.shape for part in parts]}. "
            "They must be equal along every other axis."
        )
    if axis != first.axis:
        position = to_stored(range(-first.ndim, 0), first.axis).index(axis)
        leaves = each_leaf(lambda *xs: jnp.concatenate(xs, position), *(p.leaves for p in parts))
        return first._replace(leaves=leaves)
    parts = [part for part in parts if part.length] or [first]
    for part in parts[:-1]:
        if part.ragged:
            fix = "Make every part but the last a whole number of blocks"
            what = f"joining after {part.length} values"
            raise ValueError(cut_message(operation, part, what, fix))
    blocks = (part.leaves._replace(tensor_scale=None) for part in parts)
    leaves = each_leaf(lambda *xs: jnp.concatenate(xs, -1), *blocks)
    if first.format.has_tensor_scale:
        candidates = jnp.stack([part.leaves.tensor_scale for part in parts], -1)
        used = jnp.stack([in_use(part.leaves.scales) for part in parts], -1)
        leaves = leaves._replace(tensor_scale=common_tensor_scale(operation, candidates, used))
    return first._replace(leaves=leaves, length=sum(part.length for part in parts))


def overwrite(
    operation: str, x: Stored, update: Stored, write: Callable[..., jax.Array], places: Leaves
) -> Stored:
    """Put `update` into `x` by `write(leaf, new, place)`. A place is along a leaf's last axis."""
    leaves = each_leaf(write, x.leaves, update.leaves, places)
    if x.format.has_tensor_scale and update.length != x.length:  # Rows are partly kept.
        kept = write(x.leaves.scales, jnp.zeros_like(update.leaves.scales), places.scales)
        added = write(jnp.zeros_like(kept), update.leaves.scales, places.scales)
        candidates = jnp.stack([x.leaves.tensor_scale, leaves.tensor_scale], -1)
        used = jnp.stack([in_use(kept), in_use(added)], -1)
        leaves = leaves._replace(tensor_scale=common_tensor_scale(operation, candidates, used))
    return x._replace(leaves=leaves)


def update_slice(operation: str, x: Stored, update: Stored, starts: Sequence[Any]) -> Stored:
    """`lax.dynamic_update_slice`: a negative start counts from the end, and starts are clamped."""
    if update.ndim != x.ndim or any(u > n for u, n in zip(update.shape, x.shape, strict=True)):
        raise ValueError(
            f"{operation}: an update of shape {update.shape} does not fit in shape {x.shape}. "
            "It needs the same number of axes, and none longer."
        )
    if len(starts) != x.ndim:
        raise ValueError(
            f"{operation}: got {len(starts)} start indices for shape {x.shape}. Give one per axis."
        )
    for start in starts:
        if jnp.ndim(start) or not jnp.issubdtype(jnp.result_type(start), jnp.integer):
            raise TypeError(f"{operation}: each start index must be one integer, got {start!r}.")
    x, update = compatible(operation, [x, update], x.dtype)
    if 0 in update.shape:
        return x
    *row_starts, start = to_stored(starts, x.axis)
    block, room = x.format.block_size, x.length - update.length
    with jax.ensure_compile_time_eval():  # A constant start is checked while tracing.
        start = jnp.asarray(start if room else 0).astype(int)
        start = jnp.clip(jnp.where(start < 0, start + x.length, start), 0, room)
        wrong = (start % block != 0) | (update.ragged & (start != room))
        what = f"writing {update.length} values at this start index"
        fix = f"Start at a multiple of {block} and write whole blocks"
        start = guarded(start, wrong, cut_message(operation, x, what, fix))

    def write(leaf: jax.Array, new: jax.Array, place: Any) -> jax.Array:
        corner = row_starts if place is None else [*row_starts, place]
        return lax.dynamic_update_slice(leaf, new, [jnp.asarray(i).astype(int) for i in corner])

    places = [None if n is None else start // block * n for n in extents(x.format, block)]
    return overwrite(operation, x, update, write, Leaves(*places))
