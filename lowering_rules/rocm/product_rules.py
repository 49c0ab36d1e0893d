"""The selectors of the products."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jax_mx.lowering_rules.matrices import Matrices, buffers
from jax_mx.lowering_rules.rocm import matmul
from jax_mx.lowering_rules.rocm.selection import Prepared, selector
from jax_mx.lowering_rules.rocm.targets import Target


@selector
def product(target: Target, a: Matrices, b: Matrices, **_: Any) -> Prepared:
    program, swapped = matmul.plan_product(target, a, b)

    def run(call: Any, *sides: Matrices) -> jax.Array:
        first, second = sides[::-1] if swapped else sides
        # A kernel reads K last, and only a dense operand can have come the other way.
        arrays = [buffers(x.array.mT if x.across else x.array) for x in (first, second)]
        result = [jax.ShapeDtypeStruct((*a.batch, first.rows, second.rows), jnp.float32)]
        (product,) = call(arrays[0] + arrays[1], result)
        return product.mT if swapped else product

    return program, run
