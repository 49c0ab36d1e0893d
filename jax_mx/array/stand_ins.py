"""`quantized` traces a function with dense stand-ins for packed arrays, which it follows later."""

from __future__ import annotations

from typing import Any

import jax

standing_in = jax.make_user_context(False)

# The `checkpoint_name` that stands for `dequantize` of a stand-in.
DEQUANTIZED = "mx.dequantize"


def may_stand_in(x: Any) -> bool:
    """Whether a function that needs a packed array should take the dense `x` for one."""
    return standing_in.value and isinstance(x, jax.core.Tracer)
