"""JAX's `precision` argument, as the significant bits of a dense operand that must be kept."""

from __future__ import annotations

import contextlib

import jax.numpy as jnp
from jax import lax

from jax_mx import compat

EXACT = 53
_LEVELS = {lax.Precision.DEFAULT: 8, lax.Precision.HIGH: 16, lax.Precision.HIGHEST: EXACT}
_PRESETS = {"DEFAULT": 8, "BF16_BF16_F32_X3": 16, "TF32_TF32_F32": 11}


def precision_keeping(bits: int) -> lax.Precision:
    return next(level for level, kept in _LEVELS.items() if kept >= bits)


def kept_bits(operation: str, precision: lax.PrecisionLike) -> int:
    """Of a pair, the more demanding one counts."""
    if precision is None:
        default = compat.default_precision()
        return EXACT if default is None else kept_bits(operation, default)
    if isinstance(precision, tuple | list) and not isinstance(precision, lax.DotAlgorithm):
        return max((kept_bits(operation, each) for each in precision), default=EXACT)
    if isinstance(precision, str):
        precision = lax.DotAlgorithmPreset.__members__.get(precision, precision)
    if isinstance(precision, lax.DotAlgorithmPreset):
        one_pass = precision.name.startswith(("BF16", "ANY_F8")) and "_X" not in precision.name
        return _PRESETS.get(precision.name, 8 if one_pass else EXACT)
    if isinstance(precision, lax.DotAlgorithm):
        types = (precision.lhs_precision_type, precision.rhs_precision_type)
        parts = max(precision.lhs_component_count, precision.rhs_component_count)
        is_one_pass = parts == precision.num_primitive_operations == 1
        return max(jnp.finfo(x).nmant + 1 for x in types) if is_one_pass else EXACT
    with contextlib.suppress(ValueError, TypeError):
        return _LEVELS[lax.Precision(precision)]
    raise ValueError(
        f"{operation}: got precision={precision!r}. Give None, a lax.Precision or a "
        "lax.DotAlgorithmPreset, such as BF16_BF16_F32."
    )
