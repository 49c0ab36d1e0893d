"""Which equations of a jaxpr are matrix products."""

from __future__ import annotations

from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_mx import checks


def _is_wide(eqn: Any) -> bool:
    return all(checks.is_wide(atom.aval.dtype) for atom in (*eqn.invars[:2], *eqn.outvars))


def summed_axes(eqn: JaxprEqn) -> Any:
    """The axes that a dot or a ragged dot contracts, on the left and on the right."""
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    return (eqn.params["dimension_numbers"] if ragged is None else ragged.dot_dimension_numbers)[0]


def is_dot(eqn: JaxprEqn) -> bool:
    """Whether `eqn` sums products of wide floats. An outer product has nothing to block along."""
    return eqn.primitive.name == "dot_general" and len(summed_axes(eqn)[0]) > 0 and _is_wide(eqn)


def is_ragged_dot(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "ragged_dot_general" and _is_wide(eqn)


def is_plain_ragged_dot(eqn: Any) -> bool:
    """Whether a ragged dot is `lax.ragged_dot`'s, of [M, K] by [G, K, N]."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    summed, batch = numbers.dot_dimension_numbers
    axes = (*summed, *batch, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)
    return (
        [list(a) for a in axes] == [[1], [1], [], [], [0], [0]]
        and [atom.aval.ndim for atom in eqn.invars] == [2, 3, 1]
        and eqn.params.get("group_offset") is None
    )


def is_product(eqn: JaxprEqn) -> bool:
    return is_dot(eqn) or is_ragged_dot(eqn)


def is_convolution(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "conv_general_dilated"


def multiplies(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a product, or holds one at any depth."""
    inner = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return is_product(eqn) or any(map(multiplies, inner))
