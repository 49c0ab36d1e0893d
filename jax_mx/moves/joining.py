"""Moves that put several arrays together, and the agreement that their scales need."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx.array import (
    MXArray,
    extents,
    length_of,
    map_leaves,
    rows_of,
    to_stored,
    with_activations,
)
from jax_mx.moves.errors import cut
from jax_mx.primitives.block_scales import spoiled
from jax_mx.primitives.guard import guarded


def compatible(operation: str, parts: Sequence[MXArray], dtype: Any) -> list[MXArray]:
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
    parts = _of_one_layer(operation, parts)
    if all(part.carrier is None for part in parts):
        return [dataclasses.replace(part, dtype=dtype) for part in parts]

    def carrying(x: MXArray) -> MXArray:
        carrier = x.carrier
        if carrier is None:
            carrier = jnp.zeros_like(x.data, dtype, shape=(*rows_of(x), length_of(x)))
        return dataclasses.replace(x, carrier=carrier.astype(dtype), dtype=dtype)

    return [carrying(part) for part in parts]


def _of_one_layer(operation: str, parts: Sequence[MXArray]) -> Sequence[MXArray]:
    """Parts without activation settings take those of the others."""
    known = {part.activations: part for part in parts if part.activations is not None}
    if len(known) > 1:
        raise ValueError(
            f"{operation}: cannot join weights whose activations are quantized differently: "
            f"{' and '.join(map(str, known))}. Multiply by each of them apart."
        )

    def like(model: MXArray, x: MXArray) -> MXArray:
        scale = model.input_scale
        scale = None if scale is None else jnp.full(rows_of(x), jnp.max(scale, initial=0))
        return with_activations(x, model.activations, scale)

    for model in known.values():
        parts = [like(model, x) if x.activations is None else x for x in parts]
    return parts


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
    wrong = guarded(
        jnp.any(used & (bits != chosen_bits[..., None]), -1),
        f"{operation}: cannot join different tensor scales along the block axis, where all blocks "
        "share one. Pass the same `tensor_scale=` to each mx.quantize, or join along another axis.",
    )
    return jnp.where(wrong, jnp.nan, chosen)


def concatenate(operation: str, parts: Sequence[MXArray], axis: int) -> MXArray:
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
    position = to_stored(range(-first.ndim, 0), first.axis).index(axis)

    def join(name: str, _: jax.Array) -> jax.Array:
        return jnp.concatenate([getattr(part, name) for part in parts], position)

    if axis != first.axis:
        return map_leaves(first, join)
    parts = [part for part in parts if length_of(part)] or [first]
    for part in parts[:-1]:
        if part.length is not None:
            fix = "Make every part but the last a whole number of blocks"
            what = f"joining after {length_of(part)} values"
            raise cut(operation, part, what, fix)
    scale = None
    if first.format.has_tensor_scale:
        candidates = jnp.stack([jnp.asarray(part.tensor_scale) for part in parts], -1)
        used = jnp.stack([in_use(part.scales) for part in parts], -1)
        scale = common_tensor_scale(operation, candidates, used)
    inputs = [part.input_scale for part in parts]
    largest = None if first.input_scale is None else jnp.stack(inputs).max(0)
    length = sum(map(length_of, parts))
    return map_leaves(first, join, tensor_scale=scale, input_scale=largest, length=length)


def _new_axis(x: MXArray, axis: int) -> tuple[int, int]:
    """Where the leaves get an axis that the values get at `axis`, and the block axis after that."""
    block_axis = x.axis - (axis >= x.axis)
    return to_stored(range(-x.ndim - 1, 0), block_axis).index(axis), block_axis


def stack(operation: str, parts: Sequence[MXArray], axis: int) -> MXArray:
    """Join along a new `axis`, which is counted from the end."""
    first = parts[0]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"{operation}: shapes must be equal, got {[x.shape for x in parts]}.")
    parts = compatible(operation, parts, jnp.result_type(*(part.dtype for part in parts)))
    position, block_axis = _new_axis(first, axis)

    def join(name: str, _: jax.Array) -> jax.Array:
        return jnp.stack([getattr(part, name) for part in parts], position)

    return map_leaves(parts[0], join, axis=block_axis)


def gathered(operation: str, x: MXArray, gather: Any, axis: int, tiled: bool) -> MXArray:
    """`stack` or `concatenate`, where `gather(leaf, axis=, tiled=)` joins the devices' parts."""
    if not tiled:
        position, block_axis = _new_axis(x, axis)
        return map_leaves(x, lambda _, leaf: gather(leaf, axis=position), axis=block_axis)
    position, scale = to_stored(range(-x.ndim, 0), x.axis).index(axis), {}
    if axis == x.axis and x.length is not None:
        fix = "Make each part a whole number of blocks"
        raise cut(operation, x, f"joining after {x.length} values", fix)
    if axis == x.axis and x.tensor_scale is not None:
        candidates, used = (gather(v, axis=position) for v in (x.tensor_scale, in_use(x.scales)))
        scale = {"tensor_scale": common_tensor_scale(operation, candidates, used)}
    if axis == x.axis and x.input_scale is not None:
        scale["input_scale"] = gather(x.input_scale, axis=position).max(-1)
    return map_leaves(x, lambda _, leaf: gather(leaf, axis=position, tiled=True), **scale)


def overwrite(
    operation: str, x: MXArray, update: MXArray, write: Callable[[str, Any, Any], jax.Array]
) -> MXArray:
    """Put `update` into `x` by `write(name, leaf, new)`."""
    result = map_leaves(x, lambda name, leaf: write(name, leaf, getattr(update, name)))
    if not x.format.has_tensor_scale or length_of(update) == length_of(x):
        return result
    kept = write("scales", x.scales, jnp.zeros_like(update.scales))  # Rows are partly kept.
    added = write("scales", jnp.zeros_like(kept), update.scales)
    candidates = jnp.stack([jnp.asarray(q.tensor_scale) for q in (x, result)], -1)
    used = jnp.stack([in_use(kept), in_use(added)], -1)
    return dataclasses.replace(
        result, tensor_scale=common_tensor_scale(operation, candidates, used)
    )


def update_slice(operation: str, x: MXArray, update: MXArray, starts: Sequence[Any]) -> MXArray:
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
    block, room = x.format.block_size, length_of(x) - length_of(update)
    is_traced = bool(room) and isinstance(start, jax.core.Tracer)
    xp: Any = jnp if is_traced else np
    start = xp.asarray(start).astype(int) if room else 0
    start = xp.clip(xp.where(start < 0, start + length_of(x), start), 0, room) if room else 0
    wrong: Any = (start % block != 0) | ((update.length is not None) & (start != room))
    what = f"writing {length_of(update)} values at this start index"
    error = cut(operation, x, what, f"Start at a multiple of {block} and write whole blocks")
    if is_traced:
        scales = spoiled(update.scales, x.format, guarded(wrong, str(error)))
        update = dataclasses.replace(update, scales=scales)
    elif wrong:
        raise error

    def write(name: str, leaf: jax.Array, new: jax.Array) -> jax.Array:
        step = extents(x.format, block)[name]
        corner = row_starts if step is None else [*row_starts, start // block * step]
        return lax.dynamic_update_slice(leaf, new, [jnp.asarray(i).astype(int) for i in corner])

    return overwrite(operation, x, update, write)
