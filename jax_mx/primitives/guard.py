"""A check of values that may be known only when the code runs."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_mx import compat


def guarded(wrong: jax.Array, message: str) -> jax.Array:
    """Raise if any of `wrong` is set: now if it is known, and else when the code runs.

    An exported program cannot call back to raise. So the caller must turn into NaN what the result,
    which equals `wrong`, marks. That use also keeps the check from being dropped.
    """
    return _guard_p.bind(wrong, message=message)


def _check(wrong: Any, *, message: str) -> Any:
    if wrong.any():
        raise ValueError(message)
    return wrong


def _lower(ctx: mlir.LoweringRuleContext, value: Any, *, message: str) -> Any:
    def on_host(flag: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((), bool)
        return flag | jax.pure_callback(
            lambda x: _check(np.asarray(x), message=message), result, flag
        )

    def check(wrong: jax.Array) -> jax.Array:
        flag = jnp.any(wrong)
        return wrong | lax.cond(flag, on_host, lambda flag: flag, flag)  # The host only fails.

    return [value] if compat.is_for_export(ctx) else mlir.lower_fun(check, False)(ctx, value)


_guard_p = Primitive("mx_guard")
_guard_p.def_impl(_check)
_guard_p.def_abstract_eval(lambda wrong, **_: wrong)
ad.defjvp(_guard_p, None)
batching.defvectorized(_guard_p)
mlir.register_lowering(_guard_p, _lower)
