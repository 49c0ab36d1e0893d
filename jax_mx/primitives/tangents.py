"""The linear cast that carries tangents between float types, and the warning about narrow ones."""

from __future__ import annotations

import contextlib
import os
import traceback
import warnings
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray

from jax_mx.backend import Backend
from jax_mx.checks import is_wide
from jax_mx.primitives import base
from jax_mx.primitives.sharding import axis_by_axis, result_type


class GradientWarning(UserWarning):
    """A gradient is coarser than the user may expect, or part of it is held constant.

    Differentiating through a narrow array gives it, and so does `to_e8m0`.
    """


def warn(message: str) -> None:
    """Warn at the innermost line of the user's code, so that each such line is reported once."""
    libraries = (os.path.dirname(jax.__file__), os.path.dirname(os.path.dirname(__file__)))
    prefixes = (*(folder + os.sep for folder in libraries), contextlib.__file__)
    files = [frame.filename for frame in reversed(traceback.extract_stack())]
    depth = next((i for i, file in enumerate(files) if not file.startswith(prefixes)), 0)
    warnings.warn(message, GradientWarning, stacklevel=depth + 1)


def cast_tangent(
    operation: str, tangent: jax.Array, dtype: Any, backend: Backend, *, scaled: bool = True
) -> jax.Array:
    """Convert a tangent. Towards a narrow type it saturates, and so does its transpose.

    A `scaled` one is in units of a scale, which is chosen for the values and not for their
    gradients. Transposing it is an error.
    """
    if is_wide(tangent.dtype) and is_wide(dtype):
        return tangent.astype(dtype)
    params = {"operation": operation, "scaled": scaled, "backend": backend}
    return base.bind(tangent_cast_p, tangent, dtype=np.dtype(dtype), **params)


def _narrow_tangent(operation: str, dtype: np.dtype, outcome: str) -> str:
    return (
        f"{operation}: JAX gives a {dtype} value a {dtype} tangent, {outcome}. Pass "
        "`store_as=jnp.float32` to the cast that makes the value to keep its gradient wide."
    )


def warn_if_narrow(operation: str, dtype: np.dtype) -> None:
    """Call this where a cast is run or lowered, by when JAX has dropped those that are unused."""
    if not is_wide(dtype):
        warn(_narrow_tangent(operation, dtype, "which is rounded and saturated"))


def _tangent_cast_type(x: ShapedArray, *, dtype: np.dtype, **_: Any) -> ShapedArray:
    return result_type([x], dtype)


def _tangent_cast_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return tuple(base.bind(tangent_cast_p, *x, **params) for x in (primals, tangents))


def refuse_scaled_cotangent(operation: str, dtype: np.dtype) -> None:
    if not is_wide(dtype):
        raise TypeError(_narrow_tangent(operation, dtype, "in which a scaled gradient is lost"))


def _tangent_cast_transpose(ct: Any, x: Any, *, dtype: np.dtype, **params: Any) -> jax.Array:
    report = refuse_scaled_cotangent if params["scaled"] else warn_if_narrow
    report(params["operation"], x.aval.dtype if is_wide(dtype) else dtype)
    return base.bind(tangent_cast_p, ct, dtype=x.aval.dtype, **params)


def _evaluate(x: jax.Array, **params: Any) -> jax.Array:
    warn_if_narrow(params["operation"], params["dtype"])
    return _compiled(x, **params)


tangent_cast_p = base.define("mx_tangent_cast", _tangent_cast_type, axis_by_axis)
_compiled = tangent_cast_p.impl
tangent_cast_p.def_impl(_evaluate)
base.define_jvp(tangent_cast_p, _tangent_cast_jvp)
base.define_transpose(tangent_cast_p, _tangent_cast_transpose)
base.define_batching(tangent_cast_p)
