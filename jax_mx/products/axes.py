"""A product's axes as labels, like einsum's subscripts, and the merging of several into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_mx.array import MXArray, Operand, to_stored
from jax_mx.moves import shaping
from jax_mx.moves.errors import CutsBlock
from jax_mx.primitives.dequantize import widened
from jax_mx.primitives.sharding import Labels, axis_names, reshaped, spec_of

Groups = Sequence[Sequence[int]]


def labels_of(lhs: Any, rhs: Any, dimension_numbers: Any) -> tuple[list[Any], ...]:
    """The labels of both operands and of the result. Those of `lhs` are its axes' numbers."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    a, b = list(range(lhs.ndim)), [shared.get(i, lhs.ndim + i) for i in range(rhs.ndim)]
    return a, b, result_labels(a, b, lhs_batch)


def result_labels(a: Labels, b: Labels, batch: Labels) -> list[Any]:
    """The order in which `lax.dot_general` returns its axes."""
    return [*batch, *(i for i in a if i not in b), *(i for i in b if i not in a)]


def numbers_of(a: Labels, b: Labels, summed: Labels, batch: Labels) -> Any:
    """The dimension numbers of a product of operands with these labels."""
    return tuple((tuple(map(a.index, axes)), tuple(map(b.index, axes))) for axes in (summed, batch))


def merged_spec(spec: Sequence[Any], groups: Groups) -> list[Any]:
    """The spec after each group of axes has become one axis."""
    return [axis_names(*(spec[i] for i in group)) or None for group in groups]


def merged(x: Operand, groups: Groups, tensor_scales: shaping.TensorScales = "refuse") -> Operand:
    """Make each group of axes one axis, in the order given. An empty group has size 1.

    An `MXArray` stays packed if its blocks stay whole, and is otherwise dequantized.
    """

    def layout(groups: Groups) -> tuple[list[int], list[int], list[Any]]:
        shape = [math.prod(x.shape[i] for i in group) for group in groups]
        return [i for group in groups for i in group], shape, merged_spec(spec_of(x), groups)

    if isinstance(x, MXArray):
        # With the blocks last, as they are stored, no bytes move that need not.
        position = next(i for i, group in enumerate(groups) if x.axis % x.ndim in group)
        order, shape, spec = layout(to_stored(groups, position))
        try:
            q = shaping.reshape("", shaping.transpose("", x, order), shape, spec, tensor_scales)
            return shaping.transpose("", q, np.argsort(to_stored(range(len(groups)), position)))
        except CutsBlock:
            x = widened(x)
    order, shape, spec = layout(groups)
    return reshaped(jnp.transpose(x, order), shape, spec)
