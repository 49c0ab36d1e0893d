"""GPTQ (arXiv 2210.17323): round one input at a time, and let the later ones absorb the error."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_mx import checks
from jax_mx.array import MXArray, to_stored
from jax_mx.array.scales import per_row
from jax_mx.formats import E8M0_BIAS, E8M0_NAN, Format, as_format, as_scale_rule, largest_exponent
from jax_mx.methods.hessians import shrunk
from jax_mx.primitives.block_scales import scale_values
from jax_mx.primitives.quantize import fake_quantize, quantize
from jax_mx.primitives.tensor_scale import check_positive, computed_tensor_scale

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def gptq(
    w: ArrayLike,
    hessian: ArrayLike,
    format: Format | str,
    *,
    axis: int = -2,
    scale_rule: str | None = None,
    damping: float = 0.01,
    tensor_scale: ArrayLike | None = None,
) -> MXArray:
    """Quantize `w` along `axis`, its input axis, so as to keep the layer's output close.

    `hessian` is the mean of `outer(x, x)` over the layer's inputs, or any multiple of it, with
    shape `[K, K]`. For stacked layers it may also have the stack's leading axes. `damping` times
    the mean of its diagonal is added to the diagonal. Each block's scale comes from `scale_rule`,
    once the block has absorbed the earlier errors. The work is done in f32. For E4M3 scales,
    `tensor_scale` is a scalar in place of the computed one, as for layers that must share theirs.

    A Hessian from few inputs is trusted less, down to rounding to nearest. One from
    `gather_hessians` knows their number; for any other, that is told from its rank.

    A Hessian that is not finite and positive semi-definite raises an error; under a transformation
    it gives NaN. There is no gradient.

    Here two inputs are always equal, so what one weight loses the other can gain:

    >>> w = jnp.array([[4.9], [1.0]])
    >>> mx.dequantize(gptq(w, jnp.ones((2, 2)), mx.mxfp4)).tolist()
    [[4.0], [2.0]]
    """
    w = checks.wide_array("gptq", "w", w)
    format = as_format("gptq", format)
    axis = checks.axis_from_end("gptq", axis, w.shape)
    counts, hessian = getattr(hessian, "counts", None), checked_hessian(hessian, w.shape, axis)
    if not isinstance(damping, int | float | np.floating) or not 0 <= damping < float("inf"):
        raise ValueError(
            f"gptq: damping must be a number from 0 up, such as 0.01, got {damping!r}."
        )
    scale_rule = as_scale_rule("gptq", format, scale_rule)
    if tensor_scale is not None:
        check_positive("gptq", tensor_scale)
        tensor_scale = per_row("gptq", tensor_scale, format, ())
    if not w.size:
        return quantize(w, format, axis=axis, scale_rule=scale_rule, tensor_scale=tensor_scale)
    options = (format, axis, scale_rule)
    q, is_definite = _gptq(w, hessian, counts, float(damping), tensor_scale, *options)
    if not isinstance(is_definite, jax.core.Tracer) and not is_definite:
        raise ValueError(
            f"gptq: with damping={damping}, the Hessian is not finite and positive definite. "
            "Check the calibration inputs for NaN, or raise damping."
        )
    return q


def checked_hessian(hessian: Any, shape: tuple[int, ...], axis: int) -> jax.Array:
    hessian = checks.wide_array("gptq", "hessian", hessian)
    *rows, length = to_stored(shape, axis)
    allowed = [(*rows[:depth], length, length) for depth in range(max(len(rows), 1))]
    if hessian.shape not in allowed:
        raise ValueError(
            f"gptq: along axis {axis} of {shape}, the Hessian must have shape "
            f"{' or '.join(map(str, allowed))}, got {hessian.shape}. Pass as `axis` the one that "
            "the layer contracts."
        )
    return hessian


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _gptq(
    w: jax.Array,
    hessian: jax.Array,
    counts: Any,
    damping: float,
    tensor_scale: jax.Array | None,
    format: Format,
    axis: int,
    rule: str,
) -> tuple[MXArray, jax.Array]:
    *rows, length = to_stored(w.shape, axis)
    values = jnp.moveaxis(w, axis, -1).astype(jnp.float32)
    if tensor_scale is None and format.has_tensor_scale:
        tensor_scale = computed_tensor_scale(values, format)
    hessians = hessian.astype(jnp.float32).reshape(-1, length, length)

    counts = None if counts is None else counts.astype(jnp.float32).reshape(-1)

    def layer(operands: tuple[Any, ...]) -> tuple[jax.Array, ...]:
        padding = -length % format.block_size
        factor = _upper_factor(shrunk(*operands[1:]), damping, padding)
        is_definite = jnp.isfinite(factor).all()
        matrix = jnp.where(is_definite, jnp.pad(operands[0].T, ((0, padding), (0, 0))), jnp.nan)
        return *_round_matrix(matrix, factor, format, rule, tensor_scale, w.dtype), is_definite

    targets, scales, is_definite = lax.map(
        layer, (values.reshape(len(hessians), -1, length), hessians, counts)
    )
    targets, scales = targets.reshape(*rows, -1)[..., :length], scales.reshape(*rows, -1)
    q = quantize(targets, format, scales=scales, tensor_scale=tensor_scale)
    return dataclasses.replace(q, dtype=w.dtype, axis=axis), is_definite.all()


def _upper_factor(hessian: jax.Array, damping: float, padding: int) -> jax.Array:
    """The upper triangular V with `V @ V.T` the damped Hessian, scaled to a mean diagonal of 1."""
    mean = jnp.abs(jnp.diagonal(hessian)).mean()
    hessian = jnp.pad(hessian / jnp.where(mean == 0, 1, mean), (0, padding))
    # An input that is always zero, as padding is, neither gives nor takes error.
    hessian += jnp.diag(jnp.where(jnp.diagonal(hessian) == 0, 1, damping))
    return jnp.flip(jnp.linalg.cholesky(jnp.flip(hessian)))


def _round_matrix(
    w: jax.Array, factor: jax.Array, format: Format, rule: str, tensor_scale: Any, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """For `w[K, N]`: each value `[N, K]` as it was when it was rounded, and the scales.

    The paper's factor U of the inverse Hessian is the inverse of V. Its updates to block b add up
    to `inv(V[b, b]).T @ V[:b, b].T @ (w - rounded)[:b]`, so only diagonal blocks are inverted.
    """
    size, (length, outputs) = format.block_size, w.shape

    def block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        columns = lax.dynamic_slice_in_dim(factor, start, size, axis=1)
        diagonal = lax.dynamic_slice_in_dim(columns, start, size)
        inverse = lax.linalg.triangular_solve(diagonal, jnp.eye(size, dtype=w.dtype), lower=False)
        original = lax.dynamic_slice_in_dim(w, start, size)
        target = original + _matmul(_matmul(columns, inverse).T, errors)
        q = quantize(target, format, axis=0, scale_rule=rule, tensor_scale=tensor_scale)
        if format.scale != "e4m3":  # The scale was chosen in f32, but must suit the weight's dtype.
            q = dataclasses.replace(q, scales=_finite_in(dtype, q))
        scales = scale_values(q)
        options: Any = {"axis": 0, "scales": scales, "tensor_scale": tensor_scale}
        moved, rounded = _round_block(
            target, inverse, lambda x: fake_quantize(x, format, **options)
        )
        errors = lax.dynamic_update_slice_in_dim(errors, _finite(original - rounded), start, 0)
        return errors, (moved, scales[0])

    _, (moved, scales) = lax.scan(block, jnp.zeros_like(w), jnp.arange(0, length, size))
    return moved.reshape(length, outputs).T, scales.T


def _finite_in(dtype: Any, q: MXArray) -> jax.Array:
    """The scales of `q`, capped so that no element overflows `dtype`."""
    element = q.format.element
    if q.format.scale == "f32":
        return jnp.minimum(q.scales, float(jnp.finfo(dtype).max) / element.max).astype(np.float32)
    capped = jnp.minimum(q.scales, E8M0_BIAS + largest_exponent(element, dtype))
    return jnp.where(q.scales == E8M0_NAN, q.scales, capped)


def _round_block(
    block: jax.Array, inverse: jax.Array, rounding: Any
) -> tuple[jax.Array, jax.Array]:
    """Each row of the block just before its rounding, and after."""

    def step(block: jax.Array, i: jax.Array) -> tuple[jax.Array, Any]:
        rounded = rounding(block[i][None])[0]
        error = _finite(block[i] - rounded) / inverse[i, i]
        return block - jnp.outer(inverse[i], error), (block[i], rounded)

    return lax.scan(step, block, jnp.arange(len(block)))[1]


def _finite(error: jax.Array) -> jax.Array:
    """Keep a NaN or an infinity from spreading beyond its block."""
    return jnp.where(jnp.isfinite(error), error, 0)
