"""Block scales between their values and their stored codes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mx.array import MXArray, to_stored
from jax_mx.formats import E4M3, E8M0_DTYPE, E8M0_NAN, Format
from jax_mx.primitives.guard import guarded
from jax_mx.primitives.saturating_cast import saturating_cast
from jax_mx.primitives.scaling_extf import scaling_extf
from jax_mx.primitives.sharding import cast_operand
from jax_mx.primitives.to_e8m0 import to_e8m0

_DTYPES: dict[str, Any] = {"e8m0": E8M0_DTYPE, "e4m3": E4M3.dtype, "f32": np.dtype(np.float32)}
_NANS: dict[str, Any] = {
    "e8m0": np.uint8(E8M0_NAN),
    "e4m3": np.uint8(E4M3.nan_code),
    "f32": np.float32(np.nan),
}
_VALUES = {
    "e8m0": "a power of two from 2^-127 to 2^127, as mx.to_e8m0 gives",
    "e4m3": "a float8_e4m3fn value from 0 to 448, as mx.saturating_cast gives",
    "f32": "a finite float32 value from 0 up",
}


def scale_values(q: MXArray) -> jax.Array:
    """The block scales of `q` in their float dtype, as `quantize` takes them."""
    return jnp.moveaxis(q.scales, -1, q.axis).view(_DTYPES[q.format.scale])


def spoiled(stored: jax.Array, format: Format, where: jax.Array) -> jax.Array:
    """Stored scales with NaN in some places."""
    return jnp.where(where, _NANS[format.scale], stored)


def stored_scales(
    operation: str, given: Any, format: Format, shape: tuple[int, ...], axis: int
) -> jax.Array:
    """The `scales` leaf for an array of `shape`, from values that it must hold exactly."""
    values = jnp.asarray(lax.stop_gradient(cast_operand(operation, "scales", given)))
    grid = list(shape)
    grid[axis] = format.blocks(shape[axis])
    if values.ndim not in (0, len(grid)) or any(
        size not in (1, wanted) for size, wanted in zip(values.shape, grid, strict=False)
    ):
        raise ValueError(
            f"{operation}: scales of shape {values.shape} do not fit {format} along axis {axis} of "
            f"{shape}. Give a scalar, or shape {tuple(grid)}, in which any size may be 1."
        )
    stored, wrong = _rounded(values, format)
    # What is already in the scales' dtype is not worth a call to the host, which a GPU waits for.
    if values.dtype != _DTYPES[format.scale] or not isinstance(wrong, jax.core.Tracer):
        message = f"{operation}: each of the scales of {format} must be {_VALUES[format.scale]}."
        wrong = guarded(wrong, message)
    stored = jnp.expand_dims(spoiled(stored, format, wrong), range(len(grid) - stored.ndim))
    return jnp.broadcast_to(jnp.moveaxis(stored, axis, -1), to_stored(grid, axis))


def _rounded(values: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    """The stored form of `values`, and where it is not theirs or is no scale. NaN is one."""
    if values.dtype == _DTYPES[format.scale] == E8M0_DTYPE:
        return values.view(jnp.uint8), jnp.zeros_like(values, bool)
    work = np.float64 if values.dtype == np.float64 else np.float32
    wide = values if values.dtype == work else scaling_extf(values, 1.0, work)
    if format.scale == "f32":
        narrow = wide if work == np.float32 else scaling_extf(wide, 1.0)
    else:
        narrow = to_e8m0(wide) if format.scale == "e8m0" else saturating_cast(wide, _DTYPES["e4m3"])
    back = narrow if narrow.dtype == work else scaling_extf(narrow, 1.0, work)
    # Bits are compared, since XLA takes the subnormal scale 2^-127 for zero.
    bits = f"uint{8 * wide.dtype.itemsize}"
    wrong = (wide.view(bits) != back.view(bits)) | jnp.signbit(wide) | jnp.isinf(wide)
    stored = spoiled(narrow.view(format.scale_dtype), format, jnp.isnan(wide))
    return stored, wrong & ~jnp.isnan(wide)
