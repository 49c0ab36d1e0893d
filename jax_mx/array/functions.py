"""The functions that make an `MXArray`, decode it, multiply it and shard it."""

from __future__ import annotations

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_mx.array.mxarray import MXArray, as_factor, leaves_of, packing_of
from jax_mx.backend import current_backend
from jax_mx.formats import Format
from jax_mx.primitives import base, checks
from jax_mx.primitives.dequantize import dequantize_p
from jax_mx.primitives.matmul_shapes import matmul
from jax_mx.primitives.packing import to_stored
from jax_mx.primitives.quantize import quantize_arguments, quantize_p


class HoldsMXArray(abc.ABC):
    """An array whose values are not those of the `MXArray` inside it."""

    @abc.abstractmethod
    def _dequantize(self, dtype: DTypeLike | None) -> jax.Array: ...


def quantize(
    x: ArrayLike,
    format: Format | str,
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    key: jax.Array | None = None,
    tensor_scale: ArrayLike | None = None,
    block_rows: int = 1,
    straight_through: bool = False,
) -> MXArray:
    """Quantize the f32, bf16, f16 or f64 array `x` in blocks, and return it packed.

    - `format`: a `Format`, or the name of one in any letter case.
    - `axis`: the axis along which blocks run. It may have any length. For a matrix product,
      choose the contracted one.
    - `scale_rule`: for E8M0 scales "floor" (the default), "ceil", "rceil", "even" or "mse"; for
      E4M3 scales "nearest" (the default) or "mse"; for f32 scales "nearest".
    - `key`: a JAX random key, with which elements round stochastically instead of to nearest even.
    - `tensor_scale`: for E4M3 scales, a positive scalar or one value per row, in place of the one
      computed from the largest finite magnitude.
    - `block_rows`: how many rows share each scale. They run along the last of the other axes.
    - `straight_through`: pass the gradient of the values to `x` unchanged, with scales held
      constant. Without it, differentiating raises a TypeError.

    A block with a NaN or an infinity decodes to NaN.

    >>> q = mx.quantize(jnp.array([5.5, 1.0]), mx.mxfp4)
    >>> q.scales.tolist(), mx.dequantize(q).tolist()
    ([127], [6.0, 1.0])
    """
    (x, tensor_scale, seed), params = quantize_arguments(
        "quantize", x, format, axis, scale_rule, key, tensor_scale, block_rows
    )
    format, axis = params["format"], params["axis"]
    assert isinstance(format, Format)
    source = lax.stop_gradient(x) if straight_through else x
    data, scales = base.bind(quantize_p, source, tensor_scale, seed, **params)
    carrier = jnp.moveaxis(x, axis, -1) if straight_through else None
    length = x.shape[axis] if x.shape[axis] % format.block_size else None
    return MXArray(data, scales, tensor_scale, carrier, format, x.dtype, axis, length)


def dequantize(q: MXArray | HoldsMXArray, dtype: DTypeLike | None = None) -> jax.Array:
    """Return the values of `q`: each element times its scales in f32, rounded once to `dtype`.

    `dtype` is `q.dtype` by default; for float64 the products are in f64. The gradient goes to a
    straight-through source, and to f32 scales or a tensor scale given to `MXArray.from_packed`.
    A `RotatedArray` gives its values with the rotation undone.

    >>> mx.dequantize(mx.quantize(jnp.array([957.0]), mx.mxfp8), jnp.bfloat16).tolist()
    [896.0]
    """
    if isinstance(q, HoldsMXArray):
        return q._dequantize(dtype)
    packing = packing_of("dequantize", q)
    return base.bind(
        dequantize_p,
        *leaves_of(q),
        packing=packing,
        axis=q.axis,
        dtype=checks.wide_dtype("dequantize", "dtype", q.dtype if dtype is None else dtype),
        backend=current_backend(),
    )


def scaled_matmul(
    a: MXArray | ArrayLike,
    b: MXArray | ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Multiply like `jnp.matmul`, where either operand may be an `MXArray`. Also `a @ b`.

    The result is the product of the dequantized operands, accumulated in f32 or better. A dense
    operand is never rounded, but values below 2^-126 may count as zero. It is fastest with blocks
    along the contracted axis. It is differentiable in dense and straight-through operands.

    - `preferred_element_type`: the result's dtype. By default the operands' dtypes are promoted,
      and an fp8 array follows the other operand.
    - `out_sharding`: a `jax.P` or NamedSharding for the result. On Explicit mesh axes it is needed
      when both contracted axes are sharded.

    >>> w = mx.quantize(jnp.full((32, 2), 1.5), mx.mxfp4, axis=0)
    >>> (jnp.ones(32) @ w).tolist()
    [48.0, 48.0]
    """
    return matmul(as_factor("a", a), as_factor("b", b), preferred_element_type, out_sharding)


def partition_specs(q: MXArray, spec: PartitionSpec) -> MXArray:
    """Turn a PartitionSpec over `q.shape` into a pytree like `q` with one spec per leaf.

    >>> q = mx.quantize(jnp.ones((64, 8)), mx.nvfp4, axis=0)
    >>> specs = mx.partition_specs(q, jax.P(None, "model"))
    >>> tuple(specs.data), tuple(specs.tensor_scale)
    (('model', None), ('model',))
    """
    packing_of("partition_specs", q)
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"partition_specs: expected a PartitionSpec, got {spec!r}. Use jax.P(...).")
    if len(spec) > len(q.shape):
        raise ValueError(
            f"partition_specs: {spec} has more entries than the shape {q.shape}. "
            "Give at most one per axis."
        )
    stored = to_stored((*spec, *[None] * (q.ndim - len(spec))), q.axis)
    return jax.tree.map(lambda leaf: PartitionSpec(*stored[: len(leaf.shape)]), q)
