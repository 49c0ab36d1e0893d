"""Block quantization, to packed leaves or straight back to values."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_mx.backend import current_backend
from jax_mx.formats import Format, as_format, as_scale_rule
from jax_mx.primitives import base, checks, noise
from jax_mx.primitives.packing import to_stored
from jax_mx.primitives.sharding import (
    mesh_of,
    require_whole_blocks,
    resharded,
    result_type,
    spec_of,
)
from jax_mx.primitives.tensor_scale import (
    check_positive,
    computed_tensor_scale,
    per_row,
    without_nan,
)


def fake_quantize(
    x: ArrayLike,
    format: Format | str,
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    key: jax.Array | None = None,
    tensor_scale: ArrayLike | None = None,
    block_rows: int = 1,
    straight_through: bool = True,
) -> jax.Array:
    """Return `dequantize(quantize(x, ...))` in one pass, with the shape and dtype of `x`.

    The options are those of `quantize`. The gradient is the identity, also where values clip, so
    `straight_through` changes nothing: it is accepted so that one set of options serves both.

    >>> mx.fake_quantize(jnp.array([5.0, 1.2, -0.3]), mx.mxfp4).tolist()
    [4.0, 1.0, -0.5]
    """
    operands, params = quantize_arguments(
        "fake_quantize", x, format, axis, scale_rule, key, tensor_scale, block_rows
    )
    return base.bind(fake_quantize_p, *operands, **params)


def quantize_arguments(
    operation: str,
    x: Any,
    format: Format | str,
    axis: int,
    scale_rule: str | None,
    key: Any,
    tensor_scale: Any,
    block_rows: int,
) -> tuple[tuple[jax.Array, jax.Array | None, jax.Array | None], dict[str, Any]]:
    """Check the user's options; return the operands `(x, tensor_scale, seed)` and parameters."""
    x = checks.wide_array(operation, "x", x)
    format = as_format(operation, format)
    axis = checks.axis_from_end(operation, axis, x.shape)
    scale_rule = as_scale_rule(operation, format, scale_rule)
    rows = to_stored(x.shape, axis)[:-1]
    placement = mesh_of(jax.typeof(x)), to_stored(spec_of(jax.typeof(x)), axis)[:-1]
    checks.require_static(operation, block_rows=block_rows)
    if not isinstance(block_rows, int | np.integer) or block_rows < 1:
        raise ValueError(f"{operation}: block_rows must be a positive integer, got {block_rows!r}.")
    if block_rows > 1 and not rows:
        raise ValueError(
            f"{operation}: block_rows={block_rows} needs at least two axes, got shape {x.shape}."
        )
    if tensor_scale is not None:
        given, tensor_scale = tensor_scale, per_row(operation, tensor_scale, format, rows)
        check_positive(operation, given)
        tensor_scale = without_nan(lax.stop_gradient(tensor_scale))
    elif format.has_tensor_scale:
        tensor_scale = per_row(operation, computed_tensor_scale(x, format), format, rows)
    if tensor_scale is not None:
        tensor_scale = resharded(tensor_scale, *placement)
    seed, strides = noise.seed_and_strides(operation, key, x.shape)
    return (x, tensor_scale, seed), {
        "format": format,
        "axis": axis,
        "scale_rule": scale_rule,
        "block_rows": int(block_rows),
        "strides": strides,
        "backend": current_backend(),
    }


def _check_shards(
    operation: str, x: ShapedArray, *, format: Format, axis: int, block_rows: int, **_: Any
) -> None:
    shape, spec = to_stored(x.shape, axis), to_stored(spec_of(x), axis)
    require_whole_blocks(operation, mesh_of(x), spec[-1], shape[-1], format.block_size)
    if block_rows > 1:
        require_whole_blocks(operation, mesh_of(x), spec[-2], shape[-2], block_rows)


def _quantize_abstract_eval(
    x: ShapedArray, *others: ShapedArray, format: Format, axis: int, **params: Any
) -> tuple[ShapedArray, ShapedArray]:
    _check_shards("quantize", x, format=format, axis=axis, **params)
    *rows, length = to_stored(x.shape, axis)
    spec, blocks = to_stored(spec_of(x), axis), format.blocks(length)
    return (
        result_type([x], jnp.uint8, (*rows, blocks * format.block_bytes), spec),
        result_type([x], format.scale_dtype, (*rows, blocks), spec),
    )


def _quantize_jvp(primals: Any, tangents: Any, **_: Any) -> Any:
    raise TypeError(
        "quantize: packed bytes cannot carry a gradient, so it would silently be zero. Choose:\n"
        "  mx.quantize(x, format, straight_through=True)   passes the gradient to x\n"
        "  mx.fake_quantize(x, format)                     does so and returns a plain array\n"
        "  mx.quantize(lax.stop_gradient(x), format)       holds x constant\n"
        "Stopping the gradient of the result is too late."
    )


def _fake_quantize_abstract_eval(
    x: ShapedArray, *others: ShapedArray, **params: Any
) -> ShapedArray:
    _check_shards("fake_quantize", x, **params)
    return result_type([x], x.dtype)


def _fake_quantize_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[jax.Array, Any]:
    return base.bind(fake_quantize_p, *primals, **params), tangents[0]


# Operands: x, then the tensor scale per row if the format has one, then the seed if stochastic.
quantize_p = base.define("mx_quantize", _quantize_abstract_eval, multiple_results=True)
ad.primitive_jvps[quantize_p] = _quantize_jvp
base.define_batching(quantize_p, update=noise.batched)

fake_quantize_p = base.define("mx_fake_quantize", _fake_quantize_abstract_eval)
ad.primitive_jvps[fake_quantize_p] = _fake_quantize_jvp
base.define_batching(fake_quantize_p, update=noise.batched)
