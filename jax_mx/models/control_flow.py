"""How the interpreter enters jit, remat, scan, while and cond: it builds each one anew."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_mx import compat
from jax_mx.models import custom_derivatives
from jax_mx.models.interpreter import Interpreter, Key, fold
from jax_mx.models.weight import block_axis, dense, is_weight


def _dense(values: Sequence[Any]) -> list[Any]:
    return [dense(x) for x in values]


def _jit(run: Interpreter, eqn: JaxprEqn, operands: list[Any], key: Key) -> list[Any]:
    """The body is inlined, so that a weight that it only slices or casts comes out packed."""

    def placed(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            _placed(x, sharding) if isinstance(sharding, jax.NamedSharding) else x
            for x, sharding in zip(values, shardings, strict=True)
        ]

    results = run.evaluate(eqn.params["jaxpr"], placed(operands, eqn.params["in_shardings"]), key)
    return placed(results, eqn.params["out_shardings"])


def _placed(x: Any, sharding: jax.NamedSharding) -> Any:
    """On Explicit axes the types already hold the sharding. A weight's leaves keep their own."""
    if is_weight(x) or sharding.mesh.explicit_axes:
        return x
    return lax.with_sharding_constraint(x, sharding)


def _call(run: Interpreter, eqn: JaxprEqn, operands: list[Any], key: Key) -> list[Any]:
    return run.evaluate(eqn.params["call_jaxpr"], operands, key)


def _remat(run: Interpreter, eqn: JaxprEqn, operands: list[Any], key: Key) -> list[Any]:
    prevent_cse = eqn.params["prevent_cse"]
    return jax.checkpoint(
        lambda operands, key: run.evaluate(eqn.params["jaxpr"], operands, key),
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
        policy=eqn.params["policy"],
    )(operands, key)


def _scan(run: Interpreter, eqn: JaxprEqn, operands: list[Any], key: Key) -> list[Any]:
    fixed, carried = compat.scan_operand_counts(eqn)
    constants, initial = operands[:fixed], _dense(operands[fixed : fixed + carried])
    # A leaf's first axis is the weight's, unless the blocks lie along that one.
    stacked = [
        dense(x) if is_weight(x) and block_axis(x) == 0 else x for x in operands[fixed + carried :]
    ]

    def body(carry: list[Any], sliced: tuple[list[Any], Any]) -> tuple[list[Any], list[Any]]:
        values, step = sliced
        inputs = [*constants, *carry, *values]
        results = _dense(run.evaluate(eqn.params["jaxpr"], inputs, fold(key, step)))
        return results[:carried], results[carried:]

    steps = None if key is None else jnp.arange(eqn.params["length"])
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    final, outputs = lax.scan(body, initial, (stacked, steps), **options)
    return [*final, *outputs]


def _while(run: Interpreter, eqn: JaxprEqn, operands: list[Any], key: Key) -> list[Any]:
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def proceed(state: tuple[list[Any], Any]) -> Any:
        carry, step = state
        inputs = [*operands[:first], *carry]
        return run.evaluate(eqn.params["cond_jaxpr"], inputs, fold(key, 2 * step))[0]

    def body(state: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        carry, step = state
        inputs = [*operands[first:second], *carry]
        results = run.evaluate(eqn.params["body_jaxpr"], inputs, fold(key, 2 * step + 1))
        return _dense(results), step + 1

    return lax.while_loop(proceed, body, (_dense(operands[second:]), 0))[0]


def _cond(run: Interpreter, eqn: JaxprEqn, operands: list[Any], key: Key) -> list[Any]:
    def branch(jaxpr: Any) -> Any:
        return lambda: _dense(run.evaluate(jaxpr, operands[1:], key))

    branches = [branch(jaxpr) for jaxpr in eqn.params["branches"]]
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(operands[0], branches)
    choices = {
        name: function
        for names, function in zip(platforms, branches, strict=True)
        for name in names or ("default",)
    }
    return lax.platform_dependent(**choices)


RULES = {
    "closed_call": _call,
    "cond": _cond,
    "custom_jvp_call": custom_derivatives.custom_jvp_call,
    "custom_vjp_call": custom_derivatives.custom_vjp_call,
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
}
