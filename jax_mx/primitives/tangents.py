"""The linear cast that carries tangents between float types, and the warning about narrow ones."""

from __future__ import annotations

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
    prefixes = tuple(folder + os.sep for folder in libraries)
    files = [frame.filename for frame in reversed(traceback.extract_stack())]
    depth = next((i for i, file in enumerate(files) if not file.startswith(prefixes)), 0)
    warnings.warn(message, GradientWarning, stacklevel=depth + 1)


def cast_tangent(operation: str, tangent: jax.Array, dtype: Any, backend: Backend) -> jax.Array:
    """Convert a tangent. Towards a narrow type it saturates, and so does its transpose."""
    if tangent.dtype == dtype:
        return tangent
    narrow = [np.dtype(d) for d in (tangent.dtype, dtype) if not is_wide(d)]
    if not narrow:
        return tangent.astype(dtype)
    warn(
        f"{operation}: JAX gives a {narrow[0]} value a {narrow[0]} tangent, so this gradient is "
        "rounded and saturated to that type, and small gradients become zero. Pass "
        "`store_as=jnp.float32` to the cast that makes the value to keep its gradient wide."
    )
    return base.bind(tangent_cast_p, tangent, dtype=np.dtype(dtype), backend=backend)


def _tangent_cast_type(x: ShapedArray, *, dtype: np.dtype, **_: Any) -> ShapedArray:
    return result_type([x], dtype)


def _tangent_cast_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return tuple(base.bind(tangent_cast_p, *x, **params) for x in (primals, tangents))


def _tangent_cast_transpose(ct: Any, x: Any, *, dtype: np.dtype, backend: Backend) -> jax.Array:
    return base.bind(tangent_cast_p, ct, dtype=x.aval.dtype, backend=backend)


tangent_cast_p = base.define("mx_tangent_cast", _tangent_cast_type, axis_by_axis)
base.define_jvp(tangent_cast_p, _tangent_cast_jvp)
base.define_transpose(tangent_cast_p, _tangent_cast_transpose)
base.define_batching(tangent_cast_p)
