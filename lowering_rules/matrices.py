"""A product with any dimension numbers, as the stacks of matrices that kernels multiply."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mx.array import MXArray, leaves_of, to_stored
from jax_mx.backend import Backend, restore_backend
from jax_mx.checks import work_dtype
from jax_mx.formats import Format
from jax_mx.lowering_rules.dispatch import Kernel, Selector
from jax_mx.moves.shaping import TensorScales
from jax_mx.primitives.dequantize import widened
from jax_mx.products import axes
from jax_mx.products.primitive import product_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrices:
    """`[*batch, rows, K]`, or with `across` `[*batch, K, rows]`. Blocks run along the last axis.

    Both sides of a product have the same rank, and batch axes of size 1 broadcast.
    """

    array: Any
    across: bool = dataclasses.field(metadata={"static": True})

    @property
    def format(self) -> Format | None:
        return self.array.format if isinstance(self.array, MXArray) else None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.array.shape[:-2]

    @property
    def rows(self) -> int:
        return self.array.shape[-1 if self.across else -2]

    @property
    def depth(self) -> int:
        return self.array.shape[-2 if self.across else -1]


def buffers(x: Any) -> list[jax.Array]:
    """The arrays that hold an operand's values, in the order in which kernels take them."""
    leaves = leaves_of(x) if isinstance(x, MXArray) else {"": x}
    return [leaf for name, leaf in leaves.items() if name != "carrier"]


def _bytes_to_merge(x: Any, summed: list[int], tensor_scales: TensorScales) -> int:
    """The size of the copy in which a packed operand's `summed` axes would be one."""
    if not isinstance(x, MXArray) or x.axis % x.ndim != summed[-1]:
        return 0
    others = [i for i in range(x.ndim) if i not in summed]
    groups = [*([i] for i in others), summed]
    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)
    copy = jax.eval_shape(lambda x: axes.merged(x, groups, tensor_scales), types)
    stored = [i for i in to_stored(range(x.ndim), x.axis) if x.shape[i] != 1]
    if isinstance(copy, MXArray) and stored == [i for i in (*others, *summed) if i in stored]:
        return 0
    return sum(leaf.size * leaf.dtype.itemsize for leaf in buffers(copy))


def _as_matrices(
    lhs: Any, rhs: Any, *, dimension_numbers: Any, one_scale: bool, backend: Backend, **_: Any
) -> tuple[list[Matrices], list[Any]]:
    """Both sides, and the order in which their product `[*batch, M, N]` holds the result's labels.

    A packed operand is dequantized if its blocks lie along a batch axis or do not survive merging.
    Where partial sums are smaller than such a copy, as for a few rows through the heads of an
    attention's output, the outer contracted axes lead the batch instead, and are left to sum.
    """
    a, b, labels = axes.labels_of(lhs, rhs, dimension_numbers)
    (summed, _), (batch, _) = dimension_numbers
    pairs = ((lhs, a), (rhs, b))
    # The label along which each operand is contiguous. The order of a sum is free.
    last = [own[getattr(x, "axis", -1)] if own else None for x, own in pairs]
    blocked = [label for label, x in zip(last, (lhs, rhs), strict=True) if isinstance(x, MXArray)]
    summed = sorted(summed, key=lambda label: label in blocked)
    scales: TensorScales = "trust" if one_scale else "refuse"
    apart: list[Any] = []
    if len(summed) > 1:
        copies = sum(_bytes_to_merge(x, [own.index(i) for i in summed], scales) for x, own in pairs)
        sizes = [*(lhs.shape[i] for i in summed[:-1]), *product_shape(lhs, rhs, dimension_numbers)]
        if (
            isinstance(size := 4 * math.prod(sizes), int)
            and isinstance(copies, int)
            and 0 < size < copies
        ):
            apart, summed = summed[:-1], summed[-1:]
    stack, rows = [*apart, *batch], []
    for (x, own), label in zip(pairs, last, strict=True):
        free = [i for i in own if i not in (*apart, *summed, *batch)]
        if isinstance(x, MXArray) and label in free:  # Its other free axes need not move to join.
            stack, free = stack + [i for i in free if i != label], [label]
        rows.append(free)

    def matrices(x: Any, own: list[Any], free: list[Any], label: Any) -> Matrices:
        groups = [[i] * (i in own) for i in stack] + [free, summed][:: -1 if label in free else 1]
        places = [[own.index(i) for i in group] for group in groups]
        x = axes.merged(x, places, scales)
        if isinstance(x, MXArray) and x.axis != -1:
            x = widened(x)
        return Matrices(x, label in free)

    with restore_backend(backend):
        sides = [matrices(*pairs[i], rows[i], last[i]) for i in (0, 1)]
    return sides, [labels.index(i) for i in (*stack, *rows[0], *rows[1]) if i not in apart]


def on_matrices(select: Selector) -> Selector:
    """Make a selector for the product from one for two `Matrices`.

    Its kernel sums in `dtype`, and returns either that or the `result` dtype.
    """

    def adapted(lhs: Any, rhs: Any, keys: None, **params: Any) -> Any:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (lhs, rhs))
        a, b = jax.eval_shape(lambda *operands: _as_matrices(*operands, **params)[0], *types)
        work = work_dtype(params["dtype"], lhs.dtype, rhs.dtype)
        depths = [lhs.shape[i] for i in params["dimension_numbers"][0][0]]
        is_partial = a.depth != math.prod(depths)
        options = {"dtype": work, "result": work if is_partial else params["dtype"]}
        options |= {name: params[name] for name in ("precision", "backend")}
        outcome = select(a, b, **options)
        if not isinstance(outcome, Kernel):
            return outcome
        return dataclasses.replace(outcome, run=_adapted(outcome.run, options, is_partial))

    return adapted


def _adapted(
    multiply: Callable[..., jax.Array], options: dict[str, Any], is_partial: bool
) -> Callable[..., Any]:
    def run(lhs: Any, rhs: Any, keys: None, **params: Any) -> jax.Array:
        sides, order = _as_matrices(lhs, rhs, **params)
        shape = product_shape(lhs, rhs, params["dimension_numbers"])
        product, sizes = multiply(*sides, **options), [shape[i] for i in order]
        product = product.reshape(-1, *sizes).sum(0) if is_partial else product.reshape(sizes)
        return jnp.transpose(product, np.argsort(order).tolist()).astype(params["dtype"])

    return run
