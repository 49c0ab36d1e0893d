"""What a packed or rotated operand asks of the other operand, and of the recipe."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax_mx import checks
from jax_mx.array import RotatedArray, as_operand, checked, is_packed, plain
from jax_mx.primitives import hadamard
from jax_mx.primitives.dequantize import dequantize, widened
from jax_mx.recipe import Recipe, leaving_as_is


def as_factor(operation: str, name: str, x: Any, dense: Any = checks.wide_array) -> Any:
    """Accept a `RotatedArray`, or else what `as_operand` does."""
    if not isinstance(x, RotatedArray):
        return as_operand(operation, name, x, dense)
    checked(operation, x.packed)
    return x


def matched(
    operation: str, lhs: Any, rhs: Any, summed: Sequence[Sequence[int]], recipe: Recipe | None
) -> tuple[Any, Any, Recipe | None]:
    """Dense or `MXArray` operands with the same product, and a recipe that rounds neither again."""
    sides = [plain(lhs), plain(rhs)]
    names = [name for name, x in (("lhs", lhs), ("rhs", rhs)) if is_packed(x)]
    for name in names:
        recipe = recipe and leaving_as_is(recipe, name)
    if recipe and recipe.forward.hadamard and names:
        if recipe.forward.hadamard not in [getattr(x, "hadamard", None) for x in sides]:
            raise ValueError(
                f"{operation}: {names[-1]} is already packed, without the recipe's rotation, "
                f"{recipe.forward.hadamard}. Give the rotation to mx.quantize_tree: activations "
                "then follow it, whatever the recipe. Or pass that operand unpacked."
            )
        forward = dataclasses.replace(recipe.forward, hadamard=None)
        recipe = dataclasses.replace(recipe, forward=forward)
    for side in (1, 0):
        w, x = sides[side], sides[1 - side]
        if not isinstance(w, RotatedArray):
            continue
        partners = dict(zip(summed[side], summed[1 - side], strict=True))
        if (axis := partners.get(w.packed.axis % w.ndim)) is None:
            sides[side] = dequantize(w, checks.work_dtype(w.dtype))
            continue
        x = dequantize(x, checks.work_dtype(x.dtype)) if is_packed(x) else widened(x)
        signs = hadamard.fixed_signs(w.hadamard)
        sides[side], sides[1 - side] = (
            w.packed,
            hadamard.rotate(x, axis - x.ndim, w.hadamard.size, signs),
        )
    return sides[0], sides[1], recipe
