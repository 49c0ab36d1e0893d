"""From scales as users hold them to the leaves that store them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mx import checks
from jax_mx.formats import Format


@jax.custom_jvp
def stored_bits(x: jax.Array) -> jax.Array:
    """The bytes of an 8-bit array. A plain bitcast would silently drop its tangent."""
    return jax.lax.bitcast_convert_type(x, jnp.uint8)


@stored_bits.defjvp
def _stored_bits_jvp(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        f"MXArray.from_packed: a {primals[0].dtype} array is stored as bytes, which cannot carry "
        "a gradient. Hold it constant with lax.stop_gradient, or use "
        "mx.quantize(..., straight_through=True)."
    )


def per_row(operation: str, tensor_scale: Any, format: Format, rows: tuple[int, ...]) -> jax.Array:
    """Check a tensor scale and repeat it for each row."""
    if not format.has_tensor_scale:
        raise ValueError(
            f"{operation}: {format} has no tensor scale. Leave `tensor_scale` out, or use a format "
            "with E4M3 block scales, such as nvfp4."
        )
    tensor_scale = checks.weak_as(tensor_scale, np.float32)
    scale = checks.float_array(operation, "tensor_scale", tensor_scale).astype(jnp.float32)
    if scale.size == 1:
        scale = scale.reshape(())
    pairs = zip(reversed(scale.shape), reversed(rows), strict=False)
    if scale.ndim > len(rows) or any(size not in (1, row) for size, row in pairs):
        raise ValueError(
            f"{operation}: tensor_scale of shape {scale.shape} does not broadcast to {rows}, the "
            "shape without the block axis. Pass a scalar, or one value per row."
        )
    return jnp.broadcast_to(scale, rows)
