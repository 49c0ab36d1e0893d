"""Tell, from a jaxpr alone, which dense values are a packed weight's in disguise, as `2 * w` is."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jax_mx.models import equations


class Origin(enum.IntEnum):
    """What a matrix was computed from. A result has the greatest origin among its operands."""

    OTHER = 0
    WEIGHT = 1
    ACTIVATION = 2
    """It came out of a product with a weight, or from rows looked up in one."""


class Origins:
    """The origin of every variable of a jaxpr, given those of its last inputs."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Origin]) -> None:
        self._known: dict[Any, Origin] = {}
        # Aligned at the end, since a branch does not receive the index of its `cond`.
        self._record(jaxpr.invars[::-1], inputs[::-1], None)
        for eqn in jaxpr.eqns:
            if any(operands := self.of(eqn.invars)):
                self._record(eqn.outvars, _results(eqn, operands), self._weight_size(eqn))

    def _weight_size(self, eqn: Any) -> int | None:
        """The size of the first operand that is a weight, and more than one row of it."""
        for atom, origin in zip(eqn.invars, self.of(eqn.invars), strict=True):
            if origin is Origin.WEIGHT:
                one_row = atom.aval.ndim > 1 and atom.aval.size in atom.aval.shape
                return None if one_row else atom.aval.size
        return None

    def _record(
        self, variables: Sequence[Any], origins: Sequence[Origin], whole: int | None
    ) -> None:
        """A vector, such as one layer's gains, has no origin unless it is `whole`, flattened."""
        for variable, origin in zip(variables, origins, strict=False):
            shape = getattr(variable.aval, "shape", ())
            if len(shape) >= 2 or shape == (whole,):
                self._known[variable] = origin

    def of(self, atoms: Sequence[Any]) -> list[Origin]:
        return [
            Origin.OTHER if isinstance(atom, Literal) else self._known.get(atom, Origin.OTHER)
            for atom in atoms
        ]


def _bodies(eqn: JaxprEqn, operands: Sequence[Origin]) -> Iterator[tuple[Any, Origins]]:
    for jaxpr in jaxprs_in_params(eqn.params):
        yield jaxpr, Origins(jaxpr, operands)


def _results(eqn: JaxprEqn, operands: Sequence[Origin]) -> list[Origin]:
    count = len(eqn.outvars)
    looks_up_rows = (
        eqn.primitive.name == "gather"
        and len(eqn.params["dimension_numbers"].offset_dims) < 2
        and operands[0] is Origin.WEIGHT
    )
    if looks_up_rows or equations.is_product(eqn) or equations.is_convolution(eqn):
        return [Origin.ACTIVATION] * count
    results = [
        inner.of(x.outvars) for x, inner in _bodies(eqn, operands) if len(x.outvars) == count
    ]
    if results and not eqn.primitive.name.startswith("scatter"):  # Its jaxpr is on scalars.
        return [max(origins) for origins in zip(*results, strict=True)]
    return [max(operands)] * count


def multiplies_weight(eqn: JaxprEqn, operands: Sequence[Origin]) -> bool:
    """Whether `eqn` is a product with a weight's values, or holds one at any depth."""
    if Origin.WEIGHT not in operands:
        return False
    return equations.is_product(eqn) or any(
        multiplies_weight(inner, origins.of(inner.invars))
        for jaxpr, origins in _bodies(eqn, operands)
        for inner in jaxpr.eqns
    )
