"""`gather_hessians`: the second moments of each weight's inputs, from an unedited function."""

from __future__ import annotations

import collections
import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_mx import compat
from jax_mx.array import is_packed
from jax_mx.models import equations
from jax_mx.models.control_flow import RULES
from jax_mx.models.interpreter import Interpreter, Key
from jax_mx.models.weight import Probe, block_axis, dense
from jax_mx.selection import Selection, choose_leaves


def gather_hessians(
    fn: Callable[[Any, Any], Any],
    params: Any,
    batches: Iterable[Any],
    *,
    select: Selection = None,
    axis: int = -2,
) -> dict[str, np.ndarray]:
    """Run `fn(params, batch)` on each batch, and return the Hessians that `gptq` needs, by path.

    `select` and `axis` are those of `quantize_tree`. A leaf's Hessian is the mean of `outer(x, x)`
    over every vector `x` that is contracted with it along `axis`, in f32 on the host. Layers that
    are stacked along leading axes, and scanned, indexed or batched, each get their own. So do the
    experts of a `lax.ragged_dot`. One that no input reached gets zeros, with which `gptq` rounds to
    nearest. A chosen leaf that meets no such product, untouched by arithmetic, is an error.

    >>> params, batch = {"w": jnp.ones((2, 5))}, jnp.array([[1.0, 0.0], [3.0, 2.0]])
    >>> gather_hessians(lambda p, x: x @ p["w"], params, [batch])["w"].tolist()
    [[5.0, 3.0], [3.0, 2.0]]
    """
    if not callable(fn):
        raise TypeError(f"gather_hessians: the function comes first, got {type(fn).__name__}.")
    if isinstance(batches, jax.Array | np.ndarray | dict) or not isinstance(batches, Iterable):
        raise TypeError(
            f"gather_hessians: batches must be a list or an iterator of batches, got "
            f"{type(batches).__name__}. Pass [batch] for one, or list(array) for one per row."
        )
    choices, structure = choose_leaves("gather_hessians", params, select)
    axes = {c.path: c.axis("gather_hessians", axis) for c in choices if c.rule}
    sums = _Sums()
    run = Interpreter(
        functools.partial(_observe, sums), functools.partial(_observe_groups, sums), RULES
    )
    arrays = {i: c.leaf for i, c in enumerate(choices) if c.rule or _is_array(c.leaf)}

    @jax.jit
    def step(arrays: dict[int, Any], batch: Any) -> jax.Array:
        leaves = [arrays.get(i, choice.leaf) for i, choice in enumerate(choices)]
        leaves = [
            Probe.of(c.path, x, axes[c.path]) if c.rule else x
            for c, x in zip(choices, leaves, strict=True)
        ]
        run.call(fn, (structure.unflatten(leaves), batch), None)
        return jnp.zeros(())  # XLA then computes only what the observed products need.

    count = 0
    for batch in batches:
        step(arrays, batch).block_until_ready()
        count += 1
    jax.effects_barrier()
    if not count:
        raise ValueError("gather_hessians: batches is empty. Pass at least one batch.")
    return {c.path: sums.mean(c.path, c.leaf.shape, axes[c.path]) for c in choices if c.rule}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) or is_packed(leaf)


def _observe(sums: _Sums, eqn: JaxprEqn, lhs: Any, rhs: Any, key: Key) -> jax.Array:
    summed, batch = eqn.params["dimension_numbers"]
    for side, (w, x) in enumerate(((lhs, rhs), (rhs, lhs))):
        if not isinstance(w, Probe) or block_axis(w) not in summed[side]:
            continue
        # Along a batch axis, or another contracted one, each part of `w` has inputs of its own.
        pairs = dict(
            zip(batch[side] + summed[side], batch[1 - side] + summed[1 - side], strict=True)
        )
        along = pairs.pop(block_axis(w))
        groups = math.prod(w.shape[i] for i in pairs)
        x = jnp.moveaxis(dense(x), [*pairs.values(), along], [*range(len(pairs)), -1])
        x = x.reshape(groups, -1, w.shape[block_axis(w)]).astype(jnp.float32)
        rows = jnp.expand_dims(w.rows, block_axis(w))
        rows = jnp.moveaxis(rows, list(pairs), range(len(pairs))).reshape(groups, -1)
        totals = jnp.einsum("gmi,gmj->gij", x, x, precision=lax.Precision.HIGHEST)
        sums.record(w.path, totals, jnp.full(groups, x.shape[1]), rows)
    return compat.bind_equation(eqn, [dense(lhs), dense(rhs)])[0]


def _observe_groups(sums: _Sums, eqn: JaxprEqn, operands: list[Any], key: Key) -> jax.Array:
    x, w, sizes = operands[:3]
    if isinstance(x, Probe) or (isinstance(w, Probe) and not equations.is_plain_ragged_dot(eqn)):
        raise ValueError(
            f"gather_hessians: {(x if isinstance(x, Probe) else w).path} is in a "
            "ragged_dot_general other than as lax.ragged_dot's [G, K, N] experts. Do not select it."
        )
    if isinstance(w, Probe) and block_axis(w) == 1:
        inputs = dense(x).astype(jnp.float32)
        ends = jnp.cumsum(sizes.astype(jnp.int32))
        owners = jnp.searchsorted(ends, jnp.arange(len(inputs)), side="right")

        def moments(group: jax.Array) -> tuple[jax.Array, jax.Array]:
            own = jnp.where((owners == group)[:, None], inputs, 0)
            return jnp.matmul(own.T, own, precision=lax.Precision.HIGHEST), (owners == group).sum()

        totals, counts = lax.map(moments, jnp.arange(len(sizes)))
        sums.record(w.path, totals, counts, w.rows)
    return compat.bind_equation(eqn, map(dense, operands))[0]


class _Sums:
    """Sums of outer products, by leaf and by the first and last of its rows that they met."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parts: dict[str, dict[tuple[int, int], Any]] = collections.defaultdict(dict)

    def record(self, path: str, totals: jax.Array, counts: jax.Array, rows: jax.Array) -> None:
        """Add each group's sum, by a callback, which reaches the host from any loop or branch."""
        add = functools.partial(self._add, path)
        jax.debug.callback(add, totals, counts, rows.min(1), rows.max(1))

    def _add(self, path: str, totals: Any, counts: Any, firsts: Any, lasts: Any) -> None:
        spans = zip(np.asarray(firsts).tolist(), np.asarray(lasts).tolist(), strict=True)
        groups = zip(spans, np.asarray(totals), np.asarray(counts).tolist(), strict=True)
        with self._lock:
            for span, total, count in groups:
                before, seen = self._parts[path].get(span, (0, 0))
                self._parts[path][span] = before + total, seen + count

    def mean(self, path: str, shape: tuple[int, ...], axis: int) -> np.ndarray:
        parts = self._parts.pop(path, None)
        if not parts:
            raise ValueError(
                f"gather_hessians: no matrix product contracted {path}, of shape {shape}, along "
                f"axis {axis}. Give the axis that the model contracts. Do not select a leaf that "
                "is only looked up or convolved, or that is changed before it is multiplied."
            )
        rows = list(shape)
        length = rows.pop(axis)
        # The stack is as many leading axes as no single product spanned.
        for depth in reversed(range(len(rows))):
            per_layer = math.prod(rows[depth:])
            if all(first // per_layer == last // per_layer for first, last in parts):
                break
        totals = np.zeros((math.prod(rows[:depth]), length, length), np.float32)
        counts = np.zeros((len(totals), 1, 1), np.float32)
        for (first, _), (total, count) in parts.items():
            totals[first // per_layer] += total
            counts[first // per_layer] += count
        totals /= np.maximum(counts, 1)
        return totals.reshape(*rows[:depth], length, length)
