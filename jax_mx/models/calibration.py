"""`gather_hessians`: the second moments of each weight's inputs, from an unedited function."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_mx.array import is_packed, to_stored
from jax_mx.models import equations, padding, products
from jax_mx.models.control_flow import RULES
from jax_mx.models.interpreter import Interpreter
from jax_mx.models.moments import Sums
from jax_mx.models.values import Kind, Origin, Probe, Value, block_axis
from jax_mx.primitives.sharding import replicated
from jax_mx.selection import Selection, choose_leaves

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def gather_hessians(
    fn: Callable[[Any, Any], Any],
    params: Any,
    batches: Iterable[Any],
    *,
    select: Selection = None,
    axis: int | None = None,
    mask: Callable[[Any], Any] | Iterable[Any] | None = None,
) -> dict[str, np.ndarray]:
    """Run `fn(params, batch)` on each batch, and return the Hessians that `gptq` needs, by path.

    `select` and `axis` are those of `quantize_tree`. A leaf's Hessian is the mean of `outer(x, x)`
    over every vector `x` that is contracted with it along `axis`, in f32 on the host. Layers that
    are stacked along leading axes, and scanned, indexed or batched, each get their own. So do the
    experts of a `lax.ragged_dot`. One that no input reached gets zeros, with which `gptq` rounds to
    nearest. A chosen leaf that meets no product, untouched by arithmetic, is an error.

    `mask` is a function of a batch, or holds one mask for each. A mask is true or nonzero except
    at padding, and has the leading axes of the batch's arrays, such as `[batch, time]`.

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
    sums = Sums({c.path: to_stored(c.leaf.shape, axes[c.path]) for c in choices if c.rule})
    run = Interpreter(functools.partial(_observe, sums, mask is not None), RULES)
    arrays = {i: c.leaf for i, c in enumerate(choices) if c.rule or _is_array(c.leaf)}

    @jax.jit
    def step(arrays: dict[int, Any], batch: Any, mask: jax.Array | None) -> jax.Array:
        leaves = [arrays.get(i, choice.leaf) for i, choice in enumerate(choices)]
        for i, (c, x) in enumerate(zip(choices, leaves, strict=True)):
            if c.rule or is_packed(x):
                weight = Probe.of(c.path, x, axes[c.path], sums.first_rows[c.path]) if c.rule else x
                leaves[i] = Value(weight, origin=Origin(Kind.LAYER))
        run.call(fn, (structure.unflatten(leaves), _masked(batch, mask)), None)
        # XLA then computes only what the observed products need. On a CPU it fails to compile a
        # result that is also the scalar zero from which a sum starts.
        return jnp.zeros(0)

    count = 0
    for batch, own in _with_masks(batches, mask):
        step(arrays, batch, own).block_until_ready()
        count += 1
    jax.effects_barrier()
    if not count:
        raise ValueError("gather_hessians: batches is empty. Pass at least one batch.")
    for c in choices:
        if c.rule and c.path not in sums.parts:
            raise ValueError(
                f"gather_hessians: no matrix product contracted {c.path}, of shape {c.leaf.shape}, "
                f"along axis {axes[c.path]}. Give the axis that the model contracts. Do not select "
                "a leaf that is only looked up, or that is changed before it is multiplied."
            )
    return {path: sums.mean(path) for path in axes}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) or is_packed(leaf)


def _with_masks(batches: Iterable[Any], mask: Any) -> Iterator[tuple[Any, Any]]:
    if mask is None or callable(mask):
        yield from ((batch, mask and jnp.asarray(mask(batch), bool)) for batch in batches)
        return
    advice = "Give a function of a batch, or a list with one mask for each batch."
    if isinstance(mask, jax.Array | np.ndarray) or not isinstance(mask, Iterable):
        raise TypeError(f"gather_hessians: mask is a {type(mask).__name__}. {advice}")
    for batch, own in itertools.zip_longest(batches, mask):
        if batch is None or own is None:
            raise ValueError(
                f"gather_hessians: the masks and the batches differ in number. {advice}"
            )
        yield batch, jnp.asarray(own, bool)


def _masked(batch: Any, mask: jax.Array | None) -> Any:
    if mask is None:
        return batch
    shapes = [x.shape for x in jax.tree.leaves(batch)]
    if mask.shape not in [shape[: mask.ndim] for shape in shapes]:
        raise ValueError(
            f"gather_hessians: a mask of shape {mask.shape} gives the leading axes of none of the "
            f"batch's arrays, whose shapes are {shapes}."
        )

    def marked(x: jax.Array) -> Value:
        live = mask if x.shape[: mask.ndim] == mask.shape else jnp.array(True)
        return Value(x, padding.marked(x, jnp.expand_dims(live, range(live.ndim, x.ndim))))

    return jax.tree.map(marked, batch)


def _observe(
    sums: Sums, has_mask: bool, eqn: JaxprEqn, operands: list[Value], *_: Any
) -> jax.Array:
    name, (summed, batch) = eqn.primitive.name, equations.numbers(eqn)
    for side, (w, x) in enumerate((operands[:2], operands[1::-1])):
        if not isinstance(w := w.array, Probe):
            continue
        if name not in equations.DOTS and not (
            side and (name == equations.CONVOLUTION or equations.is_plain_grouped(eqn))
        ):
            raise ValueError(
                f"gather_hessians: {w.path} is in a {name} other than as the kernel of a "
                "convolution, or as lax.ragged_dot's [G, K, N] experts. Do not select it."
            )
        if block_axis(w) not in summed[side][: 1 if name == equations.CONVOLUTION else None]:
            continue
        if has_mask and x.live is None:
            raise ValueError(
                f"gather_hessians: cannot tell which inputs of {w.path} are padding, since they do "
                "not follow from the masked arrays. Do not select it, or pass unpadded batches."
            )
        # Along a batch axis, or another contracted one, each part of `w` has inputs of its own.
        pairs = dict(
            zip((*batch[side], *summed[side]), (*batch[1 - side], *summed[1 - side]), strict=True)
        )
        along = pairs.pop(block_axis(w))
        inputs = [replicated(x.dense()).astype(jnp.float32), replicated(padding.live_of(x))]
        length = w.shape[block_axis(w)] * math.prod(map(lax.axis_size, w.split_over))
        if w.split_over:
            inputs = [lax.all_gather(v, w.split_over, axis=along, tiled=True) for v in inputs]
        if name in equations.GROUPED:
            _observe_groups(sums, w, inputs[0], inputs[1], replicated(operands[2].array))
            continue
        pairs = {} if name == equations.CONVOLUTION else pairs  # Its positions share their inputs.
        groups = math.prod(w.shape[i] for i in pairs)
        vectors, live = (
            jnp.moveaxis(v, [*pairs.values(), along], [*range(len(pairs)), -1]).reshape(
                groups, -1, length
            )
            for v in inputs
        )
        vectors = jnp.where(live.any(-1, keepdims=True), vectors, 0)
        rows = jnp.expand_dims(w.rows, block_axis(w))
        rows = jnp.moveaxis(rows, list(pairs), range(len(pairs))).reshape(groups, -1)
        sums.record(_matmul(vectors.mT, vectors), live.any(-1).sum(-1), rows)
    return products.multiply(eqn, operands, 1, None, None)


def _observe_groups(sums: Sums, w: Probe, x: jax.Array, live: jax.Array, sizes: jax.Array) -> None:
    ends = jnp.cumsum(sizes.astype(jnp.int32)) if sizes.ndim == 1 else sizes[:, 1]
    owners = jnp.where(live.any(-1), jnp.searchsorted(ends, jnp.arange(len(x)), side="right"), -1)

    def moments(group: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = jnp.where((owners == group)[:, None], x, 0)
        return _matmul(own.T, own), (owners == group).sum()

    totals, counts = lax.map(moments, jnp.arange(len(sizes)))
    sums.record(totals, counts, w.rows)
