"""The matrix products of `quantized`: a recipe applied around weights that are packed."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_mx import compat
from jax_mx.array import MXArray, RotatedArray
from jax_mx.models import equations
from jax_mx.models.interpreter import Key
from jax_mx.models.weight import Weight, block_axis, dense, is_weight
from jax_mx.primitives import hadamard
from jax_mx.products import dot_general, grouped_matmul, passes
from jax_mx.recipe import Recipe, leaving_as_is


def grouped(recipe: Recipe | None, eqn: JaxprEqn, operands: list[Any], key: Key) -> jax.Array:
    x, w, sizes = operands[:3]
    if not equations.is_plain_ragged_dot(eqn) or (is_weight(w) and block_axis(w) == 0):
        warnings.warn(
            "quantized: this ragged_dot_general runs on dense values, without any recipe. Only "
            "lax.ragged_dot's [M, K] by [G, K, N] stays packed, with blocks along K or N.",
            stacklevel=2,
        )
        return compat.bind_equation(eqn, map(dense, operands))[0]
    if recipe is not None and (recipe.input_grad or recipe.weight_grad):
        warnings.warn(
            "quantized: ragged_dot follows only the recipe's forward product, and its gradients "
            "are straight-through. Pass Recipe(recipe.forward) to ask for just that.",
            stacklevel=2,
        )
    result: Any = eqn.outvars[0].aval
    with compat.equation_context(eqn):
        recipe, x, w = _operands(recipe, x, w, ((1,), (1,)))
        if recipe is not None:
            keys = passes.split_key(recipe, key)
            x = passes.prepared(recipe, "forward", 0, keys, x, -1, straight_through=True)
            w = passes.prepared(recipe, "forward", 1, keys, w, -2, straight_through=True)
        sharding = eqn.params.get("out_sharding")
        return grouped_matmul(
            x, w, sizes, preferred_element_type=result.dtype, out_sharding=sharding
        )


def multiply(recipe: Recipe | None, eqn: JaxprEqn, lhs: Any, rhs: Any, key: Key) -> jax.Array:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    result: Any = eqn.outvars[0].aval
    sharding = eqn.params["out_sharding"]
    if is_weight(rhs) or not is_weight(lhs):
        numbers = eqn.params["dimension_numbers"]
        return _product(recipe, eqn, lhs, rhs, numbers, key, sharding)
    # A recipe's weight is on the right, so `w @ x` is computed as its transpose.
    batch = len(lhs_batch)
    split = len(lhs.shape) - len(lhs_summed)
    order = [*range(batch), *range(split, result.ndim), *range(batch, split)]
    if sharding is not None:
        spec = result.sharding.spec
        sharding = result.sharding.update(
            spec=spec.update(partitions=[spec.partitions[i] for i in order])
        )
    swapped = (rhs_summed, lhs_summed), (rhs_batch, lhs_batch)
    product = _product(recipe, eqn, rhs, lhs, swapped, key, sharding)
    return jnp.transpose(product, [order.index(i) for i in range(result.ndim)])


def _product(
    recipe: Recipe | None, eqn: JaxprEqn, x: Any, w: Any, numbers: Any, key: Key, sharding: Any
) -> jax.Array:
    recipe, x, w = _operands(recipe, x, w, numbers[0])
    result: Any = eqn.outvars[0].aval
    with compat.equation_context(eqn):
        return dot_general(
            x,
            w,
            numbers,
            eqn.params["precision"],
            result.dtype,
            recipe=recipe,
            key=key,
            out_sharding=sharding,
        )


def _operands(recipe: Recipe | None, x: Any, w: Any, summed: Any) -> tuple[Recipe | None, Any, Any]:
    """Arrays in place of weights, and a recipe that does not round those again, even if dense."""
    if is_weight(x):
        recipe = recipe and leaving_as_is(recipe, "lhs")
        x = x if isinstance(x, MXArray) and isinstance(w, MXArray) else dense(x)
    if is_weight(w):
        recipe = _without_rotation(recipe, w)
        recipe = recipe and leaving_as_is(recipe, "rhs")
    if isinstance(w, RotatedArray):
        x_summed, w_summed = summed
        if block_axis(w) not in w_summed:
            return recipe, x, dense(w)
        axis = x_summed[w_summed.index(block_axis(w))] - x.ndim
        x, w = hadamard.rotate(x, axis, w.hadamard.size, hadamard.fixed_signs(w.hadamard)), w.packed
    return recipe, x, w


def _without_rotation(recipe: Recipe | None, w: Weight) -> Recipe | None:
    """A packed weight brings its own rotation, which a recipe may only repeat."""
    if recipe is None or recipe.forward.hadamard is None:
        return recipe
    own = w.hadamard if isinstance(w, RotatedArray) else None
    if recipe.forward.hadamard != own:
        raise ValueError(
            f"quantized: the recipe rotates by {recipe.forward.hadamard}, but a weight of shape "
            f"{w.shape} was packed with hadamard={own}. Give the rotation to "
            "mx.quantize_tree; activations then follow it, whatever the recipe."
        )
    return dataclasses.replace(recipe, forward=dataclasses.replace(recipe.forward, hadamard=None))
