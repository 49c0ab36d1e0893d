"""Microscaling formats for JAX: exact conversions, packed arrays and scaled matrix products."""

import typing as _typing

from jax_mx import (
    lowering_rules,  # noqa: F401  (registers the lowerings on the primitives)
    ops,
)
from jax_mx.array import MXArray, dequantize, partition_specs, quantize, scaled_matmul
from jax_mx.backend import use_backend
from jax_mx.checkpoints import CheckpointError, load, save
from jax_mx.formats import FORMATS as _FORMATS
from jax_mx.formats import Format
from jax_mx.lowering_rules.explain import explain
from jax_mx.metrics import ErrorMetrics, error_metrics
from jax_mx.models import (
    RotatedArray,
    Rule,
    TreeReport,
    gather_hessians,
    gptq,
    quantize_tree,
    quantized,
)
from jax_mx.primitives.pack import pack, unpack
from jax_mx.primitives.quantize import fake_quantize
from jax_mx.primitives.saturating_cast import saturating_cast
from jax_mx.primitives.scaling_extf import scaling_extf
from jax_mx.primitives.scaling_truncf import scaling_truncf
from jax_mx.primitives.tangents import GradientWarning
from jax_mx.primitives.to_e8m0 import to_e8m0
from jax_mx.training import (
    Hadamard,
    Product,
    Quantizer,
    Recipe,
    dot_general,
    einsum,
    grouped_matmul,
    hadamard,
    recipes,
)

# The named formats are listed in formats.py alone. Type checkers read them from there.
if _typing.TYPE_CHECKING:
    from jax_mx.formats import *  # noqa: F403
globals().update(_FORMATS)

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ErrorMetrics",
    "Format",
    "GradientWarning",
    "Hadamard",
    "MXArray",
    "Product",
    "Quantizer",
    "Recipe",
    "RotatedArray",
    "Rule",
    "TreeReport",
    "dequantize",
    "dot_general",
    "einsum",
    "error_metrics",
    "explain",
    "fake_quantize",
    "gather_hessians",
    "gptq",
    "grouped_matmul",
    "hadamard",
    "load",
    "ops",
    "pack",
    "partition_specs",
    "quantize",
    "quantize_tree",
    "quantized",
    "recipes",
    "saturating_cast",
    "save",
    "scaled_matmul",
    "scaling_extf",
    "scaling_truncf",
    "to_e8m0",
    "unpack",
    "use_backend",
]
__all__ += list(_FORMATS)
