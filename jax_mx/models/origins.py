"""Following the weights: what an equation's result is, and which of two factors is the weight.

What is computed from a weight is still a weight, as `2 * w` and `w + a @ b` are, until it meets
activations: an array at least as large that is no weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_mx.models import equations
from jax_mx.models.values import Kind, Origin, Value

ACTIVATION = Origin(Kind.ACTIVATION)

_JOINS = ("concatenate", "stack", "dynamic_update_slice", "scatter")


def _shape(x: Value) -> tuple[int, ...]:
    return tuple(getattr(x.array, "shape", ()))


def _size(x: Value) -> Any:
    return math.prod(n if isinstance(n, int) else 2**20 for n in _shape(x))  # Some are symbolic.


def _is_vector(x: Value) -> bool:
    return sum(n != 1 for n in _shape(x)) < 2


def _rank(x: Value) -> int:
    """How surely `x` is a product's weight. One that is packed surely is."""
    if not x.origin.is_weight:
        return 0
    if x.origin.kind is Kind.MIXED or _is_vector(x):
        return Kind.MIXED
    return x.origin.kind + len(Kind) * x.origin.is_rounded


def of_product(eqn: JaxprEqn, lhs: Value, rhs: Value) -> tuple[int | None, Origin]:
    """The side of the weight, if there is one, and the origin of the result."""
    left, right = _rank(lhs), _rank(rhs)
    if left != right:
        return int(right > left), ACTIVATION
    if left <= Kind.MIXED:
        return 1 if left and lhs.origin.source != rhs.origin.source else None, ACTIVATION
    (summed, _), (batch, _) = equations.numbers(eqn)
    depth, stack = (math.prod(_shape(lhs)[i] for i in axes) for axes in (summed, batch))
    if min(_size(lhs), _size(rhs)) < stack * depth**2:  # A few learned rows, such as queries.
        return int(_size(rhs) >= _size(lhs)), ACTIVATION
    return None, rhs.origin._replace(axis=None)  # Two weights make a third, as low-rank factors do.


def of_result(eqn: JaxprEqn, operands: Sequence[Value], result: Any) -> Origin:
    """The origin of a result with the type `result`, of an equation that is not entered."""
    if equations.multiplies(eqn):
        return ACTIVATION
    name, kinds = eqn.primitive.name, [x.origin.kind for x in operands]
    weights = [x for x in operands if x.origin.is_weight]
    is_spread = name in ("broadcast_in_dim", "tile") and math.prod(result.shape) != math.prod(
        _shape(operands[0])
    )
    if is_spread and (kinds[0] < Kind.MIXED or kinds[0] is Kind.TABLE or _is_vector(operands[0])):
        return Origin(Kind.FILL)
    if not weights:
        # Only this tells a packed array that `fn` makes from one that it closes over.
        if name == "mx_quantize" or max(kinds, default=Kind.INPUT) >= Kind.ACTIVATION:
            return ACTIVATION
        return Origin(max((x.origin.kind for x in operands if _shape(x)), default=Kind.INPUT))

    w = max(weights, key=lambda x: (_size(x), _rank(x)))
    origin, joins = w.origin._replace(axis=_block_axis(eqn, w, result)), name.startswith(_JOINS)
    if is_spread:  # A weight for each example, or learned activations for each.
        return origin._replace(kind=Kind.MIXED)
    if name in ("concatenate", "stack"):
        _require_one_recipe(weights)
    if name == "gather" and len(eqn.params["dimension_numbers"].offset_dims) < 2:
        is_lookup = origin.kind is Kind.TABLE or len(_shape(operands[1])) > 2
        return ACTIVATION if is_lookup else origin._replace(kind=Kind.MIXED)
    for x, atom in zip(operands, eqn.invars, strict=True):
        aval: Any = atom.aval
        if x.origin.is_weight or not _shape(x) or not jnp.issubdtype(aval.dtype, jnp.floating):
            continue
        if x.origin.kind >= Kind.ACTIVATION and (joins or _size(x) >= _size(w)):
            return ACTIVATION
        if _size(x) > _size(w) and not (joins and x.origin.kind is Kind.FILL):
            return ACTIVATION
        if _size(x) == _size(w) and x.origin.kind is Kind.INPUT:
            if origin.kind is Kind.TABLE:
                return ACTIVATION
            origin = origin._replace(kind=Kind.MIXED)
    return origin


def _block_axis(eqn: JaxprEqn, w: Value, result: Any) -> int | None:
    name, ndim = eqn.primitive.name, len(_shape(w))
    if w.axis is None or getattr(result, "ndim", None) != ndim or name in ("reshape", "gather"):
        return None
    if name == "transpose":
        return list(eqn.params["permutation"]).index(w.axis % ndim) - ndim
    is_opaque = name.startswith(("mx_", "dot")) or any(jaxprs_in_params(eqn.params))
    return None if is_opaque else w.axis


def _require_one_recipe(weights: Sequence[Value]) -> None:
    paths = {x.origin.source.recipe: x.origin.source.path for x in weights if x.origin.source}
    if len(paths) > 1 and all(x.origin.kind is Kind.LAYER for x in weights):
        raise ValueError(
            f"quantized: {' and '.join(paths.values())} are joined into one weight, but `select` "
            "gives them different recipes. Give them the same one."
        )


def joined(a: Origin, b: Origin) -> Origin:
    """The origin of what may be either: a loop's carry, or the result of a branch."""
    for kind in (Kind.STATE, Kind.ACTIVATION):
        if kind in (a.kind, b.kind):
            return Origin(kind)
    return (
        b
        if b.kind > a.kind and not a.is_weight
        else a._replace(axis=a.axis if a.axis == b.axis else None)
    )
