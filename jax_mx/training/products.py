"""The three products of a recipe, for stacks of matrices `x[..., M, K]` and `w[..., K, N]`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jax_mx.array import MXArray, dequantize, quantize, scaled_matmul
from jax_mx.backend import Backend, current_backend, restore_backend
from jax_mx.primitives import base
from jax_mx.training import layout
from jax_mx.training.layout import Operand
from jax_mx.training.recipe import Product, Recipe
from jax_mx.training.reverse_mode import last_derivative, reverse_only
from jax_mx.training.rotation import rotate, unrotate

_PRODUCTS = ("forward", "input_grad", "weight_grad")
# The axis that a product contracts in its left and in its right operand.
_CONTRACTED = (-1, -2)
_LHS, _RHS, _SIGNS = range(3)


class _Type(NamedTuple):
    """What a product must return."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: Any


class _Plan(NamedTuple):
    """The static part of a product with a quantized backward pass."""

    recipe: Recipe
    types: tuple[_Type, ...]  # Of x, w and the result.
    backend: Backend  # Derivative rules may be traced after a `use_backend` block has ended.


def matmul(
    x: Operand, w: Operand, key: jax.Array | None, recipe: Recipe, dtype: np.dtype, sharding: Any
) -> jax.Array:
    """`x @ w`, with the values and the gradients that `recipe` describes."""
    result = _Type((*x.shape[:-1], w.shape[-1]), dtype, sharding)
    keys = _split(recipe, key)
    if recipe.input_grad is None and recipe.weight_grad is None:
        return _multiply(*_forward_operands(recipe, keys, x, w, straight_through=True), result)
    x, w, keys = base.varying_alike((x, w, keys))
    # A packed operand receives its gradient through its values, which nothing else reads.
    values = [dequantize(v) if isinstance(v, MXArray) else v for v in (x, w)]
    packed = [lax.stop_gradient(v) if isinstance(v, MXArray) else None for v in (x, w)]
    mesh = layout.mesh_of(x, w)
    types = [_Type(v.shape, v.dtype, layout.explicit(mesh, layout.spec_of(v))) for v in values]
    plan = _Plan(recipe, (*types, result), current_backend())
    return _trained(plan, *map(reverse_only, values), packed, keys)


def forward_operands(
    recipe: Recipe, key: jax.Array | None, x: Operand, w: Operand
) -> tuple[Operand, Operand]:
    """`x` and `w` as the forward product multiplies them, with straight-through gradients."""
    return _forward_operands(recipe, _split(recipe, key), x, w, straight_through=True)


def _split(recipe: Recipe, key: jax.Array | None) -> jax.Array | None:
    return jax.random.split(key, (3, 3)) if key is not None and recipe.needs_key else None


def _product(recipe: Recipe, name: str, keys: Any) -> Product:
    product = getattr(recipe, name)
    if product.needs_key and keys is None:
        raise ValueError(
            f"dot_general: the recipe's {name} product is random, but key is None. Pass a fresh "
            "key on every step, as in key=jax.random.fold_in(key, step). With the NNX adapter, "
            "build it with rngs=nnx.Rngs(0), and undo eval() with train(); with Linen's, pass "
            "rngs={'rounding': key} to apply."
        )
    return product


def _signs_key(recipe: Recipe, name: str, keys: Any) -> jax.Array | None:
    hadamard = getattr(recipe, name).hadamard
    if hadamard.random:
        return keys[_PRODUCTS.index(name), _SIGNS]
    return None if hadamard.seed is None else jax.random.key(hadamard.seed)


def _prepared(
    recipe: Recipe,
    name: str,
    side: int,
    keys: Any,
    x: Operand,
    *,
    transposed: bool = False,
    straight_through: bool = False,
) -> Operand:
    """Rotate and quantize `x`, or its transpose, as one operand of the product `name`."""
    product = _product(recipe, name, keys)
    quantizer = (product.lhs, product.rhs)[side]
    # Transposing comes last, since it is free once the operand is packed.
    axis = _CONTRACTED[1 - side if transposed else side]
    operation = f"dot_general, in its {name} product"
    if product.hadamard:
        layout.require_whole_blocks(operation, x, axis, product.hadamard.size, "Hadamard run")
        x = rotate(x, axis, product.hadamard.size, _signs_key(recipe, name, keys))
    if quantizer:
        assert not isinstance(x, MXArray)
        layout.require_whole_blocks(operation, x, axis, quantizer.format.block_size, "block")
        # In square blocks, an operand of the forward product is rounded as it was there.
        source = "forward" if transposed and quantizer.square_blocks else name
        x = quantize(
            x,
            quantizer.format,
            axis=axis,
            scale_rule=quantizer.scale_rule,
            key=keys[_PRODUCTS.index(source), side] if quantizer.stochastic else None,
            block_rows=quantizer.format.block_size if quantizer.square_blocks else 1,
            straight_through=straight_through,
        )
    return x.mT if transposed else x


def _forward_operands(
    recipe: Recipe, keys: Any, x: Operand, w: Operand, *, straight_through: bool = False
) -> tuple[Operand, Operand]:
    return (
        _prepared(recipe, "forward", _LHS, keys, x, straight_through=straight_through),
        _prepared(recipe, "forward", _RHS, keys, w, straight_through=straight_through),
    )


def _multiply(a: Operand, b: Operand, result: _Type) -> jax.Array:
    return scaled_matmul(a, b, preferred_element_type=result.dtype, out_sharding=result.sharding)


def _given(x: jax.Array, w: jax.Array, packed: Any) -> tuple[Operand, Operand]:
    return x if packed[0] is None else packed[0], w if packed[1] is None else packed[1]


def _on_its_backend(rule: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(plan: _Plan, *args: Any) -> Any:
        with restore_backend(plan.backend):
            return rule(plan.recipe, plan.types, *args)

    return wrapped


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _trained(plan: _Plan, x: jax.Array, w: jax.Array, packed: Any, keys: Any) -> jax.Array:
    return _multiply(*_forward_operands(plan.recipe, keys, *_given(x, w, packed)), plan.types[-1])


@_on_its_backend
def _trained_forward(recipe: Recipe, types: tuple[_Type, ...], *args: Any) -> tuple[jax.Array, Any]:
    x, w, packed, keys = custom_vjp_primal_tree_values(args)
    x, w = _given(last_derivative(x), last_derivative(w), packed)
    a, b = _forward_operands(recipe, keys, x, w)

    def saved(name: str, side: int, operand: Operand, as_multiplied: Operand) -> Operand:
        if getattr(recipe, name) is None:
            return as_multiplied.mT
        return _prepared(recipe, name, side, keys, operand, transposed=True)

    # Each is quantized now for the product that will read it, so that only packed bytes are kept.
    w_saved = saved("input_grad", _RHS, w, b) if args[0].perturbed else None
    x_saved = saved("weight_grad", _LHS, x, a) if args[1].perturbed else None
    return _multiply(a, b, types[-1]), (x_saved, w_saved, keys)


@_on_its_backend
def _trained_backward(recipe: Recipe, types: tuple[_Type, ...], residuals: Any, g: Any) -> Any:
    x_saved, w_saved, keys = residuals
    if isinstance(g, jax.custom_derivatives.SymbolicZero):
        return None, None, None, None
    g = last_derivative(g)

    def gradient(name: str, side: int, saved: Operand | None) -> jax.Array | None:
        """The gradient of the operand at `side`, whose place in the product `g` takes."""
        if saved is None:
            return None
        result, product = types[side], getattr(recipe, name)
        rounded = g if product is None else _prepared(recipe, name, side, keys, g)
        a, b = (rounded, saved) if side == _LHS else (saved, rounded)
        if product is not None or recipe.forward.hadamard is None:
            return _multiply(a, b, result)
        wide = _multiply(a, b, result._replace(dtype=jnp.promote_types(result.dtype, jnp.float32)))
        axis, size = _CONTRACTED[side], recipe.forward.hadamard.size
        signs = _signs_key(recipe, "forward", keys)
        return unrotate(wide, axis, size, signs, result.shape[axis]).astype(result.dtype)

    return gradient("input_grad", _LHS, w_saved), gradient("weight_grad", _RHS, x_saved), None, None


_trained.defvjp(_trained_forward, _trained_backward, symbolic_zeros=True)


def leaving_as_is(recipe: Recipe, side: str) -> Recipe:
    """The recipe for a packed `side`, which is quantized again only after a backward rotation."""
    name = {"lhs": "weight_grad", "rhs": "input_grad"}[side]
    unquantized: dict[str, Any] = {side: None}
    changes = {"forward": dataclasses.replace(recipe.forward, **unquantized)}
    backward = getattr(recipe, name)
    if backward is not None and backward.hadamard is None:
        changes[name] = dataclasses.replace(backward, **unquantized)
    return dataclasses.replace(recipe, **changes)
