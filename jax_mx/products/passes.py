"""What a recipe stands for: its three products, each of rotated and quantized operands.

The axes of `y = x @ w` fall into the groups "m", "k" and "n", besides the batch. Blocks run along a
group as if it were flattened. But only its last axes are merged, as few as hold whole blocks, so
that the others can stay sharded. The merged axis is labelled by its group's name.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_mx import compat
from jax_mx.array import MXArray, Operand
from jax_mx.backend import Backend, restore_backend
from jax_mx.checks import work_dtype
from jax_mx.primitives import base, hadamard, sharding
from jax_mx.primitives.dequantize import dequantize, widened
from jax_mx.primitives.quantize import quantize
from jax_mx.products import axes
from jax_mx.products.primitive import contract, product_type
from jax_mx.products.reverse_mode import last_derivative, reverse_only
from jax_mx.recipe import Recipe

# The groups of x, of w, and of y and its gradient.
_X, _W, _Y = "mk", "kn", "mn"
# Each product's left and right operands, its result, and the group that it contracts.
_PRODUCTS = {
    "forward": (_X, _W, _Y, "k"),
    "input_grad": (_Y, _W, _X, "n"),
    "weight_grad": (_X, _Y, _W, "m"),
}
_LHS, _RHS, _SIGNS = range(3)


def split_key(recipe: Recipe, key: jax.Array | None) -> jax.Array | None:
    """`uint32[3, 3, 2]`: the words of a key for each product's two operands and its signs.

    Plain words may be read in both passes, which `debug_key_reuse` would hold against keys.
    """
    keys = None
    if key is not None and recipe.needs_key:
        words = jax.random.key_data(jax.random.split(key, (3, 3)))
        keys = jnp.tile(words, 2)[..., :2]
    _require_keys(recipe, "forward", keys)
    return keys


def _require_keys(recipe: Recipe, name: str, keys: Any) -> None:
    if getattr(recipe, name).needs_key and keys is None:
        raise ValueError(
            f"dot_general: the recipe's {name} product is random, but key is None. Pass a fresh "
            "key on every step, as in key=jax.random.fold_in(key, step). With the NNX adapter, "
            "build it with rngs=nnx.Rngs(0), and undo eval() with train(); with Linen's, pass "
            "rngs={'rounding': key} to apply."
        )


def _signs(recipe: Recipe, name: str, keys: Any) -> Any:
    rotation = getattr(recipe, name).hadamard
    if rotation.random:
        words = keys[list(_PRODUCTS).index(name), _SIGNS]
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return hadamard.random_signs(key, rotation.size)
    return hadamard.fixed_signs(rotation)


def prepared(
    recipe: Recipe, name: str, side: int, keys: Any, x: Operand, axis: int, straight_through: bool
) -> Operand:
    """Rotate and quantize `x` along a negative `axis`, as one operand of the product `name`."""
    _require_keys(recipe, name, keys)
    product, operation = getattr(recipe, name), f"dot_general, in its {name} product"
    if product.hadamard:
        sharding.require_whole_blocks(operation, x, axis, product.hadamard.size, "Hadamard run")
        values = widened(x) if isinstance(x, MXArray) else x
        x = hadamard.rotate(values, axis, product.hadamard.size, _signs(recipe, name, keys))
    if (quantizer := (product.lhs, product.rhs)[side]) is None:
        return x
    assert not isinstance(x, MXArray)
    sharding.require_whole_blocks(operation, x, axis, quantizer.format.block_size)
    # In square blocks, an operand of the forward product is rounded as it was there.
    source = "forward" if quantizer.square_blocks and _PRODUCTS[name][side] != _Y else name
    return quantize(
        x,
        quantizer.format,
        axis=axis,
        scale_rule=quantizer.scale_rule,
        key=keys[list(_PRODUCTS).index(source), side] if quantizer.stochastic else None,
        block_rows=quantizer.format.block_size if quantizer.square_blocks else 1,
        straight_through=straight_through,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Plan:
    """The static part of one product under a recipe. The dicts have the keys _X, _W and _Y."""

    recipe: Recipe
    labels: dict[str, list[Any]]
    types: dict[str, Any]  # Of y, and of the gradients of x and w.
    one_scale: bool
    backend: Backend  # Derivative rules may be traced after a `use_backend` block has ended.

    def axis(self, array: str, group: str) -> int:
        return self.labels[array].index(group) - len(self.labels[array])

    def prepared(
        self, name: str, side: int, keys: Any, x: Operand, straight_through: bool = False
    ) -> Operand:
        axis = self.axis(_PRODUCTS[name][side], _PRODUCTS[name][-1])
        with restore_backend(self.backend):
            return prepared(self.recipe, name, side, keys, x, axis, straight_through)

    def multiply(self, name: str, a: Operand, b: Operand, dtype: Any = None) -> jax.Array:
        left, right, result = (self.labels[array] for array in _PRODUCTS[name][:3])
        like = self.types[_PRODUCTS[name][2]]
        mesh, spec = sharding.mesh_of(like, a, b), like.sharding.spec
        return contract(
            (a, left),
            (b, right),
            result,
            dtype=like.dtype if dtype is None else dtype,
            out_sharding=sharding.explicit(mesh, spec, spec.partitions),
            backend=self.backend,
            one_scale=self.one_scale,
        )

    def forward(self, x: Operand, w: Operand, keys: Any, straight_through: bool) -> Any:
        """The product, and both operands as they were multiplied."""
        a = self.prepared("forward", _LHS, keys, x, straight_through)
        b = self.prepared("forward", _RHS, keys, w, straight_through)
        return self.multiply("forward", a, b), a, b


def _block_length(recipe: Recipe, group: str) -> int | None:
    """What the merged axis of a group must be a multiple of. None if it must be all of it."""
    sizes = [1]
    for name, (*arrays, _, contracted) in _PRODUCTS.items():
        if (product := getattr(recipe, name)) is None:
            continue
        for array, quantizer in zip(arrays, (product.lhs, product.rhs), strict=True):
            if quantizer and quantizer.square_blocks and group in array:
                return None
            if quantizer and group == contracted:
                sizes.append(quantizer.format.block_size)
        if product.hadamard and group == contracted:
            sizes.append(product.hadamard.size)
    return math.lcm(*sizes)


def _merged_labels(group: list[int], length: int | None, arrays: Any) -> list[int]:
    """The fewest last labels of a group whose every shard holds a multiple of `length` values."""

    def fits(labels: list[int], own: list[int], x: Any) -> bool:
        places = [own.index(label) for label in labels]
        shards = sharding.shard_count(
            sharding.mesh_of(x), *(sharding.spec_of(x)[i] for i in places)
        )
        return math.prod(x.shape[i] for i in places) % (shards * (length or 1)) == 0

    for start in reversed(range(1, len(group) if length else 0)):
        if all(fits(group[start:], own, x) for own, x in arrays if group[0] in own):
            return group[start:]
    return group


def expand(
    lhs: Operand, rhs: Operand, keys: Any, *, recipe: Recipe, backend: Backend, **params: Any
) -> jax.Array:
    """The product, with the values and the gradients that `recipe` describes."""
    result = product_type(lhs, rhs, keys, **params)
    a, b, c = axes.labels_of(lhs, rhs, params["dimension_numbers"])
    (summed, _), (batch, _) = params["dimension_numbers"]
    arrays = {_X: (a, lhs), _W: (b, rhs), _Y: (c, result)}
    groups = {"m": [i for i in a if i not in b], "k": [*summed], "n": [i for i in b if i not in a]}
    merged: dict[Any, list[int]] = {
        name: _merged_labels(group, _block_length(recipe, name), arrays.values())
        for name, group in groups.items()
    }
    kept = {name: [*groups[name][: -len(merged[name]) or None], name] for name in groups}
    labels = {array: [*batch, *kept[array[0]], *kept[array[1]]] for array in arrays}
    parts = {
        array: [[own.index(i) for i in merged.get(label, [label])] for label in labels[array]]
        for array, (own, _) in arrays.items()
    }
    with restore_backend(backend):
        x, w = axes.merged(lhs, parts[_X]), axes.merged(rhs, parts[_W])
        shape = [math.prod(result.shape[i] for i in part) for part in parts[_Y]]
        spec = axes.merged_spec(sharding.spec_of(result), parts[_Y])
        types = {
            _X: compat.cotangent_type(sharding.type_of(x)),
            _W: compat.cotangent_type(sharding.type_of(w)),
            _Y: sharding.result_type([result], result.dtype, shape, spec),
        }
        # What is quantized here has one tensor scale. What came packed may have one per row.
        one_scale = all(getattr(v, "tensor_scale", None) is None for v in (x, w))
        y = _product(_Plan(recipe, labels, types, one_scale, backend), x, w, keys)
    return sharding.reshaped(y, result.shape, sharding.spec_of(result))


def _product(plan: _Plan, x: Operand, w: Operand, keys: Any) -> jax.Array:
    if plan.recipe.input_grad is None and plan.recipe.weight_grad is None:
        return plan.forward(x, w, keys, straight_through=True)[0]
    x, w, keys = base.varying_alike((x, w, keys))
    # A packed operand receives its gradient through its values, which nothing else reads.
    values = [dequantize(v) if isinstance(v, MXArray) else v for v in (x, w)]
    packed = [lax.stop_gradient(v) if isinstance(v, MXArray) else None for v in (x, w)]
    return _trained(plan, *map(reverse_only, values), packed, keys)


def _given(x: jax.Array, w: jax.Array, packed: Any) -> tuple[Operand, Operand]:
    return x if packed[0] is None else packed[0], w if packed[1] is None else packed[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _trained(plan: _Plan, x: jax.Array, w: jax.Array, packed: Any, keys: Any) -> jax.Array:
    return plan.forward(*_given(x, w, packed), keys, straight_through=False)[0]


def _trained_forward(plan: _Plan, *args: Any) -> tuple[jax.Array, Any]:
    x, w, packed, keys = custom_vjp_primal_tree_values(args)
    x, w = _given(last_derivative(x), last_derivative(w), packed)
    y, a, b = plan.forward(x, w, keys, straight_through=False)

    def saved(name: str, side: int, operand: Operand, as_multiplied: Operand) -> Operand:
        if getattr(plan.recipe, name) is None:
            return as_multiplied
        return plan.prepared(name, side, keys, operand)

    # Each is quantized now for the product that will read it, so that only packed bytes are kept.
    w_saved = saved("input_grad", _RHS, w, b) if args[0].perturbed else None
    x_saved = saved("weight_grad", _LHS, x, a) if args[1].perturbed else None
    return y, (x_saved, w_saved, keys)


def _trained_backward(plan: _Plan, residuals: Any, g: Any) -> Any:
    x_saved, w_saved, keys = residuals
    if isinstance(g, SymbolicZero):
        return None, None, None, None
    g, recipe = last_derivative(g), plan.recipe

    def gradient(name: str, side: int, saved: Operand | None) -> jax.Array | None:
        """The gradient of the operand at `side`, whose place in the product `g` takes."""
        if saved is None:
            return None
        is_rounded, rotation = getattr(recipe, name) is not None, recipe.forward.hadamard
        rounded = plan.prepared(name, side, keys, g) if is_rounded else g
        a, b = (rounded, saved) if side == _LHS else (saved, rounded)
        if is_rounded or rotation is None:
            return plan.multiply(name, a, b)
        array = _PRODUCTS[name][2]
        like, axis, signs = (
            plan.types[array],
            plan.axis(array, "k"),
            _signs(recipe, "forward", keys),
        )
        wide = plan.multiply(name, a, b, work_dtype(like.dtype))
        return hadamard.unrotate(wide, axis, rotation.size, signs, like.shape[axis], like.dtype)

    return gradient("input_grad", _LHS, w_saved), gradient("weight_grad", _RHS, x_saved), None, None


_trained.defvjp(_trained_forward, _trained_backward, symbolic_zeros=True)
