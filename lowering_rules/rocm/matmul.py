"""From the operands of `scaled_matmul` to a kernel, and the arrays that it takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mx.lowering_rules.rocm.builder import Program, Unsupported
from jax_mx.lowering_rules.rocm.matrix import choose_plan
from jax_mx.lowering_rules.rocm.operands import Side
from jax_mx.lowering_rules.rocm.skinny import MAX_ROWS, skinny_matmul
from jax_mx.lowering_rules.rocm.targets import Target
from jax_mx.lowering_rules.rocm.tiled import tiled_matmul
from jax_mx.primitives.scaled_matmul import Operand


def _side(operand: Operand, first_leaf: Any) -> Side:
    if operand.packing and operand.across:
        raise Unsupported("an operand's blocks do not run along the contracted axis")
    if not operand.packing and first_leaf.dtype != jnp.bfloat16:
        raise Unsupported(
            f"the matrix instructions would round a dense {first_leaf.dtype} operand "
            "(cast it to bfloat16, or quantize it)"
        )
    format = operand.packing.format if operand.packing else None
    side = Side(format, first_leaf.shape[:-2], *operand.rows_and_depth(first_leaf))
    side.check()
    return side


def plan_product(
    target: Target, a: Operand, lhs: Any, b: Operand, rhs: Any, *, allow_unsure: bool
) -> tuple[Program, bool]:
    """The kernel for two operands and their first leaves, and whether it takes them swapped."""
    left, right = _side(a, lhs), _side(b, rhs)
    if not left.format and not right.format:
        raise Unsupported("both operands are dense, which XLA multiplies by itself")
    plan = choose_plan(target, left, right, allow_unsure=allow_unsure)
    if math.prod(right.batch) == 1:  # A shared weight: the batch is just more rows.
        left = dataclasses.replace(left, batch=(), rows=math.prod(left.batch) * left.rows)
        right = dataclasses.replace(right, batch=())
    if plan.is_packed or min(left.rows, right.rows) > MAX_ROWS:
        return tiled_matmul(target, left, right, plan), False
    if left.rows <= MAX_ROWS:
        return skinny_matmul(target, left, right), False
    return skinny_matmul(target, right, left), True


def buffers(operand: Operand, leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """The arrays that a kernel reads, each with K last."""
    if operand.packing:
        return list(operand.packing.without_carrier(leaves))
    return [leaves[0].mT if operand.across else leaves[0]]
