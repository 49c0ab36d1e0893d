"""Convolution, pooling and data movement for fp8 and block-scaled arrays.

The moves copy packed bytes, never round, and carry a straight-through gradient. One that would cut
a block raises a ValueError. Given plain arrays, they call JAX's own functions.
"""

from jax_mx.ops.convolution import conv_general_dilated, conv_transpose
from jax_mx.ops.moving import (
    all_gather,
    concatenate,
    dynamic_update_slice,
    flip,
    pad,
    stack,
    tile,
    zeros,
)
from jax_mx.ops.pooling import argmax, avg_pool, max_pool

__all__ = [
    "all_gather",
    "argmax",
    "avg_pool",
    "concatenate",
    "conv_general_dilated",
    "conv_transpose",
    "dynamic_update_slice",
    "flip",
    "max_pool",
    "pad",
    "stack",
    "tile",
    "zeros",
]
