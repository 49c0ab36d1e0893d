"""`MXArray` and the functions on it."""

from jax_mx.array.functions import (
    HoldsMXArray,
    dequantize,
    partition_specs,
    quantize,
    scaled_matmul,
)
from jax_mx.array.mxarray import MXArray, as_stored, from_moved, leaves_of, packing_of

__all__ = [
    "HoldsMXArray",
    "MXArray",
    "as_stored",
    "dequantize",
    "from_moved",
    "leaves_of",
    "packing_of",
    "partition_specs",
    "quantize",
    "scaled_matmul",
]
