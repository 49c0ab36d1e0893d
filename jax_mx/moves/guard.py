"""A check of values that may be known only when the code runs."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, mlir

from jax_mx import compat
from jax_mx.primitives import base


def _refuse_export(ctx: mlir.LoweringRuleContext, flag: Any, *, message: str) -> list[Any]:
    if compat.is_for_export(ctx):
        raise ValueError(
            f"{message.partition(':')[0]}: jax.export cannot serialize the host callback that "
            "checks a traced start or traced tensor scales along the block axis. Quantize along "
            "another axis, or use a static start and a format without a tensor scale."
        )
    return [flag]


# The identity. JAX's own error for exporting a callback does not say where it came from.
_unexportable_p = base.define("mx_unexportable", lambda flag, **_: flag)
mlir.register_lowering(_unexportable_p, _refuse_export)
ad.defjvp(_unexportable_p, None)
base.define_batching(_unexportable_p)


@jax.custom_batching.custom_vmap
def _in_any_example(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` one flag for the batch: a `cond` on many would run both branches."""
    return flag


@_in_any_example.def_vmap
def _reduce_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_example(jnp.any(flags)), False


def guarded(x: jax.Array, wrong: jax.Array, message: str) -> jax.Array:
    """Return `x`, or raise if any of `wrong` is set: now if it is known, else when the code runs.

    The run-time check reaches the host only to fail. `x` depends on it so that it is not dropped.
    """

    def check(flag: Any) -> Any:
        if np.any(flag):
            raise ValueError(message)
        return np.asarray(flag)

    def on_host(flag: jax.Array) -> jax.Array:
        flag = base.bind(_unexportable_p, flag, message=message)
        result = jax.ShapeDtypeStruct((), bool)
        return flag | jax.pure_callback(check, result, flag, vmap_method="expand_dims")

    flag = jnp.any(wrong)
    if isinstance(flag, jax.core.Tracer):
        flag = _in_any_example(flag)
    if not isinstance(flag, jax.core.Tracer):
        check(flag)
        return x
    return jnp.where(lax.cond(flag, on_host, lambda flag: flag, flag), 0, x)
