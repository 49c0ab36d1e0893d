"""The product of two stacks of matrices, as a call of the CPU kernel."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mx.backend import Backend
from jax_mx.lowering_rules.cpu import library
from jax_mx.lowering_rules.matrices import Matrices, buffers


def product(a: Matrices, b: Matrices, *, backend: Backend, **_: Any) -> jax.Array:
    if not a.format and not b.format:  # The packed one had to be dequantized.
        x, y = (side.array.mT if side.across else side.array for side in (a, b))
        return jnp.matmul(x, y.mT, precision="highest", preferred_element_type=np.float32)
    return library.call(
        "matmul",
        jax.ShapeDtypeStruct((*np.broadcast_shapes(a.batch, b.batch), a.rows, b.rows), np.float32),
        [*buffers(a.array), *buffers(b.array)],
        backend,
        a_format=library.format_fields(a.format),
        b_format=library.format_fields(b.format),
        a_across=a.across,
        b_across=b.across,
        depth=a.depth,
    )
