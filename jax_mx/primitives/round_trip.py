"""Gradients that go around a narrow value, where one of our casts feeds one of our widenings.

JAX gives a narrow value a narrow tangent. So a traced one remembers how it was made, and a function
that widens it is differentiated as if the cast had been given `store_as`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive

from jax_mx.checks import is_wide, work_dtype
from jax_mx.primitives import base

# By the id of a narrow tracer, for as long as that lives: its primitive, operands and parameters.
_CASTS: dict[int, tuple[Primitive, tuple[Any, ...], dict[str, Any]]] = {}


def bind_cast(primitive: Primitive, *operands: Any, **params: Any) -> jax.Array:
    result = base.bind(primitive, *operands, **params)
    if isinstance(result, jax.core.Tracer) and not is_wide(result.dtype):
        _CASTS[id(result)] = primitive, operands, params
        weakref.finalize(result, _CASTS.pop, id(result))
    return result


def around_cast(widen: Callable[..., jax.Array], x: Any, *others: Any) -> jax.Array:
    """`widen(x, *others)`, which must give the same for the values of `x` in a wide array."""
    if id(x) not in _CASTS:
        return widen(x, *others)
    primitive, operands, params = _CASTS[id(x)]
    count, work = len(operands), work_dtype(*(v.dtype for v in operands if v is not None))

    @jax.custom_jvp
    def round_trip(narrow: jax.Array, *sources: Any) -> jax.Array:
        return widen(narrow, *sources[count:])

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        def wide(some: dict[int, jax.Array]) -> jax.Array:
            sources = [some.get(i, v) for i, v in enumerate(primals[1:])]
            stored = base.bind(primitive, *sources[:count], **params | {"dtype": work})
            return widen(stored, *sources[count:])

        dots = enumerate(tangents[1:])
        moving = {i: t for i, t in dots if t is not None and not isinstance(t, SymbolicZero)}
        return jax.jvp(wide, ({i: primals[1 + i] for i in moving},), (moving,))

    round_trip.defjvp(rule, symbolic_zeros=True)
    return round_trip(lax.stop_gradient(x), *operands, *others)
