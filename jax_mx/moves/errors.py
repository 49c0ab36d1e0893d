"""The error for a move whose result no packed array can hold."""

from __future__ import annotations

from jax_mx.array import MXArray


class CutsBlock(ValueError):
    """A caller that may dequantize instead catches this."""


def cut(operation: str, x: MXArray, what: str, fix: str) -> CutsBlock:
    return CutsBlock(
        f"{operation}: {what} would cut a block. In this {x.format} array of shape {x.shape}, each "
        f"{x.format.block_size} values along axis {x.axis % x.ndim} share one scale. {fix}, "
        "quantize along another axis, or call mx.dequantize first."
    )
