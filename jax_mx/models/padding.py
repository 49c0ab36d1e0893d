"""Following a batch's mask through a function, to tell which inputs of each weight are padding.

A `Value`'s `live` marks its entries that are not. Where that cannot be told, it is None.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_mx import compat
from jax_mx.models import equations
from jax_mx.models.values import Value
from jax_mx.primitives import sharding

# The equations that only move entries, and how many of their operands hold those.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys(("reshape", "transpose", "squeeze", "broadcast_in_dim", "rev", "tile"), 1),
    **dict.fromkeys(("slice", "dynamic_slice", "split", "unstack", "all_gather", "all_to_all"), 1),
    **dict.fromkeys(("concatenate", "stack")),
    **dict.fromkeys(("pad", "dynamic_update_slice"), 2),
}


def marked(x: jax.Array, live: jax.Array) -> jax.Array:
    """`live`, with the shape and the sharding of `x`."""
    if summed := tuple(compat.varying_axes(live) - compat.varying_axes(x)):  # After a collective.
        live = lax.pmax(live.astype(np.uint8), summed) > 0
    return jnp.zeros_like(x, bool) | sharding.replicated(live)


def live_of(x: Value, default: bool = True) -> jax.Array:
    return jnp.full_like(x.dense(), default, bool) if x.live is None else x.live


def follow(eqn: JaxprEqn, operands: Sequence[Value], results: list[Value]) -> list[Value]:
    if all(x.live is None for x in operands):
        return results
    name = eqn.primitive.name
    if name in _MOVES:
        moved = [live_of(x, name != "dynamic_update_slice") for x in operands[: _MOVES[name]]]
        lives = compat.bind_equation(eqn, [*moved, *(x.array for x in operands[len(moved) :])])
    else:
        lives = [_live(eqn, operands, variable.aval) for variable in eqn.outvars]
    return [
        x if live is None else dataclasses.replace(x, live=marked(x.dense(), live))
        for x, live in zip(results, lives, strict=True)
    ]


def _live(eqn: JaxprEqn, operands: Sequence[Value], result: Any) -> jax.Array | None:
    name, params = eqn.primitive.name, eqn.params
    if name in equations.DOTS:
        return _of_product(operands[:2], params["dimension_numbers"])
    if name == "gather":
        table, picks = (sharding.replicated(live_of(x)) for x in operands)
        options = (params["dimension_numbers"], params["slice_sizes"])
        taken = lax.gather(table, sharding.replicated(operands[1].array), *options, mode="clip")
        return taken & jnp.expand_dims(picks.any(-1), params["dimension_numbers"].offset_dims)
    if name.startswith("scatter"):
        if operands[2].live is None:
            return operands[0].live
        given = (live_of(operands[0], False), operands[1].array, operands[2].live)
        before, indices, added = map(sharding.replicated, given)
        options = (added.astype(np.uint8), params["dimension_numbers"])
        return lax.scatter_max(before.astype(np.uint8), indices, *options, mode=params["mode"]) > 0
    if name == "sort":  # An order says nothing of the entries that it will pick.
        return None
    lives = [sharding.replicated(x.live) for x in operands if x.live is not None]
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return lives[0].any(params["axes"])
    if name == equations.CONVOLUTION or name.startswith("reduce_window"):
        return _of_windows(eqn, lives[0], result.shape)
    aligned = [_aligned(live, getattr(result, "shape", None)) for live in lives]
    known = [live for live in aligned if live is not None]
    return functools.reduce(operator.and_, known) if known else None


def _aligned(live: jax.Array, shape: Any) -> jax.Array | None:
    """`live` for a result that is computed entry by entry, or row by row."""
    if shape is None or live.ndim not in (0, len(shape)):
        return None
    if any(size not in (1, wanted) for size, wanted in zip(live.shape[:-1], shape, strict=False)):
        return None
    return live if live.shape[-1:] in ((), shape[-1:]) else live.any(-1, keepdims=True)


def _of_windows(eqn: JaxprEqn, live: jax.Array, shape: Sequence[int]) -> jax.Array:
    """A window is live if the unpadded input would have it: both its ends are, less the margins."""
    strides = dict(enumerate(eqn.params["window_strides"]))
    if eqn.primitive.name == equations.CONVOLUTION:
        inputs, _, outputs = eqn.params["dimension_numbers"]
        live = live.any(inputs[1], keepdims=True).transpose(np.take(inputs, np.argsort(outputs)))
        strides = dict(zip(outputs[2:], strides.values(), strict=True))
    for axis, stride in strides.items():
        size, count = live.shape[axis], shape[axis]
        starts = np.arange(count) * stride
        if starts[-1] >= size:  # The input is dilated, or padded by more than a window.
            live = jnp.take(live, np.arange(count) * size // count, axis)
        else:
            live = jnp.take(live, starts, axis) & jnp.take(
                live, starts + size - 1 - starts[-1], axis
            )
    return live


def in_step(carry: Value, sliced: Sequence[Value], is_masked: bool) -> Value:
    """The state of a recurrence is padding in the steps whose inputs are."""
    if not is_masked or carry.origin.is_weight:
        return carry
    live = live_of(carry)
    for x in sliced:
        if x.live is not None and x.live.ndim and x.live.shape[:-1] == live.shape[:-1]:
            live = marked(
                carry.dense(),
                sharding.replicated(live) & sharding.replicated(x.live).any(-1, keepdims=True),
            )
    return dataclasses.replace(carry, live=live)


def _of_product(factors: Sequence[Value], numbers: Any) -> jax.Array:
    lives = [sharding.replicated(live_of(x)) for x in factors]
    if any(x.origin.is_weight for x in factors):
        lives = [
            live.any(axes, keepdims=True) for live, axes in zip(lives, numbers[0], strict=True)
        ]
    else:  # Zeros carry nothing over, as when tokens are dispatched to the slots of experts.
        lives = [
            live & sharding.replicated(x.dense() != 0)
            for live, x in zip(lives, factors, strict=True)
        ]
    return lax.dot_general(lives[0].astype(np.float32), lives[1].astype(np.float32), numbers) > 0
