"""From two stacks of matrices to the kernel that multiplies them."""

from __future__ import annotations

import jax.numpy as jnp

from jax_mx.lowering_rules.matrices import Matrices
from jax_mx.lowering_rules.rocm.builder import Program, Unsupported
from jax_mx.lowering_rules.rocm.matrix import choose_plan
from jax_mx.lowering_rules.rocm.operands import Side
from jax_mx.lowering_rules.rocm.skinny import MAX_ROWS, skinny_matmul
from jax_mx.lowering_rules.rocm.targets import Target
from jax_mx.lowering_rules.rocm.tiled import tiled_matmul


def _side(x: Matrices) -> Side:
    if x.format and x.across:
        raise Unsupported("an operand's blocks do not run along the contracted axis")
    if not x.format and x.array.dtype != jnp.bfloat16:
        raise Unsupported(
            f"the matrix instructions would round a dense {x.array.dtype} operand "
            "(cast it to bfloat16, or quantize it)"
        )
    side = Side(x.format, x.batch, x.rows, x.depth)
    side.check()
    return side


def plan_product(target: Target, a: Matrices, b: Matrices) -> tuple[Program, bool]:
    """The kernel, and whether it takes its operands swapped."""
    left, right = _side(a), _side(b)
    plan = choose_plan(target, left, right)
    if plan.is_packed or min(left.rows, right.rows) > MAX_ROWS:
        return tiled_matmul(target, left, right, plan), False
    if left.rows <= MAX_ROWS:
        return skinny_matmul(target, left, right), False
    return skinny_matmul(target, right, left), True
